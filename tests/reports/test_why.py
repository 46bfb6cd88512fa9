"""One true sentence for each way in which a row can stand."""

import os
import random
import re
from datetime import UTC, datetime

import pytest
from sqlalchemy import event

from looper import (
    Clear,
    Delete,
    Flag,
    GiveUp,
    Limit,
    Outbox,
    Postpone,
    TaskWorker,
    cancel,
    next_for_delivery,
    offload,
    task,
)
from looper.outbox import inspect
from looper.reports import queue, why
from looper.reports.keys import key_text, keys_for
from tests.flow.support import LEDGER, add, deliver, make, take
from tests.reports.support import MAILINGS, fail_with
from tests.support import deliver_all, utc
from tests.table.support import PAST, create, insert


def says(db, outbox, key, state, words):
    found = outbox.explain(db.engine, key)
    assert found.state == state and re.search(words, str(found)), found
    return found


def test_each_state_of_a_plain_table(db):
    db.add(5)
    says(db, MAILINGS, 3, "due", r"with 2 row\(s\) ahead")  # before there is a ledger
    deliver(*next_for_delivery(db.engine, MAILINGS))
    fail_with(db, ValueError("no route"), GiveUp("bad address"), Postpone(3600))
    held = next_for_delivery(db.engine, MAILINGS)
    db.add(2, at=utc(-30))
    db.add(at=datetime(2031, 7, 1, 9, 30))
    db.add(scheduled_at=None)

    says(db, MAILINGS, 1, "delivered", rf"delivered at {utc():%Y-%m-%d} .* UTC \(\ds ago\)")
    found = says(db, MAILINGS, 2, "retrying", r"attempt 2 at .*with ValueError: no route\. Retry")
    assert found.error.startswith("Traceback")
    says(db, MAILINGS, 3, "parked", r"after 1 attempt\(s\): GiveUp: bad address\. Mend")
    says(db, MAILINGS, 4, "scheduled", r"postponed by its handler until .*\(in 59m")
    says(
        db, MAILINGS, 5, "running", rf"held by .*:{os.getpid()} since .*\(\ds ago\), for attempt 1"
    )
    says(db, MAILINGS, 6, "due", "next in line")
    says(db, MAILINGS, 7, "due", r"with 1 row\(s\) ahead")
    says(db, MAILINGS, 8, "scheduled", "due at 2031-07-01 09:30:00 UTC")
    berlin = Outbox("mailings", timezone="Europe/Berlin")
    says(db, berlin, 8, "scheduled", "due at 2031-07-01 09:30:00 Europe/Berlin")
    says(db, MAILINGS, 9, "unscheduled", "its scheduled_at is NULL")
    says(db, MAILINGS, 10, "missing", "mailings has no row 10")
    says(db, Outbox("mailings", where="id > 8"), 6, "filtered", "outside this outbox's `where`")

    MAILINGS.discard(db.engine, 3)
    says(db, MAILINGS, 3, "discarded", "Retry it")
    db.edit(2, scheduled_at=utc(-3600))
    assert says(db, MAILINGS, 2, "due", "next in line").error is None
    db.expire()
    says(db, MAILINGS, held[0].key, "due", "lease has run out")
    MAILINGS.pause(db.engine)
    says(db, MAILINGS, 6, "due", "the outbox is paused")


def test_other_kinds_of_mark(empty):
    create(empty, "mails", "{id}, status VARCHAR(9), run_at {time}")
    for status in ("sent", "sending", "failed", "draft", "queued", "queued"):
        insert(empty, "mails", status=status)
    flag = Flag("status", pending="queued", running="sending", done="sent", failed="failed")
    box = Outbox("mails", scheduled_at=None, delivered=flag)
    says(empty, box, 1, "delivered", "does not say when")
    says(empty, box, 2, "running", "code other than Looper's")
    says(empty, box, 3, "parked", "set to failed by other code")
    says(empty, box, 4, "other", "neither pending nor done")
    says(empty, box, 6, "due", r"with 1 row\(s\) ahead")
    says(empty, Outbox("mails", scheduled_at=None, delivered=Delete()), 9, "missing", "is deleted")
    box = Outbox("mails", scheduled_at="run_at", delivered=Clear(), timezone="UTC")
    says(empty, box, 1, "delivered", "delivered or never scheduled")


def test_the_rows_ahead_are_those_that_are_delivered_first(empty, monkeypatch):
    chance = random.Random(3)
    box = make(empty, "tenant INT, priority INT", order_by="priority desc", null_is_due=True)
    for _ in range(25):
        at = chance.choice([None, PAST, f"2020-06-01 00:00:{chance.randrange(60):02}"])
        add(empty, [1], at=at, priority=chance.choice([None, 1, 2]))
    add(empty, [1], at=utc(3600), priority=9)
    texts = {key: box.explain(empty.engine, key).text for key in range(1, 26)}
    for module in (queue, why):
        monkeypatch.setattr(module, "MOST_ROWS", 10)
    last = max(texts, key=lambda key: "with 24 " in texts[key])
    says(empty, box, last, "due", "with at least 10 row")
    ahead = [re.search(r"with (\d+)|next", texts[key])[1] for key in deliver_all(empty, box, 1)]
    assert ahead == [None, *map(str, range(1, 25))]


