"""`Worker`, with threads and with async handlers."""

import asyncio
import contextlib
import contextvars
import itertools
import signal
import threading
import time

import pytest
from sqlalchemy import Column, ForeignKey, Integer, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from looper import Backoff, Counts, GiveUp, Outbox, Postpone, Worker, current_claim
from tests.support import Mailing, effects, eventually, mailings, utc


def test_drain_delivers_every_due_row_once_in_order(db, handler):
    db.add(3000)
    db.add(at=utc(3600))
    seen = []
    counts = Worker(db.url, "mailings", deliver=handler(lambda row: seen.append(row.id))).drain()
    assert counts == Counts(delivered=3000)
    assert seen == db.delivered() == list(range(1, 3001))
    assert db.entries() == []


def test_each_outcome_is_counted_and_failures_reach_the_hook(db, handler, logs):
    db.add(4)
    alerts = []

    def deliver(row):
        assert current_claim().key == row.id
        if row.id > 1:
            raise [ValueError("no"), Postpone(60), GiveUp("never")][row.id - 2]

    class Mailer(Worker):
        def on_failure(self, row, error, parked):
            alerts.append((row.id, type(error), parked))

    assert Mailer(db.engine, Mailing, deliver=handler(deliver)).drain() == Counts(1, 1, 1, 1)
    assert alerts == [(2, ValueError, False), (4, GiveUp, True)]
    assert "key=2" in logs("row.failed")[0] and "key=4" in logs("row.parked")[0]


def test_a_failing_row_is_retried_then_parked(db, handler):
    db.add(3)
    attempts = []

    def deliver(row):
        if row.id == 1:
            attempts.append(current_claim().attempt)
            raise ValueError

    outbox = Outbox("mailings", max_attempts=3, backoff=Backoff(first=0.05))
    with Worker(db.engine, outbox, deliver=handler(deliver), sleep=60).background():
        eventually(lambda: outbox.status(db.engine).parked)
    assert (attempts, db.delivered()) == ([1, 2, 3], [2, 3])


def test_options_as_class_attributes(db):
    db.add(2)
    seen = []

    def engine():
        return db.engine

    class Mailer(Worker):
        db = engine
        table = Mailing
        deliver = seen.append

        def __init__(self):
            pass

    assert Mailer().drain().delivered == len(seen) == 2


def test_concurrency_runs_that_many_at_once(db):
    db.add(40)
    together = threading.Barrier(20)
    worker = Worker(db.engine, "mailings", deliver=lambda row: together.wait(20), concurrency=20)
    assert worker.drain() == Counts(delivered=40)


def test_async_handlers_share_the_callers_event_loop(db):
    db.add(10)

    async def main():
        together, loops = asyncio.Barrier(11), set()

        async def deliver(row):
            loops.add(asyncio.get_running_loop())
            await together.wait()

        async with Worker(db.engine, "mailings", deliver=deliver, concurrency=10).background():
            await together.wait()
        assert loops == {asyncio.get_running_loop()}

    asyncio.run(main())
    assert db.pending() == []


@pytest.mark.only("sqlite")
def test_async_handlers_waiting_for_the_write_lock_do_not_starve_the_one_that_has_it(db):
    db.add(64)

    async def deliver(row):
        insert = effects.insert().values(mailing_id=row.id)
        await asyncio.to_thread(current_claim().session.execute, insert)

    assert Worker(db.url, "mailings", deliver=deliver, concurrency=64).drain() == Counts(64)


def test_a_plain_function_that_returns_a_coroutine_has_it_awaited(db):
    db.add()
    sent = []

    async def send(row):
        sent.append(row.id)

    Worker(db.engine, "mailings", deliver=lambda row: send(row)).drain()
    assert sent == db.delivered() == [1]


def test_session_effects_commit_with_the_mark(db, handler):
    db.add(30)

    def deliver(row):
        if row.id % 10:
            row.body = "sent"
        else:
            current_claim().session.execute(effects.insert().values(mailing_id=row.id))
        if row.id == 20:
            raise ValueError

    assert Worker(db.engine, Mailing, deliver=handler(deliver)).drain() == Counts(29, 1)
    assert db.effects() == [10, 30]
    assert db.column("SELECT count(*) FROM mailings WHERE body = 'sent'") == [27]


