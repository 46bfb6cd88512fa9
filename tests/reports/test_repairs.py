"""Discard, retry by error, and pause."""

import sys
import time
from dataclasses import replace

import pytest
from sqlalchemy import event

from looper import ConfigError, ErrorGroup, Flag, GiveUp, Limit, Outbox, Postpone, Worker
from looper import next_for_delivery as claim
from looper.outbox import inspect
from looper.reports import keys, sample
from tests.flow.support import add, make
from tests.reports.support import MAILINGS, fail_with
from tests.support import deliver_all, eventually, mailings, utc
from tests.table.support import create, insert, raising, send_all


def test_a_discarded_row_is_untouched_counted_apart_and_comes_back(db):
    db.add(7)
    assert MAILINGS.discard(db.engine, 7) == 1  # before there is a ledger
    fail_with(db, GiveUp("no"), ValueError(), Postpone(600), GiveUp("stays"))
    (running,) = claim(db.engine, MAILINGS)
    db.add(at=utc(0.2))
    before = db.execute(mailings.select())
    assert MAILINGS.discard(db.engine) == 0
    assert MAILINGS.discard(db.engine, 1, 2, 3, running.key, 7, 8, 99) == 4
    assert db.execute(mailings.select()) == before
    running.release()
    db.expire()
    time.sleep(0.2)
    assert deliver_all(db, MAILINGS) == [5, 6]
    status = MAILINGS.status(db.engine)
    assert (status.discarded, status.parked, status.due, status.lag) == (5, 1, 0, 0)
    assert [each.key for each in MAILINGS.failed(db.engine)] == [4]
    assert [each.key for each in MAILINGS.failed(db.engine, discarded=True)] == [1, 2, 3, 7, 8]
    assert MAILINGS.discard(db.engine, 5) == 0 and MAILINGS.retry(db.engine, all=True) == 1
    assert MAILINGS.retry(db.engine, 7) == 1 and deliver_all(db, MAILINGS) == [4, 7]
    assert MAILINGS.retry(db.engine, all=True, discarded=True) == 4
    assert deliver_all(db, MAILINGS) == [1, 2, 3, 8]


def test_a_failed_flag_stays_as_it_is_until_the_retry(empty):
    create(empty, "mails", "{id}, status VARCHAR(9), body TEXT")
    for status in ("queued", "failed", "queued"):
        insert(empty, "mails", status=status, body="hi")
    flag = Flag("status", pending="queued", done="sent", failed="failed")
    box = Outbox("mails", scheduled_at=None, delivered=flag)
    assert box.discard(empty.engine, 3) == 1
    assert send_all(empty.engine, box, raising(GiveUp)) == [1]
    assert box.discard(empty.engine, 1, 2) == 2 and send_all(empty.engine, box) == []
    assert empty.column("SELECT status FROM mails ORDER BY id") == ["failed", "failed", "queued"]
    assert (box.status(empty.engine).discarded, box.status(empty.engine).parked) == (3, 0)
    assert box.retry(empty.engine, 1, 2, 3) == 3 and send_all(empty.engine, box) == [1, 2, 3]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_discard_frees_a_group_that_is_in_order(empty, indexed):
    box = make(empty, indexed=indexed, group_by="tenant", in_order=True)
    add(empty, [1] * 5)
    assert send_all(empty.engine, box, raising(GiveUp)) == [1]
    assert box.discard(empty.engine, all=True) == box.discard(empty.engine, 3) == 1
    assert send_all(empty.engine, box) == [2, 4, 5]
    assert box.retry(empty.engine, 3, 1) == 2 and send_all(empty.engine, box) == [1, 3]


def test_failures_are_grouped_and_chosen_by_their_error(db, monkeypatch):
    monkeypatch.setattr(keys, "AT_ONCE", 2)
    db.add(7)
    refused = [GiveUp(f"550 no mailbox user{n}@example.com, id 7f3a{n}") for n in range(3)]
    fail_with(db, *refused, ValueError("HTTP 503"), ValueError("HTTP 503 again"), KeyError("a"))
    fail_with(db, KeyError("b"))
    assert MAILINGS.errors(db.engine) == [
        ErrorGroup("GiveUp: 550 no mailbox *, id *", 3, 0, [1, 2, 3]),
        ErrorGroup("KeyError: *", 0, 2, MAILINGS.errors(db.engine)[1].keys),
        ErrorGroup("ValueError: HTTP 503", 0, 1, [4]),
        ErrorGroup("ValueError: HTTP 503 again", 0, 1, [5]),
    ]
    assert [each.key for each in MAILINGS.failed(db.engine, error="user1@")] == [2]
    for text in ("raise error", "%", "http 503"):  # the traceback's code is not the error
        assert MAILINGS.retry(db.engine, error=text) == 0
    commits = []
    event.listen(db.engine, "commit", commits.append)
    assert MAILINGS.discard(db.engine, error="550 no mailbox *") == 3 and len(commits) > 4
    assert MAILINGS.retry(db.engine, error="HTTP 503") == 2
    assert MAILINGS.retry(db.engine, error="user0", discarded=True) == 1
    assert deliver_all(db, MAILINGS) == [1, 4, 5]
    for wrong in ({"error": ""}, {"error": 5}):
        with pytest.raises(ConfigError, match="some text"):
            MAILINGS.discard(db.engine, **wrong)
    with pytest.raises(ConfigError, match="not both"):
        MAILINGS.discard(db.engine, 1, all=True)


