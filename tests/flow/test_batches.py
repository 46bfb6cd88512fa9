"""Several rows in one call."""

import time
from collections import Counter

import pytest
from sqlalchemy import text

from looper import (
    Backoff,
    ConfigError,
    GiveUp,
    Limit,
    LooperError,
    Outbox,
    Postpone,
    Worker,
    current_claim,
    next_for_delivery,
    testing,
)
from tests.flow.support import add, make
from tests.support import LEDGER, Mailing, effects, eventually
from tests.table.support import drain, marked, refuse_mark


def ids(rows):
    return [row.id for row in rows]


def test_a_batch_is_never_waited_for_and_each_row_may_have_its_own_outcome(db, handler):
    batches, failures = [], []

    class Sender(Worker):
        table, batch_size = "mailings", 4

        def on_failure(self, row, error, parked):
            failures.append((row.id, parked))

    def send(rows):
        batches.append(ids(rows))
        errors = {2: "bounced", 3: GiveUp(), 6: Postpone(60)}
        for row in rows:
            if row.id in errors:
                current_claim(row).fail(errors[row.id])

    db.add(9)
    counts = drain(Sender(db.engine, deliver_batch=handler(send)))
    assert batches == [[1, 2, 3, 4], [5, 6, 7, 8], [9]]
    assert (db.pending(), failures) == ([2, 3, 6], [(2, False), (3, True)])
    assert (counts.delivered, counts.failed, counts.parked, counts.postponed) == (6, 1, 1, 1)


@pytest.mark.parametrize("max_attempts", [2, 8])
def test_one_bad_row_does_not_take_its_batch_with_it(db, max_attempts):
    box, sizes = Outbox("mailings", max_attempts=max_attempts, backoff=Backoff(first=0.01)), []

    def send(rows):
        if 5 in ids(rows):
            sizes.append(len(rows))
            raise ValueError("bad address")

    db.add(16)
    with Worker(db.engine, box, deliver_batch=send, batch_size=16, sleep=0.02).background():
        eventually(lambda: db.pending() == [5] and box.status(db.engine).parked == 1)
    assert sizes == [16, 8, 4, 2, 1, 1, 1, 1] if max_attempts == 8 else sizes == [16, 1]


def test_a_batch_holds_one_group_and_keeps_its_order(empty):
    box, batches = make(empty, group_by="tenant", in_order=True), []
    add(empty, [1, 2] * 7)
    drain(Worker(empty.engine, box, deliver_batch=batches.append, batch_size=3, concurrency=4))
    for tenant in (1, 2):
        own = [ids(batch) for batch in batches if batch[0].tenant == tenant]
        assert own == [[n + tenant for n in each] for each in ([0, 2, 4], [6, 8, 10], [12])]


def test_one_groups_batches_run_side_by_side_up_to_its_limit(empty):
    box = make(empty, group_by="tenant", group_limit=Limit(running=2))
    running, most = Counter(), Counter()

    def send(rows):
        running[len(rows)] += 1
        most[len(rows)] = max(most[len(rows)], running[len(rows)])
        time.sleep(0.15)
        running[len(rows)] -= 1

    add(empty, [1] * 60)
    drain(Worker(empty.engine, box, deliver_batch=send, batch_size=10, concurrency=5))
    assert most == {10: 2} and len(marked(empty, "events")) == 60


def test_a_batch_has_one_session_which_commits_with_all_its_outcomes(db):
    def send(rows):
        for row in rows:
            assert current_claim(row).session is current_claim().session
            current_claim(row).session.execute(effects.insert().values(mailing_id=row.id))
            row.body = "sent"
        current_claim(rows[0]).fail("bounced")
        if rows[0].id == 4:
            raise OSError("down")

    db.add(6)
    drain(Worker(db.engine, Mailing, deliver_batch=send, batch_size=3))
    assert (db.delivered(), db.effects()) == ([2, 3], [1, 2, 3])
    assert db.column("SELECT id FROM mailings WHERE body = 'sent' ORDER BY id") == [1, 2, 3]
    errors = [each.error for each in Outbox("mailings").failed(db.engine, 4, 5)]
    assert sorted("bounced" in error for error in errors) == [False, True]


def test_a_batchs_writes_are_undone_if_any_of_its_rows_is_lost(db):
    calls = []

    def send(rows):
        calls.append(ids(rows))
        if len(calls) == 1:
            db.execute(f"UPDATE {LEDGER} SET token = 1 WHERE key_1 = 2")
        for row in rows:
            current_claim().session.execute(effects.insert().values(mailing_id=row.id))

    db.add(3)
    with Worker(db.engine, "mailings", deliver_batch=send, batch_size=3).background():
        eventually(lambda: db.delivered() == [1, 3])
    assert (db.effects(), calls) == ([1, 3], [[1, 2, 3], [1, 3]])


def test_a_refused_mark_is_traced_to_its_row(db):
    box = Outbox("mailings", backoff=Backoff(first=0.01))

    def send(rows):
        for row in rows:
            current_claim().session.execute(effects.insert().values(mailing_id=row.id))

    db.add(4)
    refuse_mark(db, 3, db.pick(postgresql="23514", mariadb=4025))
    with Worker(db.engine, box, deliver_batch=send, batch_size=4, sleep=0.02).background():
        eventually(lambda: db.pending() == [3] and box.status(db.engine).parked == 1)
    assert db.effects() == [1, 2, 4]


def test_the_helper_runs_its_list_as_a_batch(db):
    db.add(5)
    claims = next_for_delivery(db.engine, "mailings", limit=4)
    db.edit(4, scheduled_at=None)
    time.sleep(0.11)
    with claims as rows:
        claims[1].fail("bounced")
        current_claim().session.execute(text("UPDATE mailings SET body = 'x' WHERE id = 5"))
        with pytest.raises(LooperError, match="one of the rows"):
            current_claim(object())
    assert (ids(rows), db.delivered()) == ([1, 2, 3], [1, 3])
    with pytest.raises(OSError), next_for_delivery(db.engine, "mailings", limit=4) as rows:
        raise OSError
    assert (ids(rows), Outbox("mailings").status(db.engine).retrying) == ([5], 2)
    with next_for_delivery(db.engine, "mailings") as rows:
        assert rows == []


def test_the_helpers_batch_holds_one_group_and_counts_once_towards_a_rate(empty):
    box, batches = make(empty, group_by="tenant", limit=Limit(rate=5)), []
    add(empty, [1, 2] * 40)
    while claims := next_for_delivery(empty.engine, box, limit=20):
        with claims as rows:
            batches.append([row.tenant for row in rows])
    assert batches == [[1] * 20, [2] * 20] * 2 or batches == [[2] * 20, [1] * 20] * 2


def test_a_test_can_drain_in_batches(db):
    batches = []
    db.add(5)
    worker = Worker(db.engine, "mailings", deliver_batch=batches.append, batch_size=3)
    assert testing.drain(worker).delivered == 5 and list(map(ids, batches)) == [[1, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"deliver_batch": len}, "needs batch_size"),
        ({"deliver": len, "batch_size": 5}, "needs deliver_batch"),
        ({"deliver_batch": len, "batch_size": 10_001}, "at most 10000"),
        ({"deliver_batch": lambda: 0, "batch_size": 5}, "a list of rows"),
    ],
)
def test_half_a_batch_worker_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Worker("sqlite:///app.db", "mailings", **options).drain()
