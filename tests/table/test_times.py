"""Every form of time is compared as an instant, and marked in the column's own form."""

import random
import re
import time
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import event, text

from looper import Outbox, Worker, next_for_delivery, testing
from tests.support import deliver_all, eventually, keys

BERLIN = ZoneInfo("Europe/Berlin")
IN_UTC = Outbox("t", timezone="UTC")


@pytest.fixture(autouse=True)
def zones_all_differ(empty, monkeypatch):
    """The test servers run at +05:30. Put the process and the connections elsewhere again."""
    setting = empty.pick(
        postgresql="SET timezone = 'America/Denver'", mariadb="SET time_zone = '-07:00'"
    )
    if setting:

        @event.listens_for(empty.engine, "connect")
        def set_zone(connection, _):
            connection.cursor().execute(setting)
            connection.commit()

    monkeypatch.setenv("TZ", "Pacific/Auckland")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def table(db, column_type, values):
    db.execute(
        f"CREATE TABLE t (id INT PRIMARY KEY, scheduled_at {column_type} NULL, "
        f"delivered_at {column_type} NULL)"
    )
    rows = [{"id": n, "at": value} for n, value in enumerate(values, 1)]
    db.execute(text("INSERT INTO t VALUES (:id, :at, NULL)"), rows)


def naive(zone):
    def write(moment):
        return str(moment.astimezone(zone).replace(tzinfo=None))

    def read(value):
        return datetime.fromisoformat(str(value)).replace(tzinfo=zone).timestamp()

    return write, read


