"""A row may be committed with a time that the scan has passed. Only a scan from the top finds it.

Such scans are spaced out as they get slower. But while some transaction stays open, dead rows pile
up and slow them, and a long transaction is just what commits rows late. So if dead rows are the
cause, a worker that keeps up with its rows spends some of its spare time on returning soon.
"""

import math
import time

from looper.db.transaction import Transaction
from looper.ledger.draft import Draft
from looper.ledger.ledger import Ledger
from looper.ledger.scan import Scanner

_SOON, _RECOUNT_SECONDS = 1, 60
_CROWD = 10_000  # pending rows that are enough to slow a scan


class LateRows:
    """Owns what was last found to slow the scans."""

    def __init__(self, ledger: Ledger, scanner: Scanner) -> None:
        self._ledger, self._scanner = ledger, scanner
        self._rows_came = self._crowded = False
        self._counted_at = -math.inf

    def after_claim(self, tx: Transaction, draft: Draft) -> None:
        top, now = self._scanner.returns.top, time.monotonic()
        self._rows_came |= bool(draft.keys)
        if not (self._rows_came and self._scanner.exhausted and top.costly):
            return
        self._rows_came = False
        if now - self._counted_at > _RECOUNT_SECONDS:
            self._counted_at, self._crowded = now, self._is_crowded(tx)
        if not self._crowded:
            top.want(now + _SOON)

    def _is_crowded(self, tx: Transaction) -> bool:
        """Whether a scan has many live rows to pass, such as parked ones."""
        sql = self._ledger.sql
        if not sql.target.indexes.sufficient:
            return True  # it passes the delivered ones
        passed = "1 = 1" if self._scanner.has_lanes else sql.reached
        if sql.target.indexes.needs_where:
            passed += f" AND {sql.where}"  # or it would read the whole table, with rows locked
        query = (
            f"SELECT 1 FROM {sql.table} WHERE {sql.pending} AND {passed} LIMIT 1 OFFSET {_CROWD}"
        )
        return bool(tx.rows(query, self._ledger.window(tx)))
