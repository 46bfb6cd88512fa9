"""Limits hold between workers, and no slot is lost."""

import contextlib
import math
import signal
import time

import pytest
from sqlalchemy import inspect, make_url

from looper import ConfigError, Limit, Outbox, Worker, next_for_delivery, testing
from looper.ledger.admission import Capacity
from looper.ledger.flow import upkeep
from looper.ledger.flow.timetable import Pace, Timetable
from looper.ledger.flow.usage import Holding, Usage
from looper.ledger.groups import rota
from tests.flow.support import LEDGER, Record, add, deliver, keys, make, outbox, take
from tests.internals import let_all_lapse
from tests.relay import Relay
from tests.support import eventually
from tests.table.support import create, drain, marked, send_all


@contextlib.contextmanager
def workers(count, url, box, **options):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(Worker(url, box, sleep=0.02, **options).background())
        yield


def test_workers_together_reach_the_limits_and_keep_to_them(empty):
    limits = {"limit": Limit(running=5), "group_limit": Limit(running=2)}
    box, record = make(empty, group_by="tenant", **limits), Record(0.06)
    add(empty, [1] * 20 + [2, 3, None] * 6)
    with workers(3, empty.url, box, deliver=record, concurrency=4):
        eventually(lambda: len(marked(empty, "events")) == 38)
    assert (record.most.pop("all"), max(record.most.values()), len(record.rows)) == (5, 2, 38)


def test_rows_that_are_claimed_ahead_keep_to_the_limit(empty):
    box, record = make(empty, limit=Limit(running=3)), Record(0.0005)
    add(empty, [1] * 600)
    with workers(3, empty.url, box, deliver=record, concurrency=2):
        eventually(lambda: len(marked(empty, "events")) == 600)
    assert 2 <= record.most["all"] <= 3 and len(record.rows) == 600


def test_a_limit_that_a_workers_slots_fit_in_does_not_shrink_its_claims(empty):
    box, held = make(empty, limit=Limit(running=2)), []
    add(empty, [1] * 500)

    def handle(row):
        if row.id % 100 == 0:
            held.extend(empty.column(f"SELECT count(*) FROM {LEDGER}"))

    send_all(empty.engine, box, handle)
    assert max(held) > 10


@pytest.mark.parametrize("edit", ["UPDATE events SET tenant = 1", "DELETE FROM events"])
def test_a_dead_holders_slot_comes_back(empty, edit):
    box = make(empty, limit=Limit(running=1), lease=0.6)
    add(empty, [1, 1])
    held = take(empty, box)
    assert (keys(held), take(empty, box)) == ([1], [])
    let_all_lapse()
    empty.execute(f"{edit} WHERE id = 1")
    with workers(1, empty.url, box, deliver=id):
        eventually(lambda: 2 in marked(empty, "events"))


def test_a_named_limit_is_shared_between_tables(empty):
    shared = {"limit": Limit(running=3, name="provider"), "timezone": "UTC"}
    events, notes = make(empty, limit=shared["limit"]), Outbox("notes", **shared)
    create(
        empty, "notes", "id INT PRIMARY KEY, tenant INT, scheduled_at {time}, delivered_at {time}"
    )
    add(empty, [1] * 5)
    add(empty, [1] * 5, table="notes")
    first, second = take(empty, events, 2), take(empty, notes)
    assert (keys(first), keys(second), take(empty, events)) == ([1, 2], [1], [])
    deliver(*first)
    assert keys(take(empty, notes)) == [2, 3]
    empty.execute(f"DROP TABLE {LEDGER}")
    assert keys(take(empty, notes)) == [2, 3]


