"""start, stop, restart, status, pause and resume, on real processes."""

import os
import pwd
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.hosting.conftest import TICKER, Project, kill_daemons
from tests.support import eventually

T = "app:Ticker"


def test_a_daemons_whole_life(project):
    assert "stopped" in project("status", T, status=3)
    assert "started" in project("start", T)
    assert project.events() == ["start one"]
    report = project.status()
    assert (report["state"], report["paused"], report["healthy"]) == ("running", False, True)
    assert report["uptime"] > 0 and report["memory"] > 1e6 and report["last_poll"] <= time.time()
    assert int(Path(report["pid_file"]).read_text()) == report["pid"]
    assert os.getsid(report["pid"]) != os.getsid(0)
    assert f"already running (pid {report['pid']}" in project("start", "./app.py:Ticker")

    project("pause", T)
    project.says("events", "pause")
    log = project.read(report["log_file"]).count("tick")
    assert project.status()["paused"]
    assert "paused" in project("status", T, "--check")
    assert project.read(report["log_file"]).count("tick") == log
    project("resume", T)
    eventually(lambda: project.read(report["log_file"]).count("tick") > log)

    project("stop", T)
    assert project.events()[-1] == "stop one"
    assert not Path(report["pid_file"]).exists()
    project("status", T, status=3)
    assert "not running" in project("stop", T)
    assert "not running" in project("pause", T, status=1)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import no_such_library", ['app.py", line', "No module named 'no_such_library'"]),
        ("def broken(:", ["SyntaxError", "app.py"]),
        ("Ticker.on_start = lambda self: 1 / 0", ['app.py", line', "ZeroDivisionError"]),
        ("raise SystemExit('set SMTP_HOST')", ["set SMTP_HOST"]),
        ("print('last words'); os._exit(9)", ["ended before its loop ran", "last words"]),
        ("Ticker.run = lambda self: None", ["ended before its loop ran"]),
        ("Ticker.tick = lambda self: self.wait('soon')", ["must be seconds"]),
    ],
)
def test_a_failed_start_says_why(project, code, expected):
    output = project.write("app.py", TICKER, code)("start", T, status=1)
    assert all(words in output for words in expected), output
    project("status", T, status=3)


def test_a_start_that_hangs_leaves_nothing_running(project):
    project.write("app.py", TICKER, "time.sleep(600)")
    assert "did not reach loopme" in project("start", T, "--start-timeout", 0.5, status=1)
    project("status", T, status=3)


@pytest.mark.only("sqlite")
def test_a_workers_mistake_fails_its_start_in_one_line(mailer, db):
    db.execute("ALTER TABLE mailings RENAME TO letters")
    [line] = mailer("start", "mail:Mailer", status=1).splitlines()
    assert "no table 'mailings'" in line


def test_ten_starts_at_once_leave_one_daemon_and_all_wait_for_it(project, launch):
    project.write("app.py", TICKER, "while os.path.exists('hold'): time.sleep(0.01)").hold()
    starts = [launch("start", T) for _ in range(10)]
    eventually(lambda: project.status()["state"] == "starting")
    assert [start.poll() for start in starts] == [None] * 10
    project.release()
    outputs = [start.ends() for start in starts]
    assert sum(": started" in output for output in outputs) == 1
    assert project.events() == ["start one"]


@pytest.mark.only("sqlite")
def test_stop_waits_for_the_row_in_hand_and_names_it(mailer, db, launch):
    db.add(id=42, body="slow")
    mailer.hold()
    mailer("start", "mail:Mailer")
    mailer.says(mailer.log("mail:Mailer"), "sending 42")
    stop = launch("stop", "mail:Mailer")
    stop.says("to finish row 42")
    assert stop.poll() is None
    mailer.release()
    stop.ends()
    assert db.delivered() == [42]


def hold_a_call(project):
    project("start", T)
    project.hold()
    project.says("events", "held")


def test_stopping_again_after_a_timeout_does_not_drop_the_work(project, launch):
    hold_a_call(project)
    # Longer than the second in which a second TERM counts as an echo.
    assert "--force" in project("stop", T, "--timeout", 1.2, status=1)
    stop = launch("stop", T)
    stop.says("waiting")
    project.release()
    stop.ends()
    assert project.events()[-2:] == ["finished", "stop one"]


def test_force_ends_a_daemon_that_will_not_stop(project):
    hold_a_call(project)
    assert "killing" in project("stop", T, "--force", "--timeout", 0.1)
    assert "finished" not in project.events()
    project("status", T, status=3)


