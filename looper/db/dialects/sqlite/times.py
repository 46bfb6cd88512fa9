"""On SQLite any column may hold ISO text in any spelling, or a number."""

import re
from datetime import UTC, datetime, tzinfo

from sqlalchemy import Date, DateTime, Float, Integer

from looper.db import instants
from looper.db.times import EpochTimes, Sampler
from looper.db.types import Params, UserColumn, UserType, Value

_DATE, _DATE_TIME = "2000-01-01", "2000-01-01 00:00:00.000000"
_EPOCH = datetime(1970, 1, 1)
_JULIAN_1970 = 2440587.5
# SQL passes a zone to `in_numbered_zone` by its place here. In None, naive text is unreadable.
_zones: list[tzinfo | None] = [UTC, None]


def in_numbered_zone(value: Value, zone: int) -> float | None:
    """`instants.seconds_of`, for SQLite to call."""
    if not zone:
        try:  # the usual case, which every claimed row passes through
            if value[4] == "-":
                return (datetime.fromisoformat(value) - _EPOCH).total_seconds()
        except (TypeError, ValueError, IndexError):
            pass
    return instants.seconds_of(value, _zones[zone])


def _seconds(sql: str, zone: tzinfo | None) -> str:
    if zone not in _zones:
        _zones.append(zone)
    return f"looper_time({sql}, {_zones.index(zone)})"


class SQLiteTimes(EpochTimes):
    naive = True
    zero = "IN (0, '0', '0000-00-00', '0000-00-00 00\\:00\\:00')"
    blank = "v IN ('', 'NULL', 'null', 'None')"

    def __init__(self, sql: str, column: UserColumn, zone: tzinfo | None) -> None:
        super().__init__(sql, column, zone)
        self._number_seconds = self.seconds
        self._known_zone = zone
        self.position = f"+{sql}"
        self.seconds = _seconds(sql, zone)
        # The separator and the offset decide how a spelling sorts.
        self.spelling = (
            f"CASE WHEN typeof({sql}) <> 'text' THEN {self.spelling} "
            f"WHEN {sql} GLOB '[12]???-??-??*' "
            f"THEN substr({sql}, 11, 1) || ltrim(substr({sql}, 17), '0123456789:.') END"
        )

    def differs_from(self, seen: str) -> str:
        # An ORM that saves the row may spell the same time in its own way.
        other = f"coalesce({_seconds(seen, self._known_zone)} <> {self.seconds}, 1)"
        return f"({super().differs_from(seen)} AND {other})"

    @property
    def quick_cases(self) -> str:
        # The exact test calls Python. SQLite's own reading takes a naive time for UTC.
        margin = 1e-5 if self.zone is UTC else 1
        today = f"(:reading / 86400.0 + {_JULIAN_1970})"
        return (
            # Numbers sort before any text.
            f"WHEN {self.sql} < '' THEN coalesce({self._number_seconds} <= :reading, 1) "
            f"WHEN julianday({self.sql}) < {today} - {margin} THEN 1 "
            f"WHEN julianday({self.sql}) > {today} + {margin} THEN 0"
        )

    @property
    def is_whole_seconds(self) -> str:
        # The usual spelling of a fraction needs no call to Python.
        fraction = f"CAST(substr({self.sql}, 20, 7) AS REAL) BETWEEN 1e-6 AND 0.999999"
        otherwise = super().is_whole_seconds
        return f"CASE WHEN {fraction} THEN 0 WHEN {self.sql} IS NULL THEN 1 ELSE {otherwise} END"

    def needs_zone(self, sample: Sampler) -> bool:
        readable = f"{_seconds('v', UTC)} IS NOT NULL"
        if sample(f"{readable} AND {_seconds('v', None)} IS NULL") is not None:
            return True
        return sample(readable) is None and not isinstance(self.column.type, Integer | Float)

    def spelt_like(self, example: Value) -> tuple[str, Params]:
        if not isinstance(example, str):
            return super().spelt_like(example)
        return f"{self.sql} GLOB :pattern", {"pattern": instants.pattern(example)}

    def mark_example(self, own: Value, declared: UserType, scheduled: Value) -> Value:
        """The column's own values decide; failing those its type; failing that, the schedule."""
        if instants.seconds_of(own, UTC):
            return own
        if isinstance(declared, Date) or getattr(declared, "date_only", False):
            return _DATE
        if isinstance(declared, Integer | Float):
            return super().mark_example(None, declared, scheduled)
        has_time = scheduled is not None and not re.fullmatch(r"\d+-\d+-\d+", str(scheduled))
        return scheduled if has_time and not isinstance(declared, DateTime) else _DATE_TIME

    def window(self, now: float, example: Value) -> Params:
        if not isinstance(example, str):
            return super().window(now, example)
        zone, separator = instants.parse(example).tzinfo or self.zone, example[10:11] or " "
        return {
            "reading": now,
            "low": instants.minute(instants.wall(now, zone), separator),
            "high": instants.minute(instants.passed(now, zone)[0], separator) + "~",
        }

    def mark(self, now: float, example: Value) -> Value:
        return instants.spell(now, example, self.zone)
