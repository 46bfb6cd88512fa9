"""How far a scan has come in one lane. Pure."""

from collections.abc import Sequence

from looper.db.dialects.base.ops import Candidate
from looper.db.types import Key, Value


class Position:
    """The last row that was passed, and the name of the scan that goes on from it."""

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self.scan = "top"
        self.at: Value = None
        self.key: Key = None

    def advance(self, tail: Sequence[Candidate]) -> None:
        """Move past these rows."""
        *before, last = tail
        if not self.can_pass(last):
            return
        previous = before[-1].position if before else self.at
        self.at, self.key = last.position, last.key
        # Among many rows of one time, only `at = :at AND key > :key` is sure to use an index.
        self.scan = "ties" if self.at == previous or not self._timed else "onward"

    def can_pass(self, candidate: Candidate) -> bool:
        """False for a zero date, which leaves the scan only by being parked."""
        return candidate.position is not None or not self._timed

    def finish_scan(self) -> bool:
        """Note that the scan ran dry. Returns whether another one follows it."""
        if self.scan == "ties" and self._timed:
            self.scan = "later"
            return True
        return False

    def resume(self) -> None:
        """Come back to the lane. New rows may have arrived with the same time as the last."""
        if self.scan == "later":
            self.scan = "ties"
