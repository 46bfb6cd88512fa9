"""Find rows whose wait is over, in the ledger, and give them their place in line."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from looper.db.dialects.base.ops import OVERSIZE, Candidate
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Key, Params, Value
from looper.ledger.grace import Grace
from looper.ledger.ledger import Ledger
from looper.ledger.recover import is_ours, recover_expired
from looper.ledger.sql import Sql
from looper.ledger.throttle import Throttle
from looper.table.identity import BARE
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
        self.grace = Grace(ledger)
        self._retry_went_last = False

    def scan(self, tx: Transaction, sql: Sql, window: Params) -> bool:
        """Read the due entries, and deal with expired ones. Returns whether it changed any."""
        found, changed, grace = self._find(tx, sql, window), False, self.grace
        if expired := [key for key, position, *_ in found if position < 0]:
            if changed := recover_expired(self._ledger, tx, expired, grace):
                found = self._find(tx, sql, window)
            if grace.is_patient() or grace.owes_turns:
                self.throttle.want(max(grace.patient_until, time.monotonic()))
        else:
            grace.none_expired()
        self._keep([row for row in found if row[1] >= 0])
        self._unread = True
        return changed

    def _keep(self, rows: Sequence[DriverRow]) -> None:
        self._due = deque(Candidate(*row) for row in rows)

    def _find(self, tx: Transaction, sql: Sql, window: Params) -> Sequence[DriverRow]:
        began = time.monotonic()
        rows = tx.rows(_due_entries(sql), window | {"limit": _AHEAD})
        self.throttle.ran(began, time.monotonic(), self._ledger.clock.round_trip)
        if len(rows) == _AHEAD:
            self.throttle.want(time.monotonic())
        return sql.keys.fold(rows)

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

    def in_line(
        self, tx: Transaction, due: Sequence[Candidate], new: Sequence[Candidate]
    ) -> list[Turn]:
        schedule = self._ledger.target.schedule
        instant = schedule.instant if schedule and new and new[0].position is not None else None
        places = self.places(tx, [each.key for each in (*due, *new)]) if new else {}
        return in_line(due, new, instant, self._retry_went_last, places)

    def places(self, tx: Transaction, keys: Sequence[Key]) -> dict[Key, int]:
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


def _due_entries(sql: Sql) -> str:
    """Entries whose lease or wait is over, as candidates, in the order of their turns.

    A position is when the entry became due again: -1 if it has a holder, and 0 if that died.
    Where there are groups, the row's group follows.
    """
    ranks = order_terms(sql.target.table.ranks, sql.of_row)
    terms = ["token IS NULL", *ranks] if ranks else []
    size = f"CASE WHEN _entry.replaced = {BARE} THEN {OVERSIZE + 1} ELSE {sql.size} END"
    since = (
        "CASE WHEN token IS NOT NULL THEN -1 WHEN deaths > 0 THEN 0 "
        f"WHEN held_until > {sql.clock} THEN {sql.clock} ELSE held_until END"
    )
    values = [f"{since} AS looper_at", "0" if sql.bare else sql.of_row(size)]
    order = ", ".join([*terms, "looper_at", *sql.entry_columns])
    if sql.target.table.spec.grouped:
        values += map(sql.of_row, [sql.group, *sql.target.table.grouping.values])
        # Each group's first come first, or one that is held could fill the list.
        within = ", ".join([*terms, since, *sql.entry_columns])
        order = f"row_number() OVER (PARTITION BY group_id ORDER BY {within})"
    return (
        f"SELECT {sql.entry_keys}, {', '.join(values)} FROM {sql.ledger} _entry "
        f"WHERE {sql.wait_is_over} AND {is_ours(sql)} ORDER BY {order} LIMIT :limit"
    )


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
