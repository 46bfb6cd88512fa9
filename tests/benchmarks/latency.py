"""How soon a row starts, and is recorded: python -m tests.benchmarks.latency [GROUP...]"""

import asyncio
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC

from sqlalchemy import create_engine

from looper import Outbox, Worker
from looper.delivery.leases import Leases
from tests.benchmarks import peers
from tests.benchmarks.harness import fill, isolated, main, rest
from tests.internals import target_of
from tests.support import mailings, utc

KINDS = "postgresql", "sqlite", "mariadb"
ROWS, BACKLOG = 60, 200_000
HEAD_START = 1.5  # for the worker's process to start and fall idle


def gaps():
    time.sleep(HEAD_START)
    for _ in range(ROWS):
        time.sleep(random.uniform(0.03, 0.06))
        yield str(time.time())


def looper_consumer(url):
    delays, done = [], threading.Event()

    def deliver(row):
        since = float(row.body or row.scheduled_at.replace(tzinfo=UTC).timestamp())
        delays.append(time.time() - since)
        if len(delays) == ROWS:
            done.set()

    with Worker(url, "mailings", deliver=deliver).background():
        done.wait()
    return statistics.median(delays) * 1000


def looper_producer(url):
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        for now in gaps():
            connection.execute(mailings.insert(), {"body": now, "scheduled_at": utc()})


def pgqueuer_consumer(url):
    import uvloop
    from pgqueuer import QueueManager

    async def consume():
        _connection, queries = await peers.open_pgqueuer(url)
        await queries.install()
        manager, delays = QueueManager(queries), []

        @manager.entrypoint("task")
        async def task(job):
            delays.append(time.time() - float(job.payload))
            if len(delays) == ROWS:
                manager.shutdown.set()

        await manager.run()
        return statistics.median(delays) * 1000

    return uvloop.run(consume())


def pgqueuer_producer(url):
    async def produce():
        _connection, queries = await peers.open_pgqueuer(url)
        for now in gaps():
            await queries.enqueue("task", now.encode())

    asyncio.run(produce())


def pair(consumer, producer, db):
    with ThreadPoolExecutor() as pool:
        pool.submit(isolated, producer, db.url)
        return isolated(consumer, db.url)


def inserted(db):
    if ddl := target_of(Outbox("mailings"), db.create().engine).trigger_ddl():
        db.execute(ddl)
    return pair(looper_consumer, looper_producer, db)


def scheduled(db):
    db.create()
    for n in range(ROWS):
        db.add(at=utc(HEAD_START + 0.047 * n), body=None)
    return isolated(looper_consumer, db.url)


def recording_consumer(url):
    """In a full drain, the 90th percentile of the wait from a handler's end to its mark."""
    ended, waits, let_go = {}, [], Leases.settled

    def recorded(leases, lease, outcomes):
        now = time.perf_counter()
        waits.extend(now - ended.pop(key) for key in outcomes if key in ended)
        let_go(leases, lease, outcomes)

    def deliver(row):
        ended[row[0]] = time.perf_counter()

    Leases.settled = recorded
    assert Worker(url, "mailings", deliver=deliver).drain().delivered == len(waits) == BACKLOG
    return statistics.quantiles(waits, n=10)[-1] * 1000


def recording(db):
    fill(db.create(), BACKLOG)
    rest(db)
    return isolated(recording_consumer, db.url)


GROUPS = {
    "insert to handler, postgresql": (
        "postgresql",
        {
            "pgqueuer": lambda db: pair(pgqueuer_consumer, pgqueuer_producer, db),
            "Looper, with the notify trigger": inserted,
        },
    ),
    "insert to handler, sqlite": ("sqlite", {"Looper": inserted}),
    **{
        f"lateness of a row scheduled ahead, {kind}": (kind, {"Looper": scheduled})
        for kind in KINDS
    },
    **{f"handler to mark, {kind}": (kind, {"Looper": recording}) for kind in KINDS},
}

if __name__ == "__main__":
    main(GROUPS, "ms")
