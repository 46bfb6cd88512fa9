"""Whatever one row does to its handler, the worker goes on with the others."""

import asyncio
import sys
import threading
import tracemalloc

import pytest

from looper import Backoff, Outbox, Worker, next_for_delivery
from tests.support import eventually
from tests.table.support import drain, refuse_mark

OUTBOX = Outbox("mailings", backoff=Backoff(first=3600))


def failures(db):
    return {failure.key: failure.error for failure in OUTBOX.failed(db.engine)}


@pytest.mark.parametrize("status", [0, "no such option"])
def test_a_handler_that_exits_fails_its_row(db, handler, logs, status):
    def deliver(row):
        if row.id == 2:
            sys.exit(status)

    db.add(3)
    counts = drain(Worker(db.engine, OUTBOX, deliver=handler(deliver)))
    assert (counts.delivered, counts.failed, db.delivered()) == (2, 1, [1, 3])
    assert "SystemExit" in failures(db)[2] and "key=2" in logs("row.failed")[0]


async def cancel_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


async def await_a_cancelled_task():
    task = asyncio.create_task(asyncio.sleep(60))
    task.cancel()
    await task


async def fail_in_a_task_group():
    async def fail():
        raise OSError("down")

    async with asyncio.TaskGroup() as group:
        group.create_task(fail())


@pytest.mark.parametrize(
    "steps",
    [
        [cancel_itself],
        [cancel_itself, cancel_itself],
        [await_a_cancelled_task],
        [fail_in_a_task_group, await_a_cancelled_task],
    ],
    ids=lambda steps: ", ".join(step.__name__ for step in steps),
)
def test_a_cancellation_inside_a_handler_fails_its_row(db, logs, steps):
    async def deliver(row):
        await (steps[row.id - 1]() if row.id <= len(steps) else asyncio.sleep(0))

    db.add(4)
    assert drain(Worker(db.engine, OUTBOX, deliver=deliver)).failed == len(steps)
    assert db.delivered() == list(range(len(steps) + 1, 5))
    assert "CancelledError" in failures(db)[len(steps)] and logs("row.failed")


def test_a_cancellation_that_a_handler_leaves_behind_does_not_reach_the_next_row(db):
    async def deliver(row):
        if row.id == 1:
            asyncio.current_task().cancel()
        else:
            await asyncio.sleep(0.01)

    db.add(3)
    drain(Worker(db.engine, OUTBOX, deliver=deliver))
    assert {2, 3} <= set(db.delivered())


def test_a_plain_handler_that_raises_a_cancellation_fails_its_row(db):
    def deliver(row):
        if row.id == 2:
            asyncio.run(await_a_cancelled_task())

    db.add(3)
    assert drain(Worker(db.engine, OUTBOX, deliver=deliver)).failed == 1
    assert db.delivered() == [1, 3] and "CancelledError" in failures(db)[2]


def add_large(db, megabytes, key=2):
    """Four rows, of which the second is large."""
    size = megabytes * 1_000_000
    body = db.pick(sqlite=f"hex(zeroblob({size // 2}))") or f"repeat('0', {size})"
    if db.mysql:
        db.execute("ALTER TABLE mailings MODIFY body LONGTEXT")
        db.server.admin("SET GLOBAL max_allowed_packet = 268435456")
        db.engine.dispose()
    db.add(4)
    db.execute(f"UPDATE mailings SET body = {body} WHERE id = {key}")


def only_the_large_row_is_parked(db):
    return db.delivered() == [1, 3, 4] and OUTBOX.status(db.engine).parked == 1


CAPPED = """
    import re, resource, sys, threading
    from looper import Worker

    threading.stack_size(512 * 1024)  # stacks count towards the limit
    worker = Worker(sys.argv[1], "mailings", deliver=id, sleep=0.05)
    used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + 60_000_000, resource.RLIM_INFINITY))
    worker.run()
"""


def test_a_row_too_large_for_the_memory_is_parked_by_key(db, spawn):
    add_large(db, 70)
    process = spawn(CAPPED, db.url)
    eventually(lambda: process.poll() is not None or only_the_large_row_is_parked(db))
    assert process.poll() is None, process.output
    assert "memory" in failures(db)[2].lower()


KILLED = """
    import os, sys
    from sqlalchemy import Column, DateTime, Integer, MetaData, Table, Text, TypeDecorator
    from looper import Backoff, Outbox, Worker, next_for_delivery

    class Body(TypeDecorator):
        impl = Text
        cache_ok = True

        def process_result_value(self, value, dialect):
            if len(value) > 1000:
                os.kill(os.getpid(), 9)  # as the kernel does at a container's limit
            return value

    table = Table(
        "mailings",
        MetaData(),
        Column("id", Integer, primary_key=True),
        Column("body", Body),
        Column("scheduled_at", DateTime),
        Column("delivered_at", DateTime),
    )
    outbox = Outbox(table, timezone="UTC", lease=0.5, max_attempts=2, backoff=Backoff(first=0))
    Worker(sys.argv[1], outbox, deliver=id, sleep=0.05).run()
"""


def test_a_row_that_kills_the_process_as_it_is_loaded_is_parked_by_key(db, spawn):
    add_large(db, 10)
    for _ in range(8):
        process = spawn(KILLED, db.url)
        eventually(lambda p=process: p.poll() is not None or only_the_large_row_is_parked(db))
        if only_the_large_row_is_parked(db):
            break
    assert (db.delivered(), list(failures(db))) == ([1, 3, 4], [2])


@pytest.mark.only("sqlite")
def test_a_large_last_row_is_not_read_when_others_are_claimed(db):
    add_large(db, 30, key=4)
    tracemalloc.start()
    try:
        claims = next_for_delivery(db.engine, "mailings", limit=3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(claims) == 3 and peak < 10e6


def test_a_slow_alert_about_a_refused_mark_holds_up_no_other_mark(db):
    alerting, alerted = threading.Event(), threading.Event()

    class Alerting(Worker):
        def on_failure(self, row, error, parked):
            alerting.set()
            alerted.wait(60)

    db.add()
    refuse_mark(db, 1)
    with Alerting(db.engine, OUTBOX, deliver=id, concurrency=2, sleep=0.02).background():
        try:
            eventually(alerting.is_set)
            db.add(3)
            eventually(lambda: db.delivered() == [2, 3, 4])
        finally:
            alerted.set()
    assert list(failures(db)) == [1]
