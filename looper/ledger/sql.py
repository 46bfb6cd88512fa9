"""The SQL that claims, renews and settles, written once for all databases.

In it, `_entry` is the ledger. Locks are always taken on the row first, and its entry second.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import BigInteger, Boolean, Column, Enum, Float, Integer, Numeric, Time, Uuid

from looper.db.dialects.base.ops import OVERSIZE, Terms
from looper.db.transaction import Transaction
from looper.db.types import Key, Params, UserColumn, Value
from looper.ledger.schema import STRANDED
from looper.ledger.target import Target
from looper.table.identity import BARE, Identity, is_time
from looper.table.marks import NEVER
from looper.table.order import order_terms


class State(enum.IntEnum):
    """What a row's mark says."""

    GONE = 0
    PENDING = 1
    RUNNING = 2  # as the application's own code has written
    DONE = 3
    UNKNOWN = 4  # a flag's value that Looper was not told of
    FAILED = 5


STOPPED = (State.UNKNOWN, State.FAILED)  # the flag itself keeps such a row from running


class Entry(NamedTuple):
    """A ledger entry, and how its row stands now. `Identity` explains the comparisons."""

    key: Key
    token: int | None
    expired: bool
    attempts: int
    flagged: int
    deaths: int
    layout: int
    digest: str
    digest_now: str | None  # None if the two can't be compared
    moved: bool
    restamped: bool
    timeless: bool
    afresh: bool
    state: int
    claimable: bool
    due: bool | None  # None if its time can't be read
    in_future: bool
    position: Value
    flag: Value  # if the state is one of STOPPED


class Sql:
    """One table's statements. The `bare` ones neither measure nor read a row's content."""

    def __init__(self, target: Target, clock: str, *, bare: bool = False) -> None:
        table, mark, schedule = target.table, target.mark, target.schedule
        self.target, self.clock, self.bare = target, clock, bare
        self.table, self.keys, self.where = table.name, table.keys, target.where
        self.ledger = table.dialect.quote(target.ledger.schema, target.ledger.name)
        self.identity = identity = Identity(table, schedule, mark.stage, bare=bare)
        self.tokens = table.dialect.keys([Column(None, BigInteger)], table.keys.driver, "tokens")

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
                ledger=self.ledger,
                keys=self.keys,
                key_columns=self.key_columns,
                value_columns=[] if bare else target.rows.plain_columns,
                index_hint=target.index_hint,
                key_index=table.key_index,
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
                set_mark=", ".join(mark.assignments) or None,
                clears_time=table.delivered is not None and table.delivered is table.scheduled,
                same=self.same,
                unchanged=identity.unchanged,
                held=self.tokens.among(["token"]),
            )
        )

    def of_entry(self, value: str) -> str:
        """A value from a row's entry, or NULL if it has none."""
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
    def wait_is_over(self) -> str:
        """A condition on an entry: its lease or its wait has ended."""
        over = f"held_until <= {self.clock}"
        if self.target.mark.running == NEVER:
            return over
        # No scan of the table's pending rows would notice that these start afresh.
        afresh = self.of_row(f"{self.running} AND {self.identity.afresh}")
        return f"({over} OR (token IS NULL AND {afresh}))"

    def due_entries(self) -> str:
        """Entries whose lease or wait is over, as candidates, in the order of their turns.

        A position is when the entry became due again: -1 if it has a holder, and 0 if that died.
        """
        stopped = f"{self.stopped} AND {self.identity.own_stage}"
        ours = f"{self.claimable} OR (_entry.token IS NOT NULL AND {stopped})"
        ranks = order_terms(self.target.table.ranks, self.of_row)
        order = ["token IS NULL", *ranks] if ranks else []
        size = f"CASE WHEN _entry.replaced = {BARE} THEN {OVERSIZE + 1} ELSE {self.size} END"
        return (
            f"SELECT {self.entry_keys}, CASE WHEN token IS NOT NULL THEN -1 WHEN deaths > 0 THEN 0 "
            f"WHEN held_until > {self.clock} THEN {self.clock} ELSE held_until END AS looper_at, "
            f"{'0' if self.bare else self.of_row(size)} "
            f"FROM {self.ledger} _entry WHERE {self.wait_is_over} AND {self.of_row(ours)} "
            f"ORDER BY {', '.join([*order, 'looper_at', *self.entry_columns])} LIMIT :limit"
        )

    def entries(self, tx: Transaction, keys: Collection[Key], window: Params) -> dict[Key, Entry]:
        identity, mark = self.identity, self.target.mark
        values = [
            "_entry.token",
            f"_entry.held_until <= {self.clock}",
            "_entry.attempts, _entry.flagged, _entry.deaths, _entry.replaced, _entry.digest",
            f"CASE WHEN {identity.comparable} THEN {identity.digest} END",
            identity.moved,
            identity.restamped,
            identity.timeless,
            self.afresh,
            self.state,
            self.claimable,
            self.due,
            f"{self.position} IS NOT NULL AND NOT {self.due}",
            self.position,
            f"CASE WHEN {self.stopped} THEN {mark.sql} END",
        ]
        rows = tx.rows(
            f"SELECT {self.entry_keys}, {', '.join(values)} FROM {self.ledger} _entry "
            f"LEFT JOIN {self.table} {self.ops.by_key} ON {self.same} "
            f"WHERE {self.keys.among(self.entry_columns)}",
            window | self.keys.bind(keys),
        )
        return {entry.key: entry for entry in map(Entry._make, self.keys.fold(rows))}

    def update(
        self, tx: Transaction, keys: Collection[Key], values: str, condition: str, params: Params
    ) -> int:
        """Set `values` in those of the entries that meet `condition`."""
        if not keys:
            return 0
        return tx.count(
            f"UPDATE {self.ledger} AS _entry {self.ops.entry_by_key} SET {values} "
            f"WHERE {self.keys.among(self.entry_columns)} AND {condition}",
            params | self.keys.bind(keys),
        )

    def note_edits(self, tx: Transaction, keys: Collection[Key]) -> None:
        """Bring the entries of locked rows up to date with them."""
        identity = self.identity
        values = f"seen = {self.of_row(identity.seen)}"
        is_bare = f"_entry.replaced = {BARE}"  # and stays so: its content is not to be read
        bare = Identity(self.target.table, None, self.target.mark.stage, bare=True)
        digest = f"CASE WHEN {is_bare} THEN {bare.digest} ELSE {identity.digest} END"
        values += f", digest = {self.of_row(digest)}"
        if identity.untimed:
            witness = f"({identity.stored_witness} ORDER BY {self.key_columns[0]} DESC LIMIT 1)"
            values += f", holder = CASE WHEN token IS NULL THEN {witness} ELSE holder END"
        values += f", replaced = CASE WHEN {is_bare} THEN {BARE} ELSE {identity.layout} END"
        self.update(tx, keys, values, "1 = 1", {})


def _can_be_large(column: UserColumn) -> bool:
    fixed = (Integer, Numeric, Float, Boolean, Enum, Uuid, Time)
    if isinstance(column.type, fixed) or is_time(column):
        return False
    return (getattr(column.type, "length", None) or 1000) >= 1000
