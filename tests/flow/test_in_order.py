"""A group's rows run one at a time, and none overtakes another."""

import time

import pytest
from sqlalchemy import text

from looper import (
    Backoff,
    ClaimLost,
    Flag,
    GiveUp,
    Postpone,
    Worker,
    current_claim,
    next_for_delivery,
)
from looper.db.transaction import ORDINARY
from looper.ledger.admission import Capacity
from looper.ledger.draft import Demand
from looper.ledger.groups import search
from looper.ledger.groups.round import FULL_SPEED
from tests.flow.support import LEDGER, Record, add, deliver, keys, make, outbox, take
from tests.support import eventually
from tests.table.support import FUTURE, LATER, create, drain, marked, send_all, update

IN_ORDER = {"group_by": "tenant", "in_order": True}


def test_workers_keep_each_group_in_order_through_failures(empty, handler):
    box = make(empty, **IN_ORDER, backoff=Backoff(first=0.01))
    add(empty, [1, 2, 3, None] * 60)
    record, failed = Record(), set()

    def handle(row):
        record(row)
        if row.id % 25 == 0 and row.id not in failed:
            failed.add(row.id)
            raise OSError("down")

    options = {"deliver": handler(handle), "concurrency": 3, "sleep": 0.02}
    with (
        Worker(empty.url, box, **options).background(),
        Worker(empty.url, box, **options).background(),
    ):
        eventually(lambda: len(marked(empty, "events")) == 240)
    for first, tenant in enumerate([1, 2, 3, None], 1):
        expected = [key for key in range(first, 241, 4) for _ in range(1 + (key in failed))]
        assert (record.ids(tenant), record.most[tenant]) == (expected, 1)


def test_without_group_by_all_rows_are_one_group(empty):
    box, record = make(empty, in_order=True), Record(0.001)
    add(empty, [1, 2] * 20)
    drain(Worker(empty.engine, box, deliver=record, concurrency=5))
    assert ([row.id for row in record.rows], record.most["all"]) == (list(range(1, 41)), 1)


@pytest.mark.parametrize("error", [OSError(), Postpone(60), GiveUp()], ids=repr)
def test_nothing_overtakes_a_row_that_waits_until_it_is_retried(empty, error):
    box = make(empty, "tenant INT, priority INT", **IN_ORDER, order_by="priority desc")
    add(empty, [1, 1, 2], priority=0)
    take(empty, box, 1)[0].fail(error)
    add(empty, [1], priority=9)
    assert send_all(empty.engine, box) == [3]
    assert box.retry(empty.engine, 1) == 1
    assert send_all(empty.engine, box) == [4, 1, 2]


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM events",
        f"UPDATE events SET scheduled_at = '{FUTURE}'",
        "UPDATE events SET scheduled_at = NULL",
        "UPDATE events SET tenant = 0",
        f"UPDATE events SET delivered_at = '{LATER}'",
    ],
)
def test_a_parked_row_that_is_withdrawn_holds_up_nothing(empty, edit):
    box = make(empty, **IN_ORDER, where="tenant > 0")
    add(empty, [1, 1])
    take(empty, box, 1)[0].fail(GiveUp())
    empty.execute(f"{edit} WHERE id = 1")
    assert send_all(empty.engine, box) == [2]


def test_a_late_row_runs_next_and_never_beside_another(empty):
    box = make(empty, **IN_ORDER)
    add(empty, [1, 1], at=LATER)
    (running,) = take(empty, box, 1)
    with running:
        add(empty, [1])
        assert take(empty, outbox(**IN_ORDER, lease=31)) == []
    assert send_all(empty.engine, box) == [3, 2]


def test_a_row_that_is_moved_while_it_runs_keeps_both_groups_waiting(empty):
    box = make(empty, **IN_ORDER)
    add(empty, [1, 1, 2, 3])
    with take(empty, box, 1)[0]:
        update(empty, "events", 1, tenant=2)
        assert keys(take(empty, box)) == [4]


