"""Keep to `Worker(rate=)`. Pure: callers pass the time."""

import math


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
