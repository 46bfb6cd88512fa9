"""Tasks from a coroutine."""

import asyncio

import pytest
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import scoped_session, sessionmaker

import looper
from looper import ConfigError, Counts, TaskWorker, task
from looper.asyncio import cancel, drain, offload, offload_many, task_status


@task(keep_result=True)
async def double(number):
    return 2 * number


async def test_a_task_joins_the_requests_transaction(engine):
    async with AsyncSession(engine) as session:
        kept = await offload(session, double, args=(1,), key="k", priority=3)
        assert await offload(session, double, args=(1,), key="k") == kept
        await session.commit()
        dropped = await offload(session, double, args=(2,))
        assert await cancel(session, kept)
        await session.rollback()
    assert await task_status(engine, dropped) is None
    assert await asyncio.to_thread(TaskWorker(engine, tasks=[double]).drain) == Counts(1)
    assert (await task_status(engine, kept)).result == 2


async def test_every_kind_of_db_commits_at_once(db, engine):
    given = [engine, async_sessionmaker(engine), lambda: engine, db.engine, db.url]
    ids = [await offload(each, double, args=(1,), delay=60) for each in given]
    ids += [n for each in given for n in await offload_many(each, double, [(1,), {"number": 2}])]
    assert db.column("SELECT id FROM looper_tasks ORDER BY id") == ids
    assert await cancel(engine, ids[0]) and (await task_status(db.url, ids[0])).state == "cancelled"
    async with engine.connect() as connection:  # it was not left in autocommit
        await offload(connection, double, args=(1,))
    assert len(db.column("SELECT id FROM looper_tasks")) == len(ids)


@pytest.mark.only("sqlite")
async def test_a_function_is_asked_once_for_the_database(engine):
    answers = iter([engine])
    assert await task_status(engine, await offload(lambda: next(answers, None), double, args=(1,)))


@pytest.mark.only("sqlite")
async def test_a_task_joins_the_scoped_session_of_the_callers_thread(db):
    session = scoped_session(sessionmaker(db.engine))
    task_id = await offload(session, double, args=(1,))
    session.commit()
    assert db.column("SELECT id FROM looper_tasks") == [task_id]


async def test_a_cancelled_offload_leaves_the_pool_usable(db, engine):
    await offload(engine, double, args=(0,))
    stored = []
    for step in range(40):
        given = async_sessionmaker(engine) if step % 2 else engine
        call = asyncio.create_task(offload_many(given, double, [(step,)] * 3))
        await asyncio.sleep(step / 10_000)
        call.cancel()
        await asyncio.wait([call])
        stored += [] if call.cancelled() else call.result()
        stored.append(await offload(engine, double, args=(0,)))
    ids = db.column("SELECT id FROM looper_tasks")
    assert set(stored) <= set(ids) and (len(ids) - 41) % 3 == 0


async def test_a_test_can_run_its_tasks_and_roll_them_back(db, engine):
    await offload(engine, double, args=(1,), delay=60)
    async with AsyncSession(engine) as session:
        task_id = await offload(session, double, args=(21,))
        assert await drain(TaskWorker(engine, tasks=[double]), db=session) == Counts(1)
        assert (await task_status(session, task_id)).result == 42
    assert len(db.column("SELECT id FROM looper_tasks")) == 1


@pytest.mark.only("sqlite")
async def test_the_blocking_offload_names_the_one_to_await(engine):
    async with AsyncSession(engine) as session:
        for given in (engine, session, engine.url):
            with pytest.raises(ConfigError, match=r"looper\.asyncio"):
                looper.offload(given, double, args=(1,))