def test_orm_rows_load_their_relationships(empty):
    class Base(DeclarativeBase):
        pass

    class User(Base):
        __tablename__ = "users"
        id: Mapped[int] = mapped_column(primary_key=True)
        visits: Mapped[int]

    class Note(Base):
        __table__ = mailings.to_metadata(Base.metadata)
        __table__.append_column(Column("user_id", Integer, ForeignKey("users.id")))
        user: Mapped[User] = relationship(lazy="joined")

    Base.metadata.create_all(empty.engine)
    empty.execute("INSERT INTO users VALUES (1, 7)")
    empty.execute(Note.__table__.insert(), [{"scheduled_at": utc(-1), "user_id": 1}] * 30)
    seen = []

    def deliver(note):
        seen.append(note.user.id)
        if note.id == 30:
            note.user.visits += 1

    assert Worker(empty.engine, Note, deliver=deliver, concurrency=4).drain() == Counts(30)
    assert (seen, empty.column(select(User.visits))) == ([1] * 30, [8])


def test_context_is_entered_around_each_delivery(db, handler):
    db.add(2)
    inside, seen = contextvars.ContextVar("inside", default=None), []
    numbers = itertools.count(1)

    @contextlib.contextmanager
    def context():
        token = inside.set(next(numbers))
        yield
        inside.reset(token)

    deliver = handler(lambda row: seen.append(inside.get()))
    Worker(db.engine, "mailings", deliver=deliver, context=context).drain()
    assert seen == [1, 2]


def test_rate_spaces_the_starts(db):
    db.add(11)
    starts = []
    deliver = lambda row: starts.append(time.monotonic())  # noqa: E731
    Worker(db.engine, "mailings", deliver=deliver, rate=20, concurrency=8).drain()
    assert len(starts) == 11 and starts[-1] - starts[1] > 0.35


def test_an_async_handler_is_cancelled_at_its_timeout(db):
    db.add(2)

    async def deliver(row):
        await asyncio.sleep(60 if row.id == 1 else 0)

    assert Worker(db.engine, "mailings", deliver=deliver, timeout=0.1).drain() == Counts(1, 1)
    assert "past its timeout of 0.1 s" in Outbox("mailings").failed(db.engine)[0].error


def test_a_thread_past_its_timeout_is_logged_and_keeps_its_row(db, logs):
    db.add()
    unstick = threading.Event()

    def stuck_in_here(row):
        unstick.wait(30)

    with Worker(db.engine, "mailings", deliver=stuck_in_here, timeout=0.05).background():
        assert "stuck_in_here" in eventually(lambda: logs("handler.overdue"))[0]
        assert Outbox("mailings").status(db.engine).running == 1
        unstick.set()
    assert (db.delivered(), len(logs("handler.overdue"))) == ([1], 1)


def test_rows_stuck_behind_a_slow_one_are_handed_back(db):
    db.add(3000)
    unstick, seen = threading.Event(), []

    def deliver(row):
        seen.append(row.id)
        if row.id == 1500:
            unstick.wait(30)

    with Worker(db.engine, "mailings", deliver=deliver).background():
        eventually(lambda: len(db.delivered()) == 1499 and len(db.entries()) == 1)
        unstick.set()
        eventually(lambda: not db.pending())
    assert seen == list(range(1, 3001))


def test_slow_handlers_claim_nothing_ahead(db):
    db.add(20)
    held = []

    def deliver(row):
        time.sleep(0.08)
        held.append(len(db.entries()))

    Worker(db.engine, "mailings", deliver=deliver, concurrency=2).drain()
    assert max(held) <= 4  # two in hand, and two whose marks are on their way


