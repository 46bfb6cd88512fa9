"""Read the first due rows of many groups at once."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Sequence

from looper.db.dialects.base.flow import GroupPage, GroupScan
from looper.db.dialects.base.ops import Candidate
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Params
from looper.ledger.groups.rota import Group
from looper.ledger.recover import SUSPECT
from looper.ledger.schema import DISCARDED
from looper.ledger.sql import Sql
from looper.ledger.standing import keeps_its_place


class Standing(enum.IntEnum):
    """Of a row whose group is in order."""

    FREE = 0
    ALONE = 1  # a suspect
    BLOCKS = 2  # it is held, or is waiting
    DISCARDED = 3  # it has no place in line


class Heads:
    """One table's queries. In order, a run ends at a row that blocks. Else, such rows are passed.

    Args:
        mixed: The times are spelt in ways that no index has in order.
        by_index: Look up each group by itself. Without that, all of their rows are read.
    """

    def __init__(self, sql: Sql, *, mixed: bool, by_index: bool) -> None:
        self._sql, self._by_index = sql, by_index
        self._in_order = sql.target.table.spec.in_order
        # Each term as the index has it, as a result can carry it, and its direction.
        self._terms: list[tuple[str | None, str, str]] = []
        in_line = keeps_its_place(sql) if by_index else sql.in_line
        # An index has the rows with NULL apart, at one end or the other, so each is a query.
        self._choices: list[list[str]] = (
            [[in_line]] if self._in_order else [[sql.where], [sql.free]]
        )
        self._add_ranks()
        self._add_time(mixed)
        self._terms += [(key, key, "ASC") for key in sql.key_columns]
        self._plain_values = (
            f"{sql.ops.select_keys}, {sql.position} AS looper_at, {sql.size} AS looper_size, "
            f"{sql.group} AS looper_group"
        )
        self._values = self._select_list()

    def read(
        self, tx: Transaction, groups: Sequence[Group], count: int, window: Params
    ) -> dict[str, list[Candidate]]:
        """Up to `count` rows for each group's id."""
        alike: dict[tuple[bool, ...], list[Group]] = defaultdict(list)
        for group in groups:
            alike[tuple(value is None for value in group.values)].append(group)
        found: dict[str, list[DriverRow]] = defaultdict(list)
        for some in alike.values():
            query, params = self._by_groups(some) if self._by_index else self._by_sorting(some)
            for row in self._sql.keys.fold(tx.rows(query, window | params | {"limit": count})):
                _key, _position, _size, group_id, _standing = row
                found[group_id].append(row)
        return {group: self._run(rows[:count]) for group, rows in found.items()}

    def claim(
        self, tx: Transaction, groups: Sequence[Group], count: int, params: Params
    ) -> GroupPage | None:
        """Claim up to `count` rows of each group in one statement, if the database can."""
        sql, claim, values = self._sql, self._sql.flow_ops.claim_groups, self._plain_values
        if self._in_order:
            claim = sql.flow_ops.claim_runs
            values = f"{sql.ops.select_keys}, {sql.group} AS looper_group, {self._standing()}"
        scans = self._scans(values)
        if len(scans) > 1 or not self._by_index or any(None in group.values for group in groups):
            return None
        return claim(tx, scans[0], [group.values for group in groups], params | {"limit": count})

    def _run(self, rows: list[DriverRow]) -> list[Candidate]:
        standings = [standing for _key, _position, _size, _group, standing in rows]
        end = next((n for n, standing in enumerate(standings) if standing), len(rows))
        if not end and standings[0] == Standing.ALONE:
            end = 1
        return [Candidate(key, position, size) for key, position, size, _, _ in rows[:end]]

    def _scans(self, values: str) -> list[GroupScan]:
        grouping, group = self._sql.target.table.grouping, self._sql.group
        order = ", ".join(f"{term} {direction}" for term, _, direction in self._terms if term)
        return [
            GroupScan(values, " AND ".join(each), order, grouping.names, grouping.columns, group)
            for each in itertools.product(*self._choices)
        ]

    def _by_groups(self, groups: Sequence[Group]) -> tuple[str, Params]:
        values = [group.values for group in groups]
        found = [self._sql.flow_ops.scan_groups(scan, values) for scan in self._scans(self._values)]
        queries = " UNION ALL ".join(query for query, _ in found)
        return self._in_line(f"({queries}) firsts"), found[0][1]

    def _by_sorting(self, groups: Sequence[Group]) -> tuple[str, Params]:
        sql = self._sql
        place = f"row_number() OVER (PARTITION BY looper_group ORDER BY {self._by_terms()})"
        conditions = [f"({' OR '.join(choice)})" for choice in self._choices]
        due = (
            f"SELECT {self._values} FROM {sql.table} WHERE {sql.pending} "
            f"AND {sql.group_ids.among([sql.group])} AND {' AND '.join(conditions)}"
        )
        rows = (
            f"(SELECT due.*, {place} AS looper_place FROM ({due}) due "
            f"WHERE looper_standing <> {Standing.DISCARDED}) firsts WHERE looper_place <= :limit"
        )
        return self._in_line(rows), sql.group_ids.bind([group.id for group in groups])

    def _in_line(self, rows: str) -> str:
        keys = self._sql.keys
        return (
            f"SELECT {keys.select(keys.names)}, looper_at, looper_size, looper_group, "
            f"looper_standing FROM {rows} ORDER BY {self._by_terms()}"
        )

    def _by_terms(self) -> str:
        return ", ".join(f"term_{n} {direction}" for n, (*_, direction) in enumerate(self._terms))

    def _add_ranks(self) -> None:
        for rank in self._sql.target.table.ranks:
            if rank.column.nullable:
                self._choices.append([f"{rank.sql} IS NOT NULL", f"{rank.sql} IS NULL"])
                self._terms.append((None, f"CASE WHEN {rank.sql} IS NULL THEN 1 ELSE 0 END", "ASC"))
            self._terms.append((rank.sql, rank.level, rank.direction()))

    def _add_time(self, mixed: bool) -> None:
        sql, schedule = self._sql, self._sql.target.schedule
        if schedule is None:
            return
        if mixed:
            # A time that can't be read is a candidate too, so that it gets reported.
            self._choices.append([f"coalesce({sql.due}, 1 = 1)"])
            seconds = f"coalesce({schedule.seconds}, 0)"
            self._terms.append((seconds, seconds, "ASC"))
            return
        self._choices.append([sql.reached])
        if sql.target.table.spec.null_is_due:
            self._choices[-1].append(f"{schedule.sql} IS NULL")
            self._terms.append((None, f"CASE WHEN {schedule.sql} IS NULL THEN 0 ELSE 1 END", "ASC"))
        self._terms.append((schedule.sql, schedule.sql, "ASC"))

    def _select_list(self) -> str:
        terms = [f"{term} AS term_{n}" for n, (_, term, _) in enumerate(self._terms)]
        return ", ".join([self._plain_values, self._standing(), *terms])

    def _standing(self) -> str:
        sql = self._sql
        of_entry = (
            f"CASE WHEN _entry.token IS NOT NULL THEN {Standing.BLOCKS} "
            f"WHEN {sql.afresh} THEN {Standing.FREE} "
            f"WHEN _entry.held_until >= {DISCARDED} THEN {Standing.DISCARDED} "
            f"WHEN _entry.held_until > {sql.clock} THEN {Standing.BLOCKS} "
            f"WHEN _entry.deaths >= {SUSPECT} THEN {Standing.ALONE} ELSE {Standing.FREE} END"
        )
        standing = f"coalesce({sql.of_entry(of_entry)}, {Standing.FREE})" if self._in_order else "0"
        if self._in_order and sql.in_line != sql.where:
            standing = f"CASE WHEN {sql.where} THEN {standing} ELSE {Standing.BLOCKS} END"
        return f"{standing} AS looper_standing"
