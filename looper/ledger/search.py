"""What a process remembers between its claims, whichever way it picks rows."""

import abc
import math
import threading
import time

from looper.db.transaction import Deadline, Transaction
from looper.ledger.dead import DeathWatch
from looper.ledger.draft import Demand, Draft
from looper.ledger.existing import Suspects, claim_existing
from looper.ledger.flow.holds import Holds
from looper.ledger.ledger import Ledger
from looper.ledger.recover import sweep
from looper.ledger.retries import Retries
from looper.ledger.spelling import Spelling
from looper.ledger.throttle import Throttle

_PATIENCE, _PATIENCE_ROUND_TRIPS = 0.1, 10


class Search(abc.ABC):
    """Owns the chores that go with claiming. Hold `lock` to fill a claim."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.lock = threading.RLock()
        self.suspects: Suspects = {}
        self.retries = Retries(ledger)
        self.spelling = Spelling(ledger)
        self.deaths = DeathWatch(ledger, on_freed=lambda: self.expect(0))
        self._now = 0.0  # the database's time, at the last pass
        self._sweep_at = self._commit_by = -math.inf
        self._start_over()

    def _start_over(self) -> None:
        """Make what depends on how the table stood when it was last looked at."""
        self._sql, self.holds = self.ledger.sql, Holds(self.ledger)

    def prepare(self, deadline: Deadline) -> None:
        """Do the chores that are due, each in a transaction of its own."""
        self.ledger.notice_changes(deadline)
        self.deaths.look_if_due(deadline)

    def fill(self, tx: Transaction, draft: Draft, demand: Demand) -> None:
        """Claim as many rows as there is room for."""
        if self._sql is not self.ledger.sql:
            self._start_over()
            self.rewind()
        self._begin_locking()
        draft.admission.in_turn = demand.capacity.in_batches
        if not self.ledger.spec.gated and (ends_at := self.holds.ends_at(tx)):
            self.suspects.clear()
            draft.admission.closed, draft.admission.opens_at = True, ends_at
        elif not demand.suspect:
            self._fill(tx, draft, demand)
        elif self.suspects:
            self._take_suspect(tx, draft, demand)

    def _take_suspect(self, tx: Transaction, draft: Draft, demand: Demand) -> None:
        key = next(iter(self.suspects))
        draft.alone = self.suspects.pop(key)
        draft.keys += claim_existing(self.ledger, tx, draft, [key], None).won

    def _begin_locking(self) -> None:
        patience = _PATIENCE + _PATIENCE_ROUND_TRIPS * self.ledger.clock.round_trip
        self._commit_by = time.monotonic() + min(patience, self.ledger.grace / 2)

    def _must_commit(self, draft: Draft) -> bool:
        """Until the commit, others' marks and renewals wait, and its own leases run down."""
        draft.cut_short |= draft.holds_locks and time.monotonic() > self._commit_by
        return draft.cut_short

    @abc.abstractmethod
    def _fill(self, tx: Transaction, draft: Draft, demand: Demand) -> None: ...

    @abc.abstractmethod
    def _seconds_to_next(self, tx: Transaction, horizon: float) -> float:
        """How long after the last pass the next row is scheduled, at most `horizon`."""

    @property
    @abc.abstractmethod
    def top(self) -> Throttle:
        """Paces the claims that look at all the due rows afresh."""

    @property
    def starts_from_top(self) -> bool:
        return self.top.next_run() <= time.monotonic()

    def rewind(self) -> None:
        """Have the next claim start from the top."""
        with self.lock:
            self.retries.forget()

    def expect(self, delay: float) -> None:
        """A row that this process let go of will be free after `delay`."""
        at = time.monotonic() + delay
        self.retries.throttle.want(at)
        if delay <= 0:
            self.top.want(at)  # it may have no entry left

    def note_write(self) -> None:
        """For a watcher that sees every write: between writes, a second look finds nothing new."""
        for throttle in self._throttles():
            throttle.note_write(time.monotonic())

    def _throttles(self) -> list[Throttle]:
        spelling = [self.spelling.throttle] if self.spelling.varies else []
        return [self.top, self.retries.throttle, *spelling]

    def _next_look(self) -> float:
        """When a claim will next look at something that is known to have changed."""
        return min(throttle.next_needed() for throttle in self._throttles())

    def next_due(self, horizon: float, deadline: Deadline) -> float:
        """Seconds until a claim may next find something, at most `horizon`."""

        def look(tx: Transaction) -> float:
            self.retries.look_ahead(tx, self._now)
            elapsed = self.ledger.clock.now(tx) - self._now
            return time.monotonic() + self._seconds_to_next(tx, horizon) - elapsed

        scheduled = self.ledger.run(look, deadline)
        soonest = min(scheduled, self.deaths.next_needed(), self._next_look())
        return max(0.0, min(soonest - time.monotonic(), horizon))

    def tidy(self, deadline: Deadline) -> None:
        """Sweep the ledger, if it is time to."""
        started = time.monotonic()
        if started >= self._sweep_at:
            self._sweep_at = started + 60
            more = self.ledger.run(lambda tx: sweep(self.ledger, tx), deadline)
            cost = time.monotonic() - started
            self._sweep_at = started + (10 * cost if more else 60 + 500 * cost)
