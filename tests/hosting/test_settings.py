"""[tool.looper.daemons], targets, and the mistakes that can be made in them."""

import re
import sys

import pytest

from looper import ConfigError
from looper.hosting.settings import all_settings, settings_for
from tests.hosting.conftest import TICKER
from tests.servers import free_port
from tests.support import ROOT

T = "app:Ticker"
DAEMONS = """
[tool.looper.daemons]
plain = "app:Ticker"

[tool.looper.daemons.tuned]
target = "tuned.py:Ticker"
log-file = "logs/tuned.log"
pid_file = "run/tuned.pid"
env = { FLAVOUR = "mint" }
"""


@pytest.fixture
def named(project):
    project.write("tuned.py", TICKER, "VERSION = os.environ['FLAVOUR']")
    return project.write("pyproject.toml", DAEMONS)


def test_named_daemons_get_their_options_and_environment(named):
    named.at("sub")("start", "--all")
    assert sorted(named.events()) == ["start mint", "start one"]
    plain, tuned = named.json("status", "--all")
    assert (plain["name"], tuned["name"]) == ("plain", "tuned")
    assert int(named.read("run/tuned.pid")) == tuned["pid"] != plain["pid"]
    named.says("logs/tuned.log", "tick")
    assert "plain: already running" in named("start", T)
    named("stop", "plain")
    named("status", "--all", status=3)
    assert "tuned: stopped" in named("stop", "--all")


def test_one_daemons_failure_does_not_hold_up_the_others(named):
    named.write("app.py", "1 / 0")
    assert "tuned: started" in named("start", "--all", status=1)


def test_run_all_shares_one_process_unless_options_clash(named, launch):
    run = launch("run", "--all")
    named.says("events", "start mint")
    assert [report["pid"] for report in named.json("status", "--all")] == [run.pid] * 2
    named.write("pyproject.toml", DAEMONS, "[tool.looper.daemons.x]\ntarget='a:B'\nlog_file='x'")
    assert "differs from another target in log_file" in named("run", "--all", status=1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("log_fiel = 'x'", r"daemons.a\]: there is no option 'log_fiel'; did you mean 'log_file'"),
        ("umask = 22", "umask must be octal digits as text"),
        ("health_port = 70000", "health_port must be at most 65535"),
        ("log_format = 'jsno'", "did you mean 'json'"),
        ("env = { DEBUG = true }", "env can't hold 'DEBUG'"),
        ("env = ['A=1']", "env must be a table"),
        ("pid-file = 'a'\npid_file = 'b'", "set twice"),
        ("pid_file = 'p'\n[tool.looper.daemons.b]\ntarget = 'b:B'\npid_file = 'p'", "same pid_f"),
        ("[tool.looper.deamons.b]", "did you mean 'daemons'"),
        ("[tool.looper.daemons.b]\ntarget = 'app.Ticker'", "target must be module:Class"),
        ("[tool.looper.daemons.'../b']\ntarget = 'b:B'", "a name may have"),
        ("user = ", r"pyproject.toml as TOML.*line 3"),
    ],
)
def test_a_mistake_in_the_table_is_named(project, text, expected):
    project.write("pyproject.toml", f"[tool.looper.daemons.a]\ntarget = 'app:Ticker'\n{text}\n")
    with pytest.raises(ConfigError, match=expected):
        all_settings(directory=project.path)


def test_a_path_that_the_locale_cannot_spell_is_named(project):
    project.write("pyproject.toml", DAEMONS.replace("tuned.log", "tünéd.log"))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "needs a UTF-8 locale" in project("start", "tuned", env=ascii_only, status=1)


def test_a_file_saved_on_windows_is_read(project):
    (project.path / "pyproject.toml").write_text(DAEMONS, encoding="utf-8-sig", newline="\r\n")
    assert settings_for("tuned", directory=project.path).env == {"FLAVOUR": "mint"}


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
    assert not imported(project, "--help") & {"fcntl", "grp"}  # which Windows lacks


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
    project("new", "mailer")
    project.write("pyproject.toml", table.replace("9100", str(free_port())))
    project.write("inbox.py", TICKER, "Inbox = Ticker")
    lines = re.findall(r"^looper (.*?)(?: +#.*)?$", page, re.M)
    assert len(lines) > 5
    for line in lines:
        project(*line.split())


def test_a_command_with_no_target_lists_the_names(project):
    project.write("pyproject.toml", "[tool.looper.daemons]", 'one = "a:A"', 'two = "b:B"')
    assert "(one, two)" in project("status", status=2)
