"""Groups take turns, on tables of any shape."""

import threading
import time
import uuid
from collections import Counter

import pytest

from looper import Backoff, ConfigError, Flag, Limit, Outbox, Postpone, Worker, testing
from looper.ledger.groups import finder, rota, sources
from tests.flow.support import Record, add, deliver, end_waits, keys, make, outbox, take
from tests.support import eventually
from tests.table.support import FUTURE, LATER, PAST, create, drain, send_all


@pytest.mark.parametrize("indexed", [True, False])
def test_a_backlog_does_not_keep_other_groups_waiting(empty, indexed):
    box, record = make(empty, group_by="tenant", indexed=indexed), Record()
    add(empty, [1] * 700)
    add(empty, [2, None, 3] * 2, at=LATER)
    add(empty, [1] * 700, at="2022-01-01 00:00:00.000000")
    assert drain(Worker(empty.engine, box, deliver=record)).delivered == 1406
    assert Counter(row.tenant for row in record.rows[:12]) == {1: 6, 2: 2, 3: 2, None: 2}
    assert record.ids(1) == sorted(record.ids(1))


def test_the_helper_shares_its_limit_between_the_groups(empty):
    box = make(empty, group_by="tenant")
    add(empty, [1] * 10 + [2] * 10 + [3])
    assert keys(take(empty, box, 7)) == [1, 2, 3, 11, 12, 13, 21]


def test_a_slow_group_does_not_take_every_slot(empty):
    box, free = make(empty, group_by="tenant"), threading.Event()
    add(empty, [1] * 50 + [2] * 50)
    quick = []

    def handle(row):
        quick.append(row.id) if row.tenant == 2 else free.wait(20)

    with Worker(empty.engine, box, deliver=handle, concurrency=4).background():
        try:
            eventually(lambda: len(quick) == 50)
        finally:
            free.set()


@pytest.mark.parametrize("indexed", [True, False])
def test_priority_applies_within_a_group(empty, indexed):
    box = make(
        empty,
        "tenant INT, priority INT",
        group_by="tenant",
        order_by="priority desc",
        null_is_due=True,
        in_order=True,
        indexed=indexed,
    )
    for priority, at in [(None, PAST), (1, PAST), (5, LATER), (5, PAST), (5, None), (9, FUTURE)]:
        add(empty, [1, 2], at=at, priority=priority)
    drain(Worker(empty.engine, box, deliver=(record := Record())))
    assert (record.ids(1), record.ids(2)) == ([9, 7, 5, 3, 1], [10, 8, 6, 4, 2])


@pytest.mark.parametrize("indexed", [True, False])
def test_groups_of_two_columns_are_all_found_behind_a_blocked_one(empty, monkeypatch, indexed):
    monkeypatch.setattr(finder, "_ROWS", 3)
    columns = "tenant INT, region VARCHAR(5)"
    box = make(empty, columns, group_by=["tenant", "region"], in_order=True, indexed=indexed)
    add(empty, [1] * 9, region="a")
    take(empty, box, 1)[0].fail("down")
    for region in ("a", "b", None):
        add(empty, [None, 2, 3, 4, 5] * 4 + [1] * (region != "a"), at=LATER, region=region)
    add(empty, [1] * 9, region="a", at="2022-01-01 00:00:00.000000")
    assert len(send_all(empty.engine, box)) == 62
    assert empty.column("SELECT count(*) FROM events WHERE delivered_at IS NULL") == [18]


def kinds_of_group(db):
    one, two = str(uuid.uuid4()), str(uuid.uuid4())
    if db.kind == "postgresql":
        db.execute("CREATE EXTENSION citext; CREATE TYPE size AS ENUM ('z', 'a')")
    return db.pick(
        sqlite={
            "TEXT COLLATE NOCASE": ["é'a", "é'A", "b"],
            "TEXT COLLATE RTRIM": ["A", "A ", "a"],
            "UUID": [one, one, two],
            "BOOLEAN": [True, True, False],
        },
        postgresql={
            "citext": ["é'a", "é'A", "b"],
            "char(3)": ["A", "A ", "a"],
            "uuid": [one, one, two],
            "boolean": [True, True, False],
            "size": ["z", "z", "a"],
            "numeric": ["1.0", "1.00", "2"],
        },
        mariadb={
            "VARCHAR(9) COLLATE utf8mb4_general_ci": ["é'a", "E'A ", "b"],
            "VARCHAR(9) CHARSET latin1": ["é", "É", "b"],
            "BINARY(2)": [b"\xff\0", b"\xff\0", b"\xfe\0"],
            "ENUM('z', 'a')": ["z", "z", "a"],
            "TEXT": ["x" * 300, "x" * 300, "x" * 301],
        },
    )


def test_values_that_the_database_takes_as_equal_are_one_group(empty, monkeypatch):
    monkeypatch.setattr(finder, "_ROWS", 2)
    for kind, values in kinds_of_group(empty).items():
        limit = Limit(running=1)
        box = make(empty, f"tenant {kind}", group_by="tenant", group_limit=limit)
        add(empty, values)
        first = take(empty, box)
        assert (keys(first), take(empty, box)) == ([1, 3], []), kind
        deliver(*first)
        assert send_all(empty.engine, box) == [2], kind
        empty.execute("DROP TABLE events")
        empty.engine.dispose()


