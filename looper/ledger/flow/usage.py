"""How many handler calls each worker may be running, as its live entries show.

A worker claims ahead, so it may hold far more rows than it can run. Each entry therefore says how
many calls its holder could have at once, and a worker counts for no more than that.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from looper.db.transaction import Transaction
from looper.db.types import Params
from looper.ledger.admission import Capacity
from looper.ledger.flow.store import FlowRow
from looper.ledger.ledger import UNCOUNTED, Ledger
from looper.ledger.sql import Sql


class Holding(NamedTuple):
    """What one claim holds of one group."""

    worker: int | None  # None if it knows nothing of groups and limits
    group: str
    slots: int | None
    calls: int


class Usage:
    """Pure.

    Attributes:
        calls: For each group that has live entries, the calls that they stand for.
    """

    def __init__(self, holdings: Iterable[Holding], own: int) -> None:
        self._own = own
        self._slots: dict[int | None, int] = {}
        self._total: Counter[int | None] = Counter()
        self._by_group: dict[str, dict[int | None, int]] = defaultdict(dict)
        self.calls: Counter[str] = Counter()
        for worker, group, slots, calls in holdings:
            self._slots[worker] = max(self._slots.get(worker, 0), slots or UNCOUNTED)
            self._total[worker] += calls
            self._by_group[group][worker] = self._by_group[group].get(worker, 0) + calls
            self.calls[group] += calls

    def running(self, group: str | None = None, *, with_own: bool = True) -> int:
        """The most calls that may be under way, in one group or in all."""
        calls = self._total if group is None else self._by_group.get(group, {})
        return sum(
            min(count, self._slots[worker])
            for worker, count in calls.items()
            if with_own or worker != self._own
        )

    def room(self, limit: int, capacity: Capacity, group: str | None = None) -> float:
        """How many more calls this worker may claim. Any number, if all its slots fit."""
        share = limit - self.running(group, with_own=False)
        if share >= capacity.slots:
            return math.inf
        calls = self._total if group is None else self._by_group.get(group, {})
        return max(share - min(calls.get(self._own, 0), capacity.busy), 0)


def own_holdings(
    tx: Transaction, sql: Sql, ledger: Ledger, *, patient: bool = False
) -> list[Holding]:
    """An entry is live until it has been taken over or, if no one will do that, has run out.

    With `patient`, none counts as having run out.
    """
    params = ledger.window(tx) | {"grace": ledger.grace, "patient": int(patient)}
    claimable, ours = sql.of_row(sql.claimable), sql.of_row(sql.where)
    live = (
        f"(held_until > {sql.clock} - :grace OR :patient = 1 OR coalesce({claimable}, 1 = 0)) "
        f"AND (worker_id IS NOT NULL OR coalesce({ours}, 1 = 0))"
    )
    return _holdings(tx, sql.ledger, f"coalesce(group_id, {sql.of_row(sql.group)})", live, params)


def others_holdings(
    tx: Transaction, sql: Sql, member: FlowRow, *, patient: bool = False
) -> list[Holding]:
    """Those in the ledger of another `member` of a shared limit, which has a grace of its own."""
    ledger = sql.target.table.dialect.quote(sql.target.ledger.schema, member.item)
    params = {"grace": float(member.note or 0), "patient": int(patient)}
    live = f"worker_id IS NOT NULL AND (held_until > {sql.clock} - :grace OR :patient = 1)"
    return _holdings(tx, ledger, "group_id", live, params)


def _holdings(tx: Transaction, ledger: str, group: str, live: str, params: Params) -> list[Holding]:
    query = (
        "SELECT worker_id, looper_group, max(slots), "
        "CASE WHEN max(in_turn) = 1 THEN 1 ELSE count(*) END "
        f"FROM (SELECT token, worker_id, slots, in_turn, {group} AS looper_group "
        f"FROM {ledger} _entry WHERE token >= 0 AND {live}) live "
        "GROUP BY token, worker_id, looper_group"
    )
    return list(map(Holding._make, tx.rows(query, params)))