def test_workers_that_disagree_each_keep_to_their_own_limit_and_say_so(empty, logs, monkeypatch):
    monkeypatch.setattr(upkeep, "_EVERY", 0)
    low, high = make(empty, limit=Limit(running=2)), outbox(limit=Limit(running=4))
    add(empty, [1] * 9)
    first, second = take(empty, low), take(empty, high)
    assert (keys(first), keys(second), take(empty, low)) == ([1, 2], [3, 4], [])
    take(empty, high)
    told = logs("limit.disagrees")
    assert len(told) == 2 and all("running=2" in line and "running=4" in line for line in told)


def closest(times, apart):
    """The least time that `apart` + 1 calls span."""
    return min(later - at for at, later in zip(sorted(times), sorted(times)[apart:], strict=False))


def test_a_rate_is_spread_evenly_between_workers(empty, handler):
    box, record = make(empty, limit=Limit(rate=30)), Record()
    add(empty, [1] * 25)
    with workers(2, empty.url, box, deliver=handler(record), concurrency=4):
        eventually(lambda: len(record.rows) == 25)
    assert closest(record.times, 20) > 0.5


def test_each_group_has_its_own_rate_and_leaves_nothing_behind(empty, monkeypatch):
    monkeypatch.setattr(upkeep, "_EVERY", 0)
    box, record = make(empty, group_by="tenant", group_limit=Limit(rate=10)), Record()
    add(empty, [1] * 5 + [2] * 5)
    drain(Worker(empty.engine, box, deliver=record, concurrency=4))
    assert {row.tenant for row in record.rows[:2]} == {1, 2} and len(record.rows) == 10
    own = [at for at, row in zip(record.times, record.rows, strict=True) if row.tenant == 1]
    assert closest(own, 4) > 0.3
    time.sleep(0.11)
    take(empty, box)
    assert empty.execute("SELECT * FROM looper_flow WHERE kind = 'group rate'") == []


@pytest.mark.parametrize("limit", [1, 20])
def test_the_helper_waits_for_a_rate_and_counts_each_claim(empty, limit):
    box, times = make(empty, limit=Limit(rate=10)), []
    add(empty, [1] * 5)
    while claims := next_for_delivery(empty.engine, box, limit=limit):
        for claim in claims:
            with claim:
                times.append(time.monotonic())
    assert len(times) == 5 and closest(times, 4) > 0.3


def test_the_helper_does_not_wait_for_a_turn_that_is_far_off(empty):
    box = make(empty, limit=Limit(rate=1, per=3600))
    add(empty, [1] * 3)
    for claim in next_for_delivery(empty.engine, box, limit=3):
        deliver(claim)
    assert (marked(empty, "events"), take(empty, box)) == ([1], [])
    assert testing.drain(Worker(empty.engine, box, deliver=id)).delivered == 2


@pytest.mark.only("postgresql")
def test_a_distant_worker_gets_its_turns(empty):
    box, record = make(empty, limit=Limit(rate=20)), Record()
    add(empty, [1] * 6)
    with contextlib.closing(Relay(empty.url, 0.015)) as relay:
        drain(Worker(relay.url, box, deliver=record, concurrency=3))
    assert len(record.rows) == 6 and closest(record.times, 5) > 0.2


FREEZES = """
    import os, signal, sys
    from looper import Limit, Outbox, next_for_delivery
    from looper.ledger.flow.gate import Gate

    look = Gate.look

    def freeze(*args, **kwargs):
        look(*args, **kwargs)
        print("locked")
        os.kill(os.getpid(), signal.SIGSTOP)

    Gate.look = freeze
    options = {"limit": Limit(running=5), "lease": int(sys.argv[2])}
    next_for_delivery(sys.argv[1], Outbox("events", timezone="UTC", **options))
"""


@pytest.mark.only("postgresql", "mariadb")
def test_a_frozen_worker_does_not_keep_the_gate(empty, spawn):
    box = make(empty, limit=Limit(running=5))
    send_all(empty.engine, box)
    add(empty, [1])
    frozen = spawn(FREEZES, empty.url, 5 if empty.kind == "mysql" else 300)
    frozen.says("locked")
    with workers(1, empty.url, box, deliver=id):
        eventually(lambda: marked(empty, "events") == [1])
    frozen.send_signal(signal.SIGKILL)