def test_a_claimed_row_that_is_moved_to_a_busy_group_is_given_back(empty):
    box = make(empty, **IN_ORDER)
    add(empty, [1, 2])
    first, second = take(empty, box)
    with first:
        update(empty, "events", 2, tenant=1)
        time.sleep(0.11)
        assert not second.ready()


def test_rows_that_failed_before_there_were_groups_are_not_overtaken(empty):
    create(
        empty, "events", "id INT PRIMARY KEY, tenant INT, scheduled_at {time}, status VARCHAR(9)"
    )
    flag = Flag("status", pending="new", done="sent", failed="failed")
    add(empty, [1, 1, 2], status="new")
    take(empty, outbox(delivered=flag), 1)[0].fail(GiveUp())
    assert send_all(empty.engine, outbox(delivered=flag, **IN_ORDER)) == [3]


@pytest.mark.parametrize("status", ["failed", "busy"])
def test_a_row_that_the_application_took_out_of_line_holds_up_nothing(empty, status):
    create(
        empty, "events", "id INT PRIMARY KEY, tenant INT, scheduled_at {time}, status VARCHAR(9)"
    )
    flag = Flag("status", pending="new", running="busy", done="sent", failed="failed")
    add(empty, [1, 1, 1], status="new")
    update(empty, "events", 1, status=status)
    assert send_all(empty.engine, outbox(delivered=flag, **IN_ORDER)) == [2, 3]


def test_a_handler_that_writes_its_own_status_is_not_overtaken(empty):
    create(
        empty, "events", "id INT PRIMARY KEY, tenant INT, scheduled_at {time}, status VARCHAR(9)"
    )
    flag = Flag("status", pending="new", running="busy", done="sent", failed="failed")
    box = outbox(delivered=flag, **IN_ORDER)
    add(empty, [1] * 30, status="new")

    def handle(row):
        update(empty, "events", row.id, status="failed" if row.id == 25 else "busy")
        assert row.id != 20 or current_claim().attempt > 1

    assert send_all(empty.engine, box, handle) == list(range(1, 21))
    empty.execute("UPDATE looper_events_status SET held_until = 1")
    assert send_all(empty.engine, box, handle) == list(range(20, 26))


@pytest.mark.only("postgresql", "mariadb")
def test_a_locked_row_is_never_skipped(empty):
    box = make(empty, **IN_ORDER)
    add(empty, [1, 1, 1, 2, 2])
    take(empty, box, 1)[0].release()
    with empty.engine.begin() as application:
        for key in (2, 4):
            application.execute(text(f"UPDATE events SET tenant = tenant WHERE id = {key}"))
        assert send_all(empty.engine, box) == [1]


@pytest.mark.only("postgresql", "mariadb")
def test_a_locked_row_is_not_skipped_at_full_speed(empty):
    box, sent = make(empty, **IN_ORDER), []
    add(empty, [1, 2] * 1000)
    worker = Worker(empty.engine, box, deliver=lambda row: sent.append(row.id), sleep=0.05)
    with empty.engine.connect() as application:
        application.execute(text("UPDATE events SET tenant = tenant WHERE id = 1501"))
        with worker.background():
            eventually(lambda: {1499, 2000} <= set(sent))
            assert [key for key in sent if key % 2] == list(range(1, 1501, 2))
            application.rollback()
            eventually(lambda: len(sent) == 2000)
    assert [key for key in sent if key % 2] == list(range(1, 2000, 2))


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.only("sqlite")
def test_a_worker_at_full_speed_rests_while_its_only_group_is_in_hand(empty, monkeypatch):
    monkeypatch.setattr(search, "_FLOOR", 60)
    box = make(empty, **IN_ORDER)
    add(empty, [1] * 3 * FULL_SPEED)
    with (first := take(empty, box, limit=1)[0]):
        holder = first._attempt.holder
    demand = Demand(FULL_SPEED, capacity=Capacity(slots=1, run=FULL_SPEED))
    assert len(holder.claim(demand)[0].keys) == FULL_SPEED
    holder.search.note_write()
    assert not holder.claim(demand)[0].keys
    assert holder.search.next_due(1, ORDINARY) > 0.5
    holder.close()


