"""Handlers and hooks that do the unexpected."""

import asyncio
import contextvars
import gc
import sys
import threading

import pytest

from looper import ConfigError, Counts, Outbox, Postpone, Worker, current_claim
from tests.support import eventually, utc

pytestmark = pytest.mark.only("sqlite")


def drain(db, deliver, rows=1, **options):
    db.add(rows)
    return Worker(db.engine, "mailings", deliver=deliver, **options).drain()


async def failing():
    await asyncio.sleep(0.01)
    raise ValueError


def test_a_future_that_a_handler_returns_is_awaited(db):
    async def deliver(row):
        return asyncio.gather(failing())

    assert drain(db, deliver) == Counts(failed=1)


def test_a_generator_that_a_handler_returns_is_not_a_delivery(db, handler):
    assert drain(db, handler(lambda row: (each for each in row))) == Counts(parked=1)


def test_the_timeout_reaches_a_coroutine_behind_a_plain_function(db):
    assert drain(db, lambda row: asyncio.sleep(60), timeout=0.05) == Counts(failed=1)


@pytest.mark.filterwarnings("ignore:coroutine")
def test_an_exception_that_leaves_a_coroutine_unawaited_is_an_ordinary_failure(db):
    async def deliver(row):
        await asyncio.gather(asyncio.sleep(0), asyncio.sleep(1 / 0))

    assert drain(db, deliver) == Counts(failed=1)


@pytest.mark.filterwarnings("ignore:coroutine")
def test_someone_elses_unawaited_coroutine_is_not_blamed_on_the_row(db):
    strays = [[failing()]]
    strays[0].append(strays[0])

    def deliver(row):
        strays.clear()
        gc.collect()

    assert drain(db, deliver) == Counts(delivered=1)


def test_postpone_inside_a_task_group(db):
    async def later():
        raise Postpone(60)

    async def deliver(row):
        async with asyncio.TaskGroup() as group:
            group.create_task(later())

    assert drain(db, deliver) == Counts(postponed=1)


@pytest.mark.parametrize("how", ["release", "postpone to the past"])
def test_a_row_that_is_handed_straight_back_does_not_spin(db, how):
    def deliver(row):
        if how == "release":
            return current_claim().release()
        raise Postpone(utc(-5))

    assert drain(db, deliver).postponed >= 1  # a spin would never end the drain


def test_context_variables_reach_each_row_from_the_caller_and_not_from_the_last_row(db, handler):
    variable, seen = contextvars.ContextVar("tenant"), []
    variable.set("caller")
    drain(db, handler(lambda row: (seen.append(variable.get()), variable.set(row.id))), rows=3)
    assert seen == ["caller"] * 3


def test_sys_exit_in_on_failure_ends_the_run_with_its_status_and_strands_no_row(db, handler):
    db.add(3)
    worker = Worker(db.engine, "mailings", deliver=handler(lambda row: 1 / 0))
    worker.on_failure = lambda *_: sys.exit(7)
    with pytest.raises(SystemExit, match="7"):
        worker.run()
    status = Outbox("mailings").status(db.engine)
    assert (status.retrying, status.due, status.running) == (1, 2, 0)


def test_one_worker_runs_once_at_a_time(db):
    worker = Worker(db.engine, "mailings", deliver=id)
    with worker.background(), pytest.raises(ConfigError, match="running already"):
        worker.drain()


def test_pausing_and_stopping_at_full_speed_repeats_and_strands_nothing(db, handler):
    db.add(20_000)
    seen, goals = [], iter(range(3000, 20_000, 3000))
    worker = Worker(db.engine, "mailings", deliver=handler(lambda row: seen.append(row.id)))
    worker.on_pause = (paused := threading.Event()).set
    for goal in goals:
        with worker.background():
            eventually(lambda goal=goal: len(seen) >= goal)
            worker.pause()
            assert paused.wait(20)
            eventually(lambda: not db.entries())
        paused.clear()
        worker.resume()
    worker.drain()
    assert sorted(seen) == list(range(1, 20_001))


@pytest.mark.parametrize("when", ["entering", "running", "never exited"])
def test_an_event_loop_that_ends_stops_its_worker_and_spends_no_attempt(db, spawn, when):
    script = """
        import asyncio, sys
        from looper import Worker

        async def main():
            began = asyncio.Event()

            class Slow(Worker):
                async def on_start(self):
                    if sys.argv[2] == "entering":
                        began.set()
                        await asyncio.sleep(0.2)

                async def deliver(self, row):
                    began.set()
                    await asyncio.sleep(60)

            async def serve():
                async with Slow(sys.argv[1], "mailings").background():
                    await asyncio.sleep(60)

            if sys.argv[2] == "never exited":
                await Slow(sys.argv[1], "mailings").background().__aenter__()
            else:
                task = asyncio.create_task(serve())
            await began.wait()

        asyncio.run(main())
    """
    db.add()
    spawn(script, db.url, when).ends(timeout=20)
    assert Outbox("mailings").status(db.engine).due == 1
