"""How fast a backlog drains: python -m tests.benchmarks.drain [GROUP...]"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

from looper import Worker, next_for_delivery
from tests.benchmarks import peers
from tests.benchmarks.harness import fill, isolated, main, park, rest
from tests.support import LazyMailing, Mailing

ROWS = 200_000


def worker(url, rows, table="mailings", asynchronous=False, driver=None):
    handler = peers.Handler()
    url = create_async_engine(make_url(url).set(drivername=driver)) if driver else url

    async def deliver(row):
        handler(row)

    # Until the last row is recorded. A drain() would go on to prove that no other is due.
    done = threading.Event()

    def count(row):
        handler(row)
        if handler.calls == rows:
            done.set()

    if asynchronous:
        Worker(url, table, deliver=deliver).drain()
    else:
        with Worker(url, table, deliver=count).background():
            done.wait()
    return handler.rate(rows)


def slow_worker(url, seconds, concurrency):
    starts = []

    def deliver(row):
        starts.append(time.time())
        time.sleep(seconds)

    Worker(url, "mailings", deliver=deliver, concurrency=concurrency).drain()
    return len(starts), starts[0], starts[-1] + seconds


def helper(url, rows, limit, table="mailings"):
    handler = peers.Handler()
    while claims := next_for_delivery(url, table, limit=limit):
        for claim in claims:
            with claim as row:
                handler(row)
    return handler.rate(rows)


def on_table(function, rows, *args, history=0, parked=0, equal=False, **options):
    def contender(db):
        db.create()
        if history:
            fill(db, history, delivered=True, year=2018)
        if parked:
            park(db, parked)
        fill(db, rows, equal=equal)
        rest(db)
        rate = isolated(function, db.url, rows, *args, **options)
        assert len(db.pending()) == parked
        return rate

    return contender


def peer(function, *args, **options):
    return lambda db: isolated(function, db.url, *args, **options)


def slow(rows, seconds, concurrency, processes=1):
    def contender(db):
        fill(db.create(), rows)
        rest(db)
        with ThreadPoolExecutor(processes) as pool:
            args = slow_worker, db.url, seconds, concurrency
            runs = [pool.submit(isolated, *args) for _ in range(processes)]
        counts, starts, ends = zip(*(run.result() for run in runs), strict=True)
        assert sum(counts) == rows and not db.pending()
        if processes > 1:
            print("  shares:", *counts)
        return rows / (max(ends) - min(starts))

    return contender


LOOPER = {"Looper": on_table(worker, ROWS)}
GROUPS = {
    "peers postgresql": (
        "postgresql",
        {
            "graphile-worker, local queue 500": peer(peers.graphile, ROWS, 500, 24),
            "graphile-worker, local queue 8,000": peer(peers.graphile, ROWS, 8000, 24),
            "pgqueuer, batch 1,000": peer(peers.pgqueuer, 50_000, 1000),
            **LOOPER,
            "Looper, async handler": on_table(worker, ROWS, asynchronous=True),
            "Looper, ORM rows": on_table(worker, ROWS, Mailing),
            "Looper, ORM rows that can lazy-load": on_table(worker, 50_000, LazyMailing),
        },
    ),
    "async postgresql": (
        "postgresql",
        {
            "pgqueuer, batch 1,000": peer(peers.pgqueuer, 50_000, 1000),
            "Looper, asyncpg": on_table(worker, ROWS, "mailings", True, "postgresql+asyncpg"),
            "Looper, psycopg": on_table(worker, ROWS, "mailings", True, "postgresql+psycopg_async"),
        },
    ),
    "peers sqlite": ("sqlite", {"huey": peer(peers.huey, 20_000), **LOOPER}),
    "peers mariadb": ("mariadb", {"hand-written loop": on_table(peers.by_hand, 3000), **LOOPER}),
}
for kind in ("postgresql", "sqlite", "mariadb"):
    GROUPS[f"helper {kind}"] = (
        kind,
        {
            "hand-written loop": on_table(peers.by_hand, 2000),
            "next_for_delivery, limit 1": on_table(helper, 2000, 1),
            "next_for_delivery, limit 20": on_table(helper, 4000, 20),
        },
    )
    GROUPS[f"threads {kind}"] = (
        kind,
        {
            "ideal": lambda db: 50 / 0.01,
            "10 ms handlers on 50 threads": slow(20_000, 0.01, 50),
        },
    )
    GROUPS[f"sharing {kind}"] = (
        kind,
        {
            "one worker, 100 ms handlers on 5 threads": slow(150, 0.1, 5),
            "four such workers": slow(1600, 0.1, 5, processes=4),
        },
    )
    GROUPS[f"shapes {kind}"] = (
        kind,
        {
            "plain": on_table(worker, ROWS),
            "2 million delivered rows": on_table(worker, ROWS, history=2_000_000),
            "a backlog of a million": on_table(worker, 1_000_000),
            "every scheduled_at equal": on_table(worker, ROWS, equal=True),
            "100,000 parked rows ahead": on_table(worker, ROWS, parked=100_000),
        },
    )

if __name__ == "__main__":
    main(GROUPS, "rows/s")
