"""The delivered mark: which rows are pending, and what Looper writes once one is not."""

import zlib
from datetime import tzinfo

from sqlalchemy import Enum, Integer, String, literal

from looper.db.transaction import Transaction
from looper.db.types import Params, UserColumn, Value
from looper.errors import ConfigError
from looper.table import zones
from looper.table.conditions import render
from looper.table.delivered import Clear, Flag
from looper.table.delivery_time import DeliveryTime
from looper.table.misspelt import warn_of_near_misses
from looper.table.reflect import ReflectedTable

NEVER = "1 = 0"


class Mark:
    """By itself, that of `Delete()`: every row is pending, and there is nothing to write.

    A *test* follows the column's name, as `= 0` does.

    Attributes:
        pending_tests: A row waits if any of them holds.
        running: SQL for a row that the application's own code says it is sending.
        failed: SQL for a row that has been given up on.
        done: SQL for a delivered row, given that it is none of those.
        assignments: What Looper sets in a delivered row.
        fail: What it sets in a row that it parks, if anything.
        reset: What it sets to make a row pending again, if it ever does.
        stage: Tells apart the workers for two steps of one status column, which share a ledger.
    """

    sql = name = "NULL"
    running = failed = NEVER
    done = "1 = 1"
    fail: str | None = None
    reset: str | None = None
    stage = 0

    def __init__(self, table: ReflectedTable, time: DeliveryTime | None) -> None:
        self.table, self.time = table, time
        self.pending_tests: list[str] = []
        self.assignments = [time.assignment] if time else []
        if table.delivered is not None:
            self.sql = table.column(table.delivered)
            self.name = table.dialect.quote(table.delivered.name)

    @property
    def pending(self) -> list[str]:
        """A row waits if any of these holds."""
        return [f"{self.sql} {test}" for test in self.pending_tests] or ["1 = 1"]

    @property
    def deletes(self) -> bool:
        return not self.assignments

    def params(self, now: float, scheduled_example: Value) -> Params:
        """The parameters of `assignments`."""
        return self.time.params(now, scheduled_example) if self.time else {}

    def is_outdated(self, tx: Transaction) -> bool:
        """Whether the column has come to hold values that these tests leave out."""
        return False

    def any_of(self, tests: list[str], name: str | None = None) -> str:
        return f"({' OR '.join(f'{name or self.sql} {test}' for test in tests)})"

    def _stage_of(self, tests: list[str]) -> int:
        return zlib.crc32(self.any_of(tests, self.name).encode()) % 1000


def mark_of(table: ReflectedTable, tx: Transaction, zone: tzinfo | None) -> Mark:
    column, delivered, time = table.delivered, table.spec.delivered, None
    if column is None:
        return Mark(table, None)
    if table.delivered_at is not None:
        zone = zone or zones.zone_to_write(table, tx, table.delivered_at)
        time = DeliveryTime(table, tx, table.delivered_at, zone)
    if isinstance(delivered, Flag):
        return FlagMark(table, time, tx, column, delivered)
    if isinstance(delivered, Clear):
        return ClearMark(table, time, column)
    assert time
    return TimeMark(table, time, tx, column)


class ClearMark(Mark):
    def __init__(
        self, table: ReflectedTable, time: DeliveryTime | None, column: UserColumn
    ) -> None:
        super().__init__(table, time)
        if column.primary_key or not column.nullable:
            raise ConfigError(
                f"column {column.name!r} is NOT NULL, so Clear() can't empty it; "
                "let it be NULL, or pass delivered=Delete()"
            )
        self.pending_tests = ["IS NOT NULL"]
        self.assignments.append(f"{self.name} = NULL")
        self.stage = self._stage_of(self.pending_tests)


class TimeMark(Mark):
    def __init__(
        self, table: ReflectedTable, time: DeliveryTime, tx: Transaction, column: UserColumn
    ) -> None:
        super().__init__(table, time)
        self._column, self._zero = column, time.times.zero
        if column.primary_key:
            raise time.not_a_time("is NOT NULL and part of the key, so no row would ever be due")
        if time.times.blank and (blank := table.sampler(tx, column)(time.times.blank)) is not None:
            raise time.not_a_time(
                f"holds {blank!r}, which is neither NULL nor a time; "
                "set it to NULL in the rows that wait"
            )
        self.pending_tests = tests = ["IS NULL"] if column.nullable else []
        default = str(getattr(column.server_default, "arg", "")).strip("'(")
        expected = not tests or default.startswith("0") or table.dialect.zero_marks_are_common
        # Not always: a partial index on `IS NULL` would not serve the two tests together.
        if self._zero and (expected or self._holds_zero(tx)):
            tests.append(self._zero)
        if not tests:
            raise time.not_a_time("is NOT NULL, so no row would ever be due")
        self.stage = self._stage_of(["IS NULL"])

    def is_outdated(self, tx: Transaction) -> bool:
        return self._zero not in (None, *self.pending_tests) and self._holds_zero(tx)

    def _holds_zero(self, tx: Transaction) -> bool:
        return self.table.sampler(tx, self._column)(f"v {self._zero}") is not None