def test_a_stale_pid_never_gets_a_stranger_signalled(project, spawn):
    project("start", T)
    report = project.status()
    os.kill(report["pid"], signal.SIGKILL)
    eventually(lambda: project.status()["state"] == "dead")
    stranger = spawn("import time; time.sleep(600)")
    for verb in ("stop", "restart"):
        Path(report["pid_file"]).write_text(f"{stranger.pid}\n")
        project("status", T, status=1)
        project(verb, T, "--force", "--timeout", 0)
    Path(report["pid_file"]).write_text(f"{stranger.pid}\n")
    assert "stopped" in project("stop", T)
    assert stranger.poll() is None


def test_a_deleted_pid_file_does_not_lose_the_daemon(project):
    project("start", T, "--pid-file", "t.pid")
    (project.path / "t.pid").unlink()
    assert "already running" in project("start", T, "--pid-file", "t.pid")


def test_a_handlers_forked_child_does_not_pass_for_the_daemon(project):
    code = (
        "if os.fork() == 0:\n    while os.path.exists('linger'): time.sleep(0.05)\n    os._exit(0)"
    )
    project.write("app.py", TICKER, code).write("linger", "")("start", T)
    try:
        project("stop", T, "--timeout", 20)
        project("status", T, status=3)
    finally:
        (project.path / "linger").unlink()


def test_restart_never_overlaps_loads_new_code_and_keeps_options(project, launch):
    project("start", T, "--log-file", "own.log")
    project.hold()
    project.says("events", "held")
    project.write("app.py", TICKER, "VERSION = 'second'")
    restart = launch("restart", T)
    restart.says("waiting")
    project.release()
    restart.ends()
    assert project.events() == ["start one", "held", "finished", "stop one", "start second"]
    assert project.log() == str(project.path / "own.log")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("releases/20270101", "releases/20270102", False),
        ("releases/a/server", "releases/b/server", False),
        ("shop-1.4.0", "shop-1.5.0", True),
        ("blue", "green", False),
    ],
)
def test_restart_finds_the_old_daemon_from_a_new_release(project, old, new, named):
    events = {"EVENTS": str(project.path / "events")}
    for folder in (old, new):
        release = project.at(folder).write("app.py", TICKER, f"VERSION = {folder!r}")
        if named:
            release.write("pyproject.toml", "[project]\nname = 'shop'")
        if "/" not in folder:
            (project.path / "current").unlink(missing_ok=True)
            (project.path / "current").symlink_to(folder)
        release("restart", T, env=events)
    assert project.events() == [f"start {old}", f"stop {old}", f"start {new}"]


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("app1", "app2", None),
        ("v1", "v2", ("a", "b")),
        ("shop", "shop-staging", ("shop", "shop")),
        ("shop-2027-prod", "shop-2027-staging", ("shop", "shop")),
    ],
)
def test_two_projects_with_one_class_name_do_not_collide(project, first, second, names):
    one, other = (project.at(folder).write("app.py", TICKER) for folder in (first, second))
    for each, name in zip((one, other), names or (), strict=False):
        each.write("pyproject.toml", f"[project]\nname = {name!r}")
    one("start", T)
    assert "not running" in other("restart", T)
    assert one.status()["pid"] not in (None, other.status()["pid"])


def test_start_tells_of_the_same_daemon_in_another_copy_of_the_project(project):
    old, new = (project.at(folder).write("app.py", TICKER) for folder in ("shop-1.4", "shop-1.5"))
    for each in (old, new):
        each.write("pyproject.toml", "[project]\nname = 'shop'")
    assert "another copy" not in old("start", T)
    pid_file = old.status()["pid_file"]
    assert f"another copy of this project (pid file {pid_file})" in new("restart", T)
    assert "stopped" in new("stop", T, "--pid-file", pid_file)
    old("status", T, status=3)


def test_pid_file_log_file_umask_and_directory(project):
    project.at("work").write("app.py", TICKER)
    pid = Path("deep" * 30, "t.pid")  # too long for a socket's address
    where = ["--directory", "work", "--pid-file", pid]
    project("start", T, *where, "--log-file", "logs/t.log", "--umask", "077")
    assert int(project.read(pid)) == project.status(T, *where)["pid"]
    assert (project.path / "work/events").stat().st_mode & 0o777 == 0o600
    project.says("logs/t.log", "tick")
    assert "stopped" in project("stop", T, *where)


def test_the_umask_is_the_callers_by_default(project):
    project("start", T, command=["sh", "-c", 'umask 027; "$0" -m looper "$@"', sys.executable])
    assert (project.path / "events").stat().st_mode & 0o777 == 0o640


