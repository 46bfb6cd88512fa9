"""The `looper` command itself: its mistakes, its imports and its pages."""

import re
import subprocess
import sys

import pytest

from tests.hosting.conftest import TICKER
from tests.servers import free_port
from tests.support import ROOT

T = "app:Ticker"


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        ("start", 2, "give a TARGET"),
        ("strat app:Ticker", 2, "No such command 'strat'"),
        ("start tunde", 1, "did you mean 'tuned'"),
        ("status tunde", 4, "did you mean 'tuned'"),
        ("start app:Tickr", 1, "did you mean 'Ticker'"),
        ("run nowhere:Ticker", 1, "no module 'nowhere'"),
        ("run nowhere.py:Ticker", 1, "no file"),
        ("run app:VERSION", 1, "must be a Looper class"),
        ("run app:note", 1, "without arguments"),
        ("run plain plain", 1, "name each target once"),
        ("drain plain", 1, "not a Worker"),
        ("start plain --umask 99", 1, "umask must be octal"),
        ("start plain --user no-such-user", 1, "no user 'no-such-user'"),
        ("start plain --group no-such-group", 1, "no group 'no-such-group'"),
        ("start plain --directory nowhere", 1, "no directory"),
        ("start plain --log-file app.py/log", 1, "can't write the log"),
        ("start plain --pid-file app.py/pid", 1, "see --pid-file"),
        ("start plain --pid-file tuned.py", 1, "is not a pid file"),
        ("start --all --pid-file p", 2, "for one target"),
        ("stop plain --timeout soon", 2, "--timeout"),
        ("stop plain --timeout nan", 2, "must be a number"),
        ("run plain --log-file app.py/log --log-format json", 1, "can't write the log"),
        ("table status --db sqlite:///no.db --table t", 1, "no SQLite file"),
        ("table status --table t", 2, "--db"),
        ("new json", 1, "would hide"),
        ("new ../up", 1, "can't name a module"),
    ],
)
def test_every_mistake_gets_one_line(named, words, status, expected):
    done = named.call(*words.split(), status=status)
    [line] = done.stderr.splitlines()
    assert expected in line and not done.stdout


def imported(project, *words, status=0):
    command = [sys.executable, "-X", "importtime", "-m", "looper"]
    lines = project.call(*words, command=command, status=status).stderr
    return set(re.findall(r"\| +([\w.]+)$", lines, re.M))


def test_help_status_and_stop_import_neither_the_application_nor_the_libraries(project):
    project("start", T)
    project.write("app.py", "open('imported', 'w')")
    for words in (["--help"], ["status", T], ["stop", T]):
        modules = imported(project, *words)
        assert "click" in modules
        assert not modules & {"sqlalchemy", "structlog", "daemon", "asyncio", "prometheus_client"}
    assert not (project.path / "imported").exists()
    # Windows lacks these. From Python 3.13 on, pathlib itself tries to import them.
    script = "import pathlib, sys; print(*sys.modules)"
    pathlibs = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not imported(project, "--help") & {"fcntl", "grp"}.difference(pathlibs)


def test_the_reference_names_every_command_and_option():
    from looper.cli import cli

    page = (ROOT / "docs/commands.md").read_text()
    commands = cli.commands | {f"table {n}": c for n, c in cli.commands["table"].commands.items()}
    for name, command in commands.items():
        assert f"looper {name}" in page
        flags = [flag for param in command.params for flag in param.opts if flag[:2] == "--"]
        assert [flag for flag in flags if f"`{flag}" not in page] == []


def test_the_production_pages_examples_run(project):
    page = (ROOT / "docs/production.md").read_text()
    [table] = re.findall(r"```toml\n(.*?)```", page, re.S)
    project("new", "sender")
    project.write("pyproject.toml", table.replace("9100", str(free_port())))
    project.write("inbox.py", TICKER, "Inbox = Ticker")
    lines = re.findall(r"^looper (.*?)(?: +#.*)?$", page, re.M)
    assert len(lines) > 5
    for line in lines:
        project(*line.split())


def test_a_command_with_no_target_lists_the_names(project):
    project.write("pyproject.toml", "[tool.looper.daemons]", 'one = "a:A"', 'two = "b:B"')
    assert "(one, two)" in project("status", status=2)
