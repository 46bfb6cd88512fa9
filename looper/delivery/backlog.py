"""Outcomes that have met a lock or an outage, and wait for another try."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from looper.db.types import Key
from looper.delivery.leases import Lease
from looper.delivery.sets import Work, sets_of
from looper.ledger.outcome import Outcome, Outcomes
from looper.ledger.write import Grant, SettleResult

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Writes(Protocol):
    """A handler's own writes, which commit with its outcome or not at all."""

    def settle(self, outcomes: Outcomes, grant: Grant) -> SettleResult: ...

    def put_off(self, lease: Lease, outcomes: dict[Key, Outcome]) -> "Finished":
        """What another thread is to write later, as they could not be settled now."""


class Finished(NamedTuple):
    lease: Lease
    outcomes: dict[Key, Outcome]
    writes: Writes | None = None


Write = Callable[[Work, Writes | None], SettleResult]


@dataclass
class _Unwritten:
    work: Work = field(default_factory=lambda: defaultdict(dict))
    with_writes: list[Finished] = field(default_factory=list)


class Backlog:
    """Owns them, and the pace of the tries. What is added counts from the end of the pass."""

    def __init__(self) -> None:
        self._waiting, self._added = _Unwritten(), _Unwritten()
        self._retry_at, self._pause = 0.0, _SHORTEST_PAUSE

    def __len__(self) -> int:
        waiting = self._waiting
        return sum(map(len, list(waiting.work.values()))) + len(waiting.with_writes)

    @property
    def pause(self) -> float:
        """How long the next pass can wait."""
        return self._pause if self else math.inf

    def outcomes(self) -> Work:
        """A copy of those that have no writes of a handler's with them. Safe from any thread."""
        return {lease: own.copy() for lease, own in self._waiting.work.copy().items()}

    def add(self, finished: Finished) -> None:
        self._added.with_writes.append(finished)

    def add_unwritten(self, work: Work, result: SettleResult) -> None:
        if result.busy or result.instead:
            for lease, outcomes in work.items():
                for key in outcomes.keys() & (result.busy | result.instead.keys()):
                    self._added.work[lease][key] = result.instead.get(key, outcomes[key])

    def end_pass(self, set_size: Callable[[], int], write: Write) -> None:
        """Try again those that were waiting, if it is time to."""
        started = time.monotonic()
        if started >= self._retry_at:
            self._retry(set_size, write)
            # Thousands of locked rows must not take all the time from the others.
            cost = time.monotonic() - started
            self._retry_at = started + cost + min(3 * cost, _LONGEST_PAUSE)
        else:
            for lease, outcomes in self._waiting.work.items():
                self._added.work[lease].update(outcomes)
            self._added.with_writes += self._waiting.with_writes
        self._waiting, self._added = self._added, _Unwritten()
        self._pause = min(self._pause * 1.5, _LONGEST_PAUSE) if self else _SHORTEST_PAUSE

    def _retry(self, set_size: Callable[[], int], write: Write) -> None:
        for part in sets_of(self._waiting.work, set_size):
            self.add_unwritten(part, write(part, None))
        for finished in self._waiting.with_writes:
            work = {finished.lease: finished.outcomes}
            result = write(work, finished.writes)
            if result.busy:
                self.add(finished)
                result.busy = set()
            self.add_unwritten(work, result)
