"""`looper.testing.drain`, as an application's own tests use it."""

import asyncio
import threading
import time

import pytest
from sqlalchemy import StaticPool, create_engine, func, select, text
from sqlalchemy.orm import Session

from looper import Clear, Counts, Delete, Flag, GiveUp, Outbox, Postpone, Worker, current_claim
from looper.testing import drain
from tests.support import Base, Mailing, effects, utc
from tests.table.support import FUTURE, PAST, create


class Mailer(Worker):
    db = "postgresql://127.0.0.1:1/production"
    table = Mailing

    def __init__(self):
        self.threads, self.alerts = set(), []

    def deliver(self, mailing):
        self.threads.add(threading.current_thread())
        current_claim().session.execute(effects.insert().values(mailing_id=mailing.id))
        if error := {"fail": ValueError, "park": GiveUp, "wait": lambda: Postpone(60)}.get(
            mailing.body
        ):
            raise error()
        mailing.body = "sent"

    def on_failure(self, row, error, parked):
        self.alerts.append((row.body, parked))


def test_it_runs_inside_the_tests_transaction_and_a_rollback_undoes_it(db):
    worker = Mailer()
    with Session(db.engine) as session:
        rows = [Mailing(scheduled_at=utc(-1), body=body) for body in ("hi", "fail", "park", "wait")]
        session.add_all(rows)
        assert drain(worker, db=session, raise_errors=False) == Counts(1, 1, 1, 1)
        assert rows[0].delivered_at and rows[0].body == "sent" and not rows[1].delivered_at
        assert session.scalars(select(effects)).all() == [rows[0].id]
        assert Outbox(Mailing).status(session.connection()).parked == 1
        session.rollback()
    assert worker.threads == {threading.current_thread()}
    assert worker.alerts == [("fail", False), ("park", True)]
    assert db.column(select(func.count(Mailing.id))) == [0] and db.effects() == []


def test_errors_are_raised_and_now_moves_the_clock(db):
    db.add(at=(then := utc(3600)), body="fail")
    assert drain(Mailer(), db=db.engine) == Counts()
    with pytest.raises(ValueError):
        drain(Mailer(), db=db.engine, now=then)
    assert drain(Mailer(), db=db.engine, now=then) == Counts()
    assert drain(Mailer(), db=db.engine, now=utc(3700), raise_errors=False) == Counts(failed=1)
    assert db.entries()[0].attempts == 2


def test_frozen_time_is_honoured(db, monkeypatch):
    db.add(at=utc(3600))
    frozen = time.time() + 4000
    monkeypatch.setattr(time, "time", lambda: frozen)
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert drain(Mailer(), db=db.engine) == Counts(delivered=1)


@pytest.mark.parametrize("options", [{}, {"poolclass": StaticPool}], ids=["default", "static"])
def test_in_memory_sqlite_with_an_async_handler(options):
    class AsyncMailer(Mailer):
        async def deliver(self, mailing):
            await asyncio.sleep(0)
            super().deliver(mailing)

    engine = create_engine("sqlite://", **options)
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(mailing := Mailing(scheduled_at=utc(-1)))
        session.commit()
        assert drain(AsyncMailer(), db=engine) == Counts(delivered=1)
        assert mailing.delivered_at and mailing.body == "sent"


def test_from_an_async_test(db):
    db.add()

    async def test():
        return drain(Worker(db.engine, Mailing, deliver=lambda row: asyncio.sleep(0)))

    assert asyncio.run(test()) == Counts(delivered=1)


@pytest.fixture
def connection(empty):
    """A test's transaction, on a table of jobs. Its rollback must leave the table as it was."""
    create(empty, "jobs", "{id}, name TEXT, priority INT, status VARCHAR(9), run_at {time}")
    empty.execute("INSERT INTO jobs (name, priority, run_at) VALUES ('old', 2, :at)", {"at": PAST})
    empty.execute("UPDATE jobs SET status = 'new'")
    with empty.engine.connect() as connection:
        before = connection.execute(text("SELECT * FROM jobs")).all()
        yield connection
        connection.rollback()
        assert connection.execute(text("SELECT * FROM jobs")).all() == before


def add_job(connection, name, priority=0, run_at=PAST):
    connection.execute(
        text("INSERT INTO jobs (name, priority, status, run_at) VALUES (:n, :p, 'new', :at)"),
        {"n": name, "p": priority, "at": run_at},
    )


def run_jobs(connection, **options):
    names = []

    def deliver(job):
        names.append(job.name)
        if job.name == "bad":
            raise ValueError

    table = Outbox("jobs", scheduled_at="run_at", timezone="UTC", **options)
    drain(Worker(Mailer.db, table, deliver=deliver), db=connection, raise_errors=False)
    return names


@pytest.mark.parametrize(("delivered", "rows"), [(Delete(), 2), (Clear(), 4)], ids=str)
def test_rows_are_deleted_or_cleared_in_order(connection, delivered, rows):
    add_job(connection, "bad", 1)
    add_job(connection, "high", 3)
    add_job(connection, "later", 4, FUTURE)
    names = run_jobs(connection, delivered=delivered, order_by="priority desc")
    assert names == ["high", "old", "bad"]
    waiting = connection.scalars(text("SELECT name FROM jobs WHERE run_at IS NOT NULL ORDER BY id"))
    assert waiting.all() == ["bad", "later"]
    assert connection.scalar(text("SELECT count(*) FROM jobs")) == rows


def test_a_null_time_is_due_if_the_outbox_says_so(connection):
    add_job(connection, "untimed", run_at=None)
    assert run_jobs(connection, delivered=Delete()) == ["old"]
    assert run_jobs(connection, delivered=Delete(), null_is_due=True) == ["untimed"]


def test_a_parked_row_is_marked_failed_and_can_be_put_back(connection):
    flag = Flag("status", pending="new", done="sent", failed="failed")
    statuses = text("SELECT status FROM jobs ORDER BY id")
    add_job(connection, "bad")
    assert run_jobs(connection, delivered=flag, max_attempts=1) == ["old", "bad"]
    assert connection.scalars(statuses).all() == ["sent", "failed"]
    connection.execute(text("UPDATE jobs SET name = 'mended', status = 'new' WHERE name = 'bad'"))
    assert run_jobs(connection, delivered=flag) == ["mended"]
    assert connection.scalars(statuses).all() == ["sent", "sent"]
