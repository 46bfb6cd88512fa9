"""Many rows fail at once: the log stays readable, and no row is kept from its first try."""

import re
import time

import pytest

from looper import Backoff, GiveUp, Outbox, Postpone, Worker, current_claim, next_for_delivery
from tests.support import deliver_all, eventually, utc
from tests.table.support import drain, raising, send_all

AT_ONCE = Outbox("mailings", backoff=Backoff(first=0), max_attempts=3)
SLOWLY = Outbox("mailings", backoff=Backoff(first=3600))


def counted(lines):
    return sum(int(re.search(r"\bcount=(\d+)", line)[1]) for line in lines)


def test_each_distinct_error_is_logged_whole_once_and_then_counted(db, logs, handler):
    def deliver(row):
        if row.id == 250:
            raise KeyError("template")
        raise ConnectionError("provider is down")

    db.add(300)
    assert drain(Worker(db.engine, SLOWLY, deliver=handler(deliver))).failed == 300
    assert len(logs("row.failed")) == 2
    first, second = logs("row.failed")
    assert "Traceback" in first and "provider is down" in first
    assert "Traceback" in second and "KeyError" in second
    assert counted(logs("rows.failed")) == 298
    assert len(logs("rows.failed")) < 10
    assert all("Traceback" in failure.error for failure in SLOWLY.failed(db.engine))


def test_rows_parked_for_one_reason_are_counted_too(db, logs):
    db.add(300)
    send_all(db.engine, SLOWLY, raising(GiveUp, "account closed"))
    assert len(logs("row.parked")) == 1
    assert counted(logs("rows.failed")) == 299


@pytest.mark.only("sqlite")
def test_on_failure_still_hears_of_every_row(db):
    class Alerting(Worker):
        def on_failure(self, row, error, parked):
            heard.append(row.id)

    db.add(300)
    heard = []
    drain(Alerting(db.engine, SLOWLY, deliver=raising(OSError, "down")))
    assert sorted(heard) == list(range(1, 301))


@pytest.mark.only("sqlite")
def test_the_count_is_logged_while_the_worker_runs(db, logs):
    db.add(20)
    with Worker(db.engine, SLOWLY, deliver=raising(OSError, "down")).background():
        eventually(lambda: counted(logs("rows.failed")) == 19, 30)


@pytest.mark.parametrize("ending", ["failed", "postponed"])
def test_a_row_queues_by_the_time_at_which_it_became_due_again(db, ending):
    db.add(3)
    (claim,) = next_for_delivery(db.engine, AT_ONCE)
    with claim:
        if ending == "postponed":
            raise Postpone(0)
        claim.fail("down")
    eventually(lambda: AT_ONCE.status(db.engine).due == 3)
    db.add(at=utc(0.05))
    eventually(lambda: AT_ONCE.status(db.engine).due == 4)
    assert deliver_all(db, AT_ONCE, limit=1) == [2, 3, 1, 4]


def test_retries_keep_no_row_of_a_backlog_from_its_first_try(db):
    def deliver(row):
        attempts.append(current_claim().attempt)
        time.sleep(0.002)
        raise OSError("provider is down")

    db.add(200)
    attempts = []
    drain(Worker(db.engine, AT_ONCE, deliver=deliver))
    assert len(attempts) == 600
    assert attempts[:200] == [1] * 200
