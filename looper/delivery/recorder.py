"""Write outcomes until they land."""

import contextlib
import functools
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Protocol

from looper.db.outage import Outage
from looper.db.transaction import Deadline
from looper.db.types import Key, UserRow
from looper.delivery.backlog import Backlog, Finished, Writes
from looper.delivery.failures import FailureLog
from looper.delivery.leases import Lease, Leases
from looper.delivery.sets import Work, sets_of
from looper.delivery.surprises import as_written, late_failures, report_lost
from looper.ledger.outcome import DELIVERED, Kind, Outcome
from looper.ledger.search import Search
from looper.ledger.settle import settle
from looper.ledger.write import Grant, SettleResult

_TRICKLE, _GATHER_SECONDS = 100, 0.01
_DOUBLING_SECONDS = 3
_IN_BACKGROUND = Deadline(lock_wait=0.05)


class Events(Protocol):
    """What the owner of the rows is told."""

    def recorded(self) -> None:
        """Some outcomes have been tried, so there may be room for more rows."""

    def failed(self, row: UserRow, error: BaseException, parked: bool) -> None:
        """An attempt failed. It is called on that attempt's thread, and may take its time."""

    def failed_later(self, error: BaseException, parked: bool) -> None:
        """An outcome could not be written as it was. This must not hold up the caller."""


