"""`Postpone` can hold a group or an outbox, and `status` says what is held."""

import json
import sys
import time

import pytest
from sqlalchemy import make_url

from looper import GiveUp, Limit, Postpone, Worker
from tests.flow.support import LEDGER, add, keys, make, outbox, take
from tests.support import eventually
from tests.table.support import drain, marked, send_all


def test_a_group_is_held_for_every_worker_until_its_time(empty):
    box, times = make(empty, group_by="tenant"), {}
    add(empty, [None, None, 2])
    (claim,) = take(empty, box, 1)
    held_at = time.monotonic()
    claim.fail(Postpone(1.5, scope="group"))
    handle = lambda row: times.update({row.id: time.monotonic()})  # noqa: E731
    with Worker(empty.url, box, deliver=handle, sleep=30).background():
        eventually(lambda: len(times) == 3)
    assert next(iter(times)) == 3 and min(times[1], times[2]) - held_at > 1.45


@pytest.mark.parametrize(
    "options", [{}, {"group_by": "tenant"}, {"limit": Limit(running=99)}], ids=str
)
def test_a_hold_on_the_outbox_stops_rows_that_were_claimed_ahead(empty, options):
    box, seen = make(empty, **options), []
    add(empty, [1, 2] * 300)

    def handle(row):
        seen.append(row.id)
        if len(seen) == 200:
            raise Postpone(60, scope="all")

    counts = drain(Worker(empty.engine, box, deliver=handle))
    assert (len(seen), counts.delivered, counts.postponed) == (200, 199, 1)
    assert take(empty, outbox(lease=31)) == []
    assert len(empty.execute(f"SELECT * FROM {LEDGER}")) == 1
    empty.execute("DELETE FROM looper_flow")
    assert len(send_all(empty.engine, box)) == 400


def test_another_process_does_not_start_a_claimed_row_of_a_held_group(empty):
    box = make(empty, group_by="tenant")
    add(empty, [1, 2, 1])
    first, second = take(empty, box, 2)
    take(empty, outbox(group_by="tenant", lease=31))[0].fail(Postpone(60, scope="group"))
    time.sleep(0.11)
    assert (first.ready(), second.ready()) == (False, True)


def test_a_shorter_hold_does_not_end_a_longer_one(empty):
    box = make(empty)
    add(empty, [1, 1, 1])
    first, second = take(empty, box, 2)
    with first, second:
        first.fail(Postpone(0, scope="group"))  # with no groups, that is all of it
        second.fail(Postpone(60, scope="all"))
    time.sleep(0.2)
    assert take(empty, box) == []


@pytest.mark.only("postgresql")
def test_a_role_that_may_not_create_the_table_postpones_the_row_and_gets_the_ddl(empty, logs):
    box, role = make(empty), f"u{empty.name}"
    take(empty, box)
    add(empty, [1, 1])
    empty.execute(f"CREATE USER {role}; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    empty.execute(f"GRANT ALL ON events, {LEDGER} TO {role}")

    def handle(row):
        if row.id == 1:
            raise Postpone(60, scope="all")

    send_all(make_url(empty.url).set(username=role), box, handle)
    assert marked(empty, "events") == [2] and box.status(empty.engine).scheduled == 1
    assert "CREATE TABLE" in logs("hold.refused")[0]


def test_status_shows_the_groups_that_are_held_and_why(empty, spawn):
    options = {"group_by": "tenant", "in_order": True, "group_limit": Limit(running=1)}
    box = make(empty, "tenant VARCHAR(9)", **options)
    add(empty, ["a", "b", None, "d\x1b[2J", "e"])
    parked, failed, postponed, held, running = sorted(take(empty, box), key=lambda claim: claim.key)
    parked.fail(GiveUp())
    failed.fail("down")
    postponed.fail(Postpone(600))
    held.fail(Postpone(600, scope="group"))
    command = [sys.executable, "-m", "looper", "table", "status", "--db", empty.url]
    command += ["--table", "events", "--timezone", "UTC", "--group-by", "tenant", "--in-order"]
    command += ["--group-limit", "running=1"]
    with running:
        text, as_json = (process.ends() for process in [spawn(command), spawn(command, "--json")])
    assert {
        (each["group"], each["reason"], each["key"]) for each in json.loads(as_json)["held"]
    } == {
        ("a", "parked", 1),
        ("b", "retrying", 2),
        ("NULL", "postponed", 3),
        ("d\x1b[2J", "postponed", 4),
        ("d\x1b[2J", "hold", None),
        ("e", "limit", None),
    }
    assert "group a: behind parked row 1" in text and "\x1b" not in text
    assert keys(take(empty, box)) == []
