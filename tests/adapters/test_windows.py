"""Collected on Windows only. The service tests need an administrator's prompt."""

import json
import re
import site
import sqlite3
import subprocess
import venv
from contextlib import closing

import pytest
import win32service
import win32serviceutil

from tests.support import ROOT, eventually

pytestmark = pytest.mark.timeout(900)
PATIENCE = 120


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A virtual environment's, the only one that a service could import Looper from."""
    home = tmp_path_factory.mktemp("env") / "with space"
    venv.create(home)
    lines = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    (home / "Lib/site-packages/outer.pth").write_text("\n".join([str(ROOT), *lines]))
    return home / "Scripts/python.exe"


@pytest.fixture
def looper(python, spawn, copy, tmp_path):
    """Run the `looper` command in the example's directory, and return its output."""
    copy("examples/windows_service")
    services = set()

    def run(*words, status=0):
        env = {"LOOPER_STATE_DIR": str(tmp_path / "state"), "PYTHONUTF8": "1"}
        output = spawn([python, "-m", "looper", *words], env=env).ends(status, PATIENCE)
        services.update(re.findall(r"installed as (looper-\S+)", output))
        return output

    run.services = services
    yield run
    for service in services:
        for undo in (win32serviceutil.StopService, win32serviceutil.RemoveService):
            try:
                undo(service)
            except win32service.error:
                continue


def state(service):
    return win32serviceutil.QueryServiceStatus(service)[1]


def test_a_service_goes_through_its_whole_life(looper, python, spawn, tmp_path):
    def queue(body):
        with closing(sqlite3.connect(tmp_path / "reports.db", timeout=30)) as database, database:
            key = database.execute("INSERT INTO reports (body) VALUES (?)", [body]).lastrowid
        return tmp_path / f"spool/{key}.txt"

    def logged(line, times=1):
        log = tmp_path / "spooler.log"
        return eventually(lambda: log.read_text("utf-8").count(f"{line}\n") == times, PATIENCE)

    assert "looper service install" in looper("start", "spooler", status=1)
    looper("service", "install", "spooler")
    [service] = looper.services
    assert "there is no SQLite file" in looper("start", "spooler", status=1)

    spawn([python, "spooler.py", "first"]).ends(timeout=PATIENCE)
    assert "started" in looper("start", "spooler")
    logged(f"Spooling to {tmp_path / 'spool'} with {python.parent.parent}", 2)
    eventually((tmp_path / "spool/1.txt").exists, PATIENCE)

    looper("pause", "spooler")
    logged("Paused")
    assert state(service) == win32service.SERVICE_PAUSED
    waiting = queue("held back")
    report = json.loads(looper("status", "spooler", "--json"))
    assert (report["state"], report["healthy"]) == ("paused", True)
    assert report["details"]["delivered"] == 1 and not waiting.exists()
    looper("resume", "spooler")
    logged("Resumed")
    eventually(waiting.exists, PATIENCE)

    # As the Services console does it.
    win32serviceutil.ControlService(service, win32service.SERVICE_CONTROL_PAUSE)
    logged("Paused", 2)
    win32serviceutil.StopService(service)
    eventually(lambda: state(service) == win32service.SERVICE_STOPPED, PATIENCE)
    logged("Stopped", 2)
    win32serviceutil.StartService(service)
    eventually(queue("after a restart").exists, PATIENCE)

    assert "stopped" in looper("stop", "spooler")
    logged("Stopped", 3)
    looper("status", "spooler", status=3)
    with closing(sqlite3.connect(tmp_path / "reports.db")) as database:
        assert database.execute("SELECT count(delivered_at) FROM reports").fetchone() == (3,)
    assert "uninstalled" in looper("service", "uninstall", "spooler")
    assert "not installed" in looper("status", "spooler", status=3)


def test_a_stop_waits_for_the_call_in_hand_unless_forced(looper, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time, looper\n"
        "class Stuck(looper.Looper):\n"
        "    def run(self): self.loopme(lambda: time.sleep(900))\n"
    )
    looper("service", "install", "stuck:Stuck")
    looper("service", "install", "stuck:Stuck", "--log-format", "json", "--log-file", "stuck.log")
    assert "looper service install" in looper("start", "stuck:Stuck", "--log-level=info", status=1)
    looper("start", "stuck:Stuck")
    assert "is still finishing" in looper("stop", "stuck:Stuck", "--timeout=1", status=1)
    assert "killing" in looper("stop", "stuck:Stuck", "--timeout=0", "--force")
    looper("status", "stuck:Stuck", status=3)
    events = [
        json.loads(line)["event"] for line in (tmp_path / "stuck.log").read_text().splitlines()
    ]
    assert events == ["loop.started", "loop.stopping"]


PRESS = """
    import ctypes, runpy, signal, sys, threading, time
    import win32api
    from looper import Looper, next_for_delivery

    win32api.SetConsoleCtrlHandler(None, False)  # a parent may have left Ctrl-C ignored
    key = int(sys.argv[1])
    spooler = runpy.run_path("spooler.py", run_name="__main__")

    def press():
        if key == 1 and hasattr(ctypes.windll.ntdll, "wine_get_version"):
            signal.raise_signal(signal.SIGBREAK)  # Wine's console has no Ctrl-Break
        else:
            win32api.GenerateConsoleCtrlEvent(key, 0)

    class Loop(Looper):
        def work(self):
            for claim in next_for_delivery("sqlite:///reports.db", "reports"):
                with claim as row:
                    print("helper got", row.id)
            threading.Timer(0.2, press).start()

    loop = Loop()
    loop.loopme(loop.work, sleep=900)
    runpy.run_path("spooler.py", run_name="__main__")

    class Worker(spooler["Spooler"]):
        def deliver(self, row):
            press()
            while self.running:
                time.sleep(0.01)
            print(f"worker finished {row.id}")

    Worker().run()
    print("pending", len(next_for_delivery(Worker.db, Worker.table)))
"""


@pytest.mark.parametrize("key", [0, 1], ids=["Ctrl-C", "Ctrl-Break"])
def test_the_loop_and_the_worker_stop_on_the_consoles_keys(copy, spawn, key):
    copy("examples/windows_service")
    # On a console of its own, where the key reaches nothing else.
    process = spawn(PRESS, key, creationflags=subprocess.CREATE_NO_WINDOW)
    output = process.ends(timeout=PATIENCE)
    assert all(words in output for words in ("helper got 1", "worker finished 2", "pending 0"))
