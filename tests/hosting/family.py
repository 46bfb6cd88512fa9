"""A worker for the tests of `--processes`. Each row's body says what its handler does."""

import os
from pathlib import Path
from typing import NamedTuple

from tests.support import eventually

W = "jobs:Jobs"

JOBS = """
import asyncio, ctypes, os, socket, subprocess, sys, time
import looper

leaked = []

def note(*words):
    with open("events", "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def begin(row):
    note("start", row.id, os.getpid(), looper.current_claim().attempt)

def stuck_asleep():
    time.sleep(1000)

def stuck_in_socket():
    ours, theirs = socket.socketpair()
    ours.recv(1)

def stuck_with_gil():
    ctypes.PyDLL(None).sleep(1000)

def stuck_spinning():
    sum(range(10**15))

def act(row):
    if row.body.startswith("stuck"):
        child = subprocess.Popen(["sleep", "1000"])
        note("spawned", row.id, child.pid, 0)
        while os.path.exists("not yet"):
            time.sleep(0.01)
        globals()[row.body]()
    while row.body == "slow" and os.path.exists("hold"):
        time.sleep(0.01)
    if row.body == "brief":
        time.sleep(0.01)
    if row.body == "leak":
        leaked.append(b"x" * 20_000_000)
    if row.body == "segfault" and looper.current_claim().attempt == 1:
        ctypes.string_at(0)

class Jobs(looper.Worker):
    db = {url!r}
    table = looper.Outbox("mailings", **({{"lease": 600}} | {outbox}))
    concurrency = 4
    sleep = 0.05

    def deliver(self, row):
        begin(row)
        act(row)
        note("end", row.id, os.getpid(), looper.current_claim().attempt)

    def on_failure(self, row, error, parked):
        note("parked" if parked else "failed", row.id, os.getpid(), type(error).__name__)
"""


class Event(NamedTuple):
    key: int
    pid: int
    detail: str


class Family:
    def __init__(self, project, db):
        self.project, self.db = project, db

    def write(self, *more, outbox="{}"):
        url = self.db.engine.url.render_as_string(hide_password=False)
        self.project.write("jobs.py", JOBS.format(url=url, outbox=outbox), *more)
        return self

    def start(self, *words, processes=2):
        return self.project("start", W, "--processes", processes, *words)

    def add(self, *bodies):
        for body in bodies:
            self.db.add(body=body)

    def status(self):
        return self.project.status(W)

    def pids(self):
        return [each["pid"] for each in self.status()["processes"]]

    def log(self):
        return Path(self.project.log(W)).read_text()

    def events(self, kind, key=None):
        lines = [line.split() for line in self.project.events()]
        events = [Event(int(k), int(pid), detail) for w, k, pid, detail in lines if w == kind]
        return [each for each in events if key in (None, each.key)]

    def wait_for(self, kind, count=1, key=None):
        return eventually(lambda: len(found := self.events(kind, key)) >= count and found, 60)


def is_alive(pid):
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False
