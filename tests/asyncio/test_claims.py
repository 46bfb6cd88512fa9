"""The helper and the worker on an AsyncEngine."""

import asyncio
import contextlib
import gc
import time

import pytest
from sqlalchemy import StaticPool, event, select, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine

import looper.testing
from looper import Backoff, ClaimLost, ConfigError, Counts, LooperError, Outbox, Postpone, Worker
from looper.asyncio import current_claim, drain, next_for_delivery
from tests.asyncio.conftest import async_url
from tests.support import Base, Mailing, effects, keys, mailings, utc

AT_ONCE = Backoff(first=0.001, factor=1)


async def until(condition, timeout=20):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.01)


async def note(claim):
    await claim.session.execute(effects.insert().values(mailing_id=claim.key))


async def test_a_sessions_writes_commit_with_the_mark_or_not_at_all(db, engine):
    db.add(3)
    async for claim in await next_for_delivery(async_sessionmaker(engine), Mailing, limit=3):
        with contextlib.suppress(ValueError):
            async with claim as mailing:
                assert isinstance(claim.session, AsyncSession)
                await note(claim)
                mailing.body = "edited"
                if mailing.id == 2:
                    raise ValueError
    assert db.delivered() == db.effects() == [1, 3]
    assert db.column("SELECT body FROM mailings ORDER BY id") == ["edited", "hi", "edited"]
    assert engine.pool.checkedout() == 0


async def test_a_stale_holder_writes_nothing_and_is_told(db, engine):
    db.add()
    (stale,) = await next_for_delivery(engine, "mailings")
    with pytest.raises(ClaimLost):
        async with stale:
            for _ in range(2):
                db.expire()
                taken = looper.next_for_delivery(db.engine, "mailings")
            await note(stale)
    assert (keys(taken), db.delivered(), db.effects()) == ([1], [], [])


@pytest.mark.only("postgresql", "mariadb")
async def test_a_mark_waits_with_its_writes_for_a_locked_row(db, engine):
    db.add()
    (claim,) = await next_for_delivery(engine, Mailing)
    with db.engine.begin() as other:
        other.execute(mailings.update().values(recipient="b@example.com"))
        async with claim as mailing:
            mailing.body = "edited"
        assert db.delivered() == []
    await until(db.delivered)
    assert db.execute("SELECT recipient, body FROM mailings") == [("b@example.com", "edited")]


async def test_a_batch_is_one_transaction(db, engine):
    db.add(5)
    async with await next_for_delivery(engine, "mailings", limit=5) as rows:
        await current_claim().session.execute(effects.insert().values(mailing_id=len(rows)))
        current_claim(rows[1]).fail("no")
    assert (db.delivered(), db.effects()) == ([1, 3, 4, 5], [5])


async def test_a_blocking_engine_does_not_block_the_loop(db):
    db.add(2)
    async for claim in await next_for_delivery(db.engine, "mailings", limit=2):
        async with claim as row:
            if row.id == 2:
                raise Postpone(60)
    assert db.delivered() == [1]


async def test_leases_are_renewed_while_the_loop_is_blocked(db, engine):
    db.add()
    outbox = Outbox("mailings", lease=0.9)
    async with (await next_for_delivery(engine, outbox))[0]:
        for _ in range(15):
            assert not looper.next_for_delivery(db.engine, outbox)
            time.sleep(0.1)
    assert db.delivered() == [1]


async def test_a_cancellation_at_any_await_loses_and_repeats_nothing(db, engine):
    outbox = Outbox("mailings", backoff=AT_ONCE, max_attempts=1000)

    async def deliver_some():
        async for claim in await next_for_delivery(engine, outbox, limit=2):
            async with claim:
                await note(claim)
                await asyncio.sleep(0)

    await deliver_some()
    db.add(60)
    cancelled = 0
    for step in range(80):
        task = asyncio.create_task(deliver_some())
        await asyncio.sleep(step % 40 / 2500)
        cancelled += task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None
    del task
    gc.collect()
    async with asyncio.timeout(15):  # well under the lease, so nothing was left held
        while db.pending():
            await deliver_some()
    assert cancelled > 5 and db.effects() == list(range(1, 61))
    await until(lambda: engine.pool.checkedout() == 0)


async def test_a_worker_in_the_background_shares_the_applications_engine(db, engine):
    loops = set()

    async def deliver(mailing):
        loops.add(asyncio.get_running_loop())
        await note(current_claim())
        if current_claim().attempt == 1 and mailing.id % 7 == 0:
            raise ValueError

    worker = Worker(engine, Outbox(Mailing, backoff=AT_ONCE), deliver=deliver, concurrency=4)
    async with worker.background(), AsyncSession(engine) as session:
        session.add_all(Mailing(scheduled_at=utc(-1)) for _ in range(50))
        await session.commit()
        await until(lambda: not db.pending())
    assert loops == {asyncio.get_running_loop()} and db.effects() == list(range(1, 51))


def test_a_worker_leaves_alone_the_connections_of_an_earlier_loop(db, engine):
    async def set_up():
        async with engine.begin() as connection:
            await connection.execute(mailings.insert(), [{"scheduled_at": utc(-1)}] * 3)

    async def deliver(row):
        await note(current_claim())

    with asyncio.Runner() as runner:
        runner.run(set_up())
        assert Worker(engine, "mailings", deliver=deliver).drain() == Counts(3)
        runner.run(set_up())
        assert Worker(engine.url, "mailings", deliver=deliver).drain() == Counts(3)
        runner.run(engine.dispose())
    assert db.effects() == [1, 2, 3, 4, 5, 6]


