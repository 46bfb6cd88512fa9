"""How some rows stand, in one query."""

from collections.abc import Sequence
from typing import NamedTuple

from looper.db.transaction import Transaction
from looper.db.types import Key, Value
from looper.ledger.ledger import Ledger
from looper.ledger.schema import DISCARDED, PARKED
from looper.ledger.sql import State
from looper.ledger.standing import stands
from looper.reports.counts import is_unscheduled

_OF_ENTRY = ("token", "holder", "held_until", "attempts", "error")


class Standing(NamedTuple):
    """A row, and its entry if that applies.

    Attributes:
        mark: A `State`.
        wanted: It matches `where`.
        due: None if its time can't be read.
        position: That of its time.
        delivered: That of its time of delivery.
        until: When its lease or its wait ends.
    """

    key: Key
    mark: int
    wanted: bool
    unscheduled: bool
    due: bool | None
    position: Value
    delivered: Value
    has_entry: bool | None
    token: int | None
    holder: str | None
    until: float | None
    attempts: int | None
    error: str | None

    def state(self, now: float) -> str:
        """As `Status` counts it; or `delivered`, or `other` for a flag that Looper doesn't know."""
        if self.mark == State.DONE:
            return "delivered"
        if self.has_entry and self.until is not None and self.until > now:
            return self._by_entry(self.until)
        if self.mark == State.UNKNOWN:
            return "other"
        if not self.wanted:
            return "filtered"
        if self.mark == State.FAILED:
            return "parked"
        if self.mark == State.RUNNING and not self.has_entry:
            return "running"
        return "unscheduled" if self.unscheduled else "scheduled" if self.due == 0 else "due"

    def _by_entry(self, until: float) -> str:
        if self.token is not None:
            return "running"
        if until >= PARKED:
            return "discarded" if until >= DISCARDED else "parked"
        return "retrying" if self.attempts else "scheduled"


def standings(ledger: Ledger, tx: Transaction, keys: Sequence[Key]) -> dict[Key, Standing]:
    """Rows that aren't there are left out."""
    sql, time = ledger.sql, ledger.target.mark.time
    applies = f"_entry.token IS NOT NULL OR {sql.of_row(stands(sql))}"
    of_entry = [applies, *(f"_entry.{name}" for name in _OF_ENTRY)]
    values = [
        sql.state,
        f"coalesce({sql.where}, 1 = 0)",
        is_unscheduled(ledger),
        sql.due,
        sql.position,
        time.times.position if time else "NULL",
        *(sql.of_entry(each) if ledger.exists else "NULL" for each in of_entry),
    ]
    query = f"SELECT {sql.ops.select_keys}, {', '.join(values)} FROM {sql.ops.rows_by_key}"
    rows = sql.keys.fold(tx.rows(query, ledger.window(tx) | sql.keys.bind(keys)))
    return {each.key: each for each in map(Standing._make, rows)}
