"""`order_by` and `null_is_due`: which due row goes next."""

import random
from datetime import datetime, timedelta

import pytest
from sqlalchemy import Column, Integer, MetaData, Table, desc, func
from sqlalchemy.orm import DeclarativeBase

from looper import Backoff, ConfigError, Flag, GiveUp, Outbox, Worker, next_for_delivery
from looper.ledger import lanes
from tests.internals import target_of
from tests.support import Time, deliver_all, eventually, keys, utc
from tests.table.support import FUTURE, LATER, PAST, create, insert, raising, send_all, update


def make(db, columns="priority INT", indexed=True, **options):
    create(db, "jobs", f"{{id}}, {columns}, scheduled_at {{time}}, delivered_at {{time}}")
    outbox = Outbox("jobs", timezone="UTC", **({"order_by": "priority desc"} | options))
    if indexed:
        db.execute(target_of(outbox, db.engine).index_ddl())
    assert target_of(outbox, db.engine).indexes.sufficient == indexed
    return outbox


def add(db, *priorities, at=PAST):
    statement = "INSERT INTO jobs (priority, scheduled_at) VALUES (:priority, :at)"
    db.execute(statement, [{"priority": each, "at": at} for each in priorities])


@pytest.fixture
def short_spans(monkeypatch):
    """A few rows then make a crowded level."""
    monkeypatch.setattr(lanes, "_LEAST_SPAN", 2)


@pytest.mark.parametrize("indexed", [True, False], ids=["indexed", "unindexed"])
def test_due_rows_go_by_level_then_time_then_key_with_null_last(empty, indexed):
    outbox = make(empty, indexed=indexed)
    add(empty, 1, None, 5, at=LATER)
    add(empty, 1, None, 5, 5)
    add(empty, 9, at=FUTURE)
    assert send_all(empty.engine, outbox) == [6, 7, 3, 4, 1, 5, 2]


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_levels_is_delivered_in_the_order_that_sorting_gives(empty, short_spans, seed):
    chance = random.Random(seed)
    signs = [chance.choice([1, -1]) for _ in "ab"]
    order_by = [f"{name} {'asc' if s > 0 else 'desc'}" for name, s in zip("ab", signs, strict=True)]
    flag = Flag("state", pending=["new", "again"], done="done")
    outbox = make(
        empty,
        "a INT, b INT, state VARCHAR(9)",
        order_by=order_by,
        null_is_due=(null_is_due := seed % 3 > 0),
        delivered=flag,
    )
    rows = [
        {
            "a": chance.choice([None, 3, 3, 3, 7, chance.randrange(40)]),
            "b": chance.choice([None, 0, 0, chance.randrange(9)]),
            "at": chance.choice([None, PAST, PAST, LATER, FUTURE]),
            "state": chance.choice(["new", "new", "again", "done"]),
        }
        for _ in range(300)
    ]
    empty.execute("INSERT INTO jobs (a, b, scheduled_at, state) VALUES (:a, :b, :at, :state)", rows)

    def place(key):
        row = rows[key - 1]
        levels = [(row[n] is None, (row[n] or 0) * s) for n, s in zip("ab", signs, strict=True)]
        return *levels, row["at"] or "", key

    due = [PAST, LATER, *([None] if null_is_due else [])]
    wanted = [n for n, row in enumerate(rows, 1) if row["state"] != "done" and row["at"] in due]
    if seed % 2:
        sent = deliver_all(empty, outbox, limit=chance.choice([1, 3, 10]))
    else:
        sent = send_all(empty.engine, outbox)
    assert sent == sorted(wanted, key=place)


