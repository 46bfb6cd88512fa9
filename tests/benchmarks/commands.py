"""How long the `looper` command takes, from exec to exit.

python -m tests.benchmarks.commands control
python -m tests.benchmarks.commands sqlite|postgresql|mariadb
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from looper import next_for_delivery
from tests import servers
from tests.support import ROOT, Database

ROWS = 2_000_000
RUNS = 7
WORKER = """
import looper

class Mailer(looper.Worker):
    db = "sqlite:///app.db"
    table = "mailings"

    def deliver(self, row):
        pass
"""


def timed(home, *words):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "LOOPER_STATE_DIR": str(home)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "looper", *words]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=home, env=environment, check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - began, done.stdout


def show(name, seconds):
    print(f"{name:<44} {statistics.median(seconds) * 1000:5.0f} ms", flush=True)


def control(home):
    Database("sqlite", f"sqlite:///{home}/app.db").create()
    (home / "app.py").write_text(WORKER)
    seconds = {"--help": [], "start": [], "status": [], "stop": []}
    for _ in range(RUNS):
        for verb, times in seconds.items():
            times.append(timed(home, verb, "app:Mailer")[0])
    for verb, times in seconds.items():
        show(f"looper {verb}", times)


def fill(db, pending):
    """One row a second up to an hour ago. The last `pending` are due, and 1,000 of those failed."""
    series = db.pick(
        sqlite=f"(WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT {ROWS}) "
        "SELECT n FROM s)",
        postgresql=f"generate_series(1, {ROWS}) n",
        mariadb=f"(SELECT seq AS n FROM seq_1_to_{ROWS}) s",
    )
    ago = f"({ROWS + 3600} - n)"
    at = db.pick(
        sqlite=f"datetime('now', -{ago} || ' seconds') || '.000000'",
        postgresql=f"now() AT TIME ZONE 'UTC' - {ago} * interval '1 second'",
        mariadb=f"UTC_TIMESTAMP() - INTERVAL {ago} SECOND",
    )
    db.create().execute(
        f"INSERT INTO mailings SELECT n, 'a@example.com', 'hi', {at}, "
        f"CASE WHEN n <= {ROWS - pending} THEN {at} END FROM {series}"
    )
    if db.kind == "postgresql":
        with db.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
    for claim in next_for_delivery(db.engine, "mailings", limit=1000):
        with claim:
            claim.fail(ValueError("no"))


def table(home, kind, backlogs):
    server = None if kind == "sqlite" else servers.KINDS[kind](durable=True)
    try:
        for pending in backlogs:
            url = server.new_database() if server else f"sqlite:///{home}/{pending}.db"
            fill(Database(kind, url), pending)
            words = ["table", "status", "--json", "--db", url, "--table", "mailings"]
            runs = [timed(home, *words) for _ in range(RUNS)]
            counts = json.loads(runs[-1][1])
            assert counts["due"] + counts["retrying"] == pending, counts
            show(f"table status, {kind}, {pending:,} pending", [seconds for seconds, _ in runs])
    finally:
        if server:
            server.remove()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1] == "control":
            control(Path(folder))
        else:
            table(Path(folder), sys.argv[1], [*map(int, sys.argv[2:])] or [20_000, ROWS])
