"""Returning means delivered, and a mark that Looper can't write is never passed over in silence."""

import time

import pytest

from looper import Backoff, Flag, GiveUp, Outbox, Worker, current_claim
from looper.ledger import ledger
from looper.table import misspelt
from tests.support import eventually
from tests.table.support import LATER, PAST, create, drain, insert, raising, send_all, update


@pytest.fixture
def jobs(empty):
    create(empty, "jobs", "{id}, state VARCHAR(20)")
    insert(empty, "jobs", 3, state="new")
    return empty


def states(db):
    return db.column("SELECT state FROM jobs ORDER BY id")


def outbox(backoff=0, **flag):
    delivered = Flag("state", pending="new", done="done", **flag)
    return Outbox(
        "jobs", scheduled_at=None, delivered=delivered, lease=1, backoff=Backoff(first=backoff)
    )


def working(db, then=lambda row: None, state="working"):
    """Send code that notes in the row that it has begun."""

    def deliver(row):
        update(db, "jobs", row.id, state=state)
        then(row)

    return deliver


def test_a_row_that_has_left_where_by_the_time_its_handler_returns_is_marked(db):
    db.add(3)
    table = Outbox("mailings", where="body = 'hi'")
    assert send_all(db.engine, table, lambda row: db.edit(row.id, body=None)) == [1, 2, 3]
    assert db.delivered() == [1, 2, 3]


def test_a_flag_that_the_handler_sets_to_done_is_delivered(jobs, logs):
    counts = drain(Worker(jobs.engine, outbox(), deliver=working(jobs, state="done")))
    assert (counts.delivered, states(jobs), logs("flag.unknown")) == (3, ["done"] * 3, [])


def test_a_flag_left_at_an_undeclared_value_is_not_counted_as_delivered(jobs, logs):
    def deliver(row):
        update(jobs, "jobs", row.id, state="working" if row.id < 3 else "busy")

    counts = drain(Worker(jobs.engine, outbox(), deliver=deliver))
    assert (counts.delivered, counts.parked) == (0, 3)
    assert states(jobs) == ["working", "working", "busy"]
    assert outbox().status(jobs.engine).parked == 3
    assert sorted(failure.key for failure in outbox().failed(jobs.engine)) == [1, 2, 3]
    lines = logs("flag.unknown")
    assert len(lines) == 2 and all("Flag(running=" in line for line in lines)
    assert sorted("busy" in line for line in lines) == [False, True]


def test_a_failure_stays_visible_behind_an_undeclared_value(jobs, logs):
    send_all(jobs.engine, outbox(), working(jobs, raising(OSError, "provider is down")))
    assert send_all(jobs.engine, outbox()) == []
    failures = outbox().failed(jobs.engine)
    assert len(failures) == 3 and all("provider is down" in each.error for each in failures)
    assert outbox().status(jobs.engine).parked == 3
    assert len(logs("flag.unknown")) == 1


@pytest.mark.parametrize("running", ["working", ["starting", "working"]], ids=["one", "several"])
def test_a_running_row_is_marked(jobs, logs, running):
    counts = drain(Worker(jobs.engine, outbox(running=running), deliver=working(jobs)))
    assert (counts.delivered, states(jobs), logs("flag.unknown")) == (3, ["done"] * 3, [])


def test_looper_never_writes_the_running_value(jobs):
    seen = []
    send_all(jobs.engine, outbox(running="working"), lambda row: seen.extend(states(jobs)))
    assert set(seen) <= {"new", "done"} and states(jobs) == ["done"] * 3


def test_a_running_row_that_failed_is_reported_and_retried(jobs):
    table = outbox(running="working", backoff=3600)
    assert send_all(jobs.engine, table, working(jobs, raising(OSError, "down"))) == [1, 2, 3]
    assert (table.status(jobs.engine).retrying, len(table.failed(jobs.engine))) == (3, 3)
    assert table.retry(jobs.engine, 2) == 1
    assert send_all(jobs.engine, table, working(jobs)) == [2]
    assert states(jobs) == ["new", "done", "new"]


def test_a_running_row_is_tried_again_after_its_backoff(jobs):
    def fail_at_first(row):
        if current_claim().attempt == 1:
            raise OSError("down")

    deliver = working(jobs, fail_at_first)
    with Worker(jobs.engine, outbox(running="working"), deliver=deliver, sleep=0.02).background():
        eventually(lambda: states(jobs) == ["done"] * 3)


def test_a_running_row_is_recovered_after_a_crash(jobs, spawn):
    script = """
        import os, sys
        from sqlalchemy import create_engine, text
        from looper import Flag, GiveUp, Outbox, next_for_delivery

        engine = create_engine(sys.argv[1])
        flag = Flag("state", pending="new", running="working", done="done")
        outbox = Outbox("jobs", scheduled_at=None, delivered=flag, lease=1)
        with next_for_delivery(engine, outbox)[0]:
            with engine.begin() as connection:
                connection.execute(text("UPDATE jobs SET state = 'working' WHERE id = 1"))
            os._exit(9)
    """
    spawn(script, jobs.url).ends(9)
    assert states(jobs) == ["working", "new", "new"]
    with Worker(jobs.engine, outbox(running="working"), deliver=id, sleep=0.02).background():
        eventually(lambda: states(jobs) == ["done"] * 3)


def test_a_running_row_that_looper_never_claimed_is_someone_elses(jobs):
    update(jobs, "jobs", 2, state="working")
    assert send_all(jobs.engine, outbox(running="working")) == [1, 3]
    assert states(jobs) == ["done", "working", "done"]


