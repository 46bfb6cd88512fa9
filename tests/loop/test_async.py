"""The loopers of a process share one event loop."""

import asyncio

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from looper import Looper, Outbox, Worker, run_all
from tests.support import eventually, mailings


class Once(Looper):
    def __init__(self, work):
        self.work = work

    def run(self):
        async def once():
            self.stop()
            await self.work()

        self.loopme(once)


def test_loopers_share_one_event_loop_side_by_side_and_in_turn():
    loops = []

    async def note():
        loops.append(asyncio.get_running_loop())

    run_all(Once(note), Once(note))
    Once(note).run()
    assert len(loops) == 3 and len(set(loops)) == 1


@pytest.mark.only("postgresql")
def test_two_workers_can_share_an_async_engine(db):
    url = make_url(db.url).set(drivername="postgresql+psycopg")
    engine = create_async_engine(url, pool_size=1, max_overflow=0, pool_timeout=10)
    failures = []

    class Mailer(Worker):
        concurrency = 5

        async def deliver(self, row):
            async with engine.connect() as connection:
                await connection.execute(text("SELECT pg_sleep(0.005)"))

        def on_failure(self, row, error, parked):
            failures.append(error)

    db.add(30, body="a")
    db.add(30, body="b")
    first, second = (Mailer(db.url, Outbox(mailings, where=f"body = '{b}'")) for b in "ab")
    with first.background(), second.background():
        eventually(lambda: failures or not db.pending())
    assert failures == []
    Once(engine.dispose).run()


def test_tasks_that_are_left_behind_are_cancelled_when_the_last_looper_ends():
    tasks = []

    async def leave():
        tasks.append(asyncio.create_task(asyncio.sleep(600)))

    class Idle(Looper):
        def run(self):
            self.loopme(lambda: asyncio.sleep(0))

        def on_start(self):
            return leave()

    with Idle().background():
        Once(leave).run()
        assert not tasks[0].done()
    assert [task.cancelled() for task in tasks] == [True, True]


def test_a_coroutine_can_run_another_async_looper():
    ran = []

    async def inner():
        ran.append("inner")

    async def outer():
        Once(inner).run()

    Once(outer).run()
    assert ran == ["inner"]


@pytest.mark.parametrize("how", ["looper.run", "lambda: asyncio.run(beside())"])
def test_a_looper_on_a_thread_goes_on_after_the_main_thread_has_returned(spawn, how):
    script = f"""
        import asyncio, threading
        from looper import Looper

        class Late(Looper):
            def run(self):
                self.loopme(self.work)

            async def work(self):
                self.stop()
                while threading.main_thread().is_alive():
                    await asyncio.sleep(0.01)
                if threading.current_thread().name != "application":  # its loop is its own affair
                    await asyncio.to_thread(int)
                print("worked")

        async def beside():
            async with looper.background():
                while looper.running:
                    await asyncio.sleep(0.01)

        looper = Late()
        threading.Thread(target={how}, name="application").start()
    """
    output = spawn(script).ends()
    assert "worked" in output and "Traceback" not in output
