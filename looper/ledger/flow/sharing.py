"""Tables that share a limit on running calls take turns at it.

Whoever ends a call is first to claim again, so one table would keep every slot. So a table that is
kept short says that it waits, and those that came later leave it its share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from looper.db.transaction import Transaction
from looper.ledger.flow.store import FlowRow, Kind, Store
from looper.ledger.flow.usage import Holding

POLL_SECONDS = 0.1  # for a table that waits
_REMEMBERED = 2


@dataclass
class Sharing:
    """How one claim finds the tables of a shared limit.

    Args:
        running: For each ledger, the calls that it may have under way.
    """

    store: Store
    limit: int
    running: Mapping[str, int]
    rows: Sequence[FlowRow]

    def __post_init__(self) -> None:
        wanted = (self.store.of_limit, Kind.WAITS)
        self._waits = {row.item: row for row in self.rows if (row.name, row.kind) == wanted}
        self._own = self._waits.pop(self.store.own, None)
        busy = {name for name, calls in self.running.items() if calls}
        self._share = max(self.limit // len({*busy, *self._waits, self.store.own}), 1)

    @property
    def is_short(self) -> bool:
        return self.running[self.store.own] < self._share

    def kept_free(self) -> list[Holding]:
        """The calls to leave for tables that have waited longer, as if they were under way."""
        since = float(self._own.note or 0) if self._own else float("inf")
        earlier = [name for name, row in self._waits.items() if float(row.note or 0) < since]
        calls = sum(max(self._share - self.running.get(name, 0), 0) for name in earlier)
        return [Holding(None, "", None, calls)] if calls else []

    def wait(self, tx: Transaction, now: float) -> None:
        if self._own is None or self._own.ends_at < now + _REMEMBERED / 2:
            since = self._own.note if self._own else repr(now)
            row = FlowRow(self.store.of_limit, Kind.WAITS, self.store.own, now + _REMEMBERED, since)
            self.store.extend(tx, [row])

    def stop_waiting(self, tx: Transaction) -> None:
        if self._own is not None:
            self.store.delete(tx, self._own)
