"""Tables with no mark: the row is deleted when it is done, or its time is emptied."""

import threading

import pytest
from sqlalchemy import Column, Integer, Text, event, text
from sqlalchemy.orm import DeclarativeBase

from looper import Backoff, Clear, ConfigError, Delete, Outbox, current_claim, next_for_delivery
from tests.internals import target_of
from tests.support import Time, deliver_all
from tests.table.support import (
    FUTURE,
    LATER,
    PAST,
    create,
    engine_for,
    insert,
    raising,
    send_all,
    update,
)


@pytest.fixture(params=[Delete(), Clear()], ids=["delete", "clear"])
def outbox(request, jobs):
    return declared(request.param)


@pytest.fixture
def jobs(empty):
    create(empty, "jobs", "{id}, body TEXT, run_at {time}")
    empty.execute("CREATE TABLE effects (job INT)")
    insert(empty, "jobs", 3, body="work", run_at=PAST)
    return empty


def declared(delivered, table="jobs", **options):
    options = {"timezone": "UTC", "backoff": Backoff(first=600)} | options
    return Outbox(table, scheduled_at="run_at", delivered=delivered, **options)


def left(db):
    return db.column("SELECT id FROM jobs WHERE run_at IS NOT NULL ORDER BY id")


def entries(db, outbox):
    return db.column(f"SELECT key_1 FROM {target_of(outbox, db.engine).ledger.name} ORDER BY 1")


def note_effect(row):
    current_claim().session.execute(text("INSERT INTO effects VALUES (:id)"), {"id": row.id})


@pytest.mark.parametrize("deliver", ["worker", "helper"])
def test_due_rows_go_and_leave_no_entry(jobs, outbox, deliver):
    update(jobs, "jobs", 2, run_at=FUTURE)
    sent = send_all(jobs.engine, outbox) if deliver == "worker" else deliver_all(jobs, outbox, 1)
    assert (sent, left(jobs), entries(jobs, outbox)) == ([1, 3], [2], [])
    kept = 1 if isinstance(outbox.delivered, Delete) else 3
    assert jobs.column("SELECT count(*) FROM jobs") == [kept]
    status = outbox.status(jobs.engine)
    assert (status.due, status.scheduled, status.unscheduled) == (0, 1, 0)


def test_a_failed_row_stays_and_is_retried(jobs, outbox):
    send_all(jobs.engine, outbox, raising(ValueError))
    assert (left(jobs), outbox.status(jobs.engine).retrying) == ([1, 2, 3], 3)
    assert (outbox.retry(jobs.engine, 2), send_all(jobs.engine, outbox)) == (1, [2])


def test_a_sessions_writes_commit_with_it_or_not_at_all(jobs, outbox):
    def deliver(row):
        note_effect(row)
        assert row.id != 2

    send_all(jobs.engine, outbox, deliver)
    assert (sorted(jobs.column("SELECT job FROM effects")), left(jobs)) == ([1, 3], [2])


def test_the_handler_may_do_it_itself(jobs, outbox, logs):
    own = (
        "DELETE FROM jobs"
        if isinstance(outbox.delivered, Delete)
        else "UPDATE jobs SET run_at = NULL"
    )
    sent = send_all(jobs.engine, outbox, lambda row: jobs.execute(f"{own} WHERE id = {row.id}"))
    assert (sent, entries(jobs, outbox), logs("claim.lost")) == ([1, 2, 3], [], [])


@pytest.mark.parametrize("limit", [1, 3])
def test_a_row_that_is_moved_to_the_future_in_flight_is_kept(jobs, outbox, limit):
    def deliver(row):
        if row.id == 2:
            update(jobs, "jobs", 2, run_at=FUTURE)

    send_all(jobs.engine, outbox, deliver, concurrency=limit)
    assert left(jobs) == [2]


def test_a_new_row_that_has_taken_the_key_is_not_lost(jobs, outbox):
    bodies = []

    def deliver(row):
        bodies.append(row.body)
        if (row.id, row.body) == (3, "work"):
            jobs.execute("DELETE FROM jobs WHERE id = 3")
            insert(jobs, "jobs", id=3, body="another", run_at=LATER)

    send_all(jobs.engine, outbox, deliver)
    assert (bodies, left(jobs)) == (["work", "work", "work", "another"], [])


def test_a_row_that_is_bumped_in_flight_is_not_deleted(jobs):
    def bump(row):
        if (row.id, row.body) == (1, "work"):
            update(jobs, "jobs", 1, body="more")

    sent = send_all(jobs.engine, declared(Delete(), version="body"), bump)
    assert (sorted(sent), left(jobs)) == ([1, 1, 2, 3], [])


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.parametrize("count", [1, 2])
def test_a_locked_row_of_a_small_table_holds_up_no_other(jobs, outbox, count):
    with jobs.engine.connect() as application:
        application.exec_driver_sql("UPDATE jobs SET body = 'edited' WHERE id = 3")
        assert send_all(jobs.engine, outbox, concurrency=count) == [1, 2]
        assert left(jobs) == [3]


def test_several_workers_on_a_table_that_is_nearly_empty_send_each_row_once(jobs):
    outbox, sent, stop = declared(Delete()), [], threading.Event()

    def work():
        while (claims := next_for_delivery(jobs.engine, outbox, limit=3)) or not stop.is_set():
            for claim in claims:
                with claim as row:
                    sent.append(row.body)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for n in range(150):
        insert(jobs, "jobs", body=f"{n}", run_at=PAST)
    stop.set()
    for thread in threads:
        thread.join()
    assert sorted(sent) == sorted(["work"] * 3 + [f"{n}" for n in range(150)])