class FlagMark(Mark):
    def __init__(
        self,
        table: ReflectedTable,
        time: DeliveryTime | None,
        tx: Transaction,
        column: UserColumn,
        flag: Flag,
    ) -> None:
        super().__init__(table, time)
        self._column = column
        self._refuse_unfit_words(tx, [*flag.pending, *flag.running, flag.done, flag.failed])
        tests = [self._pending_tests(value) for value in flag.pending]
        self.pending_tests = list(dict.fromkeys(test for each in tests for test in each))
        # By the first alone, so that parked rows stay parked when another value is declared.
        self.stage = self._stage_of(tests[0])
        self.reset = self._assignment(flag.pending[0])
        self.assignments.append(self._assignment(flag.done))
        self.done = self.any_of([self._test(flag.done)])
        if flag.running:
            self.running = self.any_of([self._test(value) for value in flag.running])
        if flag.failed is not None:
            self.failed = self.any_of([self._test(flag.failed)])
            self.fail = self._assignment(flag.failed)
        if flag.done is None and not column.nullable:
            raise ConfigError(f"column {column.name!r} is NOT NULL, so Flag's done can't be None")
        loose = flag.pending[0] is False and table.dialect.loosely_typed
        if loose and isinstance(table.sampler(tx, column)("v NOT IN (0, 1)"), str):
            raise self._holds_text("pending='f', done='t'")
        if isinstance(column.type, String) and not isinstance(column.type, Enum):
            self._check_spelling(tx, flag)

    def _check_spelling(self, tx: Transaction, flag: Flag) -> None:
        values = [*flag.pending, *flag.running, flag.done, flag.failed]
        known = self.any_of([self._test(value) for value in values if value is not None], "v")
        if words := {value: self._literal(value) for value in flag.pending if type(value) is str}:
            warn_of_near_misses(self.table, tx, self._column, words, known)

    def _refuse_unfit_words(self, tx: Transaction, values: list[Value]) -> None:
        column, words = self._column, [value for value in values if type(value) is str]
        ignores_case = (getattr(column.type, "collation", None) or "").endswith("_ci")
        if ignores_case and len({word.casefold() for word in words}) < len(words):
            raise ConfigError(
                f"column {column.name!r} ignores case, so it can't tell {words!r} apart; "
                "give Flag values that differ otherwise, or give the column a binary collation"
            )
        word = next((each for each in words if not each.lstrip("-").isdigit()), None)
        if word is None or not isinstance(self.table.declared_type(column), Integer):
            return
        if not (self.table.dialect.loosely_typed and self.table.sampler(tx, column)("v >= ''")):
            raise ConfigError(
                f"column {column.name!r} holds numbers, not {word!r}; "
                f"give Flag those, as in Flag({column.name!r}, pending=0, done=1)"
            )

    def _pending_tests(self, value: Value) -> list[str]:
        or_null = value is False and self._column.nullable
        return [self._test(value), "IS NULL"] if or_null else [self._test(value)]

    def _test(self, value: Value) -> str:
        return "IS NULL" if value is None else f"= {self._literal(value)}"

    def _assignment(self, value: Value) -> str:
        return f"{self.name} = {'NULL' if value is None else self._literal(value)}"

    def _literal(self, value: Value) -> str:
        real, kind = self._column.type, self.table.declared_type(self._column)
        if type(value) in (bool, int) and isinstance(real, Enum):
            # A number would be taken for a place in the enum's list.
            value = f"{value:d}" if f"{value:d}" in real.enums or type(value) is int else value
        if isinstance(value, bool) and isinstance(real, String):
            raise self._holds_text("pending='new', done='sent'")
        self._check_text(value, getattr(kind, "enums", None) or getattr(real, "enums", None))
        if isinstance(value, bool) and type(real).__name__ != "BOOLEAN":
            return f"B'{value:d}'" if type(real).__name__ == "BIT" else f"{value:d}"
        typed = isinstance(kind, Enum) or not isinstance(value, str | int)
        engine = self.table.dialect.engine
        return render(literal(value, kind if typed else None), engine, "Flag's value")

    def _check_text(self, value: Value, allowed: list[str] | None) -> None:
        if not isinstance(value, str) or hasattr(value, "name"):  # a member of a Python enum
            return
        refusal = f"column {self._column.name!r} can't hold {value!r}"
        if allowed and value not in allowed:
            raise ConfigError(f"{refusal}; give Flag one of: {', '.join(allowed)}")
        length = getattr(self._column.type, "length", None)
        if length and len(value) > length and not self.table.dialect.loosely_typed:
            raise ConfigError(f"{refusal}, which has over {length} characters; widen the column")

    def _holds_text(self, example: str) -> ConfigError:
        name = self._column.name
        return ConfigError(
            f"column {name!r} holds text; say which values it takes, "
            f"as in Flag({name!r}, {example})"
        )
