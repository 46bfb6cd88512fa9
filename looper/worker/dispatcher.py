"""Keep the slots fed: work out the demand, claim, hand out, and say how long to wait."""

import math
import time
from dataclasses import replace

from looper.db.transaction import Deadline
from looper.delivery.holder import Claimed, Holder
from looper.delivery.leases import FRESH_SECONDS, Lease
from looper.ledger.admission import Capacity
from looper.ledger.draft import ClaimedBatch, Demand
from looper.worker import sizing
from looper.worker.pacing import Contention, Rate
from looper.worker.prefetch import Prefetch
from looper.worker.runners.base import Runner
from looper.worker.suspects import Isolation


class Dispatcher:
    """Owns the decision to claim. With `drain`, it works towards `exhausted`.

    Attributes:
        exhausted: The last step found nothing due, with nothing in hand.
    """

    def __init__(
        self,
        holder: Holder,
        runner: Runner,
        deadline: Deadline,
        *,
        rate: float | None,
        sleep: float,
        drain: bool,
    ) -> None:
        self._holder, self._runner = holder, runner
        self._deadline, self._sleep, self._drain = deadline, sleep, drain
        self._rate = Rate(rate, time.monotonic())
        # An urgent row has to wait for the claims that are under way.
        ledger = holder.ledger
        most = ledger.transactor.dialect.quick_claim if ledger.spec.order_by else sizing.BATCH
        self._batch_size = runner.handler.batch_size
        self._ahead = sizing.Ahead(most=0 if self._batch_size else most, lease=ledger.spec.lease)
        self._prefetch = Prefetch(holder, on_arrival=runner.control.wake)
        self._full_speed = False
        self._contention = Contention(sleep)
        self._measured = (0, 0.0)  # the runner's rows and seconds, when `_ahead` was last set
        self._suspects = Isolation(holder, self._hand_out)
        self.exhausted = False

    def step(self) -> float:
        """Claim what there is room for. Returns how long to wait, unless woken, for the next."""
        self.exhausted = False
        self._adapt()
        if self._prefetch.is_ready:
            self._full_speed = False  # in case it has failed
            self._hand_out(*self._prefetch.take())
            return 0
        self._runner.low_water = self._ahead.low_water - self._prefetch.coming()
        load = self._load()
        # Queued rows may get stuck behind a slow one, and no one would say so.
        waiting = load.queued or self._runner.shares.deferred or self._prefetch
        longest = FRESH_SECONDS / 2 if waiting else self._sleep
        wanted = int(min(sizing.demand(load, self._ahead), self._rate.allowed(time.monotonic())))
        if aside := self._contention.wait(time.monotonic()):
            return min(longest, aside)
        if not wanted or self._suspects.bars_others:
            behind = load.is_behind(self._ahead)
            return min(longest, self._rate.wait, FRESH_SECONDS if behind else math.inf)
        if self._suspects.has_next and load.free and not self._prefetch:
            started = self._suspects.start_next(self._demand(1, load), busy=load.busy > 0)
            return 0 if started else longest
        idle = not (load.busy or load.unrecorded or self._prefetch)
        claimed = self._claim(self._demand(wanted, load, thorough=self._drain and idle))
        if claimed is None:
            return 0
        batch = self._hand_out(*claimed)
        if batch.filled or self._prefetch or (self._suspects.has_next and self._load().free):
            return 0
        return min(longest, self._wait_for_more(batch, idle))

    def _load(self) -> sizing.Load:
        runner, leases = self._runner, self._holder.leases
        busy, first_in_line = runner.busy, len(runner.queue)
        queued = max(first_in_line, leases.waiting_in_turn())
        others = (busy - first_in_line + runner.shares.deferred) * (self._batch_size or 1)
        return sizing.Load(
            slots=len(runner.slots),
            busy=busy,
            queued=queued,
            unrecorded=max(leases.count() - queued - others - self._prefetch.arrived(), 0),
            put_off=self._holder.recorder.put_off,
            set_size=self._holder.recorder.set_size(),
            coming=self._prefetch.coming(),
        )

    def _demand(self, calls: int, load: sizing.Load, *, thorough: bool = False) -> Demand:
        spec, size = self._holder.ledger.spec, self._batch_size
        capacity = Capacity(load.slots, math.inf if self._prefetch else load.busy)
        if size:
            capacity = capacity._replace(groups=calls, run=size, rows_in_call=size, in_batches=True)
        elif spec.in_order and not (spec.flag and spec.flag.can_stop_a_row):
            # With such a flag, only its mark shows whether a row that returned was delivered.
            capacity = capacity._replace(run=self._ahead.run(load.slots))
        rows = size * (calls if spec.grouped else 1) if size else calls
        return Demand(rows, self._ahead.bytes, thorough, capacity=capacity, deadline=self._deadline)

    def _claim(self, demand: Demand) -> Claimed | None:
        """The next batch, or None if its claim has been left to another thread."""
        self._holder.gave_back = False
        if self._full_speed and demand.rows >= self._ahead.rows and self._prefetch.has_room:
            capacity = demand.capacity._replace(busy=math.inf)  # it will have changed by then
            # Where handlers set the pace, rows that came sooner would only go stale.
            early = self._ahead.is_instant(len(self._runner.slots))
            self._prefetch.start(replace(demand, thorough=False, capacity=capacity), early=early)
            return None
        self._full_speed = False
        return self._prefetch.take() if self._prefetch else self._holder.claim(demand)

    def _hand_out(self, batch: ClaimedBatch, lease: Lease) -> ClaimedBatch:
        ledger, rows = self._holder.ledger, len(batch.keys)
        is_whole = rows > self._ahead.rows / 2
        # In order, the next claim would find these same groups still held.
        self._full_speed = (
            batch.filled and is_whole and self._ahead.overlaps and not ledger.spec.in_order
        )
        batches = len(set(batch.admission.groups.values())) or bool(rows) if self._batch_size else 0
        self._rate.spend(batches or rows)
        self._runner.give(lease, batch.items())
        if rows:
            times = self._holder.claim_seconds, ledger.clock.distance
            self._ahead = self._ahead.after_claim(rows, batch.size, *times)
        if batch.gave_way and self._can_be_spared():
            self._contention.gave_way(time.monotonic())
            self._full_speed = False
        return batch

    def _can_be_spared(self) -> bool:
        """With handlers that take their time, every worker's slots are needed."""
        runner = self._runner
        is_new = not (runner.busy or runner.totals()[0])
        return is_new or self._ahead.is_instant(len(runner.slots))

    def _wait_for_more(self, batch: ClaimedBatch, idle: bool) -> float:
        holder, admission = self._holder, batch.admission
        sleep = min(self._sleep, max(admission.opens_at - time.monotonic(), 0))
        if self._drain:
            waits = bool(holder.leases) or admission.paced_until < math.inf
            self.exhausted = idle and not (batch.keys or waits or holder.gave_back)
            return sleep if waits else 0
        if not batch.keys:
            holder.search.tidy(self._deadline)
        return sleep if admission.closed else holder.search.next_due(sleep, self._deadline)

    def _adapt(self) -> None:
        """Claim further ahead while handlers are quick, and give back rows stuck behind one."""
        runner = self._runner
        runner.take_back_deferred(time.monotonic() - FRESH_SECONDS)
        finished, seconds = runner.totals()
        rows_before, seconds_before = self._measured
        if runner.is_stuck():
            self.take_back()
            self._ahead = replace(self._ahead, rows=0)
        elif finished - rows_before > self._ahead.rows // 4:
            each = (seconds - seconds_before) / (finished - rows_before)
            self._ahead = self._ahead.after_handlers(len(runner.slots), each)
        else:
            return
        self._measured = finished, seconds

    def take_back(self) -> None:
        """Give back every row that has not started."""
        self._full_speed = False
        self._runner.take_back()
        self._prefetch.give_back()
        # They are the oldest, so the next claim should find them first.
        self._holder.sync()
        self._holder.search.rewind()

    def close(self) -> None:
        self.take_back()
        self._prefetch.close()