def test_groups_holds_and_limits(empty):
    box = make(empty, group_by="tenant", in_order=True)
    add(empty, [1, 2, 3, 4])
    one, two, three, four = sorted(take(empty, box), key=lambda claim: claim.key)
    add(empty, [1, 2, 3, 4, 5, 5])
    one.fail(GiveUp("no"))
    three.fail(Postpone(600, scope="group"))
    deliver(four)
    says(
        empty, box, 5, "due", r"behind row 1 of its group \(1\), which is parked\. Retry or discard"
    )
    says(empty, box, 6, "due", "behind row 2 of its group .*which is running")
    says(empty, box, 7, "due", r"a handler has postponed its group \(3\) until")
    says(empty, box, 10, "due", r"1 row\(s\) ahead of it in its group \(5\)")
    limited = Outbox("events", timezone="UTC", limit=Limit(running=1, name="smtp"))
    says(empty, limited, 8, "due", "the outbox is at its limit 'smtp' of 1 running at once")
    deliver(two)
    paced = Outbox("events", timezone="UTC", limit=Limit(rate=1, per=60))
    deliver(*take(empty, paced, 1))
    says(empty, paced, 10, "due", "at its limit of 1 in 60 s, for")


def test_a_shared_limit_counts_another_tables_row_for_as_long_as_its_own_lease_says(empty):
    limit = Limit(running=1, name="provider")
    slow = make(empty, limit=limit, lease=30_000)
    quick = Outbox("notes", timezone="UTC", limit=limit, lease=30)
    create(
        empty, "notes", "id INT PRIMARY KEY, tenant INT, scheduled_at {time}, delivered_at {time}"
    )
    add(empty, [1])
    add(empty, [1], table="notes")
    (held,) = take(empty, slow)
    # Expired 5,000 s ago: within the slow table's grace, and far beyond the quick one's.
    empty.execute(f"UPDATE {LEDGER} SET held_until = held_until - 25000")
    assert take(empty, quick) == []
    says(empty, quick, 1, "due", "at its limit 'provider' of 1 running at once")
    deliver(held)
    says(empty, quick, 1, "due", "next in line")


@task(name="known")
def known():
    pass


@task(name="other")
def other():
    pass


@pytest.mark.only("sqlite", "postgresql")
def test_a_task_that_is_unknown_or_cancelled(empty):
    ids = [offload(empty.engine, each, group="g") for each in (other, known, known)]
    cancel(empty.engine, ids[2])
    worker = TaskWorker(empty.engine, tasks=[known], in_order=True)
    worker.drain()
    says(empty, worker.table, ids[0], "filtered", "named other, which this worker does not know")
    says(empty, worker.table, ids[1], "due", f"behind row {ids[0]} .*not this worker's")
    says(empty, worker.table, ids[2], "delivered", f"cancelled at {datetime.now(UTC):%Y-}")


def test_a_typed_key_is_sought_among_all_entries_only_if_its_text_may_be_inexact(empty):
    create(empty, "notes", "title VARCHAR(40) PRIMARY KEY, delivered_at {time}")
    titles = ["two\nlines", "password=secret", "plain"]
    for title in titles:
        insert(empty, "notes", title=title)
    box = Outbox("notes", scheduled_at=None, timezone="UTC")
    fail_with(empty, *[GiveUp("no")] * 3, outbox=box)
    heard = []
    event.listen(empty.engine, "before_cursor_execute", lambda *args: heard.append(args[2]))

    def find(*texts):
        heard.clear()
        found = inspect(box, empty.engine, lambda ledger, tx: keys_for(ledger, tx, texts))
        return list(found.values()), any(sql.endswith(" _entry") for sql in heard)

    assert find("plain", "absent") == (["plain"], False)
    for title in titles[:2]:
        assert find(key_text(title)) == ([title], True)


@pytest.mark.only("sqlite")
def test_whatever_an_integer_key_holds_can_be_typed_as_it_is_listed(empty):
    create(empty, "notes", "id INT PRIMARY KEY, delivered_at {time}")
    empty.execute("INSERT INTO notes (id) VALUES (2.5), (9e999), ('id')")
    box = Outbox("notes", scheduled_at=None, timezone="UTC")
    fail_with(empty, *[GiveUp("no")] * 3, outbox=box)
    listed = {key_text(failure.key): failure.key for failure in box.failed(empty.engine)}
    found = inspect(box, empty.engine, lambda ledger, tx: keys_for(ledger, tx, [*listed, "absent"]))
    assert found == listed and set(found) == {"2.5", "inf", "id"}
