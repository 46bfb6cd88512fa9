"""How SQL compares and writes each form of time column."""

import abc
import math
from datetime import UTC, tzinfo
from decimal import Decimal
from typing import Any

from sqlalchemy import Column, Date, DateTime, Float, Integer, Numeric

from looper.errors import ConfigError
from looper.outbox import instants
from looper.outbox.dialects.base import Dialect
from looper.outbox.dialects.postgresql import PostgreSQL
from looper.outbox.dialects.sqlite import SQLite
from looper.outbox.instants import MILLISECONDS, SECONDS, SMALL


class Times(abc.ABC):
    """One column of times.

    Attributes:
        position: SQL for the stored value, in a form that every driver can carry.
        seconds: SQL for it in seconds, to compare with `:reading`. NULL if it is unreadable.
        spelling: SQL that is equal for values which sort in the order of their instants, and
            NULL for those that never do. None if the column's type sees to that.
    """

    position: str
    seconds: str
    spelling: str | None = None

    def __init__(self, sql: str, column: Column[Any], zone: tzinfo) -> None:
        self.sql, self.column, self.zone = sql, column, zone

    def stored(self, parameter: str) -> str:
        """SQL that turns a position back into a value of the column."""
        return parameter

    @property
    def passed(self) -> str:
        """SQL for whether the time has come, exactly. NULL if it is unreadable."""
        return f"{self.seconds} <= :reading"

    @property
    def mark_sql(self) -> str:
        return self.stored(":mark")

    @abc.abstractmethod
    def window(self, now: float, like: Any) -> dict[str, Any]:
        """Parameters for `passed`, with positions `low` and `high` around now for an index.

        They hold for values spelt as `like` is.
        """

    @abc.abstractmethod
    def mark(self, now: float, like: Any) -> Any:
        """The `:mark` parameter, spelt as `like` is if the column allows several spellings."""


class Typed(Times):
    """A date or timestamp type of PostgreSQL's or MySQL's."""

    def window(self, now: float, like: Any) -> dict[str, Any]:
        reading, skipped_from, skipped_to = instants.passed(now, self.zone)
        return {
            "reading": reading,
            "low": min(reading, skipped_from or reading),
            "high": reading,
            "skipped_from": skipped_from,
            "skipped_to": skipped_to,
        }

    @property
    def passed(self) -> str:
        if self.zone is UTC:
            return super().passed
        skipped = f"{self.seconds} > :skipped_from AND {self.seconds} < :skipped_to"
        return f"({super().passed} AND NOT ({skipped}))"

    @property
    @abc.abstractmethod
    def _digits(self) -> int: ...

    def mark(self, now: float, like: Any) -> Any:
        # The servers round to the column's precision, which can put the mark in the future.
        steps = 10**self._digits if isinstance(self.column.type, DateTime) else 1 / 86400
        return math.floor(instants.wall(now, self.zone) * steps) / steps


class PostgreSQLTimes(Typed):
    def __init__(self, sql: str, column: Column[Any], zone: tzinfo) -> None:
        self._aware = getattr(column.type, "timezone", False)
        super().__init__(sql, column, UTC if self._aware else zone)
        self.position = self.seconds = f"date_part('epoch', {sql})"

    def stored(self, parameter: str) -> str:
        moment = f"to_timestamp(CAST({parameter} AS float8))"
        return moment if self._aware else f"({moment} AT TIME ZONE 'UTC')"

    @property
    def _digits(self) -> int:
        precision = getattr(self.column.type, "precision", None)
        return 6 if precision is None else int(precision)


class MySQLTimes(Typed):
    _EPOCH = "TIMESTAMP'1970-01-01 00:00:00'"

    def __init__(self, sql: str, column: Column[Any], zone: tzinfo) -> None:
        super().__init__(sql, column, zone)
        seconds = f"(TIMESTAMPDIFF(MICROSECOND, {self._EPOCH}, {sql}) / 1e6)"
        # Arithmetic on a zero date is an error inside a write.
        self.position = self.seconds = f"IF(DAY({sql}) * MONTH({sql}) > 0, {seconds}, NULL)"

    def stored(self, parameter: str) -> str:
        return f"({self._EPOCH} + INTERVAL ROUND({parameter} * 1e6) MICROSECOND)"

    @property
    def _digits(self) -> int:
        return getattr(self.column.type, "fsp", None) or 0


