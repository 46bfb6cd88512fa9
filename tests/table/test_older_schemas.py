"""Tables with no primary key, and times that are kept as text on a server."""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import Column, Integer, MetaData, String, Table
from sqlalchemy.orm import DeclarativeBase

from looper import Backoff, ConfigError, Delete, Outbox, Worker
from looper.db.clock import Clock
from tests.internals import target_of
from tests.support import Time, deliver_all, eventually, utc
from tests.table.support import PAST, create, insert, marked, raising, send_all, update

servers = pytest.mark.only("postgresql", "mariadb")


def legacy(db, key="num INT NOT NULL", unique="UNIQUE (num)"):
    create(db, "legacy", f"{key}, box VARCHAR(9), delivered_at {{time}}{unique and ', ' + unique}")
    for no in (3, 1, 2):
        insert(db, "legacy", num=no, box="a")


def by_key(key="num", table="legacy", **options):
    return Outbox(table, scheduled_at=None, key=key, **options)


@pytest.mark.parametrize("form", ["constraint", "index", "nullable"])
def test_a_unique_column_serves_as_the_key(empty, form):
    legacy(
        empty, "num INT" + " NOT NULL" * (form != "nullable"), "UNIQUE (num)" * (form != "index")
    )
    if form == "index":
        empty.execute("CREATE UNIQUE INDEX one_each ON legacy (num)")
    outbox = by_key(backoff=Backoff(first=600))
    empty.execute(target_of(outbox, empty.engine).index_ddl())
    assert send_all(empty.engine, outbox, raising(ValueError)) == [1, 2, 3]
    assert outbox.retry(empty.engine, all=True) == 3
    assert deliver_all(empty, outbox, limit=1) == [1, 2, 3]
    assert empty.column("SELECT num FROM legacy WHERE delivered_at IS NULL") == []


def test_a_key_of_several_columns_is_in_the_order_of_its_index(empty):
    legacy(empty, unique="UNIQUE (box, num)")
    outbox = by_key(["num", "box"], delivered=Delete())
    assert send_all(empty.engine, outbox) == [("a", 1), ("a", 2), ("a", 3)]
    assert empty.execute("SELECT * FROM legacy") == []


def test_the_key_that_a_model_declares_is_taken_if_it_is_unique(empty):
    class Base(DeclarativeBase):
        pass

    class Legacy(Base):
        __tablename__ = "legacy"
        num = Column(Integer, primary_key=True)
        delivered_at = Column(Time)

    legacy(empty)
    assert send_all(empty.engine, by_key(None, Legacy)) == [1, 2, 3]


def test_the_ledger_of_such_a_table_can_be_declared():
    metadata = MetaData()
    Table("legacy", metadata, Column("num", String(9), unique=True), Column("delivered_at", Time))
    (key,) = by_key().ledger(metadata).primary_key
    assert key.type.length == 9


@pytest.mark.parametrize(
    ("unique", "key", "words"),
    [
        ("UNIQUE (num)", None, r"no primary key.*pass Outbox\(key='num'\)"),
        ("UNIQUE (num)", "box", r"no unique index.*Outbox\(key='num'\)"),
        ("UNIQUE (box, num)", "num", r"no unique index.*key=\['box', 'num'\]"),
        ("", "num", "no unique index.*create one"),
        ("PRIMARY KEY (num)", "box", "leave out key="),
        ("UNIQUE (num)", "number", "no column 'number'"),
    ],
)
def test_a_key_that_would_not_tell_rows_apart_is_refused(empty, unique, key, words):
    legacy(empty, unique=unique)
    with pytest.raises(ConfigError, match=words):
        send_all(empty.engine, by_key(key))


@pytest.mark.only("postgresql", "sqlite")
def test_a_partial_unique_index_is_no_key(empty):
    legacy(empty, unique="")
    empty.execute("CREATE UNIQUE INDEX one_each ON legacy (num) WHERE delivered_at IS NULL")
    with pytest.raises(ConfigError, match="no unique index"):
        send_all(empty.engine, by_key())


def test_a_row_with_no_key_stops_no_other_and_is_named_at_the_next_start(empty):
    legacy(empty, "num INT")
    sent = []
    with Worker(empty.engine, by_key(), deliver=sent.append, sleep=0.05).background():
        eventually(lambda: len(sent) == 3)
        insert(empty, "legacy", num=None)
        insert(empty, "legacy", num=4)
        eventually(lambda: len(sent) == 4)
    with pytest.raises(ConfigError, match=r"key 'num' is NULL.*NOT NULL"):
        send_all(empty.engine, by_key())


SPELLINGS = {
    "space": lambda at: f"{at:%Y-%m-%d %H:%M:%S}",
    "T": lambda at: at.replace(tzinfo=None).isoformat(),
    "minutes": lambda at: f"{at:%Y-%m-%dT%H:%M}",
    "Z": lambda at: f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%S.123Z}",
    "nanoseconds": lambda at: f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%S.123456789Z}",
    "east": lambda at: at.astimezone(timezone(timedelta(hours=9, minutes=30))).isoformat(),
    "west": lambda at: f"{at.astimezone(timezone(-timedelta(hours=3, minutes=30))):%F %T %z}",
    "hours": lambda at: f"{at.astimezone(timezone(timedelta(hours=-8))):%F %T}-08",
    "UTC": lambda at: f"{at.astimezone(UTC):%F %T} UTC",
}


