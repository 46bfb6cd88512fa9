"""[tool.looper.daemons], targets, and the mistakes that can be made in them."""

import pytest

from looper import ConfigError
from looper.hosting.config.settings import all_settings, settings_for
from tests.hosting.conftest import DAEMONS

T = "app:Ticker"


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
        ("env = { 'MODE ' = 'a' }", "env can't hold 'MODE '"),
        ("log_file = '$HOME/a.log'", "has a variable"),
        ("directory = '%APPDATA%/shop'", "has a variable"),
        ("log_file = '~no-such-user/a.log'", "no known user"),
        ("log_file = 'logs/'", "must name a file"),
        ("log_file = '-'", "must name a file"),
        ("pid_file = 'a.pid '", "ends with a space"),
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
        all_settings({"directory": str(project.path)})


def test_a_path_that_the_locale_cannot_spell_is_named(project):
    project.write("pyproject.toml", DAEMONS.replace("tuned.log", "tünéd.log"))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "needs a UTF-8 locale" in project("start", "tuned", env=ascii_only, status=1)


@pytest.mark.parametrize("name", ["a\N{NO-BREAK SPACE}b", "👩\N{ZERO WIDTH JOINER}🔬", "50% or 5$"])
def test_a_path_may_hold_what_a_files_name_may(project, name):
    project.write("pyproject.toml", DAEMONS.replace("tuned.log", name))
    assert settings_for("tuned", {"directory": str(project.path)}).log_file.name == name


def test_a_file_saved_on_windows_is_read(project):
    (project.path / "pyproject.toml").write_text(DAEMONS, encoding="utf-8-sig", newline="\r\n")
    assert settings_for("tuned", {"directory": str(project.path)}).env == {"FLAVOUR": "mint"}
