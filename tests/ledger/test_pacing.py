"""When chores run, and who goes first, with no database and no clock."""

import math

import pytest

from looper.db.dialects.base.ops import OVERSIZE, Candidate, Oversize, Room, fitting
from looper.ledger.retries import in_line
from looper.ledger.throttle import Draining, Throttle


def after(*costs, round_trip=0):
    """A throttle whose last run ended at 100."""
    throttle = Throttle(cheap=0.002, longest=15, samples=3)
    for cost in costs:
        throttle.ran(100 - cost, 100, round_trip)
    return throttle


def test_a_cheap_chore_runs_whenever_it_is_asked():
    assert after(0.001, 0.001, 0.001).next_run() == 100


def test_a_costly_chore_gets_a_fiftieth_of_the_time_but_waits_no_longer_than_its_limit():
    assert after(0.012, 0.012, 0.012).next_run() == pytest.approx(100.5)
    assert after(5, 5).next_run() == 115


def test_neither_a_hiccup_nor_distance_makes_a_chore_costly():
    assert not after(0.001, 0.001, 3).costly
    assert not after(0.041, 0.041, 0.041, round_trip=0.04).costly


def test_a_chore_that_is_wanted_runs_sooner_and_wakes_its_worker_once():
    throttle = after(0.012, 0.012, 0.012)
    assert throttle.next_needed() == math.inf
    throttle.want(100.1)
    assert throttle.next_run() == throttle.next_needed() == 100.1
    throttle.ran(100.1, 100.2)
    assert throttle.next_needed() == math.inf


def test_a_chore_rests_while_nothing_is_written():
    throttle = after(0.012, 0.012, 0.012)
    throttle.note_write(50)
    assert throttle.next_run() == pytest.approx(110)
    throttle.note_write(100.1)
    assert throttle.next_needed() == pytest.approx(100.5)


def test_only_an_unbroken_run_of_full_claims_reads_ahead():
    draining = Draining()
    for n in range(40):
        draining.claim_begins(n / 1000)
        draining.claim_ends(n / 1000, filled=True)
    assert draining.lookahead
    draining.claim_begins(1)
    assert not draining.lookahead


def test_far_from_the_database_a_drain_allows_for_the_way_and_spaces_out_its_chores():
    near, far = Draining(), Draining()
    for each, distance in ((near, 0), (far, 0.04)):
        each.claim_ends(0, filled=True)
        each.claim_begins(0.1, distance)
    assert (near.begun, near.floor, far.begun, far.floor) == (False, 0, True, 2)
    far.claim_ends(0.2, filled=False)
    far.claim_begins(0.3, 0.04)
    assert far.floor == 0


def candidates(**positions):
    return [Candidate(key, position, 10) for key, position in positions.items()]


def order(turns):
    return "".join(turn.candidate.key for turn in turns)


def test_a_retry_queues_by_when_it_became_due_again():
    due, new = candidates(D=0, R=15, S=99), candidates(a=10, b=20)
    assert order(in_line(due, new, float, False, {})) == "DaRb"
    assert order(in_line(due, [], float, False, {})) == "DRS"


def test_rows_with_no_time_take_turns_with_retries():
    due, new = candidates(R=5, S=6), candidates(a=0, b=0, c=0)
    assert order(in_line(due, new, None, retry_went_last=False, places={})) == "RaSbc"
    assert order(in_line(due, new, None, retry_went_last=True, places={})) == "aRbSc"


def test_a_page_ends_at_its_bytes_and_before_an_oversize_row():
    small, huge = candidates(a=1, b=2, c=3), Candidate("z", 4, OVERSIZE + 1)
    assert fitting(small, Room(9, 15)) == small[:2]
    assert fitting([*small, huge], Room(9, math.inf)) == small
    with pytest.raises(Oversize):
        fitting([huge, *small], Room(9, math.inf))
