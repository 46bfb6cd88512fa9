"""Many workers, and rows that all fail: python -m tests.benchmarks.strain [GROUP...]"""

import logging
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

from looper import Backoff, Outbox, Worker
from tests.benchmarks import peers
from tests.benchmarks.drain import on_table, worker
from tests.benchmarks.harness import fill, isolated, main, rest
from tests.support import LEDGER

ROWS = 100_000


def one_of_many(url, start):
    """Returns its calls, and the times of the first and the last."""
    times = []

    class Waiting(Worker):
        def on_start(self):
            start.wait()

        def deliver(self, row):
            times.append(time.time())

    Waiting(url, "mailings").drain()
    return len(times), times[:1] + times[-1:]


def workers(count, rows=4 * ROWS):
    def contender(db):
        Worker(db.create().url, "mailings", deliver=print).drain()  # makes the ledger
        fill(db, rows)
        rest(db)
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
            start = manager.Barrier(count)
            runs = [pool.submit(one_of_many, db.url, start) for _ in range(count)]
            calls, spans = zip(*(run.result() for run in runs), strict=True)
        assert sum(calls) == rows and not db.pending()
        times = [each for span in spans for each in span]
        return rows / (max(times) - min(times))

    return contender


def failing_worker(url, rows):
    handler, done = peers.Handler(), threading.Event()
    logging.basicConfig(filename="/dev/null")

    def send(row):
        raise ConnectionError(f"the provider refused mailing {row.id}")

    def deliver(row):
        handler(row)
        if handler.calls == rows:
            done.set()
        send(row)

    # No retry falls within the run, so that each row fails once.
    outbox = Outbox("mailings", backoff=Backoff(first=600))
    with Worker(url, outbox, deliver=deliver).background():
        done.wait()
    return handler.rate(rows)


def failing(db):
    fill(db.create(), ROWS)
    rest(db)
    rate = isolated(failing_worker, db.url, ROWS)
    waiting = f"SELECT count(*) FROM {LEDGER} WHERE token IS NULL AND error LIKE '%refused%'"
    assert db.column(waiting) == [ROWS]
    return rate


GROUPS = {}
for kind in ("postgresql", "sqlite", "mariadb"):
    GROUPS[f"failures {kind}"] = (
        kind,
        {"plain": on_table(worker, ROWS), "every row fails": failing},
    )
    GROUPS[f"workers {kind}"] = (kind, {f"{n} of them": workers(n) for n in (1, 2, 4, 16)})

if __name__ == "__main__":
    main(GROUPS, "rows/s")
