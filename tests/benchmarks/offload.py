"""Offloading singly, and draining: python -m tests.benchmarks.offload [GROUP...]"""

import itertools
import time

from sqlalchemy import create_engine

from looper import TaskWorker, offload, task
from tests.benchmarks import peers
from tests.benchmarks.harness import isolated, main, plain_url, rest

CALLS = 2000
handler = peers.Handler()


@task(name="plain")
def plain(body):
    handler(body)


@task(name="awaited")
async def awaited(body):
    handler(body)


def timed(call):
    for _ in range(20):
        call()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return CALLS / (time.perf_counter() - started)


def looper_by_url(url):
    return timed(lambda: offload(url, plain, args=(peers.BODY,)))


def looper_by_engine(url):
    engine = create_engine(url)
    return timed(lambda: offload(engine, plain, args=(peers.BODY,)))


def looper_with_options(url):
    engine, keys = create_engine(url), itertools.count()
    return timed(lambda: offload(engine, plain, args=(peers.BODY,), delay=60, key=next(keys)))


def looper_in_transaction(url):
    with create_engine(url).connect() as connection:
        return timed(lambda: (offload(connection, plain, args=(peers.BODY,)), connection.commit()))


def huey_enqueue(url):
    import huey

    if url.startswith("sqlite"):
        queue = huey.SqliteHuey(filename=url.removeprefix("sqlite:///"), fsync=True, results=False)
    else:
        queue = huey.PostgresHuey(dsn=plain_url(url), results=False)
    enqueue = queue.task(name="task")(lambda body: None)
    return timed(lambda: enqueue(peers.BODY))


def pgqueuer_enqueue(url):
    import uvloop

    async def run():
        _, queries = await peers.open_pgqueuer(url)
        await queries.install()
        for calls in (20, CALLS):
            started = time.perf_counter()
            for _ in range(calls):
                await queries.enqueue("task", peers.BODY.encode())
        return CALLS / (time.perf_counter() - started)

    return uvloop.run(run())


def drain(url, rows, name):
    TaskWorker(url, tasks=[globals()[name]]).drain()
    return handler.rate(rows)


def backlog(function, doublings=17):
    def contender(db):
        offload(db.engine, function, args=(peers.BODY,))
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
DRAINS = {"Looper": backlog(plain), "Looper, async task": backlog(awaited)}
GROUPS = {
    "offload postgresql": (
        "postgresql",
        {"pgqueuer": alone(pgqueuer_enqueue), "huey": alone(huey_enqueue), **OFFLOADS},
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