@pytest.mark.parametrize("form", ["text", "single", "decimal", "time", "boolean", "enum"])
@pytest.mark.parametrize("direction", ["asc", "desc"])
def test_a_level_may_be_of_any_type_that_sorts(empty, short_spans, form, direction):
    start = datetime(2020, 1, 1, 0, 0, 0, 100001)
    if form == "enum" and empty.kind == "postgresql":
        empty.execute("CREATE TYPE urgency AS ENUM ('low', 'medium', 'high')")
    enum = empty.pick(sqlite="TEXT", postgresql="urgency", mariadb="ENUM('low', 'medium', 'high')")
    names = ["high", "low", "medium"] if empty.kind == "sqlite" else ["low", "medium", "high"]
    column, levels = {
        "text": ("VARCHAR(20)", ["a'1", "b:2", "c%3"]),
        "single": ("REAL" if empty.kind == "postgresql" else "FLOAT", [0.1, 0.2, 0.3]),
        "decimal": ("NUMERIC(6, 2)", [-0.1, 0, 0.3]),
        "time": ("{time}", [str(start + timedelta(microseconds=n)) for n in range(3)]),
        "boolean": ("BOOLEAN", [False, True]),
        "enum": (enum, names),
    }[form]
    outbox = make(empty, f"priority {column}", order_by=f"priority {direction}")
    add(empty, *levels * 5)
    sign = 1 if direction == "asc" else -1
    wanted = sorted(range(1, 5 * len(levels) + 1), key=lambda n: sign * ((n - 1) % len(levels)))
    assert deliver_all(empty, outbox, limit=2) == wanted


def test_the_ways_to_write_an_order_mean_the_same():
    class Base(DeclarativeBase):
        pass

    class Job(Base):
        __tablename__ = "jobs"
        id = Column(Integer, primary_key=True)
        rank = Column("priority", Integer)

    table = Job.__table__
    ways = [
        "priority desc, id",
        ' "priority"  DESC NULLS LAST,id asc',
        ["-priority", "id"],
        [table.c.priority.desc(), table.c.id],
        (Job.rank.desc().nulls_last(), Job.id),
        [desc("priority"), Job.id.asc()],
    ]
    orders = {Outbox(Job, order_by=way).order_by for way in ways}
    assert orders == {(("priority", True), ("id", False))}


JOBS = Table("jobs", MetaData(), Column("priority", Integer), Column("scheduled_at", Time))


@pytest.mark.parametrize(
    ("order_by", "words"),
    [
        ("abs(priority)", "generated column"),
        (func.abs(JOBS.c.priority).desc(), "generated column"),
        (JOBS.c.priority + 1, "generated column"),
        (5, "takes columns"),
        ("priority,", "takes columns"),
        ("priority nulls first", "NULL last"),
        (JOBS.c.priority.nulls_first(), "NULL last"),
    ],
)
def test_an_order_that_is_not_by_columns_is_refused(order_by, words):
    with pytest.raises(ConfigError, match=words):
        Outbox("jobs", order_by=order_by)


@pytest.mark.parametrize(
    ("order_by", "words"),
    [("priority dsc", "no column 'priority dsc'"), ("data", "can't use 'data'")],
)
def test_a_column_that_cannot_order_is_refused_at_start(empty, order_by, words):
    make(empty, f"priority INT, data {'bytea' if empty.kind == 'postgresql' else 'BLOB'}")
    with pytest.raises(ConfigError, match=words):
        send_all(empty.engine, Outbox("jobs", timezone="UTC", order_by=order_by))


def test_the_key_or_the_time_may_be_the_order(empty):
    outbox = make(empty, order_by="id desc")
    add(empty, *[0] * 250)
    assert send_all(empty.engine, outbox) == list(range(250, 0, -1))
    add(empty, 0)
    add(empty, 0, at=LATER)
    latest = Outbox("jobs", timezone="UTC", order_by="scheduled_at desc")
    assert send_all(empty.engine, latest) == [252, 251]


def test_an_order_may_end_with_the_usual_one(empty):
    outbox = make(empty, order_by="priority desc, scheduled_at, id")
    assert [rank.column.name for rank in target_of(outbox, empty.engine).table.ranks] == [
        "priority"
    ]