def test_large_rows_are_claimed_a_few_at_a_time(db):
    db.add(1500)
    if db.mysql:
        db.execute("ALTER TABLE mailings MODIFY body LONGTEXT")
    db.add(30, at=utc(-1), body="x" * 1_000_000)
    batches = []

    def deliver(row):
        if row.id > 1500:
            batches.append(current_claim()._attempt.lease.token)

    assert Worker(db.engine, "mailings", deliver=deliver).drain().delivered == 1530
    assert max(map(batches.count, batches)) <= 4


def test_an_idle_worker_wakes_for_a_row_scheduled_ahead(db):
    db.add(at=(due := utc(1)))
    starts = []
    with Worker(
        db.engine, "mailings", deliver=lambda _: starts.append(utc()), sleep=600
    ).background():
        eventually(lambda: starts)
    assert starts[0] >= due


def test_pause_holds_new_rows_until_resume(db):
    class Mailer(Worker):
        paused = threading.Event()
        on_pause = paused.set

    with Mailer(db.engine, "mailings", deliver=id, sleep=0.01).background() as worker:
        worker.pause()
        assert worker.paused.wait(10)
        db.add()
        time.sleep(0.1)
        assert (db.delivered(), db.entries()) == ([], [])
        worker.resume()
        eventually(db.delivered)


def test_handlers_that_hold_every_pooled_connection_starve_nothing(db):
    engine = create_engine(db.url, pool_size=2, max_overflow=0)
    db.add(2)
    done = threading.Event()

    def deliver(row):
        with engine.connect():
            done.wait(30)

    with Worker(engine, Outbox("mailings", lease=1), deliver=deliver, concurrency=2).background():
        eventually(lambda: engine.pool.checkedout() == 2)
        first = db.entries()[0].held_until
        eventually(lambda: db.entries()[0].held_until > first + 0.5)
        done.set()
    assert db.delivered() == [1, 2]
    engine.dispose()


RECORDER = """
    import os, sys, time
    from looper import Outbox, Worker

    record = os.open("record", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def deliver(row):
        os.write(record, b"%d\\n" % row.id)
        while row.body == "slow" and not os.path.exists("go"):
            time.sleep(0.01)

    outbox = Outbox("mailings", lease=float(sys.argv[4]))
    worker = Worker(sys.argv[1], outbox, deliver=deliver, concurrency=int(sys.argv[3]), sleep=0.1)
    getattr(worker, sys.argv[2])()
"""


def recorded(tmp_path):
    record = tmp_path / "record"
    return sorted(map(int, record.read_text().split())) if record.exists() else []


def test_four_processes_of_twenty_threads_deliver_each_row_exactly_once(db, spawn, tmp_path):
    db.add(20_000)
    for process in [spawn(RECORDER, db.url, "drain", 20, 30) for _ in range(4)]:
        assert "[error]" not in process.ends()
    assert recorded(tmp_path) == db.delivered() == list(range(1, 20_001))


def test_term_finishes_the_row_in_hand_and_gives_back_the_rest(db, spawn, tmp_path):
    db.add(500)
    db.add(body="slow")
    db.add(500)
    process = spawn(RECORDER, db.url, "run", 1, 1)
    eventually(lambda: 501 in recorded(tmp_path))
    process.terminate()
    process.says("loop.stopping")
    until = db.entries()[0].held_until
    eventually(lambda: db.entries()[0].held_until > until + 0.5)  # renewed through the shutdown
    (tmp_path / "go").touch()
    process.ends()
    assert recorded(tmp_path) == db.delivered() == list(range(1, 502))
    assert db.entries() == []


def test_kill_9_loses_nothing(db, spawn, tmp_path):
    db.add(500)
    db.add(body="slow")
    db.add(500)
    victim = spawn(RECORDER, db.url, "run", 1, 1)
    eventually(lambda: 501 in recorded(tmp_path))
    victim.send_signal(signal.SIGKILL)
    victim.wait()
    (tmp_path / "go").touch()
    spawn(RECORDER, db.url, "run", 1, 1)
    eventually(lambda: not db.pending())
    assert set(recorded(tmp_path)) == set(range(1, 1002))
    assert recorded(tmp_path).count(501) == 2
