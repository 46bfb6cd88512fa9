"""Keep the slots fed: work out the demand, claim, hand out, and say how long to wait."""

import math
import time
from dataclasses import replace

from looper.db.transaction import Deadline
from looper.delivery.holder import FRESH_SECONDS, Holder, QueuedRow
from looper.delivery.leases import Lease
from looper.ledger.draft import ClaimedBatch, Demand
from looper.worker import sizing
from looper.worker.prefetch import DEPTH, Claimed, Prefetch
from looper.worker.runners.base import Runner


class Dispatcher:
    """Owns the decision to claim. With `drain`, it works towards `exhausted`.

    Attributes:
        exhausted: The last step found nothing due, with nothing in hand.
    """

    def __init__(
        self, holder: Holder, runner: Runner, rate: float | None, deadline: Deadline, *, drain: bool
    ) -> None:
        self._holder, self._runner, self._search = holder, runner, holder.search
        self._deadline, self._drain = deadline, drain
        self._rate = sizing.Rate(rate, time.monotonic())
        # An urgent row has to wait for the claims that are under way.
        ledger = holder.ledger
        most = ledger.transactor.dialect.quick_claim if ledger.spec.order_by else sizing.BATCH
        self._ahead = sizing.Ahead(most=most)
        self._prefetch = Prefetch(holder)
        self._full_speed = False
        self._measured = (0, 0.0)  # the runner's rows and seconds, when `_ahead` was last set
        self._suspect: Lease | None = None
        self._suspect_is_alone = False
        self.exhausted = False

    def step(self, sleep: float) -> float:
        """Claim what there is room for. Returns how long to wait, unless woken, for the next."""
        self.exhausted = False
        self._adapt()
        load = self._load()
        # Queued rows may get stuck behind a slow one, and no one would say so.
        longest = FRESH_SECONDS / 2 if load.queued or self._prefetch else sleep
        wanted = int(min(sizing.demand(load, self._ahead), self._rate.allowed(time.monotonic())))
        if not wanted or self._suspect_runs_alone():
            return min(longest, self._rate.wait, FRESH_SECONDS if load.behind else math.inf)
        if self._search.suspects and load.free and not (self._suspect or self._prefetch):
            return self._start_suspect(load, longest)
        idle = not (load.busy or load.unrecorded or self._prefetch)
        claimed = self._claim(wanted, thorough=self._drain and idle)
        if claimed is None:
            return 0
        batch = self._hand_out(*claimed)
        if batch.filled or self._prefetch or self._has_room_for_suspect():
            return 0
        return min(longest, self._wait_for_more(batch, idle, sleep))

    def _load(self) -> sizing.Load:
        runner, busy = self._runner, self._runner.busy
        return sizing.Load(
            slots=len(runner.slots),
            busy=busy,
            queued=len(runner.queue),
            unrecorded=self._holder.leases.count() - busy - self._prefetch.arrived(),
            put_off=self._holder.recorder.put_off,
        )

    def _claim(self, rows: int, *, thorough: bool) -> Claimed | None:
        """The next batch, or None if there is time to start another claim first."""
        demand = Demand(rows, sizing.MAX_BYTES, thorough=thorough, deadline=self._deadline)
        self._holder.gave_back = False
        if self._full_speed and rows >= self._ahead.most:
            self._prefetch.start(replace(demand, thorough=False))
            if len(self._prefetch) < DEPTH:
                return None
        self._full_speed = False
        return self._prefetch.take() if self._prefetch else self._holder.claim(demand)

    def _hand_out(self, batch: ClaimedBatch, rows: list[QueuedRow]) -> ClaimedBatch:
        self._full_speed = len(rows) >= self._ahead.most
        self._rate.spend(len(rows))
        self._runner.give(rows, self._ahead.low_water)
        if rows:
            self._ahead = self._ahead.after_claim(len(rows), batch.size)
        return batch

    def _wait_for_more(self, batch: ClaimedBatch, idle: bool, sleep: float) -> float:
        holder = self._holder
        if self._drain:
            self.exhausted = idle and not (batch.keys or holder.leases or holder.gave_back)
            return sleep if holder.leases else 0
        if not batch.keys:
            self._search.tidy(self._deadline)
        return self._search.next_due(sleep, self._deadline)

    def _suspect_runs_alone(self) -> bool:
        if self._suspect is not None and not self._suspect.keys:
            self._suspect = None
        return self._suspect is not None and self._suspect_is_alone

    def _has_room_for_suspect(self) -> bool:
        return bool(self._search.suspects and not self._suspect and self._load().free)

    def _start_suspect(self, load: sizing.Load, longest: float) -> float:
        """Run one row that may have killed its process. Returns how long to wait."""
        is_last_attempt = next(iter(self._search.suspects.values()))
        if is_last_attempt and load.busy:
            return longest  # let the slots empty
        batch, rows = self._holder.claim(Demand(1, suspect=True, deadline=self._deadline))
        self._hand_out(batch, rows)
        for lease, _, _ in rows:
            self._suspect, self._suspect_is_alone = lease, batch.alone
        return 0

    def _adapt(self) -> None:
        """Claim further ahead while handlers are quick, and give back rows stuck behind one."""
        runner = self._runner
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
        self._search.rewind()

    def close(self) -> None:
        self.take_back()
        self._prefetch.close()
