"""How many rows a worker claims, with no database and no clock."""

import itertools
import math
from dataclasses import replace

from looper.delivery.leases import FRESH_SECONDS
from looper.worker.pacing import Contention, Rate
from looper.worker.sizing import BATCH, MAX_BYTES, Ahead, Load, demand


def load(slots=4, busy=0, queued=0, unrecorded=0, put_off=0):
    return Load(slots, busy, queued, unrecorded, put_off)


def test_a_new_worker_claims_only_for_its_free_slots():
    assert [demand(load(busy=busy), Ahead()) for busy in (0, 3, 4)] == [4, 1, 0]


def test_quick_handlers_double_the_lookahead_up_to_a_batch():
    ahead, steps = Ahead(), []
    for _ in range(12):
        ahead = ahead.after_handlers(slots=4, seconds_each=1e-6)
        steps.append(ahead.rows)
    assert steps[:4] == [4, 8, 16, 32] and steps[-2:] == [BATCH, BATCH]


def test_rows_are_claimed_ahead_only_if_a_slot_will_soon_get_to_them():
    assert Ahead(BATCH).after_handlers(slots=4, seconds_each=0.01).rows == 12
    assert Ahead(BATCH).after_handlers(slots=4, seconds_each=1).rows == 0


def test_large_rows_shorten_the_lookahead_and_keep_it_short():
    ahead = Ahead(BATCH, pace=1e6).after_claim(rows=10, size=MAX_BYTES)
    assert ahead.rows == ahead.after_handlers(slots=4, seconds_each=1e-6).rows == 7


def test_nothing_is_claimed_until_the_queue_runs_low():
    ahead = Ahead(rows=100, pace=100 / 0.03)
    assert [demand(load(busy=4 + n, queued=n), ahead) for n in (51, 50)] == [0, 100]


def test_rows_that_a_crash_would_repeat_are_bounded():
    assert demand(load(unrecorded=2 * BATCH), Ahead()) == 0
    assert demand(load(unrecorded=2 * BATCH, put_off=2 * BATCH), Ahead()) == 4
    assert demand(load(unrecorded=5 * BATCH, put_off=5 * BATCH), Ahead()) == 0


def test_finished_rows_may_have_the_place_of_queued_ones_within_the_same_bound():
    ahead, held = Ahead(BATCH, pace=1e6, claim_seconds=1), []
    for queued, coming, unrecorded in itertools.product(range(0, 5 * BATCH, 250), repeat=3):
        now = Load(1, 1 + queued, queued, unrecorded, put_off=0, set_size=16_000, coming=coming)
        if wanted := demand(now, ahead):
            held.append(queued + coming + unrecorded + wanted)
    assert max(held) == 4 * BATCH
    assert demand(Load(1, 1, 0, 2 * BATCH, put_off=0, coming=BATCH), ahead) == BATCH


def test_a_rate_spreads_rows_out_and_saves_up_for_no_burst():
    rate = Rate(10, now=0)
    assert rate.allowed(0) == 1
    rate.spend(1)
    assert (rate.allowed(0.05), rate.wait) == (0, 0.05)
    assert (rate.allowed(3600), rate.wait) == (1, math.inf)
    assert Rate(None, now=0).allowed(0) == math.inf


def test_a_worker_that_can_record_only_small_sets_lets_few_rows_wait():
    assert not Load(slots=8, busy=0, queued=0, unrecorded=100, put_off=0).is_behind(Ahead())
    assert Load(slots=8, busy=0, queued=0, unrecorded=100, put_off=0, set_size=20).is_behind(
        Ahead()
    )


def grown(seconds_each, slots=1, **measured):
    ahead = Ahead(**measured)
    for _ in range(20):
        ahead = ahead.after_handlers(slots, seconds_each)
    return ahead


def test_batches_grow_with_the_distance_to_the_database_up_to_a_limit():
    rows = [grown(1e-6, distance=each).rows for each in (0.0002, 0.003, 0.04, 10)]
    assert rows == [BATCH, 2 * BATCH, 8 * BATCH, 8 * BATCH]
    assert grown(1e-6, distance=10).bytes == 4 * MAX_BYTES


def test_the_lookahead_grows_faster_only_at_a_real_distance():
    rows = [Ahead(2, distance=each).after_handlers(1, 1e-6).rows for each in (0, 0.004, 0.04)]
    assert rows == [4, 4, 32]


def test_a_short_lease_keeps_distant_batches_small():
    rows = [grown(1e-6, distance=0.04, lease=each).rows for each in (1, 3, 6, 30)]
    assert rows == [BATCH, BATCH, 2 * BATCH, 8 * BATCH]


def test_only_handlers_that_take_no_time_leave_the_pace_to_the_database():
    assert [grown(each, slots=16).is_instant(16) for each in (1e-5, 0.03, 1)] == [
        True,
        False,
        False,
    ]


def test_no_batch_is_more_than_the_slots_can_start_while_it_is_fresh():
    ahead = grown(0.01, slots=50, distance=10)
    assert 150 < ahead.rows < 50 / 0.01 * FRESH_SECONDS
    assert demand(load(unrecorded=2 * BATCH), ahead) == 0


def test_claims_overlap_only_if_one_takes_about_as_long_as_its_rows():
    assert not grown(0.01, slots=50, claim_seconds=0.002).overlaps
    assert grown(0.01, slots=50, claim_seconds=0.03).overlaps
    assert not Ahead(claim_seconds=1).after_handlers(slots=1, seconds_each=1e-6).overlaps


def test_rows_on_their_way_count_as_queued():
    ahead = Ahead(rows=100, pace=100 / 0.03)
    coming = [replace(load(busy=4), coming=n) for n in (51, 50)]
    assert [demand(each, ahead) for each in coming] == [0, 100]


def test_a_worker_that_gives_way_again_at_once_stays_away_longer():
    contention = Contention(sleep=0.5)
    assert contention.wait(0) == 0
    contention.gave_way(0)
    assert 0.3 <= contention.wait(0) <= 0.5
    contention.gave_way(0.5)
    assert 1.2 <= contention.wait(0.5) <= 2
    contention.gave_way(60)
    assert contention.wait(60) <= 0.5