def test_root_can_change_user_and_group_and_no_one_else_can(project):
    if os.geteuid() != 0:
        assert "only root" in project("start", T, "--user", "root", status=1)
        return
    project.path.chmod(0o700)
    assert "nobody can't read" in project("start", T, "--user", "nobody", status=1)
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        shared = Project(Path(folder), project.state)
        shared.write("app.py", TICKER, "VERSION = (os.getuid(), os.getgid(), os.getgroups())")
        try:
            shared("start", T, "--user", "nobody", "--group", "1", "--log-file", "t.log")
            shared("restart", T)  # which must not come back as root
            shared("stop", T)
            shared("status", T, status=3)
        finally:
            kill_daemons(project.state)
        assert shared.events() == [f"{w} ({nobody.pw_uid}, 1, [1])" for w in ("start", "stop")] * 2
        assert Path(folder, "t.log").stat().st_uid == nobody.pw_uid


def test_run_never_forks_and_takes_several_targets(project, launch):
    project.write("more.py", "import app\nother = app.Ticker()\ndef make(): return app.Ticker()")
    targets = [T, "more:other", "more.py:make"]
    run = launch("run", *targets)
    eventually(lambda: project.call("status", "--check", *targets, status=None).returncode == 0)
    project("pause", "more:other")
    reports = project.json("status", *targets)
    assert [(r["pid"], r["paused"]) for r in reports] == [(run.pid, n == 1) for n in range(3)]
    run.terminate()
    run.ends()
    assert project.events().count("stop one") == 3


def test_copies_may_run_in_the_foreground_unless_they_share_a_pid_file(project, launch):
    for run in [launch("run", T), launch("run", T), launch("run", T, "--pid-file", "t.pid")]:
        run.says("tick")
    assert "already running" in project("run", T, "--pid-file", "t.pid", status=1)


def test_run_needs_nowhere_to_write(project, launch):
    launch("run", T, env={"LOOPER_STATE_DIR": str(project.path / "app.py/state")}).says("tick")


SCRIPT = """
import logging, sqlalchemy
logging.basicConfig(filename="own.log", level="INFO")
engine = sqlalchemy.create_engine(os.environ["URL"])
engine.connect().close()

class Script(Ticker):
    def tick(self):
        with engine.connect() as connection:
            logging.info("answer %s", connection.exec_driver_sql("SELECT 42").scalar())

if __name__ == "__main__":
    looper.main(Script)
"""


def test_main_gives_a_script_the_verbs_and_keeps_its_set_up(project, empty):
    project.write("script.py", TICKER, SCRIPT)
    url = empty.engine.url.render_as_string(hide_password=False)
    script = {"command": [sys.executable, project.path / "script.py"], "env": {"URL": url}}
    project("start", **script)
    seen = project.read("own.log").count("answer 42")
    eventually(lambda: project.read("own.log").count("answer 42") > seen + 1)
    assert project.status("script:Script")["last_error"] is None
    assert "stopped" in project.at("elsewhere")("stop", **script)


@pytest.mark.parametrize("target", ["Ticker", "Ticker()", "lambda: Ticker()"])
def test_main_runs_in_the_foreground_with_no_verb(project, spawn, target):
    process = spawn(f"{TICKER}\nlooper.main({target})", env=project.env)
    process.says("tick")
    process.terminate()
    assert "loop.stopped" in process.ends()


def test_two_scripts_with_instances_of_one_class_do_not_collide(project):
    for name in ("a.py", "b.py"):
        project.write(name, "import looper, app\nlooper.main(app.Ticker())")
        assert ": started" in project("start", command=[sys.executable, name])


def test_restart_finds_a_pid_file_that_is_inside_the_old_release(project):
    events = {"EVENTS": str(project.path / "events")}
    for number in (1, 2):
        release = project.at(f"releases/{number}").write("app.py", TICKER, f"VERSION = {number}")
        release.write("pyproject.toml", f"[tool.looper.daemons.t]\ntarget={T!r}\npid_file='t.pid'")
        release("restart", "t", env=events)
    assert project.events() == ["start 1", "stop 1", "start 2"]
    assert int(release.read("t.pid")) == release.status("t")["pid"]


def test_stop_names_a_thread_that_keeps_the_process_alive(project):
    code = "import threading; threading.Thread(target=time.sleep, args=[600], name='pump').start()"
    project.write("app.py", TICKER, code)("start", T)
    assert "threads (pump)" in project("stop", T, "--timeout", 2, "--force")


def test_a_failed_restart_shows_the_error_plainly_and_the_options_to_give_again(project):
    project("start", "app:Ticker", "--umask", "027", "--log-file", "my log")
    project.write("app.py", "import missing_library")
    output = project("restart", "app:Ticker", status=1)
    assert "import missing_library" in output and "importlib" not in output
    project.write("app.py", "import looper", "class Ticker(looper.Looper): ...")  # it has no run()
    output = project("restart", "app:Ticker", status=1)
    assert output.endswith(f"add: --log-file '{project.path}/my log' --umask 027\n")
