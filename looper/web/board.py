"""What the page knows of one outbox. All who look share it, so more tabs cost no more."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.errors import reason
from looper.db.transaction import Deadline, Transaction
from looper.db.types import Value
from looper.errors import ConfigError, LooperError
from looper.ledger.flow.holds import has_table
from looper.ledger.flow.store import Kind, Store
from looper.ledger.ledger import Ledger
from looper.loop import Looper
from looper.reports import counts, failures
from looper.reports.failures import ErrorGroup
from looper.reports.held import Held, held
from looper.reports.inspector import Inspector
from looper.reports.sample import FEW_ENTRIES, Sample, sample
from looper.schedule.scheduler import Scheduler
from looper.worker.settings import Listing, inspector_of, outbox_of
from looper.worker.worker import Worker

T = TypeVar("T")

REFRESH_SECONDS = 3
_REST = 60  # times as long as the last look took, which keeps an open tab under 2% of a core
_REST_BEFORE_A_VISIT = 3
_DEADLINE = Deadline(lock_wait=2, silence=5)
_HISTORY_SECONDS = 600


class Point(NamedTuple):
    """The rates are None if they aren't known."""

    at: float
    due: int
    delivered: float | None  # a second
    failed: float | None


class Tally(NamedTuple):
    at: float
    delivered: int
    failed: int


@dataclass(frozen=True)
class Snapshot:
    counts: Sample
    holders: dict[str, list[Value]]
    held: list[Held]
    errors: list[ErrorGroup]
    listing: Listing | None
    tallies: dict[str, Tally] | None  # None if there is no table for them


class Unavailable(LooperError):
    """The database failed, or the table can't be used."""


class Board:
    """Owns the last snapshot, and the history for the chart.

    Args:
        is_the_workers: As for an `Inspector`.
    """

    def __init__(
        self, target: object, name: str | None = None, *, is_the_workers: bool = True
    ) -> None:
        self._is_the_workers = is_the_workers
        self.worker, own_name = _worker_and_name(target)
        self.name = name or own_name
        self.history: deque[Point] = deque()
        self.taken_at = 0.0
        self.may_have_tallies = True
        self._lock = threading.Lock()
        self._inspector: Inspector | None = None
        self._last: Snapshot | Unavailable | None = None
        self._tallies: dict[str, Tally] | None = None
        self._cost = 0.0

    def use(self, work: Callable[[Inspector], T]) -> T:
        try:
            if (inspector := self._inspector) is None:
                inspector = inspector_of(self.worker, _DEADLINE)
                inspector.is_the_workers = self._is_the_workers
                self._inspector = inspector
            return work(inspector)
        except (DBAPIError, LooperError, OSError) as error:
            self._inspector = None  # its `db` may give another engine next time
            why = reason(error) if isinstance(error, DBAPIError) else log.message(error)
            raise Unavailable(log.clean(why)) from None

    def snapshot(self, *, visit: bool) -> Snapshot:
        """A recent one. Someone's `visit` may have a new one sooner than an open tab does."""
        with self._lock:
            rest = _REST_BEFORE_A_VISIT * self._cost
            if not visit:
                rest = max(_REST * self._cost, REFRESH_SECONDS - 0.5)
            if self._last is None or time.time() - self.taken_at > rest:
                self._renew()
            assert self._last
            if isinstance(self._last, Unavailable):
                raise Unavailable(*self._last.args)
            return self._last

    def ask_for_tallies(self) -> None:
        """Create the table in which workers leave their counts, if this role may. It tries once."""
        if (
            self.may_have_tallies
            and isinstance(self._last, Snapshot)
            and self._last.tallies is None
        ):
            self.may_have_tallies = False
            with contextlib.suppress(Unavailable):
                self.use(Inspector.provide_flow_table)
                self.may_have_tallies = True
                self.forget()

    def forget(self) -> None:
        with self._lock:
            self._last = None

    def _renew(self) -> None:
        try:
            self._last = self.use(lambda inspector: inspector.look(self._look))
        except Unavailable as error:
            self._last, self._cost = error, 0
        else:
            self._remember(self._last)
        self.taken_at = time.time()

    def _look(self, ledger: Ledger, tx: Transaction) -> Snapshot:
        began = time.monotonic()
        snapshot = Snapshot(
            sample(ledger, tx),
            counts.holders(ledger, tx),
            held(ledger, tx, quick=True),
            failures.error_groups(ledger, tx, FEW_ENTRIES),
            self.worker._listing(ledger, tx),
            _read_tallies(ledger, tx),
        )
        self._cost = time.monotonic() - began
        return snapshot

    def _remember(self, snapshot: Snapshot) -> None:
        now, history = time.time(), self.history
        if history and now - history[-1].at < REFRESH_SECONDS - 1:
            return  # workers write their tallies only once a second
        while history and now - history[0].at > _HISTORY_SECONDS:
            history.popleft()
        rates: tuple[float | None, float | None] = (None, None)
        if history and self._tallies is not None and snapshot.tallies is not None:
            rates = _rates(self._tallies, snapshot.tallies, now - history[-1].at)
        history.append(Point(now, snapshot.counts.status.due, *rates))
        self._tallies = snapshot.tallies


def _worker_and_name(target: object) -> tuple[Worker, str]:
    if isinstance(target, type) and issubclass(target, Looper):
        target = target()
    name = getattr(target, "_shown_name", None) or type(target).__name__
    if isinstance(target, tuple) and len(target) == 2:
        target, name = Worker(*target), "Worker"
    if isinstance(target, Scheduler):
        target = target._worker()
    if not isinstance(target, Worker):
        raise ConfigError(
            f"the page shows a Worker, a Scheduler that has a db, or a pair (db, table), not {name}"
        )
    if name in ("Worker", "Command"):
        table = outbox_of(target).table
        name = str(getattr(table, "__name__", table))
    return target, name


def _read_tallies(ledger: Ledger, tx: Transaction) -> dict[str, Tally] | None:
    if not has_table(ledger, tx):
        return None
    rows = Store(ledger.sql).read(tx, [Kind.TALLY])
    return {row.item: Tally(row.ends_at, *map(int, (row.note or "").split())) for row in rows}


def _rates(
    before: dict[str, Tally], after: dict[str, Tally], seconds: float
) -> tuple[float, float]:
    delivered = failed = 0.0
    for worker, new in after.items():
        old = before.get(worker, Tally(new.at - seconds, 0, 0))
        # A busy worker's own interval is the exact one. An idle one's says nothing.
        own = new.at - old.at
        interval = own if own > 0 and abs(own - seconds) < 1.5 else seconds
        delivered += (new.delivered - old.delivered) / interval
        failed += (new.failed - old.failed) / interval
    return delivered, failed
