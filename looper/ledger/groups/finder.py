"""Find the groups that have due rows. No one way is quick on every table, so there are two.

A *glance* reads the oldest due rows and the newest. If that was all of them, it is enough, however
many groups are scheduled ahead. If not, a *walk* goes through the index of groups, a few hundred
rows at a step, and skips the rest of the group that each step ends in, however large that is.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from looper.db.dialects.base.ops import Scan
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Params, Value
from looper.ledger.groups.rota import Group
from looper.ledger.ledger import Ledger
from looper.ledger.sql import Sql
from looper.ledger.throttle import Throttle
from looper.table.groups import Values

_ROWS = 300
_LONGEST_REST = 120  # between walks, which take seconds over a million groups


class _Stretch(NamedTuple):
    """The groups that begin with `values`, and whose next column is past `after`, or not NULL."""

    pending: str
    values: Values = ()
    after: Value = None


class Finder:
    """Owns the walk's position, and the pace of both ways."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        longest = ledger.spec.lease / 2
        self.glances = Throttle(cheap=0.003, longest=longest, samples=3, rest=10)
        self.walks = Throttle(cheap=0.003, longest=_LONGEST_REST, samples=2)
        self._ahead: deque[_Stretch] = deque()
        self._saw_all = False
        self._began = self._wasted = 0.0

    @property
    def walking(self) -> bool:
        return bool(self._ahead)

    def begin(
        self, tx: Transaction, sql: Sql, window: Params, *, eager: bool, exact: bool, mixed: bool
    ) -> list[Group]:
        """Glance, and start a walk, if it is time to. `eager` and `exact` make it time."""
        began, found = time.monotonic(), list[Group]()
        if eager or exact or self.glances.next_run() <= began:
            found, self._saw_all, statements = self._glance(tx, sql, window, mixed)
            self.glances.ran(began, time.monotonic(), statements * self._ledger.clock.round_trip)
            if self._saw_all:
                self._ahead.clear()
                self.walks.ran(began, began)
        is_time = not self._ahead and self.walks.next_run() <= began
        if not self._saw_all and (exact or is_time):
            self._ahead = deque(s for p in sql.ops.pending_ranges() for s in _starts(sql, p, ()))
            self._began, self._wasted = began, 0
        return found

    def step(self, tx: Transaction, sql: Sql, window: Params) -> list[Group]:
        """Go on with the walk. Call `note_step` next."""
        stretch, width = self._ahead[0], len(sql.target.table.grouping.names)
        pin = sql.target.table.grouping.pin(stretch.values)
        params = window | dict(pin.params) | {"after": stretch.after, "limit": _ROWS}
        rows = tx.rows(_step_query(sql, stretch), params)
        self._ahead.popleft()
        found = _groups_with_free_rows(rows[:-1])
        if _reached_the_end(rows):
            return found + _groups_with_free_rows(rows[-1:])
        last_id, _, _, *last = rows[-1]
        known = tuple(last[: len(stretch.values) + 1])
        if len(stretch.values) < width:
            self._ahead.appendleft(stretch._replace(after=known[-1]))
        if len(known) < width:
            self._ahead.extendleft(_starts(sql, stretch.pending, known))
        return [*found, Group(last_id, tuple(last))]  # only some of its rows have been seen

    def note_step(self, wasted: float) -> None:
        """Count the seconds that found nothing new against the next walk."""
        self._wasted += max(wasted, 0)
        if not self._ahead:
            now = time.monotonic()
            self.walks.ran(self._began, now, now - self._began - self._wasted)

    def _glance(
        self, tx: Transaction, sql: Sql, window: Params, mixed: bool
    ) -> tuple[list[Group], bool, int]:
        """Also returns whether it saw every due row, and how many statements it took."""
        indexes = sql.target.time_indexes
        if indexes is None:
            return [Group("", ())], True, 0
        if mixed or not indexes.ordered:
            return [], False, 0
        found, saw_all, statements = [], True, 0
        for queries in _glance_queries(sql):
            for query in queries:
                rows = tx.rows(query, window | {"limit": _ROWS})
                found += _groups_with_free_rows(rows)
                statements += 1
                if _reached_the_end(rows):
                    break
                saw_all = False
        return found, saw_all, statements


