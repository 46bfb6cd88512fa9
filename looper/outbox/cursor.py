"""Where the next claim starts looking.

Held and parked rows sit at the head of the index, so a scan from the top can be slow. A claim goes
on from the last row seen, and returns to the top as often as is cheap.
"""

import math
import time
from collections import deque
from typing import Any

from looper.outbox.dialects.base import Key


class Pace:
    """Lets a chore run whenever asked while it is cheap, and a fiftieth of the time if not."""

    def __init__(self, *, cheap: float, longest: float, samples: int) -> None:
        self._cheap, self._longest = cheap, longest
        # The least of a few, so that one hiccup doesn't count.
        self._costs: deque[float] = deque([0.0], maxlen=samples)
        self._began = self._last = -math.inf
        self.changed_at = math.inf  # when the database was last written to, where that is known
        self._wanted = math.inf

    @property
    def costly(self) -> bool:
        return min(self._costs) > self._cheap

    def left(self, floor: float = 0) -> float:
        """Seconds until the chore should run again, if it is to be `floor` apart at least."""
        excess = max(0.0, min(self._costs) - self._cheap)
        gap = min(max(50 * excess, floor), self._longest)
        if self.changed_at < self._began:
            gap = 1000 * excess
        wanted = max(self._wanted, self._last + 4 * excess)
        return min(wanted, self._last + gap) - time.monotonic()

    def want(self, delay: float) -> None:
        """Ask for a run in `delay` seconds, at the price of up to a fifth of the time."""
        self._wanted = min(self._wanted, time.monotonic() + delay)

    def owed_in(self) -> float:
        """Seconds until the chore may look at a write that it is known not to have seen."""
        return self.left() if self._began <= self.changed_at < math.inf else math.inf

    def wanted_in(self) -> float:
        return (
            math.inf
            if self._wanted == math.inf
            else max(self.left(), self._wanted - time.monotonic())
        )

    def ran(self, started: float) -> None:
        self._began, self._last = started, time.monotonic()
        cost = self._last - started
        if cost > 25 * self._cheap and self._costs[-1] > 25 * self._cheap:
            self._costs.clear()  # twice this slow is no hiccup
        self._costs.append(cost)
        if self._wanted <= started:
            self._wanted = math.inf


class Cursor:
    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self.rewind()

    def rewind(self) -> None:
        self.scan = "top"
        self.at: Any = None
        self.key: Key = None

    def advance(self, at: Any, key: Key, previous_at: Any) -> None:
        """Move past a row. `previous_at` is the time of the one before it."""
        if at is None:
            return  # a zero date, which the claim has parked
        self.at, self.key = at, key
        # Among many rows of one time, only `at = :at AND key > :key` is sure to use an index.
        self.scan = "ties" if at == previous_at or not self._timed else "onward"

    def finish_scan(self) -> bool:
        """Note that the scan ran dry. Returns whether another one follows it."""
        if self.scan == "ties" and self._timed:
            self.scan = "later"
            return True
        return False

    def resume(self) -> None:
        """Start a claim. New rows may have arrived with the same time as the last."""
        if self.scan == "later":
            self.scan = "ties"
