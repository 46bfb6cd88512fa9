"""The rows of `looper_flow`."""

import enum
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Column, String

from looper.db.transaction import Transaction
from looper.ledger.sql import Sql

FOR_EVER = 1e12
PAUSE = "pause"
TALLY_SECONDS = 120  # how long a tally is kept


class Kind(enum.StrEnum):
    """What a row says. Its name is a ledger's, or that of a shared limit."""

    GATE = "gate"  # locked by whoever decides what may start; the note means nothing
    MEMBER = "member"  # the ledger `item` shares this limit; the note is its grace
    WAITS = "waits"  # that ledger is short of its share; the note says since when
    TERMS = "terms"  # some worker takes the limit to be `item`
    RATE = "rate"  # the next call may start when this ends
    GROUP_RATE = "group rate"  # the same, for the group `item`
    HOLD = "hold"  # nothing starts until this ends; the item is empty, or PAUSE
    GROUP_HOLD = "group hold"  # the same, for the group `item`; the note is its values
    TALLY = "tally"  # the worker `item` has delivered and failed as many rows as the note says


class FlowRow(NamedTuple):
    name: str
    kind: str
    item: str
    ends_at: float
    note: str | None = None


class Store:
    """
    Attributes:
        own: The outbox's name, and `of_limit` and `of_group_limit` those of its limits.
    """

    def __init__(self, sql: Sql) -> None:
        self._sql, table, spec = sql, sql.target.table, sql.target.table.spec
        self.table = table.dialect.quote(sql.target.flow.schema, sql.target.flow.name)
        self._names = table.dialect.keys([Column(None, String)], table.keys.driver, "names")
        self.own = self.of_limit = self.of_group_limit = str(sql.target.ledger.name)
        if spec.limit and spec.limit.name:
            self.of_limit = f"limit {spec.limit.name}"
        if spec.group_limit and spec.group_limit.name:
            self.of_group_limit = f"group limit {spec.group_limit.name}"
        self.names = sorted({self.own, self.of_limit, self.of_group_limit})

    def lock(self, tx: Transaction) -> None:
        """Wait for the gates. Only a later statement sees what their last holder did."""
        query = f"SELECT name {self._rows([Kind.GATE])} ORDER BY name"
        if self._sql.flow_ops.lock_gates(tx, query, self._names.bind(self.names)) < len(self.names):
            self.extend(tx, [FlowRow(name, Kind.GATE, "", FOR_EVER) for name in self.names])

    def stamp_gates(self, tx: Transaction) -> None:
        """Have the commit fail if someone on another server has passed the gates meanwhile.

        Whoever starts or books a call must do this. A cluster compares only what transactions
        have changed, so the note must be a new one.
        """
        if self._sql.flow_ops.locks_are_local(tx):
            note = secrets.token_hex(8)
            self.extend(tx, [FlowRow(name, Kind.GATE, "", FOR_EVER, note) for name in self.names])

    def read(
        self,
        tx: Transaction,
        kinds: Sequence[Kind],
        groups: Collection[str] | None = None,
        limit: int | None = None,
    ) -> list[FlowRow]:
        """The rows of these kinds that have not ended, perhaps only for some groups."""
        sql, params = self._sql, self._names.bind(self.names)
        query = f"SELECT {', '.join(FlowRow._fields)} {self._rows(kinds)} AND ends_at > {sql.clock}"
        if groups is not None:
            query += f" AND {sql.group_ids.among(['item'])}"
            params |= sql.group_ids.bind(groups)
        query += "" if limit is None else f" LIMIT {limit:d}"
        return list(map(FlowRow._make, tx.rows(query, params)))

    def extend(self, tx: Transaction, rows: Collection[FlowRow]) -> None:
        """Write rows, except where the one that is there ends later."""
        if rows:
            tx.write()
            in_order = sorted(rows, key=lambda row: row[:3])  # so that two writers can't deadlock
            tx.for_each(
                self._sql.flow_ops.extend_query(self.table), [r._asdict() for r in in_order]
            )

    def delete(self, tx: Transaction, row: FlowRow) -> None:
        tx.write()
        key = "name = :name AND kind = :kind AND item = :item"
        tx.count(f"DELETE FROM {self.table} WHERE {key}", row._asdict())

    def purge(self, tx: Transaction) -> None:
        """Delete the rows that have ended."""
        ended = f"FROM {self.table} WHERE ends_at < {self._sql.clock}"
        if tx.rows(f"SELECT 1 {ended} LIMIT 1"):
            tx.write()
            tx.count(f"DELETE {ended}")

    def _rows(self, kinds: Sequence[Kind]) -> str:
        listed = ", ".join(f"'{kind}'" for kind in kinds)
        return f"FROM {self.table} WHERE {self._names.among(['name'])} AND kind IN ({listed})"