def test_a_high_row_passes_the_backlog_at_the_next_claim(empty):
    outbox = make(empty)
    add(empty, *[1] * 500)
    held = next_for_delivery(empty.engine, outbox, limit=10)
    add(empty, 2, at=LATER)
    eventually(lambda: held.extend(next_for_delivery(empty.engine, outbox)) or 501 in keys(held))
    assert len(held) < 100


def test_a_retry_keeps_its_level(empty):
    outbox = make(empty, backoff=Backoff(first=600))
    add(empty, 1, 5, 9)
    send_all(empty.engine, outbox, raising(ValueError))
    add(empty, 1, 5, 7, None)
    empty.execute("UPDATE looper_jobs_delivered_at SET held_until = 1.7e9")
    assert send_all(empty.engine, outbox) == [3, 6, 5, 2, 4, 1, 7]


def test_parked_and_locked_rows_hold_up_no_level(empty, short_spans):
    outbox = make(empty)
    add(empty, 9, 9, 9, 8, 7)
    send_all(empty.engine, outbox, raising(GiveUp, "no"))
    add(empty, 6, 5, 5, 5, 4, 1)
    with empty.engine.connect() as application:
        locked = [] if empty.kind == "sqlite" else [6, 7]
        for key in locked:
            application.exec_driver_sql(f"UPDATE jobs SET priority = priority WHERE id = {key}")
        sent = deliver_all(empty, outbox, limit=1)
    assert sent == [key for key in range(6, 12) if key not in locked]
    assert deliver_all(empty, outbox) == locked


def test_a_worker_wakes_for_a_row_of_any_level(empty, short_spans):
    outbox, sent = make(empty), []
    add(empty, 9, 9, 9, 9, 1, at=FUTURE)
    add(empty, 9, 1, None, at=str(utc(1.5)))
    with Worker(
        empty.engine, outbox, deliver=lambda row: sent.append(row.id), sleep=60
    ).background():
        eventually(lambda: sent == [6, 7, 8])


class TestNullIsDue:
    @pytest.fixture
    def outbox(self, empty):
        return make(empty, order_by=None, null_is_due=True, backoff=Backoff(first=600))

    def test_a_row_with_no_time_is_due_and_goes_first(self, empty, outbox):
        for at in (PAST, None, FUTURE, None):
            add(empty, 0, at=at)
        status = outbox.status(empty.engine)
        assert (status.due, status.scheduled, status.unscheduled) == (3, 1, 0)
        assert send_all(empty.engine, outbox) == [2, 4, 1]

    def test_it_fails_waits_and_is_rescheduled_like_any_other(self, empty, outbox):
        add(empty, 0, 0, at=None)
        assert send_all(empty.engine, outbox, raising(ValueError)) == [1, 2]
        status = outbox.status(empty.engine)
        assert (status.retrying, status.due, send_all(empty.engine, outbox)) == (2, 0, [])
        update(empty, "jobs", 2, scheduled_at=PAST)
        assert send_all(empty.engine, outbox) == [2]

    def test_a_handler_may_empty_the_time_and_scrub_the_row(self, empty):
        outbox = make(empty, "body TEXT", order_by=None, null_is_due=True)
        insert(empty, "jobs", 2, body="secret", scheduled_at=PAST)

        def scrub(row):
            update(empty, "jobs", row.id, body="scrubbed", scheduled_at=None)

        empty.execute("INSERT INTO jobs (body, delivered_at) VALUES ('last', '2020-01-01')")
        assert send_all(empty.engine, outbox, scrub) == [1, 2]
        assert outbox.status(empty.engine).due == 0

    def test_retries_take_turns_with_a_backlog_that_has_no_time(self, empty, outbox):
        add(empty, 0, 0, at=None)
        send_all(empty.engine, outbox, raising(ValueError))
        add(empty, *[0] * 20, at=None)
        empty.execute("UPDATE looper_jobs_delivered_at SET held_until = 1.7e9")
        assert {1, 2} < set(send_all(empty.engine, outbox)[:4])
