"""`next_for_delivery` and `Claim`, as an existing job uses them."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import Row, StaticPool, create_engine, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from looper import (
    Backoff,
    ClaimLost,
    GiveUp,
    LooperError,
    Outbox,
    Postpone,
    current_claim,
    next_for_delivery,
)
from tests.support import Base, Mailing, deliver_all, effects, eventually, keys, mailings, utc

AT_ONCE = Backoff(first=0)


def test_only_due_rows_are_claimed_oldest_first_and_ties_by_key(db):
    tie = utc(-50)
    for at in (utc(-10), tie, utc(60), tie, utc(-90)):
        db.add(at=at)
    db.add(delivered_at=utc())
    db.add(scheduled_at=None)
    assert keys(next_for_delivery(db.engine, "mailings", limit=20)) == [5, 2, 4, 1]


@pytest.mark.parametrize("table", ["mailings", mailings, Mailing, Outbox(Mailing)], ids=str)
def test_a_clean_exit_marks_the_row_and_leaves_no_entry(db, table):
    db.add(2)
    before = utc(-0.01)
    (claim,) = next_for_delivery(db.engine, table)
    with claim as row:
        assert isinstance(row, Row if table in ("mailings", mailings) else Mailing)
        assert (row.id, row.body, claim.attempt, current_claim()) == (1, "hi", 1, claim)
        assert db.delivered() == []
    assert before <= db.column(select(mailings.c.delivered_at).order_by("id"))[0] <= utc()
    assert (db.delivered(), db.entries()) == ([1], [])


def test_a_table_of_three_columns_works_unchanged(empty):
    time_type = "DATETIME" if empty.mysql else "TIMESTAMP"
    empty.execute(
        f"CREATE TABLE t (id INT PRIMARY KEY, scheduled_at {time_type}, delivered_at {time_type})"
    )
    empty.execute("INSERT INTO t VALUES (1, '2020-01-01 00:00:00', NULL)")
    assert deliver_all(empty, Outbox("t", timezone="UTC")) == [1]
    assert len(empty.execute("SELECT * FROM t WHERE delivered_at IS NOT NULL")[0]) == 3


def test_every_way_to_name_the_database(db):
    maker = sessionmaker(db.engine)
    with Session(db.engine) as session:
        ways = [db.url, db.engine, session, maker, scoped_session(maker), lambda: db.engine]
        db.add(len(ways))
        for way in ways:
            with next_for_delivery(way, Mailing)[0]:
                pass
    assert db.pending() == []


def test_nothing_due_is_an_empty_list(db):
    assert next_for_delivery(db.engine, "mailings") == []


def test_a_failure_propagates_and_is_retried_after_its_backoff(db):
    db.add()
    with pytest.raises(KeyError), next_for_delivery(db.engine, "mailings")[0]:
        raise KeyError("boom")
    assert not next_for_delivery(db.engine, "mailings")
    (failure,) = Outbox("mailings").failed(db.engine)
    assert (failure.key, failure.attempts, failure.parked) == (1, 1, False)
    assert "KeyError: 'boom'" in failure.error and "test_claims.py" in failure.error
    assert 3 < (failure.retry_at - datetime.now(UTC)).total_seconds() <= 5
    db.expire()
    assert next_for_delivery(db.engine, "mailings")[0].attempt == 2


def test_a_row_that_keeps_failing_is_parked_until_it_is_retried(db):
    outbox = Outbox("mailings", max_attempts=3, backoff=AT_ONCE)
    db.add()
    attempts = []
    while claims := next_for_delivery(db.engine, outbox):
        attempts.append(claims[0].attempt)
        claims[0].fail(ValueError("no"))
    assert attempts == [1, 2, 3]
    assert (outbox.status(db.engine).parked, db.delivered()) == (1, [])
    assert outbox.retry(db.engine, 1) == 1
    assert next_for_delivery(db.engine, outbox)[0].attempt == 1


def test_fail_inside_the_block_overrides_a_clean_exit(db):
    db.add()
    (claim,) = next_for_delivery(db.engine, "mailings")
    with claim:
        claim.fail("the gateway said no")
    assert db.delivered() == []
    assert "the gateway said no" in Outbox("mailings").failed(db.engine)[0].error


@pytest.mark.parametrize("when", [60, timedelta(minutes=1), "naive", "aware"], ids=str)
def test_postpone_spends_no_attempt(db, when):
    when = {"naive": utc(60), "aware": datetime.now().astimezone() + timedelta(seconds=60)}.get(
        when, when
    )
    db.add()
    with next_for_delivery(db.engine, "mailings")[0]:
        raise Postpone(when)
    assert 55 < db.entries()[0].held_until - time.time() <= 60
    assert Outbox("mailings").status(db.engine).scheduled == 1
    db.expire()
    assert next_for_delivery(db.engine, "mailings")[0].attempt == 1


def test_a_counted_postpone_parks_in_the_end(db):
    outbox = Outbox("mailings", max_attempts=2)
    db.add()
    for _ in range(2):
        with next_for_delivery(db.engine, outbox)[0]:
            raise Postpone(0, count=True)
    assert outbox.status(db.engine).parked == 1


def test_give_up_parks_at_once(db):
    db.add()
    with next_for_delivery(db.engine, "mailings")[0]:
        raise GiveUp("no such address")
    (failure,) = Outbox("mailings").failed(db.engine)
    assert failure.parked and failure.error.endswith("GiveUp: no such address")


def test_a_released_or_dropped_claim_comes_back_with_its_attempt_unspent(db):
    db.add(2)
    first, second = next_for_delivery(db.engine, "mailings", limit=2)
    first.release()
    del second
    again = next_for_delivery(db.engine, "mailings", limit=2)
    assert [(claim.key, claim.attempt) for claim in again] == [(1, 1), (2, 1)]


def test_claims_never_entered_are_given_back_at_exit(db, spawn):
    db.add(3)
    script = "import sys, looper; kept = looper.next_for_delivery(sys.argv[1], 'mailings', limit=3)"
    spawn(script, db.url).ends()
    assert db.entries() == []


def test_a_claim_is_entered_once(db):
    db.add()
    (claim,) = next_for_delivery(db.engine, "mailings")
    with claim:
        pass
    with pytest.raises(LooperError, match="only once"), claim:
        pass


def test_session_writes_commit_with_the_mark_or_not_at_all(db):
    db.add(2)
    good, bad = next_for_delivery(db.engine, "mailings", limit=2)
    with good:
        good.session.execute(effects.insert().values(mailing_id=1))
        good.session.commit()
        assert db.effects() == []
    with pytest.raises(ValueError), bad:
        bad.session.execute(effects.insert().values(mailing_id=2))
        bad.session.commit()
        raise ValueError
    assert (db.effects(), db.delivered()) == ([1], [1])


def test_session_is_a_transaction_even_on_an_autocommit_engine(db):
    engine = create_engine(db.url, isolation_level="AUTOCOMMIT")
    db.add()
    (claim,) = next_for_delivery(engine, "mailings")
    with claim:
        claim.session.execute(effects.insert().values(mailing_id=1))
        raise GiveUp("changed my mind")
    assert db.effects() == []
    engine.dispose()


def test_edits_to_an_orm_row_are_saved_with_the_mark(db):
    db.add()
    with next_for_delivery(db.engine, Mailing)[0] as mailing:
        mailing.body, mailing.recipient = "redacted", "redacted"
    assert (db.column("SELECT body FROM mailings"), db.delivered()) == (["redacted"], [1])


def test_a_flush_that_fails_is_the_rows_failure(db):
    db.add(2)
    (claim,) = next_for_delivery(db.engine, Mailing)
    with pytest.raises(IntegrityError), claim:
        claim.session.add(Mailing(id=2))
    assert db.delivered() == []
    assert "IntegrityError" in Outbox(Mailing).failed(db.engine)[0].error


def test_a_claim_that_waited_is_read_again(db):
    db.add(5)
    claims = next_for_delivery(db.engine, "mailings", limit=5)
    db.edit(1, body="corrected", recipient="b@example.com")
    db.edit(2, scheduled_at=None)
    db.edit(3, scheduled_at=utc(3600))
    db.execute("DELETE FROM mailings WHERE id = 4")
    time.sleep(0.11)
    with pytest.raises(ClaimLost), claims[1]:
        pass
    sent = []
    for claim in claims:
        with claim as row:
            sent.append((row.id, row.body))
    assert sent == [(1, "corrected"), (5, "hi")]
    assert db.delivered() == [1, 5]
    eventually(lambda: db.entries() == [])


def test_the_callers_transaction_is_neither_committed_nor_waited_for(db, logs):
    db.add()
    with Session(db.engine) as session:
        with next_for_delivery(session, "mailings")[0]:
            session.execute(effects.insert().values(mailing_id=1))
            session.execute(mailings.update().values(body=mailings.c.body))
        assert session.in_transaction() and db.delivered() == []
        session.rollback()
    eventually(lambda: db.delivered() == [1])
    assert db.effects() == logs("database.unavailable") == []


@pytest.mark.only("sqlite")
def test_claiming_behind_the_callers_own_write_lock_says_so(db):
    db.add()
    with Session(db.engine) as session:
        assert Outbox("mailings").status(session).due == 1
        session.execute(effects.insert().values(mailing_id=1))
        with pytest.raises(LooperError, match="commit it before"):
            next_for_delivery(session, "mailings")


def test_racing_claimers_never_share_a_row_and_never_see_a_false_empty(db):
    db.add(1200)
    held, counts = [], []
    engines = [create_engine(db.url) for _ in range(6)]

    def claim(engine):
        for _ in range(40):
            held.append(claims := next_for_delivery(engine, "mailings", limit=5))
            counts.append(len(claims))

    threads = [threading.Thread(target=claim, args=(engine,)) for engine in engines]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    taken = [claim.key for claims in held for claim in claims[:]]
    assert len(counts) == 240 and 0 not in counts
    assert len(taken) == len(set(taken)) == len(db.entries())


@pytest.mark.parametrize("options", [{}, {"poolclass": StaticPool}], ids=["default", "static"])
def test_the_helper_works_on_in_memory_sqlite_without_ending_the_callers_transaction(options):
    engine = create_engine("sqlite://", **options)
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add_all([Mailing(scheduled_at=utc(-2)), Mailing(scheduled_at=utc(-1))])
        session.commit()
        with next_for_delivery(session, Mailing)[0] as mailing:
            mailing.body = "edited"
        session.execute(effects.insert().values(mailing_id=1))
        with next_for_delivery(session, Mailing)[0]:
            pass
        assert session.scalar(text("SELECT count(*) FROM effects")) == 1
        session.rollback()
        assert session.scalar(text("SELECT count(*) FROM effects")) == 0
        assert session.get(Mailing, 1).delivered_at and session.get(Mailing, 1).body == "edited"


def test_claims_that_a_kept_traceback_holds_come_back_after_a_lease(db):
    db.add(3)
    outbox = Outbox("mailings", lease=1)

    def job():
        claims = next_for_delivery(db.engine, outbox, limit=3)
        for claim in claims:
            with claim:
                raise ValueError

    with pytest.raises(ValueError) as kept:
        job()
    eventually(lambda: len(db.entries()) == 1)
    again = next_for_delivery(db.engine, "mailings", limit=3)
    assert [(claim.key, claim.attempt) for claim in again] == [(2, 1), (3, 1)]
    assert "claims" in kept.traceback[-1].locals


def test_a_loop_that_is_left_for_another_reason_keeps_its_claims(db):
    db.add(3)
    claims = next_for_delivery(db.engine, "mailings", limit=3)
    for claim in claims:
        with claim:
            raise Postpone(60)
        break
    assert not next_for_delivery(db.engine, "mailings")
    for claim in claims[1:]:
        with claim:
            pass
    assert db.delivered() == [2, 3]


def test_claims_dropped_inside_a_reference_cycle_come_back(db):
    db.add()
    thresholds = gc.get_threshold()
    gc.set_threshold(10**9)  # as in a process that allocates too little to collect
    try:
        cycle = [next_for_delivery(db.engine, Outbox("mailings", lease=1))]
        cycle.append(cycle)
        del cycle
        eventually(lambda: not db.entries())
    finally:
        gc.set_threshold(*thresholds)
    assert next_for_delivery(db.engine, "mailings")[0].attempt == 1


def test_a_loop_that_breaks_after_a_failure_can_go_on_with_the_rest(db):
    db.add(3)
    claims = next_for_delivery(db.engine, "mailings", limit=3)
    for claim in claims:
        with pytest.raises(OSError), claim:
            raise OSError
        break
    for claim in claims[1:]:
        with claim:
            assert not next_for_delivery(db.engine, "mailings")
    assert db.delivered() == [2, 3]


def test_threads_can_share_one_iterator_over_claims_that_have_waited(db):
    db.add(40)
    turns = iter(next_for_delivery(db.engine, "mailings", limit=40))
    time.sleep(0.15)  # so that each is read again, inside `next`

    def work():
        for claim in turns:
            with claim:
                pass

    with ThreadPoolExecutor(4) as pool:
        for each in [pool.submit(work) for _ in range(4)]:
            each.result()
    eventually(lambda: len(db.delivered()) == 40)