class Recorder:
    """Owns the outcomes that are not yet written, and the counts of those that are."""

    def __init__(self, search: Search, leases: Leases, outage: Outage, events: Events) -> None:
        self.search, self._ledger, self._leases = search, search.ledger, leases
        self._outage, self._events = outage, events
        self.failures = FailureLog(search.ledger.label)
        self.counts: Counter[Kind] = Counter()
        self._counting = threading.Lock()
        # A SimpleQueue, because a claim's __del__ puts to it from anywhere.
        self._inbox: queue.SimpleQueue[Lease | Finished | threading.Event] = queue.SimpleQueue()
        self._passing = threading.Lock()  # with no thread of its own, any caller does a pass
        self._backlog = Backlog()
        self._most = search.ledger.transactor.dialect.largest_set
        self._largest, self._largest_at = self._most, 0.0  # that the database last took

    @property
    def put_off(self) -> int:
        return len(self._backlog)

    def put_off_outcomes(self) -> dict[tuple[int, Key], Outcome]:
        """Those that another process could write in this one's place, by token and key."""
        return {
            (lease.token, key): outcome
            for lease, own in self._backlog.outcomes().items()
            for key, outcome in own.items()
            if key in lease.keys and key not in lease.results
        }

    def set_size(self) -> int:
        """How many rows to write at once. It grows back, as what slowed the marks may pass."""
        doublings = int(min((time.monotonic() - self._largest_at) / _DOUBLING_SECONDS, 15))
        return min(self._largest << doublings, self._most)

    def delivered(self, lease: Lease, key: Key) -> None:
        """Submit the usual outcome. The recorder hears of it once, however many rows follow."""
        lease.delivered.append(key)
        if not lease.announced:
            lease.announced = True
            self._inbox.put(lease)

    def submit(self, lease: Lease, outcomes: dict[Key, Outcome]) -> None:
        self._inbox.put(Finished(lease, outcomes))

    def record_now(
        self, lease: Lease, outcomes: dict[Key, Outcome], writes: Writes | None
    ) -> SettleResult:
        """Write outcomes on this thread if that is quick, and else later."""
        # Behind a lock that the caller may itself hold, each try would only wait in vain.
        deadline = Deadline(lock_wait=0 if self.put_off else 0.25, silence=5)
        result = lease.scope.run(self._write, {lease: outcomes}, deadline, writes)
        if result.instead:
            outcomes, writes = outcomes | result.instead, None
            again = lease.scope.run(self._write, {lease: dict(result.instead)}, deadline, None)
            result.busy |= again.busy
        if result.busy:
            later = {key: outcome for key, outcome in outcomes.items() if key in result.busy}
            self._inbox.put(writes.put_off(lease, later) if writes else Finished(lease, later))
        return result

    def ask_for_a_pass(self) -> threading.Event:
        """Returns an event that is set once all that was submitted so far has had a try."""
        done = threading.Event()
        self._inbox.put(done)
        return done

    def work(self, wait: float) -> bool:
        """Wait for outcomes, and write them. Returns whether there were any."""
        try:
            items = [self._inbox.get(timeout=min(wait, self._backlog.pause))]
        except queue.Empty:
            items = []
        with self._passing:
            with contextlib.suppress(queue.Empty):
                for _ in range(self._inbox.qsize()):
                    items.append(self._inbox.get_nowait())
            count = self._pass(items) if items or self._backlog else 0
        self.failures.log_counts()
        if wait and self._outage.since is not None and self._backlog:
            time.sleep(min(wait, self._backlog.pause) / 2)
        elif wait and 0 < count < _TRICKLE and self._leases:
            # Let a trickle gather: a transaction for each row would take the handlers' CPU.
            time.sleep(_GATHER_SECONDS)
        return bool(items)

    def _pass(self, items: list[Lease | Finished | threading.Event]) -> int:
        """Try the new outcomes, and those that were put off. Returns how many were new."""
        new: Work = defaultdict(dict)
        for item in items:
            if isinstance(item, Lease):
                new[item].update(_collect(item))
            elif isinstance(item, Finished) and item.writes is None:
                new[item.lease].update(item.outcomes)
            elif isinstance(item, Finished):
                self._backlog.add(item)
        for part in sets_of(new, self.set_size):
            self._backlog.add_unwritten(part, self._write_aside(part, None, contended=False))
        self._backlog.end_pass(self.set_size, functools.partial(self._write_aside, contended=True))
        self._events.recorded()
        for item in items:
            if isinstance(item, threading.Event):
                item.set()
        return sum(map(len, new.values()))

    def _write_aside(self, work: Work, writes: Writes | None, *, contended: bool) -> SettleResult:
        """Try a set that no caller is waiting to hear of."""
        result = next(iter(work)).scope.run(self._write, work, _IN_BACKGROUND, writes, contended)
        for key in result.lost:
            report_lost(self._ledger, key)
        for _, error, parked in late_failures(result):
            self._events.failed_later(error, parked)
        return result

    def _write(
        self, work: Work, deadline: Deadline, writes: Writes | None, contended: bool = False
    ) -> SettleResult:
        """Try one set, in which no key comes twice."""
        outcomes: dict[Key, Outcome] = {}
        grants: dict[Key, Grant] = {}
        for lease, own in work.items():
            outcomes |= own
            grants |= dict.fromkeys(own, self._leases.grant(lease))
        try:
            if any(lease.has_holds for lease in work):
                outcomes = self.search.holds.provide(outcomes)
            if writes is None:
                result = settle(self._ledger, outcomes, grants, deadline, contended=contended)
            else:
                result = writes.settle(outcomes, next(iter(grants.values())))
        except Exception as error:  # as from a listener of the application's
            result = SettleResult(busy=set(outcomes), outage=error, doubtful=True)
        if result.outage:
            self._outage.failed("settle", result.outage)
        else:
            self._outage.passed("settle")
        if result.largest:
            self._largest, self._largest_at = result.largest, time.monotonic()
        for lease, own in work.items():
            self._account(lease, own, result)
        return result

    def _account(self, lease: Lease, outcomes: dict[Key, Outcome], result: SettleResult) -> None:
        """Count what was written, and let go of it."""
        lease.doubtful |= result.doubtful
        written = outcomes
        ended: Collection[Key] = outcomes
        if result.busy or result.lost or result.instead or result.stranded:
            ended = outcomes.keys() - result.busy - result.instead.keys()
            written = as_written(self._ledger, self.failures, lease, outcomes, result)
        unusual = [outcome for outcome in written.values() if outcome is not DELIVERED]
        with self._counting:
            self.counts[Kind.DELIVERED] += len(written) - len(unusual)
            for outcome in unusual:
                self.counts[outcome.kind] += 1
        self._leases.settled(lease, ended)
        if lease.has_holds and any(outcome.hold for outcome in unusual):
            self.search.holds.forget()
            self._leases.distrust()
        if delays := [outcome.delay for outcome in unusual if outcome.kind is not Kind.PARKED]:
            self.search.expect(min(delays))


def _collect(lease: Lease) -> dict[Key, Outcome]:
    lease.announced = False  # first, so that a key which comes too late announces it again
    keys = lease.delivered[:]
    del lease.delivered[: len(keys)]
    return dict.fromkeys(keys, DELIVERED)