def test_a_retry_queues_by_the_end_of_its_wait_within_its_group(empty):
    box = make(empty, group_by="tenant")
    add(empty, [1] * 4)
    take(empty, box, 1)[0].fail("down")
    empty.execute("UPDATE looper_events_delivered_at SET held_until = 1.7e9")
    assert send_all(empty.engine, box) == [2, 3, 4, 1]


@pytest.mark.only("postgresql", "mariadb")
def test_locked_rows_do_not_hold_up_a_group_that_is_not_in_order(empty):
    box = make(empty, group_by="tenant")
    add(empty, [1] * 20)
    take(empty, box, 1)[0].release()
    with empty.engine.begin() as application:
        for key in range(1, 13):
            application.exec_driver_sql(f"UPDATE events SET tenant = 1 WHERE id = {key}")
        assert keys(take(empty, box, 2)) == [13, 14]


def test_a_group_with_many_waiting_rows_gets_a_scan_of_its_own(empty, monkeypatch):
    for name, value in {"_DEEP": 20, "_SLOW_SECONDS": -1}.items():
        monkeypatch.setattr(sources, name, value)
    scans, scan = [], sources.Sources._scan
    monkeypatch.setattr(sources.Sources, "_scan", lambda *a: scans.append(a[3].values) or scan(*a))
    box = make(empty, group_by="tenant", backoff=Backoff(first=3600))
    add(empty, [None] * 30)
    send_all(empty.engine, box, lambda row: 1 / 0)
    add(empty, [None, 2] * 40, at=LATER)
    assert sorted(send_all(empty.engine, box)) == list(range(31, 111))
    assert set(scans) == {(None,)}
    end_waits(empty)
    assert send_all(empty.engine, box) != [] == box.failed(empty.engine)


def test_more_groups_than_the_rota_holds_all_get_turns(empty, monkeypatch):
    monkeypatch.setattr(rota, "MOST", 5)
    monkeypatch.setattr(finder, "_ROWS", 4)
    note_step = finder.Finder.note_step  # as on a machine so idle that no walk is put off
    monkeypatch.setattr(finder.Finder, "note_step", lambda self, wasted: note_step(self, 0))
    box, record = make(empty, group_by="tenant"), Record()
    add(empty, [tenant for tenant in range(20) for _ in range(30)])
    drain(Worker(empty.engine, box, deliver=lambda row: record(row) or time.sleep(0.001)))
    assert len(record.rows) == 600 and len({row.tenant for row in record.rows[:450]}) == 20
    assert empty.execute("SELECT * FROM looper_events_delivered_at") == []


def test_a_status_with_no_time_can_be_grouped_in_a_tests_transaction(empty):
    create(empty, "events", "id INT PRIMARY KEY, tenant INT, status VARCHAR(9)")
    flag, seen = Flag("status", pending=["new", "again"], done="sent"), []
    box = Outbox("events", scheduled_at=None, delivered=flag, group_by="tenant", in_order=True)

    def handle(row):
        seen.append(row.id)
        if row.id == 2:
            raise Postpone(60, scope="group")

    with empty.engine.connect() as connection:
        connection.exec_driver_sql(
            "INSERT INTO events VALUES (1, 1, 'again'), (2, 1, 'new'), (3, 1, 'new'), (4, 2, 'new')"
        )
        testing.drain(Worker(table=box, deliver=handle), db=connection)
    assert seen == [1, 4, 2]


@pytest.mark.parametrize(
    ("make_it", "words"),
    [
        (lambda: outbox(group_limit=Limit(running=1)), "needs group_by"),
        (lambda: outbox(limit=5), "takes Limit"),
        (lambda: outbox(in_order="yes"), "True or False"),
        (lambda: outbox(group_by="delivered_at"), "both the group and the mark"),
        (lambda: outbox(group_by=list("abcde")), "up to 4"),
        (lambda: Limit(), "running=, rate= or both"),
        (lambda: Limit(running=0), "at least 1"),
        (lambda: Limit(running=1, per=60), "pass rate= too"),
        (lambda: Limit(rate=1, name="x" * 61), "1 to 60"),
        (lambda: Postpone(1, scope="tenant"), "'group' or 'all'"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(make_it, words):
    with pytest.raises(ConfigError, match=words):
        make_it()


@pytest.mark.only("sqlite")
def test_a_column_that_cannot_make_groups_is_refused(empty):
    make(empty, "tenant JSON")
    with pytest.raises(ConfigError, match="group_by can't use 'tenant'"):
        take(empty, outbox(group_by="tenant"))
    with pytest.raises(ConfigError, match="group_by="):
        take(empty, outbox(group_by="tennant"))

    class Misplaced(Worker):
        table, in_order = outbox(), True

    with pytest.raises(ConfigError, match="in_order is the table's option"):
        Misplaced(empty.engine, deliver=id).drain()


def test_a_tests_transaction_is_not_committed_by_the_first_use_of_groups(empty):
    make(empty)
    take(empty, outbox())
    with empty.engine.connect() as connection:
        connection.exec_driver_sql(f"INSERT INTO events VALUES (1, 1, '{PAST}', NULL)")
        worker = Worker(table=outbox(group_by="tenant"), deliver=id)
        assert testing.drain(worker, db=connection).delivered == 1
    assert empty.execute("SELECT * FROM events") == []