class MySQLTimestamps(MySQLTimes):
    """TIMESTAMP holds an instant, but is compared and written in the connection's zone."""

    def __init__(self, sql: str, column: Column[Any], zone: tzinfo) -> None:
        super().__init__(sql, column, UTC)
        self.position = self.seconds = f"(NULLIF(UNIX_TIMESTAMP({sql}), 0) * 1e0)"

    def stored(self, parameter: str) -> str:
        return f"FROM_UNIXTIME(CAST({parameter} AS DECIMAL(20, 6)))"

    @property
    def mark_sql(self) -> str:
        return f"NOW({self._digits})"

    def window(self, now: float, like: Any) -> dict[str, Any]:
        # Wide enough for the hour that the connection's zone may be repeating.
        return super().window(now, like) | {"low": now - 3600, "high": now + 3600}


class Epochs(Times):
    """Seconds or milliseconds since 1970, in a number column."""

    def __init__(self, sql: str, column: Column[Any], zone: tzinfo) -> None:
        super().__init__(sql, column, zone)
        self.position = sql
        self.seconds = self._by_unit(sql, f"{sql} / 1e3")
        self.spelling = self._by_unit("'s'", "'ms'")

    def _by_unit(self, seconds: str, milliseconds: str) -> str:
        def within(bounds: tuple[int, int]) -> str:
            return f"{self.sql} >= {bounds[0]} AND {self.sql} < {bounds[1]}"

        return (
            f"CASE WHEN {self.sql} < {SMALL} OR {within(SECONDS)} THEN {seconds} "
            f"WHEN {within(MILLISECONDS)} THEN {milliseconds} END"
        )

    def window(self, now: float, like: Any) -> dict[str, Any]:
        # Whole numbers, since an index on integers is not used to compare with a float.
        low = int(now * 1000 if instants.is_milliseconds(_plain(like)) else now)
        return {"reading": now, "low": low, "high": low + 1}

    def mark(self, now: float, like: Any) -> Any:
        kind = type(self.column.type).__name__
        wide = kind == "BIGINT" or not isinstance(self.column.type, Integer)
        number = now * 1000 if wide and instants.is_milliseconds(_plain(like)) else now
        return int(number) if isinstance(self.column.type, Integer) else number


class SQLiteTimes(Epochs):
    """Any column may hold ISO text in any spelling, or a number."""

    def __init__(self, sql: str, column: Column[Any], zone: tzinfo) -> None:
        super().__init__(sql, column, zone)
        self.seconds = f"looper_time({sql}, {instants.zone_number(zone)})"
        # The separator and the offset decide how a spelling sorts.
        self.spelling = (
            f"CASE WHEN typeof({sql}) <> 'text' THEN {self.spelling} "
            f"WHEN {sql} GLOB '[12]???-??-??*' "
            f"THEN substr({sql}, 11, 1) || ltrim(substr({sql}, 17), '0123456789:.') END"
        )

    def window(self, now: float, like: Any) -> dict[str, Any]:
        if not isinstance(like, str):
            return super().window(now, like)
        zone, separator = instants.parse(like).tzinfo or self.zone, like[10:11] or " "
        return {
            "reading": now,
            "low": instants.minute(instants.wall(now, zone), separator),
            "high": instants.minute(instants.passed(now, zone)[0], separator) + "~",
        }

    def mark(self, now: float, like: Any) -> Any:
        return instants.spell(now, like, self.zone)


def times_for(dialect: Dialect, sql: str, column: Column[Any], zone: tzinfo) -> Times:
    form: type[Times]
    if isinstance(dialect, SQLite):
        form = SQLiteTimes
    elif isinstance(column.type, Integer | Numeric | Float):
        form = Epochs
    elif not isinstance(column.type, Date | DateTime):
        raise ConfigError(
            f"column {column.name!r} is {type(column.type).__name__}, not a date, a time or a "
            "number; for a flag or a status, pass Outbox(delivered=Flag(...))"
        )
    elif isinstance(dialect, PostgreSQL):
        form = PostgreSQLTimes
    else:
        form = MySQLTimestamps if type(column.type).__name__ == "TIMESTAMP" else MySQLTimes
    return form(sql, column, zone)


def _plain(number: Any) -> Any:
    return float(number) if isinstance(number, Decimal) else number
