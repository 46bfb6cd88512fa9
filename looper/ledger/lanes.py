"""Cut the pending rows into lanes, each of which an index can give without waste.

Without `order_by` there is one lane. With it, a walk down the index would pass every row of a high
level that is not yet due. So a crowded level is a lane of its own, in which a scan stops at the
present, and the thin levels between two such make one lane, a *span*, which is small enough to
sort. Lanes are found as they are reached, by looking a fixed number of rows ahead.
"""

import enum
import functools
import math
from collections import deque
from typing import NamedTuple

from looper.db.dialects.base.ops import Candidate, Scan
from looper.db.transaction import Transaction
from looper.db.types import Params, Value
from looper.ledger.sql import Sql
from looper.table.groups import EVERY_GROUP, Pin
from looper.table.order import order_terms

_LEAST_SPAN = 100
_MOST_REMEMBERED = 32


class Shape(enum.IntEnum):
    UNCUT = enum.auto()  # yet to be looked at
    SPAN = enum.auto()
    TIMED = enum.auto()  # rows of one level, in the order of their times
    UNTIMED = enum.auto()  # rows of one level that have no time, in the order of their keys
    SORTED = enum.auto()  # every row, where no index has them in order


_SORTING = (Shape.SPAN, Shape.SORTED)


class Lane(NamedTuple):
    """Rows with these `levels` in the first ranks, and in the next one a level between the bounds.

    A level of None is NULL. A bound of None is no bound.
    """

    shape: Shape
    levels: tuple[Value, ...] = ()
    after: Value = None
    before: Value = None
    most: float = math.inf  # how many rows it had at most, when it was cut
    inclusive: bool = False  # the level `after` is part of it
    group: Pin = EVERY_GROUP

    @property
    def sorts(self) -> bool:
        return self.shape in _SORTING

    def overflows(self, rows: int) -> bool:
        """Whether it may have more rows than this, and no position to go on from."""
        return self.sorts and self.most > rows

    @property
    def params(self) -> Params:
        levels = {f"level_{n}": level for n, level in enumerate(self.levels)}
        return levels | dict(self.group.params) | {"after": self.after, "before": self.before}


class Lanes:
    """Owns the lanes that are yet to be gone through.

    Attributes:
        visited: The last few of those that have been reached since the start.
        probes: How many statements it has run.
    """

    def __init__(self, first: Lane) -> None:
        self._ahead = deque([first])
        self.visited: deque[Lane] = deque(maxlen=_MOST_REMEMBERED)
        self.probes = 0
        self._reach = _LEAST_SPAN

    @property
    def first(self) -> Lane:
        return self._ahead[0]

    def reach(self, tx: Transaction, sql: Sql, rows: int) -> Lane:
        """The lane to take the next `rows` from."""
        while self.first.shape is Shape.UNCUT:
            parts = self._cut(tx, sql, self.first, rows)
            self._ahead.popleft()
            self._ahead.extendleft(reversed(parts))
        if not self.visited or self.visited[-1] is not self.first:
            self.visited.append(self.first)
        return self.first

    def move_on(self) -> bool:
        """Leave a lane that has run dry. False if it is the last, which stays."""
        if len(self._ahead) == 1:
            return False
        self._ahead.popleft()
        return True

    def found_rows(self) -> None:
        self._reach = _LEAST_SPAN

    def _cut(self, tx: Transaction, sql: Sql, lane: Lane, rows: int) -> list[Lane]:
        table, levels = sql.target.table, lane.levels
        part = functools.partial(Lane, group=lane.group)
        if len(levels) == len(table.ranks):
            untimed = [part(Shape.UNTIMED, levels)]
            if table.scheduled is None:
                return untimed
            return [*(untimed if table.spec.null_is_due else []), part(Shape.TIMED, levels)]
        rank = table.ranks[len(levels)]
        order = f"{rank.sql} {rank.direction()}"
        scan = Scan(condition_of(sql, lane), order, nulls=_nulls(sql, lane))
        ahead = max(rows, self._reach)
        nth = functools.partial(sql.ops.nth, scan, rank.level, rank.direction())
        query = f"SELECT {nth('1', '0')}, {nth(':limit', ':offset')}"
        ((first, last),) = tx.rows(query, lane.params | {"limit": ahead + 1, "offset": ahead})
        self.probes += 1
        self._reach *= 2  # so that a million levels with nothing due take few steps
        span = lane._replace(shape=Shape.SPAN, before=last, most=ahead)
        if last is None or (last == lane.after and not lane.inclusive):
            nulls = [part(Shape.UNCUT, (*levels, None))] if rank.column.nullable else []
            return [span._replace(before=None), *nulls]
        if first == last:
            return [part(Shape.UNCUT, (*levels, last)), lane._replace(after=last, inclusive=False)]
        return [span, lane._replace(after=last, inclusive=True)]


