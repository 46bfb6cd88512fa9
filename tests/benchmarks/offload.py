"""Offloading singly, and draining: python -m tests.benchmarks.offload [GROUP...]"""

import contextlib
import functools
import itertools
import time

from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

import looper.asyncio
from looper import TaskWorker, offload, task
from tests.benchmarks import peers
from tests.benchmarks.harness import BODY, isolated, main, plain_url, rest

CALLS, BULK = 2000, 10_000
handler = peers.Handler()


@task(name="plain")
def plain(body):
    handler(body)


@task(name="awaited")
async def awaited(body):
    handler(body)


@task(name="kept", keep_result=True)
def kept(body):
    handler(body)
    return body


def timed(call):
    for _ in range(20):
        call()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return CALLS / (time.perf_counter() - started)


def looper_by_url(url):
    return timed(lambda: offload(url, plain, args=(BODY,)))


def looper_by_engine(url):
    engine = create_engine(url)
    return timed(lambda: offload(engine, plain, args=(BODY,)))


def looper_with_options(url):
    engine, keys = create_engine(url), itertools.count()
    return timed(lambda: offload(engine, plain, args=(BODY,), delay=60, key=next(keys)))


def looper_in_transaction(url):
    with create_engine(url).connect() as connection:
        return timed(lambda: (offload(connection, plain, args=(BODY,)), connection.commit()))


def huey_enqueue(url):
    import huey

    if url.startswith("sqlite"):
        queue = huey.SqliteHuey(filename=url.removeprefix("sqlite:///"), fsync=True, results=False)
    else:
        queue = huey.PostgresHuey(dsn=plain_url(url), results=False)
    enqueue = queue.task(name="task")(lambda body: None)
    return timed(lambda: enqueue(BODY))


def timed_async(open_call):
    """`open_call` is a context manager for the function to await."""
    import uvloop

    async def run():
        async with open_call as call:
            for calls in (20, CALLS):
                started = time.perf_counter()
                for _ in range(calls):
                    await call()
            return CALLS / (time.perf_counter() - started)

    return uvloop.run(run())


def pgqueuer_enqueue(url, way="connection"):
    @contextlib.asynccontextmanager
    async def open_call():
        import asyncpg
        from pgqueuer import AsyncpgPoolDriver, Queries

        connection, queries = await peers.open_pgqueuer(url)
        await queries.install()
        if way == "pool":
            queries = Queries(AsyncpgPoolDriver(await asyncpg.create_pool(plain_url(url))))

        async def call():
            async with connection.transaction():
                await enqueue()

        enqueue = functools.partial(queries.enqueue, "task", BODY.encode())
        yield call if way == "transaction" else enqueue

    return timed_async(open_call())


def awaited_offload(url, way):
    @contextlib.asynccontextmanager
    async def open_call():
        engine = create_async_engine(url.replace("+psycopg", "+asyncpg"))
        async with engine.connect() as connection:
            if way == "connection":
                await connection.execution_options(isolation_level="AUTOCOMMIT")
            db = engine if way == "pool" else connection

            async def call():
                await enqueue()
                await connection.commit()

            enqueue = functools.partial(looper.asyncio.offload, db, plain, args=(BODY,))
            yield call if way == "transaction" else enqueue

    return timed_async(open_call())


def in_bulk(url, peer):
    import uvloop

    async def run():
        if peer == "pgqueuer":
            _, queries = await peers.open_pgqueuer(url)
            await queries.install()
        engine = create_async_engine(url.replace("+psycopg", "+asyncpg"))
        for count in (10, BULK):
            started = time.perf_counter()
            if peer == "pgqueuer":
                await queries.enqueue(["task"] * count, [BODY.encode()] * count, [0] * count)
            else:
                db = engine if peer == "asyncpg" else url
                await looper.asyncio.offload_many(db, plain, [(BODY,)] * count)
        return BULK / (time.perf_counter() - started)

    return uvloop.run(run())


def drain(url, rows, name):
    TaskWorker(url, tasks=[globals()[name]]).drain()
    return handler.rate(rows)


def backlog(function, doublings=17):
    def contender(db):
        offload(db.engine, function, args=(BODY,))
        columns = "name, arguments, created_at, scheduled_at"
        for _ in range(doublings):
            db.execute(f"INSERT INTO looper_tasks ({columns}) SELECT {columns} FROM looper_tasks")
        rest(db)
        rate = isolated(drain, db.url, 2**doublings, function.__name__)
        assert not db.column("SELECT id FROM looper_tasks WHERE delivered_at IS NULL")
        return rate

    return contender


def alone(function, *args):
    return lambda db: isolated(function, db.url, *args)


OFFLOADS = {
    "Looper, given a URL": alone(looper_by_url),
    "Looper, given an Engine": alone(looper_by_engine),
    "Looper, given an Engine, a delay and a key": alone(looper_with_options),
    "Looper, in the caller's transaction": alone(looper_in_transaction),
}
DRAINS = {
    "Looper": backlog(plain),
    "Looper, async task": backlog(awaited),
    "Looper, with a result": backlog(kept, 15),
}
GROUPS = {
    "offload postgresql": (
        "postgresql",
        {"pgqueuer": alone(pgqueuer_enqueue), "huey": alone(huey_enqueue), **OFFLOADS},
    ),
    **{
        f"awaited, given a {way}": (
            "postgresql",
            {"pgqueuer": alone(pgqueuer_enqueue, way), "Looper": alone(awaited_offload, way)},
        )
        for way in ("connection", "pool", "transaction")
    },
    "bulk postgresql": (
        "postgresql",
        {name: alone(in_bulk, name) for name in ("pgqueuer", "asyncpg", "psycopg")},
    ),
    "offload sqlite": ("sqlite", {"huey": alone(huey_enqueue), **OFFLOADS}),
    "drain postgresql": (
        "postgresql",
        {"pgqueuer, batch 1,000": alone(peers.pgqueuer, 30_000, 1000), **DRAINS},
    ),
    "drain sqlite": ("sqlite", {"huey": alone(peers.huey, 5000), **DRAINS}),
}

if __name__ == "__main__":
    main(GROUPS, "tasks/s")
