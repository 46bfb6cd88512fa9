import fcntl
import json
import os
import shutil
import signal
import subprocess
import termios

import pytest

from tests.hosting.conftest import TICKER
from tests.support import eventually

T = "app:Ticker"
NOISY = """
import logging, subprocess, sys, threading, structlog

class Noisy(Ticker):
    def tick(self):
        secret = "hunter" + "2"
        print("printed", "\\N{SNOWMAN}")
        print("complained", file=sys.stderr)
        logging.getLogger("app").info("logged %d", 7)
        try:
            1 / 0
        except ZeroDivisionError:
            structlog.get_logger().exception("structured", n=1)
        thread = threading.Thread(target=lambda: {}["in a thread"])
        thread.start()
        thread.join()
        self.stop()
        raise ValueError(f"no route to postgresql://me:{secret}@db/app")

    def run(self):
        super().run()
        raise RuntimeError("the crash")
"""


def test_the_log_has_prints_logging_and_crashes_and_no_secrets(project):
    project.write("app.py", TICKER, NOISY)
    output = project("run", "app:Noisy", "--log-file", "t.log", status=1, env={"LC_ALL": "C"})
    assert "RuntimeError: the crash" in output
    log = project.read("t.log")
    for words in ("printed ☃", "complained", "logged 7", "ZeroDivisionError", "in a thread"):
        assert words in log
    assert 'raise RuntimeError("the crash")' in log
    assert "hunter2" not in log and "\x1b" not in log


@pytest.mark.parametrize("own", ["", "logging.basicConfig(level='INFO')"])
def test_every_line_of_a_json_log_is_json(project, own):
    project.write("app.py", TICKER, NOISY, own)
    output = project("run", "app:Noisy", "--log-format", "json", status=1)
    events = {event["event"]: event for event in map(json.loads, output.splitlines())}
    assert all({"level", "timestamp"} <= event.keys() for event in events.values())
    assert events["stdout"]["text"] == "printed ☃"
    assert events["logged 7"]["logger"] == "app"
    assert "ValueError" in events["loop.failed"]["exception"]
    assert "the crash" in events["process.failed"]["exception"]
    assert "hunter2" not in output


def test_the_applications_own_logging_stands(project, launch):
    project.write(
        "app.py", TICKER, "import logging; logging.basicConfig(format='MINE %(message)s')"
    )
    launch("run", T).says("MINE loop.started")


def test_log_level(project):
    project.write("app.py", TICKER, NOISY)
    output = project("run", "app:Noisy", "--log-level", "error", status=1)
    assert "loop.failed" in output and "loop.started" not in output and "logged 7" not in output


def test_a_subprocess_and_a_fatal_signal_reach_the_log(project):
    project.write("app.py", TICKER, "os.system('echo from a child')")
    project("start", T, "--log-file", "t.log", "--stdout-file", "t.out")
    os.kill(project.status()["pid"], signal.SIGSEGV)
    assert "tick\n" not in project.says("t.log", "Segmentation fault").partition("Fatal")[0]
    assert project.read("t.out").startswith("from a child\ntick\n")


@pytest.mark.parametrize("how", ["create", "nocreate", "copytruncate"])
def test_the_log_follows_logrotate(project, how):
    if not (program := shutil.which("logrotate", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("logrotate is not installed")
    project("start", T, "--log-file", "t.log")
    project.write("rotate.conf", f"{project.path}/t.log {{\nrotate 1\n{how}\n}}\n")
    (project.path / "rotate.conf").chmod(0o644)
    subprocess.run(
        [program, "-f", "-s", "rotate.state", "rotate.conf"], cwd=project.path, check=True
    )
    assert project.says("t.log", "tick").startswith("tick")
    old = project.read("t.log.1")
    project("stop", T)
    assert "loop.stopped" in project.read("t.log")
    assert "loop.started" in old == project.read("t.log.1")


def test_the_hup_of_a_postrotate_script_does_not_stop_a_daemon(project):
    code = """
    import signal
    def tick(self):
        signal.raise_signal(signal.SIGHUP)
        note(f"running {self.running}")
    Ticker.tick = tick
    """
    project.write("app.py", TICKER, code)("start", T)
    assert "running False" not in project.says("events", "running")


def test_a_run_stops_when_its_terminal_hangs_up(project, launch):
    master, terminal = os.openpty()
    name = os.ttyname(terminal)
    with open(master), open(terminal):
        run = launch("run", T, start_new_session=True, preexec_fn=lambda: take_terminal(name))
        run.says("tick")
    assert "loop.stopped" in run.ends()


def take_terminal(name):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    fcntl.ioctl(os.open(name, os.O_RDWR), termios.TIOCSCTTY, 0)


@pytest.mark.only("sqlite")
def test_a_full_disk_does_not_stop_deliveries(mailer, db):
    db.add(body="bad")
    db.add(20)
    mailer("start", "mail:Mailer", "--log-file", "/dev/full")
    eventually(lambda: len(db.delivered()) == 20)
    mailer("status", "mail:Mailer", "--check")


def test_threads_do_not_mix_their_lines(project):
    code = """
    import threading
    def tick(self):
        def chat(n):
            for _ in range(200):
                print(n, n, n)
        threads = [threading.Thread(target=chat, args=[n]) for n in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print("unfinished", end="")
        self.stop()
    Ticker.tick = tick
    import sys; sys.setswitchinterval(1e-6)
    """
    lines = project.write("app.py", TICKER, code).call("run", T).stdout.splitlines()
    assert sorted(lines) == [*sorted([f"{n} {n} {n}" for n in range(4)] * 200), "unfinished"]
