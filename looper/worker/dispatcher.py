"""Keep the slots fed: decide when to claim, and how many."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from looper.control import Control
from looper.outbox.batch import Batch
from looper.outbox.claim import FRESH_SECONDS, Stub, Ticket, issue
from looper.outbox.hold import Hold
from looper.outbox.keeper import Keeper
from looper.worker.slots import Slots

# A large batch has the first of these many rows. It has up to the second if the database can
# record them within `_RECORD_SECONDS`, since until then a crash would have them run again.
LARGE, LARGEST = 1000, 2000
_RECORD_SECONDS = 0.025
MAX_BYTES = 3_000_000
# Rows are claimed ahead only if the slots will get to them within about this long.
_AHEAD_SECONDS = 0.03
_SLOW_SECONDS = 0.05

Claimed = tuple[Batch, list[Stub]]


class Dispatcher:
    def __init__(self, keeper: Keeper, slots: Slots, control: Control, rate: float | None) -> None:
        self._keeper, self._slots, self._control = keeper, slots, control
        self._rate = rate
        self._allowance, self._allowed_at = 1.0, time.monotonic()
        self._ahead = 0
        self._fits = 0.0  # how many rows the slots will get to soon
        self._room = math.inf  # how many more of the size last seen fit in a batch
        self._racing = False
        self._found = threading.Event()  # the latest of the overlapping claims has its rows
        self._found.set()
        self._claimers = ThreadPoolExecutor(2, "looper-claim")
        self._coming: deque[Future[Claimed]] = deque()
        self._measured = (0, 0.0)
        self._suspect: tuple[Hold, bool] | None = None  # and whether it must run alone
        self._options: dict[str, Any] = {
            "wait": 0.05,
            "overdue": lambda seconds: control.stopping and seconds > 1,
        }
        self.exhausted = False  # the last step found nothing due, with nothing in hand

    def step(self, sleep: float, *, thorough: bool) -> float:
        """Claim what there is room for. Returns how long to wait, unless woken, for the next."""
        keeper, slots = self._keeper, self._slots
        self.exhausted = False
        self._adapt()
        busy = slots.open
        free = len(slots.slots) - busy
        waiting = FRESH_SECONDS / 2 if slots.ready or self._coming else math.inf
        if self._suspect and not self._suspect[0].keys:
            self._suspect = None
        # Finished rows that aren't recorded yet would run again after a crash: bound them. Those
        # that someone has locked get more room, so that they don't hold up the rest.
        unsettled = keeper.holding - busy - self._arrived()
        if unsettled - keeper.put_off > self._large + len(slots.slots) or unsettled > 3 * LARGEST:
            return min(waiting, FRESH_SECONDS)
        # Free slots count for little while thousands of rows have yet to be started.
        stocked = len(slots.ready) > (slots.low_water if free <= 0 else LARGE)
        if stocked or (self._suspect and self._suspect[1]):
            return min(waiting, sleep)
        allowed, refill = self._allowed()
        want = min(max(free, 0) + self._ahead, allowed)
        if want < 1:
            return min(waiting, refill, sleep)

        claimer, keeper.dropped = keeper.claimer, False
        if claimer.suspects and not (self._suspect or self._coming) and free > 0:
            if busy and next(iter(claimer.suspects.values())):
                return min(waiting, sleep)  # let the slots empty for its last attempt
            batch = claimer.claim_suspect(**self._options)
            self._give(stubs := issue(keeper, batch))
            self._suspect = (stubs[0][0], batch.alone) if stubs else None
            return 0
        idle = not (busy or unsettled or self._coming)
        claim: Callable[[], Claimed] = functools.partial(self._claim, want, thorough and idle)
        if self._racing and want >= LARGE:
            # One claim reads its rows and commits while the next looks for more.
            before, self._found = self._found, threading.Event()
            args = list(self._coming), before, self._found, want
            self._coming.append(self._claimers.submit(self._claim_after, *args))
            if len(self._coming) < 2:
                return 0
            claim = self._coming.popleft().result
        elif self._coming:
            claim = self._coming.popleft().result
        self._racing = False
        batch, stubs = claim()
        self._racing = len(batch.keys) >= LARGE
        self._give(stubs)
        if batch.keys:
            # With some to spare, as a claim that finds too much has to start over.
            each = max(MAX_BYTES - batch.bytes, 1) / len(batch.keys)
            self._room = max(0.8 * MAX_BYTES / each - 1, 0)
            self._ahead = int(min(self._ahead, self._room))
        if (
            not batch.room
            or self._coming
            or (claimer.suspects and not self._suspect and free > len(batch.keys))
        ):
            return 0
        if thorough:
            self.exhausted = idle and not (batch.keys or keeper.holding or keeper.dropped)
            return min(waiting, sleep) if keeper.holding else 0
        if not batch.keys:
            claimer.tidy(**self._options)
        return min(waiting, claimer.next_due(sleep, **self._options))

    @property
    def _large(self) -> float:
        return min(max(self._keeper.pace * _RECORD_SECONDS, LARGE), LARGEST)

    def _arrived(self) -> int:
        """How many rows the overlapping claims hold, which have yet to go to the slots."""
        claims = (each.result() for each in self._coming if each.done() and not each.exception())
        return sum(len(stubs) for _, stubs in claims)

    def _claim_after(
        self,
        earlier: list[Future[Claimed]],
        before: threading.Event,
        found: threading.Event,
        limit: int,
    ) -> Claimed:
        before.wait()  # or the later batch could get the older rows
        if self._keeper.claimer.top.left() <= 0:
            wait(earlier)  # from the top, it would race with them for their own rows
        try:
            return self._claim(limit, False, on_found=found.set)
        finally:
            found.set()

    def _claim(self, limit: int, thorough: bool, **more: Any) -> Claimed:
        claimer = self._keeper.claimer
        batch = claimer.claim(
            limit, thorough=thorough, max_bytes=MAX_BYTES, **self._options, **more
        )
        return batch, issue(self._keeper, batch)

    def _give(self, stubs: list[Stub]) -> None:
        self._allowance -= len(stubs)
        self._slots.low_water = int(min(self._ahead, self._fits / 2))
        self._slots.give(stubs)

    def take_back(self) -> None:
        """Give back every row that has not started."""
        self._racing = False
        self._slots.take_back()
        while self._coming:
            if (coming := self._coming.popleft()).exception() is None:
                for stub in coming.result()[1]:
                    Ticket(*stub).give_back()
        # They are the oldest, so the next claim should find them first.
        self._keeper.sync()
        self._keeper.claimer.rewind()

    def close(self) -> None:
        self.take_back()
        self._claimers.shutdown()

    def _adapt(self) -> None:
        """Claim further ahead while handlers are quick, and hand back rows stuck behind one."""
        slots = self._slots
        try:
            stuck = time.monotonic() - slots.ready[0][0].claimed_at > FRESH_SECONDS
        except IndexError:
            stuck = False
        finished = sum(slot.finished for slot in slots.slots)
        seconds = sum(slot.seconds for slot in slots.slots)
        if stuck and slots.open - len(slots.ready) >= len(slots.slots):
            self.take_back()
            self._ahead = 0
        elif finished - self._measured[0] > self._ahead // 4:
            each = (seconds - self._measured[1]) / (finished - self._measured[0])
            self._fits = (
                len(slots.slots) * _AHEAD_SECONDS / max(each, 1e-9) if each < _SLOW_SECONDS else 0
            )
            self._ahead = int(
                min(self._fits, self._large, self._room, max(2 * self._ahead, len(slots.slots)))
            )
        else:
            return
        self._measured = finished, seconds

    def _allowed(self) -> tuple[int, float]:
        """How many rows `rate` lets start now, and how long until it lets one."""
        if self._rate is None:
            return LARGEST, math.inf
        now = time.monotonic()
        earned = self._allowance + (now - self._allowed_at) * self._rate
        # A little may be saved up, or the time that each claim takes would be lost.
        self._allowance, self._allowed_at = min(earned, 1 + self._rate / 50), now
        short = 1 - self._allowance
        return int(self._allowance), short / self._rate if short > 0 else math.inf
