"""A hosted looper among forks, gevent, odd locales and deleted directories."""

import sys

import pytest

from tests.hosting.conftest import LOOPER, TICKER
from tests.servers import free_port
from tests.support import eventually

T = "app:Ticker"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
FORKS = """
import multiprocessing, signal, sys

def child():
    files = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
    note([file for file in files if "socket:" in file or ".pid" in file])
    note(repr(signal.getsignal(signal.SIGTERM)))
    while os.path.exists("hold"):
        time.sleep(0.01)

def on_start(self):
    if os.path.exists("hold") and not os.path.exists("events"):
        multiprocessing.get_context("fork").Process(target=child).start()

Ticker.on_start = on_start
Ticker.tick = lambda self: None
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forked_child_keeps_no_socket_lock_or_handler(project):
    port = free_port()
    project.write("app.py", TICKER, FORKS).hold()
    try:
        project("start", T, "--health-port", port)
        eventually(lambda: len(project.events()) == 2)
        project("restart", T, "--force", "--timeout", 0)  # the child lives on
        assert project.events()[:2] == ["[]", "<Handlers.SIG_DFL: 0>"]
    finally:
        project.release()


def test_a_forked_child_exits_in_its_own_way_and_repeats_no_output(project):
    code = """
    import sys
    def tick(self):
        print("half a", end="")
        if os.fork() == 0:
            sys.exit(7)
        print(" line, and", os.waitstatus_to_exitcode(os.wait()[1]))
        self.stop()
    Ticker.tick = tick
    """
    done = project.write("app.py", TICKER, code).call("run", T, "--health-port", free_port())
    assert done.stdout == "half a line, and 7\n" and "Traceback" not in done.stderr


@pytest.mark.parametrize("script", [False, True], ids=["looper", "script"])
def test_gevent_may_patch_at_import_and_its_greenlets_run_while_the_loop_sleeps(project, script):
    patch = "from gevent import monkey; monkey.patch_all()"
    code = """
    import gevent

    class Patched(Ticker):
        def run(self):
            gevent.spawn(lambda: [gevent.sleep(0.001) for _ in range(500)] and note("greenlet"))
            self.loopme(self.tick, sleep=600)

    if __name__ == "__main__":
        looper.main(Patched)
    """
    project.write("app.py", patch, TICKER, code)
    how = {"command": [sys.executable, "app.py"]} if script else {}
    target = [] if script else ["app:Patched"]
    project("start", *target, "--health-port", free_port(), **how)
    project.says("events", "greenlet")
    project("pause", *target, **how)
    project.says("events", "pause")
    project("status", "--check", *target, **how)
    project("stop", *target, **how)
    assert project.events()[-1] == "stop one"
    assert "Traceback" not in project.read(project.log("app:Patched"))


def from_a_deleted_directory(*command):
    return {"command": ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "-", *command]}


def test_commands_work_from_a_deleted_directory_if_they_do_not_need_it(project):
    events = {"EVENTS": str(project.path / "events")}
    project.write("app.py", TICKER, "if __name__ == '__main__': looper.main(Ticker)")
    where = ["--pid-file", project.path / ("deep" * 30) / "t.pid"]
    script = from_a_deleted_directory(sys.executable, project.path / "app.py")
    looper = from_a_deleted_directory(*LOOPER)
    project("start", *where, env=events, **script)
    project("restart", T, *where, "--directory", project.path, **looper)
    project("status", "--check", *where, **script)
    assert "stopped" in project("stop", *where, **script)
    assert project.events() == ["start one", "stop one"] * 2
    assert "cd to another" in project("status", T, status=4, **looper)


def test_the_streams_have_what_real_ones_have(project):
    code = """
    import sys
    VERSION = [(each.name, each.mode, each.buffer.mode) for each in (sys.stdout, sys.stderr)]
    """
    project.write("app.py", TICKER, code)("start", T)
    assert project.events() == ["start [('<stdout>', 'w', 'wb'), ('<stderr>', 'w', 'wb')]"]


def test_an_accented_env_value_is_exported_in_an_ascii_locale(project):
    table = f"[tool.looper.daemons.t]\ntarget = {T!r}\nenv = {{ CITY = 'Zürich' }}"
    project.write("pyproject.toml", table)
    project.write("app.py", TICKER, "os.system('printenv CITY > city')")("start", "t", env=ASCII)
    assert project.read("city") == "Zürich\n"


@pytest.mark.parametrize(
    "code",
    [
        "raise ValueError(TEXT)",
        "raise looper.ConfigError(TEXT)",
        "import logging; logging.getLogger('app').error(TEXT)",
    ],
    ids=["error", "mistake", "message"],
)
def test_a_line_break_cannot_forge_a_line_of_the_log(project, code):
    work = f"""
    TEXT = "a\\nFORGED\\rFORGED"
    def tick(self):
        self.stop()
        {code}
    Ticker.tick = tick
    """
    project.write("app.py", TICKER, work)("run", T, "--log-file", "t.log", status=None)
    lines = project.read("t.log").splitlines()
    assert any("FORGED" in line for line in lines)
    assert not any(line.startswith("FORGED") for line in lines)
