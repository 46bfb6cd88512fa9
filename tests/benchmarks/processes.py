"""Several processes, hard timeouts and recovery: python -m tests.benchmarks.processes [GROUP...]"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from looper import Outbox, Worker
from tests.benchmarks import peers
from tests.benchmarks.harness import fill, main, rest
from tests.support import ROOT, eventually

MODULE = "tests.benchmarks.processes"


def note(*_):
    with open(os.environ["RECORD"], "a") as record:
        record.write(f"{os.getpid()} {time.time()}\n")


def compute(row):
    sum(range(150_000))
    note()


def note_the_ends(row):
    if row.id in (1, 200_000):
        note()


def sleep(row):
    note()
    time.sleep(1000)


def hold_the_gil(row):
    note()
    ctypes.PyDLL(None).sleep(1000)


def worker():
    """The target of the processes under test."""
    deliver, timeout = globals()[os.environ["HANDLER"]], float(os.environ["TIMEOUT"]) or None
    return Worker(
        os.environ["URL"], Outbox("mailings", timezone="UTC"), deliver=deliver, timeout=timeout
    )


def serve_pgqueuer():
    import asyncio

    from pgqueuer import QueueManager

    async def serve():
        _, queries = await peers.open_pgqueuer(os.environ["URL"])
        if not Path(os.environ["RECORD"]).exists():
            await queries.install()
            await queries.enqueue("task", b"", 0)
        manager = QueueManager(queries)

        @manager.entrypoint("task")
        async def task(job):
            note()
            await asyncio.sleep(1000)

        seconds = float(os.environ["TIMEOUT"])
        tuned = dict.fromkeys(["heartbeat_timeout", "dequeue_timeout"], timedelta(seconds=seconds))
        await manager.run(**tuned if seconds else {})

    asyncio.run(serve())


class Subject:
    def __init__(self, db, folder, handler, timeout):
        self.record, self.processes = Path(folder, "record"), []
        given = {"URL": db.url, "HANDLER": handler, "TIMEOUT": timeout, "RECORD": self.record}
        given["LOOPER_STATE_DIR"] = folder
        self.env = os.environ | {name: str(value) for name, value in given.items()}

    def start(self, *words):
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        process = subprocess.Popen([sys.executable, *words], cwd=ROOT, env=self.env, **quiet)
        self.processes.append(process)

    def notes(self, count):
        """The first so many, each as a pid and a time."""
        deadline = time.monotonic() + 120
        while (
            not self.record.exists() or len(lines := self.record.read_text().splitlines()) < count
        ):
            assert time.monotonic() < deadline
            time.sleep(0.2 if count > 2 else 0.01)
        return [(int(pid), float(at)) for pid, at in map(str.split, lines[:count])]


@contextlib.contextmanager
def subject(db, rows, handler, timeout=0):
    db.create()
    fill(db, rows)
    rest(db)
    with tempfile.TemporaryDirectory() as folder:
        made = Subject(db, folder, handler, timeout)
        try:
            yield made
        finally:
            for process in made.processes:
                process.kill()
                process.wait()


def looper(processes):
    return (
        "-m",
        "looper",
        "run",
        f"{MODULE}:worker",
        *(["--processes", str(processes)] if processes else []),
    )


def cpu_bound(processes, rows=3000):
    def contender(db):
        with subject(db, rows, "compute") as each:
            each.start(*looper(processes))
            times = [at for _, at in each.notes(rows)][rows // 3 :]  # once all have started
        return len(times) / (max(times) - min(times))

    return contender


def doing_nothing(processes, timeout=0):
    def contender(db):
        with subject(db, 200_000, "note_the_ends", timeout) as each:
            each.start(*looper(processes))
            (_, first), (_, last) = each.notes(2)
        return 200_000 / (last - first)

    return contender


def recovery(command, *, restart, timeout=0):
    """Seconds from `kill -9` until the row runs again. With `restart`, that follows at once."""

    def contender(db):
        with subject(db, 1, "sleep", timeout) as each:
            each.start(*command)
            ((pid, _),) = each.notes(1)
            time.sleep(2)
            killed_at = time.time()
            os.kill(pid, signal.SIGKILL)
            if restart:
                each.start(*command)
            return each.notes(2)[1][1] - killed_at

    return contender


def killing(handler, timeout=2):
    """Seconds from the timeout until the process is gone."""

    def contender(db):
        with subject(db, 1, handler, timeout) as each:
            each.start(*looper(1))
            ((pid, started),) = each.notes(1)
            eventually(lambda: not Path(f"/proc/{pid}").exists())
            return time.time() - started - timeout

    return contender


PGQUEUER = "-c", f"import {MODULE} as m; m.serve_pgqueuer()"
GROUPS = {
    f"rows a second, CPU-bound, {kind}": (
        kind,
        {"one plain process": cpu_bound(0), "--processes 2": cpu_bound(2)},
    )
    for kind in ("postgresql", "sqlite")
}
GROUPS["rows a second, doing nothing"] = (
    "postgresql",
    {
        "one plain process": doing_nothing(0),
        "--processes 1": doing_nothing(1),
        "--processes 1, with a timeout": doing_nothing(1, 30),
    },
)
GROUPS["seconds to kill"] = (
    "postgresql",
    {"asleep": killing("sleep"), "holding the GIL": killing("hold_the_gil")},
)
GROUPS["seconds to recover"] = (
    "postgresql",
    {
        "--processes 2": recovery(looper(2), restart=False),
        "--processes 1": recovery(looper(1), restart=False),
        "a plain worker, restarted": recovery(looper(0), restart=True),
        "pgqueuer, restarted": recovery(PGQUEUER, restart=True),
        "pgqueuer, with timeouts of 2 s": recovery(PGQUEUER, restart=True, timeout=2),
    },
)

if __name__ == "__main__":
    main(GROUPS, "as named")
