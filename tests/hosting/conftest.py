import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from looper.hosting.posix.pidfile import PidFile
from tests.hosting.family import Family
from tests.support import ROOT, eventually

LOOPER = [sys.executable, "-m", "looper"]

# Each call is noted in `events`, and lasts for as long as a file named `hold` exists.
TICKER = """
import os, pathlib, time
import looper

VERSION = "one"

def note(word):
    with open(os.environ.get("EVENTS", "events"), "a") as file:
        file.write(f"{word}\\n")

class Ticker(looper.Looper):
    def run(self):
        self.loopme(self.tick, sleep=0.02)

    def on_start(self):
        note(f"start {VERSION}")

    def on_stop(self):
        note(f"stop {VERSION}")

    def on_pause(self):
        note("pause")

    def tick(self):
        print("tick")
        if os.path.exists("hold"):
            note("held")
            while os.path.exists("hold"):
                time.sleep(0.01)
            note("finished")
"""

MAILER = """
import os, time
import looper

class Mailer(looper.Worker):
    db = {url!r}
    table = "mailings"
    concurrency = 2
    sleep = 0.05

    def deliver(self, row):
        print("sending", row.id)
        while row.body == "slow" and os.path.exists("hold"):
            time.sleep(0.01)
        if row.body == "bad":
            raise ValueError("no such mailbox")
        if row.body == "hopeless":
            raise looper.GiveUp("never")
"""

DAEMONS = """
[tool.looper.daemons]
plain = "app:Ticker"

[tool.looper.daemons.tuned]
target = "tuned.py:Ticker"
log-file = "logs/tuned.log"
pid_file = "run/tuned.pid"
env = { FLAVOUR = "mint" }
"""


class Project:
    """A directory in which to run the command, as a user would."""

    def __init__(self, path, state):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self.env = os.environ | {"PYTHONPATH": str(ROOT), "LOOPER_STATE_DIR": str(state)}
        self.env.pop("PYTHONUNBUFFERED", None)
        self.state = state

    def at(self, folder):
        return Project(self.path / folder, self.state)

    def write(self, name, *parts):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
        return self

    def read(self, name):
        file = self.path / name
        return file.read_text(encoding="utf-8") if file.exists() else ""

    def hold(self):
        (self.path / "hold").touch()

    def release(self):
        (self.path / "hold").unlink()

    def events(self):
        return self.read("events").splitlines()

    def call(self, *words, status=0, command=LOOPER, env=None):
        """Run to the end. Reading both pipes also shows that no daemon has kept one."""
        done = subprocess.run(
            [*command, *map(str, words)],
            cwd=self.path,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    def __call__(self, *words, **options):
        done = self.call(*words, **options)
        return done.stdout + done.stderr

    def json(self, *words, **options):
        return json.loads(self.call(*words, "--json", **options).stdout)

    def status(self, target="app:Ticker", *words):
        return self.json("status", target, *words, status=None)

    def log(self, target="app:Ticker"):
        return self.status(target)["log_file"]

    def says(self, file, words):
        return eventually(lambda: words in (text := self.read(file)) and text)


def kill_daemons(folder):
    for lock in folder.rglob("*.lock"):
        if pid := PidFile(lock.with_suffix("")).holder():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def project(tmp_path):
    yield Project(tmp_path, tmp_path / "state").write("app.py", TICKER)
    kill_daemons(tmp_path)


@pytest.fixture
def named(project):
    project.write("tuned.py", TICKER, "VERSION = os.environ['FLAVOUR']")
    return project.write("pyproject.toml", DAEMONS)


@pytest.fixture
def mailer(project, db):
    """The project, with a Worker at `mail:Mailer`."""
    url = db.engine.url.render_as_string(hide_password=False)
    return project.write("mail.py", MAILER.format(url=url))


@pytest.fixture
def launch(project, spawn):
    """Start the command without waiting for it."""
    return lambda *words, env=None, **more: spawn(
        LOOPER, *words, env=project.env | {"PYTHONUNBUFFERED": ""} | (env or {}), **more
    )


@pytest.fixture
def family(project, db):
    return Family(project, db).write()
