"""The delivered column: which values are pending, and what Looper writes to it."""

import functools
import zlib
from datetime import tzinfo

from sqlalchemy import Enum, String, TypeDecorator, literal

from looper.db import instants
from looper.db.times import EpochTimes, TimeColumn
from looper.db.transaction import Transaction
from looper.db.types import Params, UserType, Value
from looper.errors import ConfigError
from looper.table.conditions import render
from looper.table.reflect import ReflectedTable
from looper.table.spec import Flag

_TOO_SMALL_FOR_A_TIME = ("BOOLEAN", "BIT", "TINYINT", "SMALLINT", "MEDIUMINT")


class Mark:
    """What a flag and a time have in common. A *test* follows the column's name, as `= 0` does.

    Attributes:
        pending_tests: A row waits if any of them holds.
        running: SQL for a row that the application's own code says it is sending.
        done: SQL for a delivered row, given that it is neither of those.
        value: SQL for what Looper writes.
        reset: SQL for the value that makes a row pending again, if Looper ever writes that.
        stage: Tells apart the workers for two steps of one status column, which share a ledger.
    """

    pending_tests: list[str]
    running = "1 = 0"
    done = "1 = 1"
    value: str
    reset: str | None = None
    stage: int

    def __init__(self, table: ReflectedTable) -> None:
        self.table, self.column = table, table.delivered
        self.sql = table.column(table.delivered)
        self.name = table.dialect.quote(table.delivered.name)

    def params(self, now: float, scheduled_example: Value) -> Params:
        """The parameters of `value`."""
        return {}

    def is_outdated(self, tx: Transaction) -> bool:
        """Whether the column has come to hold values that these tests leave out."""
        return False

    def any_of(self, tests: list[str], name: str | None = None) -> str:
        return f"({' OR '.join(f'{name or self.sql} {test}' for test in tests)})"

    def _stage_of(self, tests: list[str]) -> int:
        return zlib.crc32(self.any_of(tests, self.name).encode()) % 1000

    @property
    def _declared_type(self) -> UserType:
        declared = self.table.as_declared(self.column)
        return self.column.type if declared is None else declared.type


def mark_of(table: ReflectedTable, tx: Transaction, zone: tzinfo | None) -> Mark:
    flag = table.spec.flag
    return TimeMark(table, tx, zone) if flag is None else FlagMark(table, tx, flag)


class TimeMark(Mark):
    def __init__(self, table: ReflectedTable, tx: Transaction, zone: tzinfo | None) -> None:
        super().__init__(table)
        self._sample = table.sampler(tx, self.column)
        self._times = times = table.dialect.time_column(self.sql, self.column, zone)
        self._refuse_other_values(times)
        self.pending_tests = self._pending_tests(times)
        self.value = times.mark_sql
        self.stage = self._stage_of(["IS NULL"])
        real_time = f"NOT v {times.zero}" if times.zero else "v IS NOT NULL"
        own_example = self._sample(real_time) if times.spelling else None
        del self._sample  # it holds the transaction
        kind = self._declared_type
        kind = kind.impl_instance if isinstance(kind, TypeDecorator) else kind
        example = functools.partial(times.mark_example, own_example, kind)
        self._example = functools.lru_cache(maxsize=1, typed=True)(example)

    def params(self, now: float, scheduled_example: Value) -> Params:
        return {"mark": self._times.mark(now, self._example(scheduled_example))}

    def is_outdated(self, tx: Transaction) -> bool:
        zero = self._times.zero
        if zero is None or zero in self.pending_tests:
            return False
        return self.table.sampler(tx, self.column)(f"v {zero}") is not None

    def _pending_tests(self, times: TimeColumn) -> list[str]:
        if self.column.primary_key:
            raise self._is_a_flag("is NOT NULL and part of the key, so no row would ever be due")
        tests = ["IS NULL"] if self.column.nullable else []
        default = str(getattr(self.column.server_default, "arg", "")).strip("'(")
        expected = not tests or default.startswith("0") or self.table.dialect.zero_marks_are_common
        # Not always: a partial index on `IS NULL` would not serve the two tests together.
        if times.zero and (expected or self._sample(f"v {times.zero}") is not None):
            tests.append(times.zero)
        if not tests:
            raise self._is_a_flag("is NOT NULL, so no row would ever be due")
        return tests

    def _refuse_other_values(self, times: TimeColumn) -> None:
        if times.blank and (blank := self._sample(times.blank)) is not None:
            raise self._is_a_flag(
                f"holds {blank!r}, which is neither NULL nor a time; "
                "set it to NULL in the rows that wait"
            )
        if (kind := type(self.column.type).__name__) in _TOO_SMALL_FOR_A_TIME:
            raise self._is_a_flag(f"is {kind}, which can't hold a time")
        if isinstance(times, EpochTimes):
            small = self._sample(f"v BETWEEN 1 AND {instants.SMALL}")
            if isinstance(small, int):
                raise self._is_a_flag(f"holds {small}, which is not a time")

    def _is_a_flag(self, evidence: str) -> ConfigError:
        name = self.column.name
        return ConfigError(
            f"column {name!r} {evidence}; for a flag, pass Outbox(delivered=Flag({name!r}))"
        )


class FlagMark(Mark):
    def __init__(self, table: ReflectedTable, tx: Transaction, flag: Flag) -> None:
        super().__init__(table)
        self.reset = "NULL" if flag.pending is None else self._literal(flag.pending)
        self.pending_tests = [] if flag.pending is None else [f"= {self.reset}"]
        if flag.pending is None or (flag.pending is False and self.column.nullable):
            self.pending_tests.append("IS NULL")
        self.value = self._literal(flag.done)
        self.done = f"{self.sql} IS NULL" if flag.done is None else f"{self.sql} = {self.value}"
        if flag.running:
            self.running = self.any_of([f"= {self._literal(value)}" for value in flag.running])
        self.stage = self._stage_of(self.pending_tests)
        loose = flag.pending is False and table.dialect.loosely_typed
        if loose and isinstance(table.sampler(tx, self.column)("v NOT IN (0, 1)"), str):
            raise self._holds_text("pending='f', done='t'")

    def _literal(self, value: Value) -> str:
        real, kind = self.column.type, self._declared_type
        if isinstance(value, bool) and isinstance(real, String):
            raise self._holds_text("pending='new', done='sent'")
        allowed = getattr(kind, "enums", None)
        plain_text = isinstance(value, str) and not hasattr(value, "name")
        if allowed and plain_text and value not in allowed:
            raise ConfigError(
                f"column {self.column.name!r} can't hold {value!r}; "
                f"give Flag one of: {', '.join(allowed)}"
            )
        if isinstance(value, bool) and type(real).__name__ != "BOOLEAN":
            return f"B'{value:d}'" if type(real).__name__ == "BIT" else f"{value:d}"
        typed = isinstance(kind, Enum) or not isinstance(value, str | int)
        engine = self.table.dialect.engine
        return render(literal(value, kind if typed else None), engine, "Flag's value")

    def _holds_text(self, example: str) -> ConfigError:
        name = self.column.name
        return ConfigError(
            f"column {name!r} holds text; say which values it takes, "
            f"as in Flag({name!r}, {example})"
        )