@pytest.mark.only("postgresql", "mariadb")
def test_a_role_that_may_not_alter_goes_on_until_it_uses_a_limit(empty):
    make(empty)
    add(empty, [1, 1])
    deliver(*take(empty, outbox(), 1))
    assert "looper_flow" not in inspect(empty.engine).get_table_names()
    role = f"u{empty.name}"
    account = f"{role}@'127.0.0.1'" if empty.mysql else role
    empty.execute(f"CREATE USER {account}")
    for table in ("events", LEDGER):
        empty.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {account}")
    url, box = make_url(empty.url).set(username=role), outbox(limit=Limit(running=1))
    with pytest.raises(ConfigError, match=r"(?s)ALTER TABLE.*CREATE TABLE") as raised:
        send_all(url, box)
    for statement in str(raised.value).partition("to it:")[2].split(";")[:-1]:
        empty.execute(statement)
    with pytest.raises(ConfigError, match="looper_flow"):
        send_all(url, box)
    assert send_all(url, outbox()) == [2]
    empty.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON looper_flow TO {account}")
    add(empty, [1])
    assert send_all(url, box) == [3]


def test_a_worker_counts_for_no_more_than_its_slots():
    usage = Usage([Holding(1, "a", 4, 900), Holding(2, "a", 9, 2), Holding(None, "b", None, 3)], 2)
    assert (usage.running(), usage.running("a"), usage.running(with_own=False)) == (9, 6, 7)
    assert usage.room(12, Capacity(slots=5)) == math.inf
    assert usage.room(12, Capacity(slots=9)) == 3
    assert usage.room(12, Capacity(slots=9, busy=1)) == 4
    assert usage.room(5, Capacity(slots=9), "a") == 0


@pytest.mark.parametrize(("rate", "per"), [(14, 1), (600, 60), (1, 0.1), (5000, 1)])
def test_no_period_has_too_many_calls_however_late_each_may_be(rate, per):
    pace = Pace.of(Limit(rate=rate, per=per))
    timetable = Timetable(pace, Pace(), earliest=100)
    times = [timetable.book("") for _ in range(rate + 1)]
    assert times[-1] - (times[0] + pace.tolerance) > per


@pytest.mark.only("sqlite")
def test_groups_that_wait_for_their_rate_do_not_keep_a_new_one_out(empty, monkeypatch):
    monkeypatch.setattr(rota, "MOST", 3)
    box = make(empty, group_by="tenant", group_limit=Limit(rate=1, per=3600))
    add(empty, [1, 2, 3] * 3)
    with workers(1, empty.url, box, deliver=id):
        eventually(lambda: len(marked(empty, "events")) == 3)
        time.sleep(0.1)
        add(empty, [4])
        eventually(lambda: marked(empty, "events") == [1, 2, 3, 10])


@pytest.mark.parametrize("running", [1, 4])
def test_a_table_with_a_backlog_does_not_keep_a_shared_limit_to_itself(empty, running):
    limit, record = Limit(running=running, name="provider"), Record(0.02)
    events, notes = make(empty, limit=limit), Outbox("notes", limit=limit, timezone="UTC")
    columns = "id INT PRIMARY KEY, tenant INT, scheduled_at {time}, delivered_at {time}"
    create(empty, "notes", columns)
    add(empty, [1] * 3000)
    add(empty, [2] * 5, table="notes")
    with Worker(empty.url, events, deliver=record, concurrency=4).background():
        eventually(lambda: len(record.rows) > 8)
        with Worker(empty.url, notes, deliver=record, concurrency=4).background():
            eventually(lambda: len(record.ids(2)) == 5, timeout=10)
    assert record.most["all"] == running and len(record.rows) < 3000