@pytest.mark.parametrize("column", ["BIGINT", "BIGINT NOT NULL DEFAULT 0"])
def test_a_numeric_mark_whose_unsent_rows_hold_zero_is_written_as_a_time(empty, column):
    create(empty, "posts", f"{{id}}, scheduled_at BIGINT, delivered_at {column}")
    for mark in (0, 1_600_000_100, 0):
        insert(empty, "posts", scheduled_at=1_600_000_000, delivered_at=mark)
    assert Outbox("posts").status(empty.engine).due == 2
    assert send_all(empty.engine, "posts") == [1, 3]
    first, old, third = empty.column("SELECT delivered_at FROM posts ORDER BY id")
    assert old == 1_600_000_100
    assert (first, third) == pytest.approx((time.time(), time.time()), abs=300)
    assert send_all(empty.engine, "posts") == []


@pytest.mark.only("mariadb")
@pytest.mark.parametrize(
    "column", ["DATETIME NULL", "DATETIME NOT NULL DEFAULT 0", "TIMESTAMP NOT NULL DEFAULT 0"]
)
def test_a_mark_whose_unsent_rows_hold_a_zero_date_is_written_as_a_time(empty, column):
    with empty.engine.begin() as connection:
        for statement in (
            "SET sql_mode = ''",
            "CREATE TABLE posts "
            f"(id INT PRIMARY KEY, scheduled_at DATETIME, delivered_at {column})",
            f"INSERT INTO posts VALUES (1, '{PAST}', 0), (2, '{PAST}', '{PAST}'), (3, '{PAST}', 0)",
            "SET sql_mode = DEFAULT",
        ):
            connection.exec_driver_sql(statement)
    table = Outbox("posts", timezone="UTC")
    assert send_all(empty.engine, table) == [1, 3]
    recent = "SELECT id FROM posts WHERE delivered_at > NOW() - INTERVAL 1 DAY ORDER BY id"
    assert empty.column(recent) == [1, 3]
    assert send_all(empty.engine, table) == []


def test_a_step_leaves_alone_a_running_row_that_failed_at_another_step(jobs):
    send_all(jobs.engine, outbox(3600, running="working"), working(jobs, raising(ValueError)))
    jobs.execute("UPDATE jobs SET state = 'working'")
    jobs.execute("UPDATE looper_jobs_state SET held_until = 0")
    flag = Flag("state", pending="done", done="shipped", running="working")
    next_step = Outbox("jobs", scheduled_at=None, delivered=flag)
    assert (send_all(jobs.engine, next_step), next_step.retry(jobs.engine, all=True)) == ([], 0)
    assert states(jobs) == ["working"] * 3


def test_a_parked_running_row_starts_afresh_when_it_is_rescheduled(empty):
    create(empty, "jobs", "{id}, state VARCHAR(20), scheduled_at {time}")
    insert(empty, "jobs", 2, state="new", scheduled_at=PAST)
    flag = Flag("state", pending="new", done="done", running="working")
    timed = Outbox("jobs", delivered=flag, timezone="UTC")
    send_all(empty.engine, timed, working(empty, raising(GiveUp)))
    empty.execute("UPDATE jobs SET state = 'working'")
    update(empty, "jobs", 2, scheduled_at=LATER)
    assert (send_all(empty.engine, timed), states(empty)) == ([2], ["working", "done"])


def test_a_row_cancelled_in_flight_is_retried_only_by_its_key(jobs):
    send_all(jobs.engine, outbox(), working(jobs, state="cancelled"))
    assert (outbox().retry(jobs.engine, all=True), outbox().retry(jobs.engine, 2)) == (0, 1)
    assert states(jobs) == ["cancelled", "new", "cancelled"]


def test_a_row_cancelled_in_flight_is_to_be_discarded(jobs, logs):
    send_all(jobs.engine, outbox(), working(jobs, state="withdrawn"))
    assert "if it means cancelled, discard the row" in logs("flag.unknown")[0]
    assert "If it was cancelled, discard it" in outbox().explain(jobs.engine, 1).advice
    assert outbox().discard(jobs.engine, 1) == 1
    assert (outbox().status(jobs.engine).parked, states(jobs)[0]) == (2, "withdrawn")


@pytest.mark.parametrize(
    ("pending", "warnings"),
    [("qeued", 1), ("nwe", 1), ("new", 0), ("held", 0), ("queued", 0), (["queues", "queued"], 0)],
)
def test_a_misspelt_pending_value_is_reported_once(jobs, logs, pending, warnings):
    misspelt._warn_once.cache_clear()
    update(jobs, "jobs", 2, state="queued")
    update(jobs, "jobs", 3, state="requeued" if pending == "queued" else "done")
    flag = Flag("state", pending=pending, done="done")
    for _ in range(2):
        Outbox("jobs", scheduled_at=None, delivered=flag).status(jobs.engine)
    assert len(logs("flag.unmatched")) == warnings


def test_the_first_zero_mark_is_noticed_by_a_running_worker(empty, monkeypatch):
    monkeypatch.setattr(ledger, "_DEFINITION_SECONDS", 0.1)
    create(empty, "jobs", "{id}, sent_at BIGINT")
    table = Outbox("jobs", scheduled_at=None, delivered_at="sent_at")
    with Worker(empty.engine, table, deliver=id, sleep=0.05).background():
        insert(empty, "jobs", sent_at=0)
        eventually(lambda: empty.column("SELECT sent_at FROM jobs") != [0])


def test_a_running_row_outside_where_is_counted_as_filtered(jobs):
    update(jobs, "jobs", 1, state="working")
    flag = Flag("state", pending="new", running="working", done="done")
    status = Outbox("jobs", scheduled_at=None, delivered=flag, where="id > 1").status(jobs.engine)
    assert (status.filtered, status.running, status.due) == (1, 0, 2)
