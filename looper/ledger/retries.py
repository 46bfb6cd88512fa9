"""Find rows whose wait is over, in the ledger, and give them their place in line."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from looper.db.dialects.base.ops import Candidate
from looper.db.transaction import Transaction
from looper.db.types import Key, Params, Value
from looper.ledger.ledger import Ledger
from looper.ledger.recover import recover_expired
from looper.ledger.sql import Sql
from looper.ledger.throttle import Throttle
from looper.table.order import order_terms

_AHEAD = 20_000


class Turn(NamedTuple):
    since: float
    is_retry: bool
    candidate: Candidate


class Retries:
    """Owns the due entries that were read ahead of need. No index finds them, so scans are rare."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Seldom, as most waits are known of. But within half the lease, to see each expiry coming.
        self.throttle = Throttle(cheap=0.001, longest=ledger.spec.lease / 2, samples=2, rest=500)
        self._due: deque[Candidate] = deque()
        self._unread = False  # the next wait to end is yet to be looked up
        self._was_cut_off, self._disconnects = False, 0
        self._patient_until = float("-inf")
        self._retry_went_last = False

    def scan(self, tx: Transaction, sql: Sql, window: Params) -> bool:
        """Read the due entries, and deal with expired ones. Returns whether it changed any."""
        found, changed = self._find(tx, sql, window), False
        disconnects = self._ledger.transactor.disconnects
        if self._was_cut_off or disconnects != self._disconnects:
            # Holders may have shared the outage, so they get the whole grace from its end.
            self._was_cut_off, self._disconnects = False, disconnects
            self._patient_until = time.monotonic() + self._ledger.grace
        if expired := [each.key for each in found if each.position < 0]:
            patient = time.monotonic() < self._patient_until
            if changed := recover_expired(self._ledger, tx, expired, patient=patient):
                found = self._find(tx, sql, window)
            if patient:
                self.throttle.want(self._patient_until)
        self._due = deque(each for each in found if each.position >= 0)
        self._unread = True
        return changed

    def _find(self, tx: Transaction, sql: Sql, window: Params) -> list[Candidate]:
        began = time.monotonic()
        rows = tx.rows(sql.due_entries(), window | {"limit": _AHEAD})
        self.throttle.ran(began, time.monotonic(), self._ledger.clock.round_trip)
        if len(rows) == _AHEAD:
            self.throttle.want(time.monotonic())
        return [Candidate(*row) for row in sql.keys.fold(rows)]

    def head(self, count: int) -> list[Candidate]:
        return list(itertools.islice(self._due, count)) if self._due else []

    def passed(self, turns: Sequence[Turn]) -> None:
        for turn in turns:
            self._retry_went_last = turn.is_retry
            if turn.is_retry:
                self._due.popleft()

    def forget(self) -> None:
        """Drop what was read ahead, and read it again at the next claim."""
        self._due.clear()
        self.throttle.want(time.monotonic())

    def note_outage(self) -> None:
        self._was_cut_off = True

    def in_line(
        self, tx: Transaction, due: Sequence[Candidate], new: Sequence[Candidate]
    ) -> list[Turn]:
        schedule = self._ledger.target.schedule
        instant = schedule.instant if schedule and new and new[0].position is not None else None
        places = self._places(tx, [each.key for each in (*due, *new)]) if new else {}
        return in_line(due, new, instant, self._retry_went_last, places)

    def _places(self, tx: Transaction, keys: Sequence[Key]) -> dict[Key, int]:
        """Each row's place by `order_by` alone. Only the database knows how its values sort."""
        sql = self._ledger.sql
        if not (order := order_terms(sql.target.table.ranks)):
            return {}
        place = f"dense_rank() OVER (ORDER BY {', '.join(order)})"
        query = f"SELECT {sql.ops.select_keys}, {place} FROM {sql.ops.rows_by_key}"
        return {key: n for key, n in sql.keys.fold(tx.rows(query, sql.keys.bind(keys)))}

    def look_ahead(self, tx: Transaction, now: float) -> None:
        """After each scan, ask for the next at the time when the next wait or lease ends."""
        if self._unread:
            self._unread = False
            query = f"SELECT min(held_until) FROM {self._ledger.sql.ledger} WHERE held_until > :now"
            if (until := tx.scalar(query, {"now": now})) is not None:
                self.throttle.want(time.monotonic() + until - self._ledger.clock.now(tx))


def in_line(
    due: Sequence[Candidate],
    new: Sequence[Candidate],
    instant: Callable[[Value], float] | None,
    retry_went_last: bool,
    places: Mapping[Key, int],
) -> list[Turn]:
    """Merge retries with new rows, by place and then by when each became due, as far as known.

    It ends with the last new row, as more of them may come before the next retry. Rows that have
    no time take turns with the retries.
    """
    if instant is None:
        start = 1.5 if retry_went_last else 0.5
        retries = [Turn(each.position and start + n, True, each) for n, each in enumerate(due)]
        firsts = [Turn(n + 1, False, each) for n, each in enumerate(new)]
    else:
        retries = [Turn(each.position, True, each) for each in due]
        firsts = [Turn(instant(each.position), False, each) for each in new]
    turns = list(
        heapq.merge(retries, firsts, key=lambda t: (places.get(t.candidate.key, 0), t.since))
    )
    while firsts and turns[-1].is_retry:
        turns.pop()
    return turns
