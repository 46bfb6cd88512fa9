"""How SQL compares and writes a column of times. Each dialect adds the forms of its own."""

import abc
import math
from collections.abc import Callable
from datetime import UTC, tzinfo
from decimal import Decimal

from sqlalchemy import DateTime, Integer

from looper.db import instants
from looper.db.instants import MILLISECONDS, SECONDS, SMALL
from looper.db.types import Params, UserColumn, UserType, Value

# Given a condition on `v`, returns one of a column's values that meets it, or None.
Sampler = Callable[[str], Value]


class TimeColumn(abc.ABC):
    """One column of times. A *position* is a stored value, in a form that any driver can carry.

    Attributes:
        sql: The column itself.
        position: SQL for its position.
        seconds: SQL for it in seconds, to compare with `:reading`. NULL if it is unreadable.
        spelling: SQL that is equal for values which sort in the order of their instants, and
            NULL for those that never do. None if the column's type sees to that.
        naive: Whether it can hold a time without a zone.
        always_readable: Whether every value that it can hold is a time.
        zero: The test for a value that stands for no time at all, if there is one.
        blank: A condition on `v` for values that are neither that, nor NULL, nor a time.
    """

    position: str
    seconds: str
    spelling: str | None = None
    naive = False
    always_readable = False
    zero: str | None = None
    blank: str | None = None

    def __init__(self, sql: str, column: UserColumn, zone: tzinfo | None) -> None:
        self.sql, self.column, self.zone = sql, column, zone or UTC

    def stored(self, position: str) -> str:
        """SQL that turns a position back into a value of the column."""
        return position

    @property
    def seen(self) -> str:
        """SQL for the time as a ledger entry keeps it."""
        return self.position

    def differs_from(self, seen: str) -> str:
        """SQL for whether that, or -1 for NULL, stands for another time than the column."""
        return f"{seen} <> coalesce({self.seen}, -1)"

    @property
    def passed(self) -> str:
        """SQL for whether the time has come, exactly. NULL if it is unreadable."""
        return f"{self.seconds} <= :reading"

    @property
    def quick_cases(self) -> str:
        """`WHEN` clauses that give 1 or 0 for times far from now, faster than `passed` would."""
        return ""

    @property
    def is_whole_seconds(self) -> str:
        """SQL for whether the time has no fraction of a second, or is no time at all."""
        return f"coalesce({self.seconds} = round({self.seconds}), 1 = 1)"

    @property
    def mark_sql(self) -> str:
        return self.stored(":mark")

    def needs_zone(self, sample: Sampler) -> bool:
        """Whether the column can't be read without knowing a zone."""
        return self.naive

    def holds_no_times(self, sample: Sampler) -> bool:
        """Whether its values show that it is not a column of times after all."""
        return False

    def spelt_like(self, example: Value) -> tuple[str, Params]:
        """A quick condition that holds only for values with the example's spelling."""
        return "1 = 0", {}

    def mark_example(self, own: Value, declared: UserType, scheduled: Value) -> Value:
        """What a mark should look like, given one of the column's values and a `scheduled_at`."""
        return own

    @abc.abstractmethod
    def instant(self, position: Value) -> float:
        """Seconds since 1970, or 0 if the time is unreadable."""

    @abc.abstractmethod
    def window(self, now: float, example: Value) -> Params:
        """Parameters for `passed`, with positions `low` and `high` around now for an index.

        They hold for values that are spelt as `example` is.
        """

    @abc.abstractmethod
    def mark(self, now: float, example: Value) -> Value:
        """The `:mark` parameter, spelt as `example` is if the column allows several spellings."""


class TypedTimes(TimeColumn):
    """A date or timestamp type. Its positions are seconds on the wall clock of its zone."""

    @property
    @abc.abstractmethod
    def digits(self) -> int:
        """How many decimals of a second the column keeps."""

    @property
    def passed(self) -> str:
        if self.zone is UTC:
            return super().passed
        skipped = f"{self.seconds} > :skipped_from AND {self.seconds} < :skipped_to"
        return f"({super().passed} AND NOT ({skipped}))"

    @property
    def quick_cases(self) -> str:
        return (
            f"WHEN {self.sql} < {self.stored(':low')} THEN 1 "
            f"WHEN {self.sql} > {self.stored(':high')} THEN 0"
        )

    def instant(self, position: Value) -> float:
        return instants.from_wall(position, self.zone)

    def window(self, now: float, example: Value) -> Params:
        reading, skipped_from, skipped_to = instants.passed(now, self.zone)
        return {
            "reading": reading,
            "low": min(reading, skipped_from or reading),
            "high": reading,
            "skipped_from": skipped_from,
            "skipped_to": skipped_to,
        }

    def mark(self, now: float, example: Value) -> Value:
        # The servers round to the column's precision, which can put the mark in the future.
        steps = 10**self.digits if isinstance(self.column.type, DateTime) else 1 / 86400
        return math.floor(instants.wall(now, self.zone) * steps) / steps


class EpochTimes(TimeColumn):
    """Seconds or milliseconds since 1970, in a number column."""

    zero = "= 0"

    def __init__(self, sql: str, column: UserColumn, zone: tzinfo | None) -> None:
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

    def mark_example(self, own: Value, declared: UserType, scheduled: Value) -> Value:
        if own is not None:
            return own
        number = 0 if isinstance(scheduled, str | None) else scheduled
        return int(number) if isinstance(declared, Integer) else float(number)

    def instant(self, position: Value) -> float:
        return instants.seconds_of(_plain(position), self.zone) or 0

    def window(self, now: float, example: Value) -> Params:
        # Whole numbers, since an index on integers is not used to compare with a float.
        low = int(now * 1000 if instants.is_milliseconds(_plain(example)) else now)
        return {"reading": now, "low": low, "high": low + 1}

    def mark(self, now: float, example: Value) -> Value:
        whole = isinstance(self.column.type, Integer)
        wide = not whole or type(self.column.type).__name__ == "BIGINT"
        number = now * 1000 if wide and instants.is_milliseconds(_plain(example)) else now
        return int(number) if whole else number


def _plain(number: Value) -> Value:
    return float(number) if isinstance(number, Decimal) else number
