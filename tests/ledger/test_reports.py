"""Every undelivered row is counted once, and `retry` touches only the rows that it is given."""

import pytest

from looper import Backoff, GiveUp, Outbox, Postpone, Status, next_for_delivery
from tests.support import mailings, utc
from tests.table.support import raising, send_all

OUTBOX = Outbox("mailings", backoff=Backoff(first=3600))
STATES = ("due", "scheduled", "running", "retrying", "parked", "unscheduled", "filtered")


def counts(db, outbox):
    status = outbox.status(db.engine)
    return {state: count for state in STATES if (count := getattr(status, state))}


@pytest.fixture
def parked(db):
    db.add(3)
    send_all(db.engine, OUTBOX, raising(GiveUp, "no"))
    return db


def test_a_retry_of_no_keys_retries_no_rows(parked):
    assert OUTBOX.retry(parked.engine, *[]) == 0
    assert send_all(parked.engine, OUTBOX) == []


def test_all_rows_are_retried_on_request(parked):
    assert OUTBOX.retry(parked.engine, all=True) == 3
    assert send_all(parked.engine, OUTBOX) == [1, 2, 3]


def test_a_retry_of_all_rows_keeps_to_where(parked):
    assert Outbox("mailings", where="id > 1").retry(parked.engine, all=True) == 2
    assert send_all(parked.engine, OUTBOX) == [2, 3]


def test_rows_with_no_time_are_counted(db):
    db.add(2, scheduled_at=None)
    assert counts(db, OUTBOX) == {"unscheduled": 2}


@pytest.mark.parametrize("where", ["body = 'hi'", mailings.c.body == "hi"], ids=["text", "core"])
def test_rows_outside_where_are_counted_even_if_it_is_null_for_them(db, where):
    for body in ("hi", "other", None):
        db.add(body=body)
    db.add(body="other", delivered_at=utc())
    assert counts(db, Outbox(mailings, where=where)) == {"due": 1, "filtered": 2}


def test_every_undelivered_row_is_in_one_state(db):
    def end(row):
        raise {1: OSError("down"), 2: Postpone(3600)}.get(row.id, GiveUp("no"))

    outbox = Outbox("mailings", where="body = 'hi'", backoff=Backoff(first=3600))
    db.add(5)
    send_all(db.engine, outbox, end)
    db.edit(4, body="other")
    db.edit(5, scheduled_at=None)
    db.add(2)
    db.add(at=utc(3600))
    db.add(scheduled_at=None, body="other")
    with next_for_delivery(db.engine, outbox)[0]:
        found = counts(db, outbox)
        assert sum(found.values()) == len(db.pending()) == 9
    assert found.pop("filtered") + found.pop("unscheduled") == 3
    assert found == {"due": 1, "scheduled": 2, "running": 1, "retrying": 1, "parked": 1}


def test_a_failed_row_that_moved_itself_to_tomorrow_is_not_due(db):
    db.add()
    with (claim := next_for_delivery(db.engine, "mailings")[0]):
        db.edit(1, scheduled_at=utc(86400))
        claim.fail("no")
    db.expire()
    assert Outbox("mailings").status(db.engine) == Status(0, 1, 0, 0, 0, lag=0)
