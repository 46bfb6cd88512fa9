"""What a worker costs to keep, on Linux: python -m tests.benchmarks.footprint [GROUP...]"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks.harness import fill, main, park, rest
from tests.support import ROOT

SECONDS = 16  # a little over the longest gap between a worker's scans from the top
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
DRIVERS = {"postgresql": "psycopg", "mariadb": "pymysql", "sqlite": "sqlite3"}
WORKER = "import sys, looper; worker = looper.Worker(sys.argv[1], 'mailings', deliver=id)"
FAILING = """
import logging, sys, looper
logging.getLogger("looper").setLevel("CRITICAL")
def deliver(row):
    ballast = bytes(10_000) + b"x"
    raise ValueError(row.id)
outbox = looper.Outbox("mailings", backoff=looper.Backoff(first=3600))
looper.Worker(sys.argv[1], outbox, deliver=deliver).drain()
"""


def cpu_seconds(pid):
    """Of a process and its children, living or ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    total = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(FileNotFoundError):
            total += cpu_seconds(child)
    return total


def idle(parked):
    """Two contenders, for the worker and for the server, that share one measurement."""
    shares = []

    def measure(db):
        db.create()
        if parked:
            park(db, parked)
        rest(db)
        worker = subprocess.Popen(
            [sys.executable, "-c", f"{WORKER}; worker.run()", db.url], cwd=ROOT
        )
        try:
            time.sleep(4)
            pids = [worker.pid, *([db.server.process.pid] if db.server else [])]
            before = {pid: cpu_seconds(pid) for pid in pids}
            time.sleep(SECONDS)
            shares[:] = [(cpu_seconds(pid) - before[pid]) / SECONDS * 100 for pid in pids]
            return shares[0]
        finally:
            worker.terminate()
            worker.wait()

    return {"worker": measure, "database": lambda db: shares[1]}


def memory(program, rows=0, body=None):
    def contender(db):
        db.create()
        if body:
            if db.mysql:
                db.execute("ALTER TABLE mailings MODIFY body LONGTEXT")
            for _ in range(rows // 10):
                db.add(10, body="x" * body)
        elif rows:
            fill(db, rows)
        command = [sys.executable, "-c", f"{program}\n{PEAK}", db.url]
        return (
            int(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout) / 1024
        )

    return contender


GROUPS = {
    "memory (MB), the bare mixin": (
        "sqlite",
        {"Looper": memory("import looper; x = looper.Looper(); x.loopme(x.stop)")},
    )
}
for kind, driver in DRIVERS.items():
    dialect = "mysql" if kind == "mariadb" else kind
    drain = f"{WORKER}; worker.drain()"
    GROUPS[f"memory (MB), {kind}"] = (
        kind,
        {
            "importing the dependencies": memory(
                f"import sqlalchemy.dialects.{dialect}, structlog, {driver}"
            ),
            "10,000 rows": memory(drain, 10_000),
            "a million rows": memory(drain, 1_000_000),
            "500 rows of 1 MB": memory(drain, 500, 1_000_000),
        },
    )
    GROUPS[f"failures (MB), {kind}"] = (
        kind,
        {
            "10,000 failures": memory(FAILING, 10_000),
            "100,000 failures": memory(FAILING, 100_000),
        },
    )
    GROUPS[f"idle (% of a core), {kind}"] = (
        kind,
        {
            f"{side}, {parked:,} parked": contender
            for parked in (0, 100_000)
            for side, contender in idle(parked).items()
            if (kind, side) != ("sqlite", "database")
        },
    )

if __name__ == "__main__":
    main(GROUPS, "units as named")
