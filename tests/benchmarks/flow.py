"""Groups, limits and batches: python -m tests.benchmarks.flow [GROUP...]"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import create_engine, text

from looper import GiveUp, Limit, Outbox, Worker, next_for_delivery
from tests.benchmarks import peers
from tests.benchmarks.drain import helper, peer, worker
from tests.benchmarks.harness import isolated, main
from tests.benchmarks.shapes import FUTURE, KINDS, MILLION, build, ms_from_next_poll
from tests.internals import note_polls

ROWS = 100_000
IN_ORDER = {"group_by": "tenant", "in_order": True}


def drain(groups=1000, rows=ROWS, run=worker, *args, **options):
    def contender(db):
        outbox = Outbox("mailings", timezone="UTC", **options)
        build(db, rows, outbox, tenant=("INT NOT NULL", f"id % {groups}"))
        rate = isolated(run, db.url, rows, *args, outbox)
        assert not db.pending()
        return rate

    return contender


def batches(url, rows, outbox):
    handler = peers.Handler()
    send = lambda batch: list(map(handler, batch))  # noqa: E731
    Worker(url, outbox, deliver_batch=send, batch_size=50).drain()
    return handler.rate(rows)


def limited_worker(url, outbox, start, seconds):
    starts = []

    def deliver(row):
        starts.append(time.time())
        time.sleep(0.05)

    with Worker(url, outbox, deliver=deliver, concurrency=50).background():
        time.sleep(start + seconds - time.time())
    return sum(start <= at < start + seconds for at in starts)


def at_the_limit(db, seconds=5):
    outbox = Outbox("mailings", timezone="UTC", limit=Limit(running=100))
    build(db, 30_000, outbox)
    with ThreadPoolExecutor(4) as pool:
        args = limited_worker, db.url, outbox, time.time() + 4, seconds
        counts = [pool.submit(isolated, *args) for _ in range(4)]
    return sum(count.result() for count in counts) / seconds


def watch(url, outbox):
    """Returns the ms from the next poll for rows of new groups, and the idle share of a core."""
    started, delays, engine, polls = {}, [], create_engine(url), note_polls()
    insert = text("INSERT INTO mailings VALUES (:id, '', '2021-01-01 00:00:00.000000', NULL, :id)")
    with Worker(
        url, outbox, deliver=lambda row: started.update({row.id: time.monotonic()})
    ).background():
        time.sleep(4)
        cpu = time.process_time()
        time.sleep(10)
        idle = 10 * (time.process_time() - cpu)
        for key in range(3 * MILLION, 3 * MILLION + 9):
            delays.append(ms_from_next_poll(engine, insert, key, started, polls))
    return delays, idle


def park_the_first(url, outbox):
    next_for_delivery(url, outbox)[0].fail(GiveUp())


def beside(blocked=0, ahead=0, **options):
    def contender(db):
        outbox = Outbox("mailings", timezone="UTC", **options)
        tenant = ("INT NOT NULL", f"CASE WHEN id <= {ahead} THEN id ELSE 0 END")
        times = ("{time}", FUTURE.format(ahead))
        build(db, blocked + ahead, outbox, scheduled_at=times, tenant=tenant)
        if blocked:
            isolated(park_the_first, db.url, outbox)
        delays, idle = isolated(watch, db.url, outbox)
        print(f"  slowest: {max(delays):.0f} ms; idle worker: {idle:.2f}% of a core")
        return statistics.median(delays)

    return contender


GROUPS = {
    "peers, 1,000 groups": (
        "postgresql",
        {
            "graphile-worker, local queue 300": peer(peers.graphile, ROWS, 300, 24, 1000),
            "pg-boss, batch 400": peer(peers.pg_boss, 20_000, 400, 1, 1000),
            "DBOS": peer(peers.dbos, 3000, 1000),
            "Looper": drain(**IN_ORDER),
        },
    ),
    "peers, 10 groups": (
        "postgresql",
        {
            "pg-boss, batch 5": peer(peers.pg_boss, 2000, 5, 2, 10),
            "graphile-worker, no local queue": peer(peers.graphile, 3000, 0, 10, 10),
            "DBOS": peer(peers.dbos, 600, 10),
            "Looper": drain(10, **IN_ORDER),
        },
    ),
    "peers, one group": (
        "postgresql",
        {
            "graphile-worker, no local queue": peer(peers.graphile, 2000, 0, 1, 1),
            "pg-boss, one at a time": peer(peers.pg_boss, 1000, 1, 1, 1),
            "DBOS": peer(peers.dbos, 200, 1),
            "Looper": drain(1, **IN_ORDER),
        },
    ),
}
for kind in KINDS:
    GROUPS[f"options {kind}"] = (
        kind,
        {
            "plain": drain(),
            "in order, 1,000 groups": drain(**IN_ORDER),
            "in order, 10 groups": drain(10, **IN_ORDER),
            "in order, one group": drain(1, **IN_ORDER),
            "in order, a group for each row": drain(ROWS, **IN_ORDER),
            "fairness, 1,000 groups": drain(group_by="tenant"),
            "fairness, 10 groups": drain(10, group_by="tenant"),
            "running=100, not reached": drain(limit=Limit(running=100)),
            "a rate that is not reached": drain(limit=Limit(rate=MILLION)),
            "batches of 50": drain(1, 50_000, batches),
        },
    )
    GROUPS[f"helper {kind}"] = (
        kind,
        {
            "plain, limit 20": drain(100, 3000, helper, 20),
            "in order, limit 20": drain(100, 3000, helper, 20, **IN_ORDER),
            "in order, limit 1": drain(100, 1000, helper, 1, **IN_ORDER),
        },
    )
    GROUPS[f"limit {kind}"] = (
        kind,
        {"ideal": lambda db: 100 / 0.05, "running=100, 50 ms, four processes": at_the_limit},
    )
    GROUPS[f"waiting {kind}"] = (
        kind,
        {
            "no groups, a million rows ahead": beside(ahead=MILLION),
            "a million rows in a blocked group": beside(blocked=MILLION, **IN_ORDER),
            "a million groups ahead": beside(ahead=MILLION, **IN_ORDER),
            "both": beside(blocked=MILLION, ahead=MILLION, **IN_ORDER),
        },
    )

if __name__ == "__main__":
    main(GROUPS, "rows/s; for waiting, ms")