def test_no_row_is_recorded_before_one_that_ran_earlier(empty):
    box, locked, seen = make(empty, **IN_ORDER), [], []
    add(empty, [1] * 300)

    with empty.engine.connect() as application:

        def handle(row):
            seen.append(row.id)
            held = empty.column(f"SELECT max(key_1) FROM {LEDGER}")[0] if row.id > 50 else 0
            if not locked and held > row.id + 1:
                if empty.kind == "sqlite":  # where the lock would keep out the earlier marks too
                    eventually(lambda: len(marked(empty, "events")) == row.id - 1)
                application.execute(text(f"UPDATE events SET tenant = 1 WHERE id = {row.id}"))
                locked.append(row.id)

        with Worker(empty.engine, box, deliver=handle).background():
            eventually(lambda: locked)
            # On a starved machine, the rows behind it are given back before they can start.
            held = f"SELECT key_1 FROM {LEDGER} WHERE key_1 > {locked[0]}"
            eventually(lambda: seen[-1] > locked[0] or not empty.column(held))
            eventually(lambda: len(marked(empty, "events")) >= locked[0] - 1)
            time.sleep(0.2)
            recorded = marked(empty, "events")
            application.rollback()
            eventually(lambda: len(marked(empty, "events")) == 300)
    assert (recorded, seen) == (list(range(1, locked[0])), list(range(1, 301)))


def test_a_session_commits_after_the_marks_of_the_rows_before_it(empty):
    box, behind = make(empty, **IN_ORDER), []
    add(empty, [1] * 200)

    def handle(row):
        if row.id % 20 == 0:
            query = f"SELECT count(*) FROM events WHERE id < {row.id} AND delivered_at IS NULL"
            behind.append(current_claim().session.scalar(text(query)))
            current_claim().session.execute(
                text(f"UPDATE events SET tenant = 1 WHERE id = {row.id}")
            )

    assert send_all(empty.engine, box, handle) == list(range(1, 201))
    assert behind == [0] * 10


def test_a_slow_row_does_not_keep_the_rest_of_its_run_from_a_late_one(empty):
    box, seen = make(empty, **IN_ORDER), []
    add(empty, [1] * 200, at=LATER)

    def handle(row):
        seen.append(row.id)
        if row.id == 100:
            add(empty, [1])
            time.sleep(0.11)

    drain(Worker(empty.engine, box, deliver=handle))
    assert seen == [*range(1, 101), 201, *range(101, 201)]


def test_the_helpers_claims_must_be_entered_in_turn(empty):
    box = make(empty, **IN_ORDER)
    add(empty, [1] * 6)
    first, second, third = take(empty, box, 3)
    with pytest.raises(ClaimLost), second:
        pass
    deliver(first)
    assert not third.ready()
    seen = []
    for claim in next_for_delivery(empty.engine, box, limit=9):
        with claim as row:
            seen.append(row.id)
            if row.id == 3:
                raise Postpone(60)
    assert (seen, take(empty, box)) == ([2, 3], [])


DIES = """
    import os, sys
    from looper import Backoff, Outbox, Worker

    def deliver(row):
        print("ran", row.id)
        if row.id == 40:
            os._exit(0)

    options = {"lease": 0.5, "max_attempts": 1, "backoff": Backoff(first=0.01)}
    box = Outbox("events", timezone="UTC", group_by="tenant", in_order=True, **options)
    Worker(sys.argv[1], box, deliver=deliver, sleep=0.05).run()
"""


@pytest.mark.only("sqlite", "postgresql")
def test_a_row_that_kills_its_process_is_parked_with_its_group_in_order(empty, spawn):
    box, reached = make(empty, **IN_ORDER), 0
    add(empty, [1] * 60)
    for _ in range(3):
        lines = spawn(DIES, empty.url).ends().splitlines()
        ran = [int(line.split()[1]) for line in lines if line.startswith("ran")]
        assert ran == list(range(ran[0], 41)) and ran[0] <= reached + 1
        reached = 40
    survivor = spawn(DIES, empty.url)
    survivor.says("row.parked")
    assert marked(empty, "events") == list(range(1, 40))
    assert [each.key for each in box.failed(empty.engine) if each.parked] == [40]
