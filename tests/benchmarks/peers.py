"""The other queues, each at its best settings, draining a backlog. Each returns rows/s."""

import json
import subprocess
import time
from pathlib import Path

from sqlalchemy import create_engine, select

from tests.benchmarks.harness import BODY, plain_url
from tests.support import mailings, utc


class Handler:
    """Does nothing but count. The clock runs from its first call, so start-up is left out."""

    def __init__(self):
        self.calls = 0

    def __call__(self, row):
        if not self.calls:
            self.started = time.perf_counter()
        self.calls += 1

    def rate(self, rows):
        seconds = time.perf_counter() - self.started
        assert self.calls == rows, f"{self.calls} calls for {rows} rows"
        return rows / seconds


def graphile(url, rows, queue, concurrency, groups=0, payload=BODY):
    return _node("graphile.mjs", url, json.dumps(payload), rows, queue, concurrency, groups)


def pg_boss(url, rows, batch, concurrency, groups):
    return _node("pgboss.mjs", url, rows, batch, concurrency, groups)


def _node(script, url, *args):
    command = ["node", Path(__file__).with_name(script), plain_url(url), *map(str, args)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def dbos(url, rows, groups):
    """A partitioned queue that runs one workflow of each partition at a time."""
    from dbos import DBOS, SetEnqueueOptions

    handler = Handler()
    DBOS(config={"name": "peer", "system_database_url": plain_url(url), "log_level": "ERROR"})
    task = DBOS.workflow(name="task")(lambda body: handler(body))
    DBOS.launch()
    # Until it is registered, nothing is taken from it.
    for n in range(rows):
        with SetEnqueueOptions(queue_partition_key=str(n % groups)):
            DBOS.enqueue_workflow("tasks", task, BODY)
    DBOS.register_queue("tasks", partition_concurrency=1, polling_interval_sec=0.001)
    while handler.calls < rows:
        time.sleep(0.01)
    rate = handler.rate(rows)
    DBOS.destroy()
    return rate


async def open_pgqueuer(url):
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries

    connection = await asyncpg.connect(plain_url(url))
    return connection, Queries(AsyncpgDriver(connection))


def pgqueuer(url, rows, batch):
    import uvloop
    from pgqueuer import QueueManager
    from pgqueuer.types import QueueExecutionMode

    async def drain():
        connection, queries = await open_pgqueuer(url)
        await queries.install()
        await queries.enqueue(["task"] * rows, [BODY.encode()] * rows, [0] * rows)
        await connection.execute("VACUUM ANALYZE")
        await connection.execute("CHECKPOINT")
        manager, handler = QueueManager(queries), Handler()

        @manager.entrypoint("task")
        async def task(job):
            handler(job)

        await manager.run(batch_size=batch, mode=QueueExecutionMode.drain)
        rate = handler.rate(rows)
        assert await connection.fetchval("SELECT count(*) FROM pgqueuer") == 0
        return rate

    return uvloop.run(drain())


def huey(url, rows, payload=BODY):
    from huey import SqliteHuey

    queue = SqliteHuey(filename=url.removeprefix("sqlite:///"), fsync=True, results=False)
    handler = Handler()
    task = queue.task(name="task")(lambda body: handler(body))
    for _ in range(rows):
        task(payload)
    # Its consumer's own loop, without the consumer's threads and logging.
    while (each := queue.dequeue()) is not None:
        queue.execute(each)
    return handler.rate(rows)


def by_hand(url, rows):
    """The loop that people write: select a row, update it as taken, and update it as sent."""
    engine, handler, c = create_engine(url), Handler(), mailings.c
    with engine.connect() as connection:
        while True:
            due = select(mailings).where(c.delivered_at.is_(None), c.scheduled_at <= utc())
            query = due.order_by(c.scheduled_at, c.id).limit(1).with_for_update(skip_locked=True)
            if (row := connection.execute(query).first()) is None:
                return handler.rate(rows)
            update = mailings.update().where(c.id == row.id)
            connection.execute(update.values(scheduled_at=utc(300)))
            connection.commit()
            handler(row)
            connection.execute(update.values(delivered_at=utc()))
            connection.commit()