@pytest.mark.parametrize("options", [{}, {"group_by": "tenant"}, {"limit": Limit(running=9)}])
def test_a_pause_stops_every_worker_and_helper_until_the_resume(empty, spawn, options):
    box, sent = make(empty, **options), []
    command = [sys.executable, "-m", "looper", "table"]
    where = ["--db", empty.url, "--table", "events", "--timezone", "UTC"]
    add(empty, [1, 2] * 500)
    worker = Worker(empty.url, box, deliver=lambda row: (sent.append(row), time.sleep(0.02)))
    worker.sleep = 0.05
    with worker.background():
        eventually(lambda: sent)
        spawn([*command, "pause", *where]).ends()
        eventually(lambda: box.status(empty.engine).running == 0, 3)
        count = len(sent)
        time.sleep(0.3)
        assert not claim(empty.engine, box) and len(sent) == count
    assert Worker(empty.url, box, deliver=id).drain().delivered == 0
    with worker.background():
        assert box.status(empty.engine).paused and len(sent) == count
        box.resume(empty.engine)
        eventually(lambda: len(sent) > count, 3)
    assert claim(empty.engine, box)
    box.pause(empty.engine)
    assert not claim(empty.engine, box)


def test_a_resume_leaves_a_handlers_hold_and_the_end_of_a_hold_leaves_the_pause(db):
    db.add(2)
    fail_with(db, Postpone(0.5, scope="all"))
    MAILINGS.pause(db.engine)
    MAILINGS.resume(db.engine)
    assert not claim(db.engine, MAILINGS)
    MAILINGS.pause(db.engine)
    time.sleep(0.5)
    assert not claim(db.engine, MAILINGS)
    MAILINGS.resume(db.engine)
    assert claim(db.engine, MAILINGS)


def test_a_sample_is_exact_until_it_says_otherwise(db, monkeypatch):
    db.add(8, at=utc(-900))
    fail_with(db, *[GiveUp()] * 4, *[ValueError()] * 2)
    db.add(10, at=utc(-100))
    db.add(3, at=utc(900))

    def counted():
        found = inspect(MAILINGS, db.engine, sample.sample)
        assert 900 <= found.status.lag < 960
        return replace(found.status, lag=0), found.at_least - {"lag"}, found.rough

    exact = replace(MAILINGS.status(db.engine), lag=0)
    assert counted() == (exact, set(), False)
    monkeypatch.setattr(sample, "FEW_ENTRIES", 5)
    assert counted() == (exact, set(), True)
    monkeypatch.setattr(sample, "MOST_ROWS", 7)
    status, at_least, _ = counted()
    assert (status.parked, status.retrying) == (4, 2) and 0 < status.due <= 7
    assert "due" in at_least and "parked" not in at_least


def test_a_dead_workers_row_can_be_discarded_during_a_pause(db):
    db.add()
    (stale,) = claim(db.engine, MAILINGS)
    MAILINGS.pause(db.engine)
    assert MAILINGS.discard(db.engine, 1, 2**70) == 0
    db.expire()
    assert "until the outbox is resumed" in MAILINGS.explain(db.engine, 1).advice
    assert MAILINGS.discard(db.engine, 1) == 1
    MAILINGS.resume(db.engine)
    stale.release()
    assert deliver_all(db, MAILINGS) == [] and MAILINGS.status(db.engine).discarded == 1


@pytest.mark.only("sqlite")
def test_a_group_of_exceptions_goes_by_what_is_in_it(db):
    db.add(2)
    fail_with(db, *(ExceptionGroup("tasks", [each]) for each in (OSError("down"), KeyError())))
    assert [each.error for each in MAILINGS.errors(db.engine)] == ["KeyError", "OSError: down"]


def test_a_sample_does_not_take_discarded_future_rows_from_the_due(db, monkeypatch):
    monkeypatch.setattr(sample, "FEW_ENTRIES", 5)
    db.add(8, at=utc(900))
    db.add(3)
    MAILINGS.discard(db.engine, *range(1, 9))
    status = inspect(MAILINGS, db.engine, sample.sample).status
    assert (status.due, status.scheduled, status.discarded) == (3, 0, 8)
