"""A daemon is a new interpreter, however it is started."""

import os
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.hosting.conftest import TICKER
from tests.support import eventually

SCRIPT = {"command": [sys.executable, "script.py"]}
MAIN = "looper.main(Ticker)"
WAL = """
import sqlalchemy as sa
from sqlalchemy.orm import Session

session = Session(sa.create_engine("sqlite:///app.db"))
session.execute(sa.text("SELECT count(*) FROM notes")).all()

def tick(self):
    if os.path.exists("write"):
        session.execute(sa.text("INSERT INTO notes VALUES ('daemon')"))
        session.commit()
        os.remove("write")

Ticker.tick = tick
"""


@pytest.mark.parametrize("verb", ["start", "restart"])
def test_a_script_with_an_open_sqlite_connection_loses_no_write(project, verb):
    def execute(statement):
        with closing(sqlite3.connect(project.path / "app.db")) as connection, connection:
            return connection.execute(statement).fetchall()

    execute("PRAGMA journal_mode = WAL")
    execute("CREATE TABLE notes (writer TEXT)")
    project.write("script.py", TICKER, WAL, MAIN)(verb, **SCRIPT)
    for _ in range(3):
        execute("INSERT INTO notes VALUES ('application')")
        project.write("write", "")
        eventually(lambda: not (project.path / "write").exists())
    project("stop", **SCRIPT)
    assert execute("PRAGMA integrity_check") == [("ok",)]
    assert execute("SELECT writer FROM notes") == [("application",), ("daemon",)] * 3


def test_a_scripts_connection_and_threads_are_the_daemons_own(project, empty):
    code = f"""
    import sqlalchemy, threading
    connection = sqlalchemy.create_engine({empty.url!r}).connect()
    opened_by = os.getpid()
    (thread := threading.Thread(target=time.sleep, args=[600], daemon=True)).start()

    def tick(self):
        answer = connection.exec_driver_sql("SELECT 42").scalar()
        note(f"{{answer}} {{opened_by == os.getpid()}} {{thread.is_alive()}}")

    Ticker.tick = tick
    """
    project.write("script.py", TICKER, code, MAIN)("start", **SCRIPT)
    project.says("events", "42 True True")


@pytest.mark.parametrize("how", [["jobs/daemon.py"], ["-m", "jobs.daemon"]], ids=["file", "module"])
def test_the_daemon_has_the_scripts_arguments_flags_and_first_directory(project, how):
    code = """
    import sys
    os.chdir("jobs")
    VERSION = f"{sys.argv.pop(1)} {sys.flags.optimize}"
    looper.main(lambda: Ticker(), sys.argv[1:])
    """
    project.write("jobs/daemon.py", TICKER, code)
    project("urgent", "start", command=[sys.executable, "-O", *how])
    assert project.at("jobs").events() == ["start urgent 1"]


def test_a_script_that_starts_two_daemons_gets_the_right_looper_in_each(project):
    code = """
    import contextlib
    first, second = Ticker(), Ticker()
    first.on_start = lambda: note("first")
    second.on_start = lambda: note("second")
    with contextlib.suppress(SystemExit):
        looper.main(first, ["restart"])
    looper.main(second, ["restart"])
    """
    project.write("script.py", TICKER, code)(**SCRIPT)
    assert project.events() == ["first", "second"]
    project("status", "script:first", "script:second")


def test_a_command_that_the_script_runs_on_its_way_is_not_taken_for_the_daemon(project):
    code = """
    import subprocess, sys
    VERSION = subprocess.run([sys.executable, "-m", "looper", "status", "app:Ticker"]).returncode
    """
    project.write("script.py", TICKER, code, MAIN)("start", **SCRIPT)
    assert project.events() == ["start 3"]


def test_a_script_that_fails_only_as_a_daemon_says_why(project):
    project.write("script.py", TICKER, "open('once', 'x')", MAIN)
    assert "FileExistsError" in project("start", status=1, **SCRIPT)


def test_a_script_that_hangs_only_as_a_daemon_is_ended(project):
    code = """
    import fcntl
    fcntl.flock(held := open("held", "w"), fcntl.LOCK_EX)
    """
    project.write("script.py", TICKER, code, MAIN)
    assert "did not reach" in project("start", "--start-timeout", 1, status=1, **SCRIPT)
    project("status", status=3, **SCRIPT)  # which would wait for a daemon that had the lock
    assert project.events() == []


def test_a_script_that_cannot_be_run_again_is_refused(project, spawn):
    project.write("typed", TICKER, "looper.main(Ticker, ['start'])")
    with open(project.path / "typed") as typed:
        assert "looper start module:Class" in spawn([sys.executable], stdin=typed).ends(1)


def test_a_script_with_over_1024_open_files_starts(project):
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
    files = [open(os.devnull) for _ in range(1100)]
    """
    project.write("script.py", TICKER, code, MAIN)("start", **SCRIPT)
    assert "running" in project("status", "--check", **SCRIPT)


def test_the_daemon_keeps_none_of_the_callers_files(project, spawn):
    reader, writer = os.pipe()
    command = [sys.executable, "-m", "looper", "start", "app:Ticker"]
    with open(reader, "rb", buffering=0) as pipe:
        with open(writer, "wb"):
            spawn(command, pass_fds=[writer]).ends()
        os.set_blocking(reader, False)
        assert pipe.read() == b""  # None while a writer is left