@pytest.mark.only("postgresql", "mariadb")
def test_a_timeout_in_mid_query_costs_its_attempt(db, engine):
    async def deliver(row):
        await note(claim := current_claim())
        if row.id == 1:
            await claim.session.execute(
                text(f"SELECT {db.pick(postgresql='pg_', mariadb='')}sleep(2)")
            )

    db.add(2)
    assert Worker(engine, "mailings", deliver=deliver, timeout=0.5).drain() == Counts(1, failed=1)
    assert db.effects() == [2]


@pytest.mark.only("postgresql", "mariadb")
def test_a_worker_outlasts_an_outage(db, driver, logs):
    async def deliver(row):
        await note(current_claim())

    worker = Worker(async_url(db.url, driver), "mailings", deliver=deliver, sleep=0.05)
    db.add(200)
    with worker.background():
        asyncio.run(until(db.delivered))
        db.engine.dispose()
        db.server.crash()
        asyncio.run(until(lambda: logs("database.unavailable")))
        db.server.start()
        db.add(5)
        db.expire()
        asyncio.run(until(lambda: not db.pending(), 60))
    assert db.effects() == db.delivered() and len(db.effects()) == 205 and not logs("row.failed")


@pytest.mark.only("postgresql")
async def test_listeners_and_the_notify_trigger_work(db, engine):
    db.execute("CREATE SCHEMA tenant")
    db.execute("ALTER TABLE mailings SET SCHEMA tenant")

    @event.listens_for(engine.sync_engine, "connect", insert=True)
    def choose_schema(connection, _record):
        connection.cursor().execute("SET search_path = tenant")
        connection.commit()

    db.execute(
        "CREATE FUNCTION looper_notify() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN PERFORM pg_notify('looper_' || TG_RELID, ''); RETURN NULL; END $$"
    )
    db.execute("CREATE TRIGGER t AFTER INSERT ON tenant.mailings EXECUTE FUNCTION looper_notify()")
    seen = []
    async with Worker(engine, "mailings", deliver=seen.append, sleep=600).background():
        for count in (1, 2, 3):
            await asyncio.sleep(0.3)
            db.execute("INSERT INTO tenant.mailings DEFAULT VALUES")
            await until(lambda count=count: len(seen) == count)


@pytest.mark.only("sqlite")
async def test_the_wrong_kind_of_call_names_the_right_one(db, engine):
    db.add(2)
    (claim,) = await next_for_delivery(engine, "mailings")
    with pytest.raises(LooperError, match="async with"), claim:
        pass
    worker = Worker(engine, "mailings", deliver=lambda row: looper.current_claim().session)
    with pytest.raises(ConfigError, match=r"looper\.asyncio\.drain"):
        looper.testing.drain(worker)
    await asyncio.to_thread(worker.drain)
    assert "in an `async def` handler" in Outbox("mailings").failed(engine)[0].error


async def test_drain_works_inside_a_transaction_that_is_rolled_back(db, engine):
    async def deliver(mailing):
        await note(current_claim())

    async with engine.connect() as connection, AsyncSession(connection) as session:
        session.add(mailing := Mailing(scheduled_at=utc(3600)))
        worker = Worker(engine, Mailing, deliver=deliver)
        assert await drain(worker, db=session) == Counts()
        assert await drain(worker, db=session, now=utc(3601)) == Counts(1)
        assert mailing.delivered_at is not None
        assert await session.scalar(select(effects)) == 1
        await session.rollback()
    assert db.effects() == db.delivered() == db.pending() == []


async def test_a_database_in_memory_works():
    engine = create_async_engine("sqlite+aiosqlite://")
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
        await connection.execute(mailings.insert(), [{"scheduled_at": utc(-1)}] * 3)
    async with (claim := (await next_for_delivery(engine, Mailing))[0]):
        await note(claim)
    assert await drain(Worker(engine, Mailing, deliver=id)) == Counts(2)
    async with engine.connect() as connection:
        assert (await connection.scalars(select(effects))).all() == [1]
    await engine.dispose()


@pytest.mark.only("postgresql")
def test_a_connection_lost_while_the_handler_awaits_costs_no_attempt(db, engine):
    async def deliver(row):
        pid = await current_claim().session.scalar(text("SELECT pg_backend_pid()"))
        db.execute(f"SELECT pg_terminate_backend({pid})")
        await asyncio.sleep(0.2)

    db.add()
    assert Worker(engine, "mailings", deliver=deliver).drain() == Counts(postponed=1)


@pytest.mark.only("postgresql")
def test_a_value_that_the_driver_refuses_is_not_logged(db, engine, logs):
    async def deliver(row):
        await current_claim().session.execute(effects.insert().values(mailing_id=row.body))

    db.add(body="private")
    assert Worker(engine, "mailings", deliver=deliver).drain() == Counts(failed=1)
    assert logs("row.failed") and "private" not in "".join(logs())


def test_a_url_works_on_one_event_loop_after_another(db, driver):
    async def deliver_one():
        async with (claim := (await next_for_delivery(async_url(db.url, driver), Mailing))[0]):
            await note(claim)

    db.add(3)
    for _ in range(3):
        asyncio.run(deliver_one())
    assert db.effects() == db.delivered() == [1, 2, 3]


@pytest.mark.only("sqlite")
def test_sessions_do_not_share_the_one_connection_of_a_static_pool(db):
    async def deliver(row):
        await note(current_claim())
        await asyncio.sleep(0.01)
        assert row.id % 2

    db.add(12)
    engine = create_async_engine(async_url(db.url), poolclass=StaticPool)
    assert Worker(engine, "mailings", deliver=deliver, concurrency=4).drain() == Counts(6, failed=6)
    assert db.effects() == db.delivered() == [1, 3, 5, 7, 9, 11]