@pytest.mark.parametrize("then", [id, note_effect], ids=["plain", "session"])
@pytest.mark.parametrize("deferred", [False, True], ids=["at once", "deferred"])
def test_a_foreign_key_that_refuses_the_delete_parks_that_row(jobs, then, deferred):
    when = " DEFERRABLE INITIALLY DEFERRED" if deferred and not jobs.mysql else ""
    jobs.execute(f"CREATE TABLE notes (job INT, FOREIGN KEY (job) REFERENCES jobs (id){when})")
    jobs.execute("INSERT INTO notes VALUES (2)")
    outbox = declared(Delete(), backoff=Backoff(first=0))
    with engine_for(jobs.url) as engine:
        if jobs.kind == "sqlite":
            event.listen(engine, "connect", lambda c, _: c.execute("PRAGMA foreign_keys = ON"))
        assert send_all(engine, outbox, then) == [1, 2, 3]
    (failure,) = outbox.failed(jobs.engine)
    assert (failure.key, failure.parked, left(jobs)) == (2, True, [2])
    assert "foreign key" in failure.error.lower()
    assert sorted(jobs.column("SELECT job FROM effects")) == ([] if then is id else [1, 3])


@pytest.mark.parametrize("then", ["edit", "delete"])
def test_an_orm_row_may_be_edited_or_deleted_by_its_handler(jobs, then):
    class Base(DeclarativeBase):
        pass

    class Job(Base):
        __tablename__ = "jobs"
        id = Column(Integer, primary_key=True)
        body, run_at = Column(Text), Column(Time)

    def deliver(job):
        job.body = "done"
        if then == "delete":
            current_claim().session.delete(job)

    assert (send_all(jobs.engine, declared(Delete(), Job), deliver), left(jobs)) == ([1, 2, 3], [])


def test_a_table_with_neither_a_time_nor_a_mark_needs_no_index(jobs, logs):
    outbox = Outbox("jobs", scheduled_at=None, delivered=Delete())
    assert (send_all(jobs.engine, outbox), logs("table.unindexed")) == ([1, 2, 3], [])


def test_the_index_that_is_advised_is_then_found(jobs, outbox):
    target = target_of(outbox, jobs.engine)
    assert not target.indexes.sufficient
    jobs.execute(target.index_ddl())
    assert target_of(outbox, jobs.engine).indexes.sufficient
    assert send_all(jobs.engine, outbox) == [1, 2, 3]


def test_a_cleared_row_runs_again_when_it_gets_a_time_and_may_keep_that_of_delivery(jobs):
    jobs.execute("ALTER TABLE jobs ADD ran_at BIGINT")
    outbox = declared(Clear(), delivered_at="ran_at")
    send_all(jobs.engine, outbox)
    assert all(ran_at > 1.7e9 for ran_at in jobs.column("SELECT ran_at FROM jobs"))
    update(jobs, "jobs", 2, run_at=PAST)
    assert send_all(jobs.engine, outbox) == [2]


def test_a_time_that_cannot_be_emptied_is_refused(empty):
    create(empty, "jobs", "{id}, run_at {time} NOT NULL")
    with pytest.raises(ConfigError, match="NOT NULL, so Clear"):
        send_all(empty.engine, declared(Clear()))


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("through", ["engine", "session"])
@pytest.mark.parametrize("timed", [True, False], ids=["timed", "timeless"])
def test_a_job_that_takes_the_key_and_differs_in_any_column_is_not_deleted(empty, through, timed):
    create(empty, "jobs", "{id}, a TEXT, b TEXT, c TEXT, d TEXT, step INT, run_at {time}")
    insert(empty, "jobs", step=1, run_at=PAST)
    outbox = declared(Delete()) if timed else Outbox("jobs", scheduled_at=None, delivered=Delete())
    steps = []

    def deliver(row):
        steps.append(row.step)
        execute = empty.execute if through == "engine" else current_claim().session.execute
        if row.step == 1:
            execute(text("DELETE FROM jobs"))
            execute(text("INSERT INTO jobs (step, run_at) VALUES (2, :at)"), {"at": LATER})

    send_all(empty.engine, outbox, deliver)
    if timed:
        assert (steps, left(empty)) == ([1, 2], [])
    else:
        assert (steps, left(empty)) == ([1], [1])
        assert "AUTOINCREMENT" in outbox.failed(empty.engine)[0].error


@pytest.mark.parametrize("columns", ["id", "body, id", "body, id, note"])
def test_a_row_has_its_key_wherever_that_column_stands(empty, columns):
    kinds = {"id": "VARCHAR(9) PRIMARY KEY", "body": "VARCHAR(9)", "note": "VARCHAR(9)"}
    names = columns.split(", ")
    create(empty, "jobs", ", ".join(f"{name} {kinds[name]}" for name in names))
    empty.execute(f"INSERT INTO jobs VALUES ({', '.join(map(repr, names))})")
    outbox = Outbox("jobs", scheduled_at=None, delivered=Delete())
    with next_for_delivery(empty.engine, outbox)[0] as row:
        assert list(row) == names