def condition_of(sql: Sql, lane: Lane) -> str:
    """The condition that a row is in the lane."""
    ranks, schedule = sql.target.table.ranks, sql.target.schedule
    parts = [
        f"{rank.sql} IS NULL" if level is None else rank.compared("=", f":level_{n}")
        for n, (rank, level) in enumerate(zip(ranks, lane.levels, strict=False))
    ]
    if lane.shape in (Shape.UNCUT, Shape.SPAN):
        rank = ranks[len(lane.levels)]
        parts.append(f"{rank.sql} IS NOT NULL")
        later = ">=" if lane.inclusive else ">"
        parts += [] if lane.after is None else [rank.compared(later, ":after")]
        parts += [] if lane.before is None else [rank.compared("<", ":before")]
    if lane.shape is Shape.UNTIMED and schedule:
        parts.append(f"{schedule.sql} IS NULL")
    return " AND ".join([lane.group.condition, *parts])


def scan_of(sql: Sql, lane: Lane, name: str) -> Scan:
    """The search for a lane's free rows, by the name that `Position` gives it."""
    condition, order = _sorted(sql, lane) if lane.sorts else _in_order(sql, lane, name)
    return Scan(
        f"{sql.where} AND {condition_of(sql, lane)} AND {condition} AND {sql.free}",
        order,
        sorts=lane.sorts,
        nulls=_nulls(sql, lane),
    )


def last_passed_over(tx: Transaction, sql: Sql, lane: Lane, params: Params) -> list[Candidate]:
    """The last of a level's due rows that has an entry or is outside `where`, if there is one."""
    schedule = sql.target.schedule if lane.shape is Shape.TIMED else None
    order = [schedule.sql, *sql.key_columns] if schedule else sql.key_columns
    due = sql.reached if schedule else "1 = 1"
    passed_over = f"{sql.of_entry('1')} = 1 OR NOT coalesce({sql.where}, 1 = 0)"
    scan = Scan(
        f"{condition_of(sql, lane)} AND {due} AND ({passed_over})",
        ", ".join(f"{column} DESC" for column in order),
        nulls=_nulls(sql, lane, backwards=True),
    )
    rows = tx.rows(
        f"SELECT {sql.ops.select_keys}, {sql.position}, 0 FROM {sql.table} "
        f"WHERE {sql.pending} AND {scan.condition} ORDER BY {sql.ops.order_by(scan)} LIMIT 1",
        params | lane.params,
    )
    return [Candidate(*row) for row in sql.keys.fold(rows)]


def _in_order(sql: Sql, lane: Lane, name: str) -> tuple[str, str]:
    schedule, keys = sql.target.schedule, ", ".join(sql.key_columns)
    after_key = f"({keys}) > ({', '.join(f':{name}' for name in sql.keys.names)})"
    if schedule is None or lane.shape is Shape.UNTIMED:
        return ("1 = 1" if name == "top" else after_key), keys
    time, at = schedule.sql, schedule.stored(":at")
    if name == "ties":
        return f"{time} = {at} AND {after_key}", keys
    start = {
        "top": "1 = 1",
        "later": f"{time} > {at}",
        "onward": f"{time} >= {at} AND ({time} > {at} OR {after_key})",
    }
    return f"{start[name]} AND {sql.reached}", f"{time}, {keys}"


def _sorted(sql: Sql, lane: Lane) -> tuple[str, str]:
    ranks, schedule = sql.target.table.ranks[len(lane.levels) :], sql.target.schedule
    if lane.shape is Shape.SORTED:
        time = [f"coalesce({schedule.seconds}, 0)"] if schedule else []
        order = [*order_terms(ranks), *time, *sql.key_columns]
        # A time that can't be read is a candidate too, so that it gets reported.
        return f"coalesce({sql.due}, 1 = 1)", ", ".join(order)
    due, order = "1 = 1", [f"{ranks[0].sql} {ranks[0].direction()}", *order_terms(ranks[1:])]
    if schedule and sql.target.table.spec.null_is_due:
        due = f"({schedule.sql} IS NULL OR {sql.reached})"
        order += [f"CASE WHEN {schedule.sql} IS NULL THEN 0 ELSE 1 END", schedule.sql]
    elif schedule:
        due = sql.reached
        order.append(schedule.sql)
    return due, ", ".join([*order, *sql.key_columns])


def _nulls(sql: Sql, lane: Lane, *, backwards: bool = False) -> tuple[str, ...]:
    ranks, schedule = sql.target.table.ranks, sql.target.schedule
    terms = [
        f"{rank.sql} {rank.direction(backwards=backwards)}"
        for rank, level in zip(ranks, lane.levels, strict=False)
        if level is None
    ]
    if lane.shape is Shape.UNTIMED and schedule:
        terms.append(f"{schedule.sql} {'DESC' if backwards else 'ASC'}")
    return (*(f"{name} {'DESC' if backwards else 'ASC'}" for name in lane.group.nulls), *terms)