def texts(db, kind="VARCHAR(40)", **options):
    create(db, "jobs", f"{{id}}, scheduled_at {kind}, delivered_at {kind}")
    outbox = Outbox("jobs", **options)
    db.execute(target_of(Outbox("jobs", timezone="UTC"), db.engine).index_ddl())
    return outbox


@servers
@pytest.mark.parametrize("spelling", [*SPELLINGS, "mixed"])
def test_times_in_text_are_read_as_instants(empty, spelling):
    outbox, now = texts(empty, timezone="America/Denver"), datetime.now(ZoneInfo("America/Denver"))
    spellings = list(SPELLINGS.values()) if spelling == "mixed" else [SPELLINGS[spelling]] * 9
    for n, spell in enumerate(spellings, 1):
        for minutes in (-2 * n, 2 * n):
            insert(empty, "jobs", scheduled_at=spell(now + timedelta(minutes=minutes)))
    status = outbox.status(empty.engine)
    assert (status.due, status.scheduled) == (9, 9) and 1070 < status.lag < 1200
    assert send_all(empty.engine, outbox) == list(range(17, 0, -2))
    for mark in empty.column("SELECT delivered_at FROM jobs WHERE delivered_at IS NOT NULL"):
        at = datetime.fromisoformat(mark.replace(" UTC", "Z"))
        assert abs(at.replace(tzinfo=at.tzinfo or now.tzinfo) - now) < timedelta(seconds=90)


@servers
@pytest.mark.parametrize("kind_of_text", ["TEXT", "CHAR(30)"])
def test_any_text_type_will_do_and_an_unreadable_time_is_parked(empty, kind_of_text):
    outbox = texts(empty, kind_of_text, timezone="UTC")
    bad = ["tomorrow", "2021-02-29", "2020-04-31 10:00", "2020-01-01 24:30", "", "0000-00-00"]
    for at in ["2020-02-29", PAST, *bad]:
        insert(empty, "jobs", scheduled_at=at)
    assert send_all(empty.engine, outbox) == [2, 1]
    assert sorted(each.key for each in outbox.failed(empty.engine)) == [3, 4, 5, 6, 7, 8]
    update(empty, "jobs", 3, scheduled_at=PAST)
    assert (send_all(empty.engine, outbox), marked(empty, "jobs")) == ([3], [1, 2, 3])


@servers
def test_text_needs_a_zone_only_without_an_offset(empty):
    outbox = texts(empty)
    insert(empty, "jobs", scheduled_at="2020-01-02T03:04:05Z")
    assert send_all(empty.engine, outbox) == [1]
    insert(empty, "jobs", scheduled_at=PAST)
    with pytest.raises(ConfigError, match="without a zone"):
        send_all(empty.engine, outbox)


@servers
def test_a_worker_wakes_for_a_time_in_text(empty):
    outbox, sent = texts(empty, timezone="UTC"), []
    insert(empty, "jobs", scheduled_at=(at := utc(1.5)).isoformat())
    with Worker(
        empty.engine, outbox, deliver=lambda row: sent.append(utc()), sleep=60
    ).background():
        assert eventually(lambda: sent)[0] >= at


@servers
@pytest.mark.parametrize(
    ("now", "sent"),
    [
        ("2026-03-29T01:10Z", [1, 3]),  # 03:10, after the clocks went forward
        ("2026-03-29T01:35Z", [1, 2, 3]),
        ("2026-10-25T00:20Z", [1, 2, 3]),  # the first 02:20
        ("2026-10-25T01:10Z", [1, 2, 3, 4]),  # the second 02:10
    ],
)
def test_times_in_text_around_a_change_of_the_clocks(empty, monkeypatch, now, sent):
    outbox = texts(empty, timezone="Europe/Berlin")
    for at in ("03-29 01:50", "03-29 02:30", "03-29 03:05", "10-25 02:30", "10-25 03:05"):
        insert(empty, "jobs", scheduled_at=f"2026-{at}:00")
    monkeypatch.setattr(Clock, "now", lambda *_, **__: datetime.fromisoformat(now).timestamp())
    assert sorted(deliver_all(empty, outbox)) == sent


@servers
@pytest.mark.parametrize(
    ("column", "words"), [("scheduled_at", "scheduled_at=None"), ("delivered_at", "Flag")]
)
def test_a_text_column_with_no_time_in_it_is_refused(empty, column, words):
    outbox = texts(empty, timezone="UTC")
    insert(empty, "jobs", **{column: "sent"})
    with pytest.raises(ConfigError, match=f"none of it is an ISO 8601 time.*{words}"):
        send_all(empty.engine, outbox)
