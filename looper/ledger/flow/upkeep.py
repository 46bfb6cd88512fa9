"""Now and then: say what this worker takes the limits to be, hear the others, and tidy up."""

import math
import time

from looper import log
from looper.db.transaction import Deadline, Transaction
from looper.ledger.flow.store import FlowRow, Kind, Store
from looper.ledger.ledger import Ledger

_EVERY, _REMEMBERED = 5, 60


class Upkeep:
    """Owns the disagreements that have been told of.

    Attributes:
        needed: Rows have been claimed since it last ran. An idle worker writes nothing.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.needed = True
        self._next = -math.inf
        self._since: float | None = None
        self._told: set[tuple[str, str]] = set()

    def run(self, deadline: Deadline) -> None:
        if self.needed and time.monotonic() >= self._next:
            self._ledger.run(self._run, deadline)
            self.needed, self._next = False, time.monotonic() + _EVERY

    def _run(self, tx: Transaction) -> None:
        ledger, spec, store = self._ledger, self._ledger.spec, Store(self._ledger.sql)
        ends_at = ledger.clock.now(tx) + _REMEMBERED
        self._since = self._since or ends_at
        limits = {
            (store.of_limit, "limit"): spec.limit,
            (store.of_group_limit, "group_limit"): spec.group_limit,
        }
        own = {which: limit.terms if limit else "none" for which, limit in limits.items()}
        for row in store.read(tx, [Kind.TERMS]):
            option, _, terms = row.item.partition(" ")
            ours = own.get((row.name, option), terms)
            # Terms from before this worker's start may be those of the one that it replaced.
            if (
                ours != terms
                and row.ends_at >= self._since
                and (row.name, row.item) not in self._told
            ):
                self._told.add((row.name, row.item))
                log.warning(
                    "limit.disagrees", table=ledger.label, option=option, ours=ours, theirs=terms
                )
        rows = [FlowRow(name, Kind.TERMS, f"{o} {t}", ends_at) for (name, o), t in own.items()]
        store.extend(tx, rows)
        store.purge(tx)
