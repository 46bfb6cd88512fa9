"""Growing waits, for a failing loop and for a failing row."""

import random
from dataclasses import dataclass

from looper.errors import ConfigError
from looper.options import Duration, number, seconds


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """A wait that grows with each failure in a row.

    Args:
        first: The wait after the first failure.
        factor: What each further failure multiplies the wait by.
        cap: The longest wait.
        jitter: The share of each wait, from 0 to 1, that may be taken off at random, so that
            things which failed together don't come back together.
    """

    first: Duration = 5
    factor: float = 2
    cap: Duration = 6 * 3600
    jitter: float = 0.2

    def __post_init__(self) -> None:
        number("Backoff factor", self.factor, least=1)
        number("Backoff jitter", self.jitter, most=1)
        seconds("Backoff first", self.first)
        seconds("Backoff cap", self.cap)

    def delay(self, failures: int) -> float:
        """Return the seconds to wait after this many failures in a row, counted from 1."""
        first, cap = seconds("first", self.first), seconds("cap", self.cap)
        try:
            wait = min(cap, first * float(self.factor) ** (failures - 1))
        except OverflowError:
            wait = cap if first else 0
        return wait * (1 - self.jitter * random.random())


def checked(backoff: object, default: Backoff) -> Backoff:
    """Return the `backoff` option, or `default` for None."""
    if backoff is None:
        return default
    if not isinstance(backoff, Backoff):
        raise ConfigError(f"backoff must be a Backoff, such as Backoff(first=2), not {backoff!r}")
    return backoff
