"""Own the rows that this process holds: renew their leases, and write outcomes until they land."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import Any

from looper import log
from looper.errors import ClaimLost
from looper.outbox.batch import Batch
from looper.outbox.claiming import Claimer
from looper.outbox.dialects.base import Key
from looper.outbox.hold import Hold
from looper.outbox.ledger import Ledger
from looper.outbox.outage import Outage
from looper.outbox.outcomes import DELIVERED, RELEASED, Kind, Outcome
from looper.outbox.settling import Report, settle

_LINGER_SECONDS = 2
_TRICKLE, _GATHER_SECONDS = 100, 0.01
_RETRY_SECONDS = 0.02, 0.5
_active: set["Keeper"] = set()


Work = dict[Hold, dict[Key, Outcome]]


class Keeper:
    def __init__(self, ledger: Ledger, outage: Outage | None = None) -> None:
        self.ledger = ledger
        self.claimer = Claimer(ledger, self._abandon)
        self.outage = outage or Outage(ledger.label)
        self.counts: Counter[str] = Counter()
        self.on_settled: Callable[[], None] = lambda: None
        self.on_failure: Callable[[Any, Any, bool], None] = lambda row, error, parked: None
        self.on_unused: Callable[[], None] = lambda: None  # a batch is old, and none is entered
        self.left_behind: deque[Callable[[], Any]] = deque()  # weak references to claims
        self.dropped = False  # a claim was given back since the last `sync`
        self.pace = 0.0  # rows a second, in the last write of more than a trickle
        self.pid = os.getpid()
        self._holds: dict[int, Hold] = {}
        self._lock = threading.Lock()
        self._threads = False
        self._deferred: Work = {}
        self._retry_at = 0.0
        # A SimpleQueue, because a claim's __del__ puts to it from anywhere.
        self._queue: SimpleQueue[Any] = SimpleQueue()
        self.submit: Callable[[tuple[Hold, Key, Outcome] | Hold], None] = self._queue.put
        ledger.held = self._held

    def hold(self, batch: Batch) -> Hold:
        orm = self.ledger.spec.mapper is not None
        hold = Hold(
            self,
            batch.token,
            set(batch.keys),
            orm,
            batch.horizon,
            batch.source.present,
            batch.attempts,
        )
        if hold.keys:
            with self._lock:
                self._holds[hold.token] = hold
                # A shared connection is not ours to use from another thread.
                if not (self._threads or self.ledger.link.shared):
                    self._threads = True
                    _active.add(self)
                    _close_with_multiprocessing(self.pid)
                    threading.Thread(target=self._run, name="looper-settle", daemon=True).start()
        return hold

    def _abandon(self, batch: Batch) -> None:
        hold, self.dropped = self.hold(batch), True
        for key in batch.keys:
            self.submit((hold, key, RELEASED))

    def _held(self) -> dict[int, list[Key]]:
        with self._lock:
            return {token: list(hold.keys) for token, hold in self._holds.items()}

    @property
    def holding(self) -> int:
        """How many rows are claimed and not yet settled."""
        with self._lock:
            return sum(len(hold.keys) for hold in self._holds.values())

    @property
    def put_off(self) -> int:
        """How many outcomes have met a lock or an outage, and wait for another try."""
        return sum(map(len, self._deferred.values()))

    def settle_now(self, hold: Hold, key: Key, outcome: Outcome) -> None:
        """Write an outcome on this thread if that is quick, else later.

        Raises `ClaimLost`, or whatever the database refused the outcome or its session's work for.
        """
        # Behind a lock that the caller may itself hold, each try would only wait in vain.
        options = {"wait": 0 if self._deferred else 0.25, "overdue": lambda seconds: seconds > 5}
        retry, report = self._settle(hold, {key: outcome}, **options)
        if report.instead:
            retry, _ = self._settle(hold, retry, **options)
        for each in retry.items():
            self.submit((hold, *each))
        if report.lost:
            public = self.ledger.rows.public_key(key)
            raise ClaimLost(f"row {public!r} went to another worker; nothing was written")
        if report.errors:
            raise report.errors.pop(key)

    def sync(self) -> None:
        """Give the outcomes submitted so far one try."""
        self.dropped = False
        if self.ledger.link.shared:
            self._pass(self._drain([]))
        elif self._threads:
            done = threading.Event()
            self._queue.put(done)
            done.wait(1)

    def flush(self, keep: Callable[[], int] = lambda: 0) -> None:
        """Wait, for up to a lease, until only `keep()` rows are held. Then let the rest lapse."""
        deadline = time.monotonic() + self.ledger.spec.lease
        while (left := self.holding - keep()) > 0 and time.monotonic() < deadline:
            self.sync()
            if self._deferred:
                time.sleep(0.01)
        if left > 0:
            log.error("rows.unrecorded", table=self.ledger.label, count=left)

    def shut_down(self) -> None:
        """Wait for every outcome to land. What doesn't is left for other workers to recover."""
        self.flush()
        self.let_lapse()

    def let_lapse(self) -> None:
        with self._lock:
            for hold in self._holds.values():
                hold.keys.clear()
            self._holds.clear()

    def close(self) -> None:
        """Give back what was never entered, and wait for the outcomes to land."""
        with self._lock:
            unentered = [(hold, hold.keys - hold.entered) for hold in self._holds.values()]
        for hold, keys in unentered:
            for key in keys:
                self.submit((hold, key, RELEASED))
        self.flush(lambda: sum(len(hold.entered) for hold in list(self._holds.values())))

    def _run(self) -> None:
        over = threading.Event()
        threading.Thread(target=self._renew, args=(over,), name="looper-renew", daemon=True).start()
        pause = _RETRY_SECONDS[0]
        while True:
            try:
                items = [self._queue.get(timeout=pause if self._deferred else _LINGER_SECONDS)]
            except Empty:
                items = []
                with self._lock:
                    if not self._holds:
                        self._threads = False
                        _active.discard(self)
                        return over.set()
            started = time.perf_counter()
            if (count := self._pass(self._drain(items))) >= _TRICKLE:
                self.pace = count / (time.perf_counter() - started)
            pause = min(pause * 1.5, _RETRY_SECONDS[1]) if self._deferred else _RETRY_SECONDS[0]
            if self.outage.since is not None and self._deferred:
                time.sleep(pause / 2)
            elif count < _TRICKLE and self._holds:
                # Let a trickle gather: a transaction for each row would take the handlers' CPU.
                time.sleep(_GATHER_SECONDS)

    def _drain(self, items: list[Any]) -> list[Any]:
        items += [self._queue.get_nowait() for _ in range(self._queue.qsize())]
        return items

    def _pass(self, items: Iterable[Any]) -> int:
        """Try the new outcomes and those that were put off. Returns how many were new."""
        new: Work = defaultdict(dict)
        waiting = []
        for item in items:
            if type(item) is tuple:
                # The first word counts: an exit gives back rows whose outcome is on its way.
                new[item[0]].setdefault(item[1], item[2])
            elif type(item) is Hold:
                new[item].update(item.collect())
            else:
                waiting.append(item)
        deferred, started = dict(self._deferred), time.monotonic()
        retrying = list(deferred) if started >= self._retry_at else []
        for hold in dict.fromkeys([*new, *retrying]):
            if not (outcomes := new.get(hold, {}) | deferred.pop(hold, {})):
                continue
            retry, report = self._settle(hold, outcomes, wait=0.05)
            if retry:
                deferred[hold] = retry
            for key in report.lost:
                self.report_lost(key)
            for key, error in report.errors.items():
                self.on_failure(None, error, retry[key].kind is Kind.PARKED)
        self._deferred = deferred
        if retrying:  # thousands of locked rows must not take all the time from the others
            cost = time.monotonic() - started
            self._retry_at = started + cost + min(3 * cost, _RETRY_SECONDS[1])
        self.on_settled()
        for done in waiting:
            done.set()
        return sum(map(len, new.values()))

    def _settle(
        self, hold: Hold, outcomes: dict[Key, Outcome], **options: Any
    ) -> tuple[dict[Key, Outcome], Report]:
        """Try once. Returns the outcomes to try again, and how it went."""
        if not hold.keys.issuperset(outcomes):
            outcomes = {key: outcome for key, outcome in outcomes.items() if key in hold.keys}
        report = Report(doubtful=hold.doubtful, contended=hold in self._deferred)
        plain = dict(outcomes)
        unusual = {key: outcome for key, outcome in outcomes.items() if outcome is not DELIVERED}
        for key, outcome in unusual.items():
            if outcome.session is not None:
                del plain[key]
                outcome.session.settle(hold.token, outcome, report)
        try:
            if plain:
                # Not for long: transaction ids wrap round, and mean nothing on another server.
                horizon = hold.horizon if time.monotonic() - hold.claimed_at < 1 else None
                settle(self.ledger, hold.token, plain, report, horizon, **options)
            self.outage.passed("settle")
        except Exception as error:
            self.outage.failed("settle", error)
            # Some may have landed, and will look lost on the next try.
            report.doubtful |= len(plain) > 1
            report.busy |= plain.keys()
        hold.doubtful = report.doubtful
        retry = {key: outcomes[key] for key in report.busy} | report.instead
        for key, outcome in report.instead.items():
            self.report(key, outcome)
        # After a lost reply, a missing entry most likely means that the commit landed.
        missing = set() if report.doubtful else report.lost - retry.keys()
        report.lost = {key for key in missing if outcomes[key] is not RELEASED}
        self._let_go(hold, outcomes, unusual, retry.keys(), report.lost)
        return retry, report

    def _let_go(
        self,
        hold: Hold,
        outcomes: dict[Key, Outcome],
        unusual: dict[Key, Outcome],
        kept: Any,
        lost: set[Key],
    ) -> None:
        with self._lock:
            self.counts[Kind.DELIVERED] += len(outcomes) - len(unusual)
            for outcome in unusual.values():
                self.counts[outcome.kind] += 1
            for key in (*kept, *lost):
                self.counts[outcomes[key].kind] -= 1
            hold.keys.difference_update(outcomes.keys() - kept if kept else outcomes)
            if not hold.keys:
                self._holds.pop(hold.token, None)
        for key, outcome in unusual.items():
            if outcome.kind not in (Kind.DELIVERED, Kind.PARKED) and key not in kept:
                self.claimer.top.want(outcome.delay)

    def report(self, key: Key, outcome: Outcome) -> None:
        """Log a failure."""
        if outcome.kind in (Kind.FAILED, Kind.PARKED):
            retry = {"retry_in": round(outcome.delay, 1)} if outcome.kind is Kind.FAILED else {}
            log.error(
                f"row.{outcome.kind}",
                table=self.ledger.label,
                key=self.ledger.rows.public_key(key),
                attempt=outcome.attempts,
                **retry,
                exception=outcome.error,
            )

    def report_lost(self, key: Key) -> None:
        log.warning("claim.lost", table=self.ledger.label, key=self.ledger.rows.public_key(key))

    def _renew(self, over: threading.Event) -> None:
        ledger, lease = self.ledger, self.ledger.spec.lease
        # Often enough that a renewal which failed is tried several times within the grace.
        while not over.wait(min(lease / 20, 1)):
            started = time.monotonic()
            with self._lock:
                due = [h for h in self._holds.values() if started - h.renewed_at > lease / 6]
                keys = {hold.token: list(hold.keys) for hold in due}
            try:
                if due:
                    ledger.run(
                        functools.partial(ledger.renew, keys),
                        urgent=True,
                        wait=ledger.grace,
                        overdue=lambda seconds: seconds > max(ledger.grace / 2, 1),
                    )
            except Exception as error:
                self.outage.failed("renew", error)
            else:
                self.outage.passed("renew")
                for hold in due:
                    hold.renewed_at = started
            if not all(hold.entered for hold in due):
                self.on_unused()
        self.outage.passed("renew")


@functools.cache
def _close_with_multiprocessing(_pid: int) -> None:
    """A child of multiprocessing ends without running `atexit`."""
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing.Finalize(None, _close_all, exitpriority=0)


@atexit.register
def _close_all() -> None:
    for keeper in list(_active):
        if keeper.pid == os.getpid():  # a forked child must not give back its parent's rows
            with contextlib.suppress(KeyboardInterrupt):
                keeper.close()
