"""The SQL that claims, renews and settles, written once for all databases.

In it, `_entry` is the ledger. Locks are always taken on the row first, and its entry second.
"""

import enum

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Enum,
    Float,
    Integer,
    Numeric,
    String,
    Time,
    Uuid,
)

from looper.db.dialects.base.ops import Terms
from looper.db.types import UserColumn
from looper.ledger.schema import STRANDED
from looper.ledger.target import Target
from looper.table.identity import Identity, is_time
from looper.table.marks import NEVER


class State(enum.IntEnum):
    """What a row's mark says."""

    GONE = 0
    PENDING = 1
    RUNNING = 2  # as the application's own code has written
    DONE = 3
    UNKNOWN = 4  # a flag's value that Looper was not told of
    FAILED = 5


STOPPED = (State.UNKNOWN, State.FAILED)  # the flag itself keeps such a row from running


class Sql:
    """One table's statements. The `bare` ones neither measure nor read a row's content."""

    def __init__(self, target: Target, clock: str, *, bare: bool = False) -> None:
        table, mark, schedule = target.table, target.mark, target.schedule
        self.target, self.clock, self.bare = target, clock, bare
        self.table, self.keys, self.where = table.name, table.keys, target.where
        self.ledger = table.dialect.quote(target.ledger.schema, target.ledger.name)
        self.identity = identity = Identity(table, schedule, mark.stage, bare=bare)
        self.tokens = table.dialect.keys([Column(None, BigInteger)], table.keys.driver, "tokens")

        self.group_ids = table.dialect.keys([Column(None, String)], table.keys.driver, "groups")
        self.in_line = table.spec.in_line or self.where
        self.group = table.grouping.id
        # What a claim writes to an entry for the sake of groups and limits.
        self.flow_values: dict[str, str] = {}
        if table.spec.gated:
            self.flow_values = {name: f":{name}" for name in ("worker_id", "slots", "in_turn")}
            self.flow_values["group_id"] = self.group

        self.key_columns = [table.column(key) for key in table.key_columns]
        self.entry_columns = [f"_entry.{name}" for name in self.keys.names]
        self.entry_keys = self.keys.select(self.entry_columns)
        pairs = zip(self.entry_columns, self.key_columns, strict=True)
        self.same = " AND ".join(f"{entry} = {key}" for entry, key in pairs)

        self.pending = f"({' OR '.join(mark.pending)})"
        # A CASE also hides the test from the planner, which would else answer a look-up by key
        # from the index of pending rows.
        self.state = (
            f"CASE WHEN {self.key_columns[0]} IS NULL THEN {State.GONE} "
            f"WHEN {self.pending} THEN {State.PENDING} WHEN {mark.running} THEN {State.RUNNING} "
            f"WHEN {mark.failed} THEN {State.FAILED} WHEN {mark.done} THEN {State.DONE} "
            f"ELSE {State.UNKNOWN} END"
        )
        self.stopped = f"{self.state} IN ({', '.join(map(str, STOPPED))})"
        markable = f"CASE WHEN {self.pending} OR {mark.running} THEN 1 ELSE 0 END = 1"
        self.position = schedule.position if schedule else "0"
        self.due, self.reached = self._due()
        self.afresh = f"(_entry.flagged = {STRANDED} OR {identity.afresh})"
        # NOT EXISTS would be planned as a join, which scans the ledger.
        unheld = f"CASE WHEN _entry.token IS NULL THEN {self.afresh} ELSE 1 = 0 END"
        self.free = f"coalesce({self.of_entry(unheld)}, 1 = 1)"
        exists = f"{self.key_columns[0]} IS NOT NULL"
        # Another stage's worker may write the same running value, so the entry tells whose it is.
        self.running = f"({mark.running} AND {identity.own_stage})"
        ours = f"CASE WHEN {self.pending} OR {self.running} THEN 1 ELSE 0 END = 1"
        self.claimable = f"({exists} AND {ours} AND {self.where} AND coalesce({self.due}, 1 = 1))"
        self.size = "0" if bare else self._size()

        self.ops = table.dialect.ops(
            Terms(
                table=self.table,
                alias=table.dialect.quote(table.real.name),
                columns={table.column(column): column for column in table.real.c},
                ledger=self.ledger,
                keys=self.keys,
                key_columns=self.key_columns,
                value_columns=[] if bare else target.rows.plain_columns,
                index_hint=target.index_hint,
                key_index=table.key_index,
                has_rowid=table.facts.has_rowid,
                clock=clock,
                pending=mark.pending,
                wanted=f"CASE WHEN {self.pending} THEN 1 ELSE 0 END = 1 AND {self.where}",
                markable=markable,
                due=self.due,
                due_if_found="1 = 1" if schedule and schedule.always_readable else self.due,
                position=self.position,
                size=self.size,
                seen=identity.seen,
                seen_is_position=schedule is None or schedule.seen == schedule.position,
                stamp=identity.stamp,
                digest=identity.digest,
                layout=identity.layout,
                flow_values=self.flow_values,
                set_mark=None if mark.deletes else ", ".join(mark.assignments),
                clears_time=table.delivered is not None and table.delivered is table.scheduled,
                same=self.same,
                unchanged=identity.unchanged,
                held=self.tokens.among(["token"]),
            )
        )
        self.flow_ops = table.dialect.flow_ops(self.ops)

    def of_entry(self, value: str) -> str:
        """A value from a row's entry, or NULL if it has none.

        In it, `where` has to go through `of_row`, or its names could mean the ledger's columns.
        """
        return f"(SELECT {value} FROM {self.ledger} _entry WHERE {self.same})"

    def of_row(self, value: str) -> str:
        """A value from an entry's row, or NULL if that is gone."""
        return f"(SELECT {value} FROM {self.table} WHERE {self.same})"

    def _size(self) -> str:
        table = self.target.table
        sizes = [
            f"coalesce({table.dialect.size(table.column(column), column)}, 0)"
            for column in table.real.c
            if _can_be_large(column)
        ]
        return " + ".join(sizes) or "0"

    def _due(self) -> tuple[str, str]:
        """Whether a row's time has come, or NULL if it can't be read; and that for an index."""
        if (schedule := self.target.schedule) is None:
            return "(1 = 1)", "1 = 1"
        time = schedule.sql
        unless_null = "IS NULL OR" if self.target.table.spec.null_is_due else "IS NOT NULL AND"
        due = f"({time} {unless_null} {schedule.passed})"
        # A time that can't be read is a candidate too, so that it gets reported.
        return due, (
            f"{time} <= {schedule.stored(':high')} AND CASE WHEN {time} < "
            f"{schedule.stored(':low')} THEN 1 = 1 ELSE coalesce({due}, 1 = 1) END"
        )

    @property
    def entry_flow_values(self) -> dict[str, str]:
        """`flow_values`, for a statement on entries."""
        return self.flow_values and self.flow_values | {"group_id": self.of_row(self.group)}

    @property
    def take(self) -> str:
        """The assignments that give an entry to a new claim."""
        return f"token = :token, holder = :holder, held_until = {self.clock} + :expiry, flagged = 0"

    @property
    def wait_is_over(self) -> str:
        """A condition on an entry: its lease or its wait has ended."""
        over = f"held_until <= {self.clock}"
        if self.target.mark.running == NEVER:
            return over
        # No scan of the table's pending rows would notice that these start afresh.
        afresh = self.of_row(f"{self.running} AND {self.identity.afresh}")
        return f"({over} OR (token IS NULL AND {afresh}))"


def _can_be_large(column: UserColumn) -> bool:
    fixed = (Integer, Numeric, Float, Boolean, Enum, Uuid, Time)
    if isinstance(column.type, fixed) or is_time(column):
        return False
    return (getattr(column.type, "length", None) or 1000) >= 1000