AWARE = (
    lambda m: m.astimezone(BERLIN).isoformat(),
    lambda v: datetime.fromisoformat(str(v)).timestamp(),
)
FORMS = {
    "naive": ({"": "TIMESTAMP", "mariadb": "DATETIME(6)"}, "UTC", *naive(UTC)),
    "whole seconds": ({"": "TIMESTAMP(0)", "mariadb": "DATETIME"}, "UTC", *naive(UTC)),
    "naive in a zone": ({"": "TIMESTAMP", "mariadb": "DATETIME"}, "Europe/Berlin", *naive(BERLIN)),
    "aware": ({"": "TIMESTAMPTZ", "mariadb": "TIMESTAMP(3)"}, "Asia/Tokyo", *AWARE),
    "seconds": ({"": "INTEGER"}, "Asia/Tokyo", lambda m: int(m.timestamp()), float),
    "fractions": ({"": "DOUBLE PRECISION"}, "UTC", datetime.timestamp, float),
    "decimals": ({"": "DECIMAL(16, 3)"}, "UTC", datetime.timestamp, float),
    "milliseconds": (
        {"": "BIGINT"},
        "UTC",
        lambda m: int(m.timestamp() * 1000),
        lambda v: v / 1000,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_exactly_the_due_rows_in_order_and_a_mark_of_the_same_form(empty, form):
    types, zone, write, read = FORMS[form]
    if form == "aware" and empty.mysql:
        write, read = naive(timezone(timedelta(hours=-7)))
    now = datetime.now(UTC)
    offsets = [-5, 600, -7200, 40_000, -40_000, 3]
    table(
        empty,
        empty.pick(**types) or types[""],
        [write(now + timedelta(seconds=s)) for s in offsets],
    )
    outbox, seen = Outbox("t", timezone=zone), []
    assert 39_990 < outbox.status(empty.engine).lag < 40_020

    def deliver(row):
        seen.append((row.id, time.time()))

    with Worker(empty.engine, outbox, deliver=deliver, sleep=600).background():
        eventually(lambda: len(seen) == 4)
    assert [key for key, _ in seen] == [5, 3, 1, 6]
    assert seen[3][1] >= read(empty.column("SELECT scheduled_at FROM t WHERE id = 6")[0])
    for mark in empty.column("SELECT delivered_at FROM t WHERE delivered_at IS NOT NULL"):
        assert now.timestamp() - 1 <= read(mark) <= time.time()


def run_at(db, outbox, moment):
    seen = []
    worker = Worker(db.engine, outbox, deliver=lambda row: seen.append(row.id))
    testing.drain(worker, now=datetime.fromisoformat(moment))
    return seen


def test_a_date_is_due_from_midnight_in_the_zone(empty):
    table(empty, "DATE", ["2030-06-02", "2030-06-01"])
    outbox = Outbox("t", timezone="Europe/Berlin")
    assert run_at(empty, outbox, "2030-06-01T21:59:59Z") == [2]
    assert run_at(empty, outbox, "2030-06-01T22:00:00Z") == [1]
    marks = empty.column("SELECT delivered_at FROM t ORDER BY id")
    assert [date.fromisoformat(str(mark)) for mark in marks] == [date(2030, 6, 2), date(2030, 6, 1)]


@pytest.mark.parametrize(
    ("day", "steps"),
    [
        # 02:30 is skipped, and means 03:30.
        ("2030-03-31", {"00:58": [], "00:59": [1], "01:10": [3], "01:29": [], "01:30": [2]}),
        # 02:30 comes twice. A worker that was away for the first still owes it at the second 02:10.
        ("2030-10-27", {"00:29": [1], "01:10": [2], "02:09": [], "02:10": [3]}),
    ],
    ids=["spring", "autumn"],
)
def test_daylight_saving_changes(empty, day, steps):
    times = [f"{day} {at}:00" for at in ("01:59", "02:30", "03:10")]
    table(empty, "DATETIME" if empty.mysql else "TIMESTAMP", times)
    outbox = Outbox("t", timezone="Europe/Berlin")
    assert {at: run_at(empty, outbox, f"{day}T{at}Z") for at in steps} == steps


SPELLINGS = [
    lambda m: f"{m:%Y-%m-%d %H:%M:%S}",
    lambda m: f"{m:%Y-%m-%dT%H:%M}",
    lambda m: f"{m:%Y-%m-%dT%H:%M:%S}.000Z",
    lambda m: f"{m:%Y-%m-%d %H:%M:%S} UTC",
    lambda m: f"{m:%Y%m%dT%H%M%S}Z",
    lambda m: m.astimezone(timezone(timedelta(hours=14))).isoformat(),
    lambda m: f"{m.astimezone(timezone(timedelta(hours=-11))):%Y-%m-%d %H:%M:%S%z}",
    lambda m: int(m.timestamp()),
    lambda m: int(m.timestamp() * 1000),
]


@pytest.mark.only("sqlite")
def test_mixed_spellings_in_one_column(empty):
    chance, now = random.Random(1), datetime.now(UTC).replace(second=0, microsecond=0)
    minutes = chance.sample([*range(-2500, 0), *range(10, 500)], 2990)
    table(
        empty, "DATETIME", [chance.choice(SPELLINGS)(now + timedelta(minutes=m)) for m in minutes]
    )
    seen = []
    Worker(empty.engine, IN_UTC, deliver=lambda row: seen.append(minutes[row.id - 1])).drain()
    assert seen == list(range(-2500, 0))


@pytest.mark.only("sqlite")
def test_a_new_spelling_is_noticed_by_a_running_worker(empty):
    table(empty, "TEXT", [SPELLINGS[0](datetime.now(UTC) + timedelta(days=1))])
    with Worker(empty.engine, IN_UTC, deliver=id).background():
        empty.execute(
            text("INSERT INTO t VALUES (2, :at, NULL)"), {"at": SPELLINGS[5](datetime.now(UTC))}
        )
        eventually(lambda: empty.column("SELECT id FROM t WHERE delivered_at IS NOT NULL") == [2])


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    "like",
    ["2020-01-02T03:04:05.678Z", "2020-01-02 03:04:05", "2020-01-02T03:04:05+02:00", "1577934245"],
)
def test_a_text_mark_is_spelt_as_the_schedule_is(empty, like):
    table(empty, "TEXT", [like])
    assert deliver_all(empty, IN_UTC) == [1]
    (mark,) = empty.column("SELECT delivered_at FROM t")
    assert re.sub(r"\d", "0", mark) == re.sub(r"\d", "0", like) and mark > like


@pytest.mark.only("sqlite")
def test_earlier_marks_decide_the_spelling(empty):
    table(empty, "DATETIME", ["2020-01-02 03:04:05"] * 2)
    empty.execute("UPDATE t SET delivered_at = 1577934245000 WHERE id = 1")
    assert deliver_all(empty, IN_UTC) == [2]
    assert abs(empty.column("SELECT max(delivered_at) FROM t")[0] / 1000 - time.time()) < 30


UNREADABLE = {
    "sqlite": (
        "DATETIME",
        "2020-01-01 00:00:00",
        ["tomorrow", "", "01/02/2099", "2020-02-30 00:00:00", "31.12.2020", 20990102],
    ),
    "postgresql": ("BIGINT", 1577836800, [20990102, 1577836800 * 10**6]),
    "mariadb": ("DATETIME", "2020-01-01 00:00:00", ["0000-00-00 00:00:00", "2020-00-10 00:00:00"]),
}


def test_an_unreadable_time_is_reported_by_key_and_runs_once_corrected(empty, logs):
    column_type, good, bad = empty.pick(**UNREADABLE)
    if empty.mysql:
        event.listen(
            empty.engine,
            "connect",
            lambda c, _: c.cursor().execute("SET sql_mode = 'STRICT_ALL_TABLES'"),
        )
    table(empty, column_type, [good, *bad])
    assert deliver_all(empty, IN_UTC) == [1]
    failures = IN_UTC.failed(empty.engine)
    assert [failure.key for failure in failures] == list(range(2, len(bad) + 2))
    assert all("can't be read as a time" in failure.error for failure in failures)
    assert "key=2" in logs("row.parked")[0]
    empty.execute(text("UPDATE t SET scheduled_at = :at WHERE id = 2"), {"at": good})
    assert keys(next_for_delivery(empty.engine, IN_UTC, limit=9)) == [2]


@pytest.mark.only("postgresql", "mariadb")
def test_a_worker_whose_clock_is_ten_minutes_fast_is_not_early_and_robs_no_one(empty, monkeypatch):
    now = time.time()
    table(empty, "BIGINT", [int(now) + offset for offset in (-9, -8, 300)])
    held = next_for_delivery(empty.url, IN_UTC)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 600)
    assert deliver_all(empty, IN_UTC) == [2]
    assert empty.column("SELECT flagged FROM looper_t_delivered_at") == [0] and held
    assert abs(empty.column("SELECT max(delivered_at) FROM t")[0] - now) < 60