def _reached_the_end(rows: Sequence[DriverRow]) -> bool:
    return bool(sum(count for _, _, count, *_ in rows) < _ROWS)


def _groups_with_free_rows(rows: Sequence[DriverRow]) -> list[Group]:
    return [Group(group, tuple(values)) for group, free, _, *values in rows if free]


def _starts(sql: Sql, pending: str, values: Values) -> list[_Stretch]:
    """The stretches that have all the groups which begin with `values`."""
    columns = sql.target.table.grouping.columns
    nullable = len(values) < len(columns) and columns[len(values)].nullable
    nulls = _starts(sql, pending, (*values, None)) if nullable else []
    return [_Stretch(pending, values), *nulls]


def _glance_queries(sql: Sql) -> list[list[str]]:
    """For each run of due rows that the index has in order, a query from each end."""
    schedule = sql.target.schedule
    runs: list[tuple[str, list[str], list[str]]] = []
    for pending in sql.ops.pending_ranges():
        if schedule:
            runs.append((f"{pending} AND {sql.reached}", [], [schedule.sql]))
        if schedule and sql.target.table.spec.null_is_due:
            runs.append((f"{pending} AND {schedule.sql} IS NULL", [schedule.sql], sql.key_columns))
        if not schedule:
            runs.append((pending, [], sql.key_columns))

    def query(condition: str, nulls: list[str], order: list[str], direction: str) -> str:
        terms = ", ".join(f"{term} {direction}" for term in order)
        scan = Scan(condition, terms, nulls=[f"{term} {direction}" for term in nulls])
        rows = f"{condition} ORDER BY {sql.ops.order_by(scan)} LIMIT :limit"
        place = f"row_number() OVER (ORDER BY {', '.join(['looper_at', *sql.keys.names])})"
        placed = f"(SELECT seen.*, {place} AS looper_place FROM {_rows(sql, rows)}) placed"
        return f"{_by_group(sql, placed, 'count(*)')} ORDER BY min(looper_place)"

    return [[query(*run, "ASC"), query(*run, "DESC")] for run in runs]


def _step_query(sql: Sql, stretch: _Stretch) -> str:
    grouping = sql.target.table.grouping
    pin, rest = grouping.pin(stretch.values), grouping.names[len(stretch.values) :]
    condition = f"{stretch.pending} AND {pin.condition}"
    if rest:
        condition += f" AND {rest[0]} {'IS NOT NULL' if stretch.after is None else '> :after'}"
    order = ", ".join(grouping.values_of(_aliases(sql)))
    if not sql.target.indexes.ordered:  # every step would read every row, so take few steps
        return f"{_by_group(sql, _rows(sql, condition), '1')} ORDER BY {order} LIMIT :limit"
    if rest:
        scan = Scan(condition, ", ".join(rest), nulls=pin.nulls)
        condition += f" ORDER BY {sql.ops.order_by(scan)}"
    rows = _rows(sql, f"{condition} LIMIT :limit")
    return f"{_by_group(sql, rows, 'count(*)')} ORDER BY {order}"


def _rows(sql: Sql, condition: str) -> str:
    names = sql.target.table.grouping.names
    columns = [f"{name} AS {alias}" for name, alias in zip(names, _aliases(sql), strict=True)]
    free = f"CASE WHEN coalesce({sql.due}, 1 = 1) AND {sql.where} AND {sql.free} THEN 1 ELSE 0 END"
    return (
        f"(SELECT {sql.ops.select_keys}, {', '.join(columns)}, {free} AS looper_free, "
        f"{sql.position} AS looper_at FROM {sql.table} {sql.target.index_hint} "
        f"WHERE {condition}) seen"
    )


def _by_group(sql: Sql, rows: str, count: str) -> str:
    """For each group among some rows: its id, whether one is free, a count, and its values."""
    grouping, aliases = sql.target.table.grouping, _aliases(sql)
    return (
        f"SELECT {grouping.id_of(aliases)}, max(looper_free), {count}, "
        f"{', '.join(grouping.values_of(aliases))} FROM {rows} GROUP BY {', '.join(aliases)}"
    )


def _aliases(sql: Sql) -> list[str]:
    return [f"group_{n}" for n in range(len(sql.target.table.grouping.names))]
