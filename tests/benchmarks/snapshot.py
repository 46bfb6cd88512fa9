"""A steady load while a snapshot is held: python -m tests.benchmarks.snapshot [SECONDS]

The database can remove no dead row meanwhile, so each scan from the top is slower than the last.
Twice a second a late row comes too: one whose time is from a second to an hour ago.
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta

from sqlalchemy import insert

from looper import Outbox, Worker
from tests.benchmarks.harness import BODY, databases, fill
from tests.support import mailings

RATE, TICK, MINUTE = 2000, 0.05, 60
OUTBOX = Outbox("mailings", timezone="UTC")


def work(url, stop):
    """Returns when each row was inserted, whether it was late, and how long it waited."""
    waits = []

    def deliver(row):
        inserted, late, _ = row.body.split()
        waits.append((float(inserted), late == "True", time.time() - float(inserted)))

    with Worker(url, OUTBOX, deliver=deliver).background():
        stop.wait()
    return waits


def produce(db, seconds):
    began, chance, count = time.monotonic(), random.Random(1), 0
    for tick in range(round(seconds / TICK)):
        time.sleep(max(began + tick * TICK - time.monotonic(), 0))
        now = datetime.now(UTC).replace(tzinfo=None)
        ages = [0] * round(RATE * TICK) + [3600 ** chance.random()] * (tick % 10 == 0)
        rows = [
            {"body": f"{time.time()} {age > 0} {BODY}", "scheduled_at": now - timedelta(0, age)}
            for age in ages
        ]
        with db.engine.begin() as connection:
            connection.execute(insert(mailings).values(rows))
        count += len(rows)
    print(f"{count:,} rows in {time.monotonic() - began:.0f} s")
    return count


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("seconds", type=float, nargs="?", default=600)
    parser.add_argument("--dead", type=int, default=0, help="drain this many rows first")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with databases() as new, new("postgresql") as db, db.create().engine.connect() as reader:
        reader.execution_options(isolation_level="REPEATABLE READ")
        reader.exec_driver_sql("SELECT 1")
        if args.dead:
            fill(db, args.dead)
            Worker(db.url, OUTBOX, deliver=lambda row: None).drain()
        with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
            stop = manager.Event()
            running = pool.submit(work, db.url, stop)
            time.sleep(5)
            count = produce(db, args.seconds)
            time.sleep(5)
            stop.set()
            waits = sorted(running.result())
    print(f"{count - len(waits)} undelivered; seconds of waiting, median and longest:")
    for minute, group in itertools.groupby(waits, lambda each: (each[0] - waits[0][0]) // MINUTE):
        part, figures = list(group), []
        for late, name in ((False, "on time"), (True, "late")):
            seconds = [wait for _, is_late, wait in part if is_late == late] or [0]
            figures.append(f"{name} {statistics.median(seconds):.2f}, {max(seconds):.2f}")
        print(f"  minute {minute + 1:.0f}:", "; ".join(figures))


if __name__ == "__main__":
    main()
