"""The database's clock, which all workers go by."""

import math
import time
from collections import deque

from looper.db.transaction import Transaction
from looper.db.transactor import Transactor

_OWN = ":clock"


class Clock:
    """Owns the last reading.

    Attributes:
        sql: The present, in seconds since 1970.
        distance: The quickest round trip so far. Unlike `round_trip`, it does not grow with load.
    """

    def __init__(self, transactor: Transactor) -> None:
        self._borrowed = transactor.borrowed
        self.sql = transactor.dialect.given_clock if self._borrowed else transactor.dialect.clock
        self._own, self._transactor = transactor.clock, transactor
        self.distance = 0.0
        self._cut_offs = -1
        self._reading = (-math.inf, 0.0)  # when it was taken, and what it was
        self._durations: deque[float] = deque(maxlen=3)

    def now(self, tx: Transaction, *, within: float = 1) -> float:
        """The time, from a reading at most `within` seconds old. Never ahead of the database."""
        if self._borrowed or self.sql == _OWN:
            return self._own()
        read_at, reading = self._reading
        started = time.monotonic()
        if started - read_at < within:
            return reading + started - read_at
        reading = float(tx.scalar(f"SELECT {self.sql}"))
        self._reading = time.monotonic(), reading
        self._durations.append(duration := time.monotonic() - started)
        if self._cut_offs != self._transactor.cut_offs:  # another server may have taken over
            self._cut_offs = self._transactor.cut_offs
            # Twice, as a driver may spend a round trip on preparing it.
            self.distance = min(_time_a_statement(tx), _time_a_statement(tx))
        self.distance = min(self.distance, duration)
        return reading

    @property
    def round_trip(self) -> float:
        """About how long a statement takes that costs the database nothing."""
        return min(self._durations.copy(), default=0)


def _time_a_statement(tx: Transaction) -> float:
    started = time.monotonic()
    tx.scalar("SELECT 1")
    return time.monotonic() - started
