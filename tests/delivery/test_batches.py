"""Several claims at once: entered together, or never entered."""

import contextlib
import gc

import pytest

from looper import Backoff, GiveUp, LooperError, Outbox, Postpone, next_for_delivery
from tests.support import effects, eventually, keys
from tests.table.support import engine_for, refuse_mark

OUTBOX = Outbox("mailings", backoff=Backoff(first=3600))
BRIEF = Outbox("mailings", lease=1)


@contextlib.contextmanager
def all_entered(claims):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(claim) for claim in claims]


@pytest.mark.parametrize(
    ("error", "state"), [(Postpone(60), "scheduled"), (GiveUp("no"), "parked")], ids=str
)
def test_postpone_and_give_up_apply_to_every_claim_that_they_pass_through(db, error, state):
    db.add(50)
    with contextlib.ExitStack() as stack:
        for claim in next_for_delivery(db.engine, OUTBOX, limit=50):
            stack.enter_context(claim)
        raise error
    assert db.delivered() == []
    assert getattr(OUTBOX.status(db.engine), state) == 50


def test_an_error_fails_every_claim_that_it_passes_through_and_goes_on(db):
    db.add(5)
    with pytest.raises(OSError), all_entered(next_for_delivery(db.engine, OUTBOX, limit=5)):
        raise OSError("provider is down")
    assert (db.delivered(), OUTBOX.status(db.engine).retrying) == ([], 5)


def test_a_postponement_passes_through_claims_from_separate_calls(db):
    db.add(2)
    with next_for_delivery(db.engine, OUTBOX)[0], next_for_delivery(db.engine, OUTBOX)[0]:
        raise Postpone(60)
    assert (db.delivered(), OUTBOX.status(db.engine).scheduled) == ([], 2)


def test_a_postponement_caught_between_two_claims_applies_to_the_inner_one(db):
    db.add(2)
    outer, inner = next_for_delivery(db.engine, OUTBOX, limit=2)
    with outer, contextlib.suppress(Postpone), inner:
        raise Postpone(60)
    assert (db.delivered(), OUTBOX.status(db.engine).scheduled) == ([1], 1)


def test_a_postponement_in_a_loop_over_claims_leaves_the_loop_going(db):
    db.add(3)
    for claim in next_for_delivery(db.engine, OUTBOX, limit=3):
        with claim as row:
            if row.id == 2:
                raise Postpone(60)
    assert db.delivered() == [1, 3]


def test_dropped_claims_are_given_back(db):
    db.add(3)
    outbox = Outbox("mailings", lease=3600)
    assert len(next_for_delivery(db.engine, outbox, limit=3)) == 3
    eventually(lambda: outbox.status(db.engine).due == 3)


def test_claims_are_given_back_when_the_process_exits(db, spawn):
    script = """
        import sys
        from looper import Outbox, next_for_delivery

        kept = next_for_delivery(sys.argv[1], Outbox("mailings", lease=3600), limit=3)
        assert len(kept) == 3
    """
    db.add(3)
    spawn(script, db.url).ends()
    assert [claim.attempt for claim in next_for_delivery(db.engine, OUTBOX, limit=3)] == [1, 1, 1]


def test_kept_claims_are_given_back_once_none_of_their_list_has_run_for_a_lease(db):
    db.add(3)
    kept = next_for_delivery(db.engine, BRIEF, limit=3)
    with kept[0]:
        pass
    eventually(lambda: BRIEF.status(db.engine).due == 2)
    with engine_for(db.url) as rival:
        taken = next_for_delivery(rival, OUTBOX, limit=3)
        assert [(claim.key, claim.attempt) for claim in taken] == [(2, 1), (3, 1)]
        assert not {2, 3} & set(keys(kept))
        with all_entered(taken):
            pass


def test_claims_that_wait_behind_a_long_one_stay_held(db):
    db.add(2)
    outbox = Outbox("mailings", lease=1.5)
    first, second = next_for_delivery(db.engine, outbox, limit=2)
    with first:
        horizon = db.entries()[1].held_until + 1.5
        eventually(lambda: db.entries()[1].held_until > horizon)
    with second:
        pass
    assert db.delivered() == [1, 2]


def test_claims_in_a_reference_cycle_come_back_with_no_collection(db):
    def note(phase, details):
        collections.append(details)

    db.add(2)
    collections, thresholds = [], gc.get_threshold()
    gc.set_threshold(0)  # now only a call of gc.collect() collects
    gc.callbacks.append(note)
    try:
        cycle = [next_for_delivery(db.engine, BRIEF, limit=2)]
        cycle.append(cycle)
        del cycle
        eventually(lambda: BRIEF.status(db.engine).due == 2)
    finally:
        gc.callbacks.remove(note)
        gc.set_threshold(*thresholds)
    assert collections == []


def test_one_refused_mark_does_not_fail_the_claims_around_it(db):
    db.add(3)
    refuse_mark(db, 3)
    claims = next_for_delivery(db.engine, OUTBOX, limit=3)
    with pytest.raises(LooperError, match="mark was refused"), all_entered(claims):
        pass
    assert (db.delivered(), OUTBOX.status(db.engine).parked) == ([1, 2], 1)


@pytest.mark.only("sqlite")
def test_claims_whose_sessions_lock_each_other_out_spend_their_attempts(db):
    db.add(2)
    with engine_for(db.url, connect_args={"timeout": 0.01}) as engine:
        claims = next_for_delivery(engine, OUTBOX, limit=2)
        with pytest.raises(Exception, match="locked"), all_entered(claims):
            for claim in claims:
                claim.session.execute(effects.insert().values(mailing_id=claim.key))
        eventually(lambda: OUTBOX.status(db.engine).retrying == 2)
