"""Claim around a row that makes claims fail, or that may kill the process which loads it."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from sqlalchemy.exc import DBAPIError

from looper.db.dialects.base.ops import OVERSIZE, Oversize
from looper.db.errors import Busy, HungUp, reason
from looper.db.transaction import Deadline
from looper.errors import GiveUp
from looper.ledger.draft import ClaimedBatch, Demand, Draft
from looper.ledger.search import Search
from looper.ledger.sql import Sql
from looper.table.rows import UnreadableRow

ROW_TROUBLE = (Oversize, DBAPIError, MemoryError)  # what one row can make a claim raise


@dataclass(frozen=True)
class Salvage:
    """`transact` makes one claim. Given statements of its own, it loads no row."""

    search: Search
    transact: Callable[[Demand, Sql | None], Draft]
    abandon: Callable[[ClaimedBatch], None]

    def claim_after(self, error: Exception, demand: Demand) -> ClaimedBatch:
        """Ask again, as once could be chance, and then for half as many each time."""
        rows = demand.rows
        while not isinstance(error, Oversize):
            self._raise_if_outage(error, demand.deadline)
            if not rows:
                break
            try:
                return self.transact(replace(demand, rows=rows), None).freeze()
            except ROW_TROUBLE as again:
                error, rows = again, rows // 2
        return self.claim_bare(demand)

    def claim_bare(self, demand: Demand) -> ClaimedBatch:
        """Claim one row without reading it, and load it only once its attempt has been counted."""
        ledger = self.search.ledger
        # A suspect's entry keeps its layout: only a row that is too large is known by a bare one.
        sql = ledger.sql if demand.suspect else Sql(ledger.target, ledger.clock.sql, bare=True)
        draft = self.transact(replace(demand, rows=1), sql)
        if sql.bare:
            draft.size = OVERSIZE
            self.search.rewind()  # what was read ahead has not been measured
        if not draft.keys or (draft.doomed and sql.bare):
            draft.rows = [UnreadableRow("it was not loaded") for _ in draft.keys]
            return draft.freeze()
        try:
            self._load_alone(draft, demand.deadline)
        except BaseException:
            self.abandon(draft.freeze())
            raise
        return draft.freeze()

    def _load_alone(self, draft: Draft, deadline: Deadline) -> None:
        for _ in range(2):  # once could be chance
            try:
                return self.search.ledger.run(draft.load, deadline)
            except (DBAPIError, MemoryError) as error:
                self._raise_if_outage(error, deadline)
                why = reason(error)
        cause = f"the row can't be loaded, and may be too large for memory ({why})"
        draft.rows = [UnreadableRow(cause)]
        draft.doomed = {key: GiveUp(cause) for key in draft.keys}

    def _raise_if_outage(self, error: Exception, deadline: Deadline) -> None:
        # Its frames may hold most of a row, and leave no memory for a new connection.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, HungUp) or not self._is_working(deadline):
            raise error

    def _is_working(self, deadline: Deadline) -> bool:
        ledger = self.search.ledger
        try:
            ledger.run(ledger.check_privileges, deadline)
        except (DBAPIError, Busy):
            return False
        return True
