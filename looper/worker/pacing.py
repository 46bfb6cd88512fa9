"""When a worker may claim. Pure: callers pass the time."""

import math
import random

_LONGEST_STEP, _STEPS_IF_AGAIN = 1, 4


class Rate:
    """Owns the allowance of a worker that starts at most `per_second` rows, if that is set."""

    def __init__(self, per_second: float | None, now: float) -> None:
        self._per_second = per_second
        self._allowance, self._at = 1.0, now

    def allowed(self, now: float) -> float:
        if self._per_second is None:
            return math.inf
        earned = self._allowance + (now - self._at) * self._per_second
        # A little may be saved up, or the time that each claim takes would be lost.
        self._allowance, self._at = min(earned, 1 + self._per_second / 50), now
        return max(math.floor(self._allowance), 0)

    def spend(self, rows: int) -> None:
        self._allowance -= rows

    @property
    def wait(self) -> float:
        """Seconds until the next row may start. Infinite if it is not the rate that holds it."""
        if self._per_second is None or self._allowance >= 1:
            return math.inf
        return (1 - self._allowance) / self._per_second


class Contention:
    """Owns how long a worker leaves a backlog to the rivals that it keeps losing rows to."""

    def __init__(self, sleep: float) -> None:
        self._step = min(sleep, _LONGEST_STEP)
        self._until = -math.inf

    def gave_way(self, now: float) -> None:
        steps = _STEPS_IF_AGAIN if now - self._until < self._step else 1
        self._until = now + steps * self._step * random.uniform(0.6, 1)  # not all at once

    def wait(self, now: float) -> float:
        return max(self._until - now, 0)
