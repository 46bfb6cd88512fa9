"""A table's columns, with their values in its first and last rows."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC

from sqlalchemy import Boolean, Date, DateTime, Float, Integer, Numeric, String, Table
from sqlalchemy.types import UserDefinedType

from looper.db import instants
from looper.db.dialects import Dialect, dialect_for
from looper.db.transaction import Transaction, unescape
from looper.db.types import DriverRow, UserColumn, Value
from looper.suggest import words

ROWS = 1000  # from each end
_WIDTH = 64  # a longer value is neither a time nor a status
_READABLE = (Boolean, Date, DateTime, Float, Integer, Numeric, String, UserDefinedType)
_TELLING = (
    *(*words.SCHEDULE, *words.DONE, *words.NOT_DONE, *words.STATUS, *words.CREATED),
    *(*words.TAKEN, *words.STOPPED, *words.EXPIRY, *words.QUEUE),
)
_TRUTHS = {"false": 0, "true": 1, "\x00": 0, "\x01": 1}


@dataclass(frozen=True, eq=False)
class Field:
    """A column, and its value in each row of the sample: None, a number or text.

    Attributes:
        sql: Its name as a person would write it in `where`.
        values: Empty for a column whose name and type say nothing, which is not read.
    """

    column: UserColumn
    sql: str
    values: Sequence[Value]

    @property
    def name(self) -> str:
        return str(self.column.name)

    @property
    def filled(self) -> list[Value]:
        return [value for value in self.values if is_set(value)]

    @property
    def instants(self) -> list[float]:
        """Its readable times, to within a zone. A small number is a count or a flag."""
        seconds = (instants.seconds_of(value, UTC) for value in self.filled)
        return [each for each in seconds if each is not None and each > instants.SMALL]

    @property
    def is_time(self) -> bool:
        if has_time_type(self.column):
            return True
        if self.filled:
            return len(self.instants) * 2 >= len(self.filled)
        return is_read(self.column) and words.sounds_like_a_time(self.name)

    @property
    def tally(self) -> dict[Value, int]:
        """The rows with each value, commonest first, then the values that it is declared with."""
        default = re.match(r"\(?'([^']+)'", str(getattr(self.column.server_default, "arg", "")))
        declared = list(getattr(self.column.type, "enums", ()))
        if default and isinstance(self.column.type, String):
            declared.append(default[1])
        seen = dict(Counter(self.values).most_common())
        return seen | {value: 0 for value in declared if value not in seen}


@dataclass(frozen=True)
class Sample:
    table: Table
    fields: Sequence[Field]
    size: int

    def named(self, stems: Sequence[str]) -> list[Field]:
        """The columns that are called one of these, the best fit first."""
        ranks = {field: rank for field in self.fields if (rank := words.rank(field.name, stems))}
        return sorted(ranks, key=lambda field: (ranks[field], not words.says_utc(field.name)))

    def has(self, *names: str) -> bool:
        return set(names) <= {field.name for field in self.fields}


def is_set(value: Value) -> bool:
    return bool(value) and not str(value).startswith("0000-00-00")


def has_time_type(column: UserColumn) -> bool:
    return isinstance(column.type, Date | DateTime) or hasattr(column.type, "holds_times")


def is_boolean(column: UserColumn) -> bool:
    return isinstance(column.type, Boolean) or type(column.type).__name__ == "BIT"


def is_read(column: UserColumn) -> bool:
    named = words.sounds_like_a_time(column.name) or words.fits(column.name, _TELLING)
    readable = isinstance(column.type, _READABLE) or is_boolean(column)
    return has_time_type(column) or (named and readable)


def take(tx: Transaction, table: Table, key: Sequence[str]) -> Sample:
    dialect = dialect_for(tx.connection.engine)
    read = [column for column in table.c if is_read(column)]
    rows = _rows(tx, dialect, table, key, read)
    values = {
        column.name: [_value(dialect, column, row[place]) for row in rows]
        for place, column in enumerate(read)
    }
    fields = [Field(c, _as_written(dialect, c.name), values.get(c.name, ())) for c in table.c]
    return Sample(table, fields, len(rows))


def _rows(
    tx: Transaction, dialect: Dialect, table: Table, key: Sequence[str], read: list[UserColumn]
) -> Sequence[DriverRow]:
    name = dialect.quote(table.schema, table.name)
    # As text, since a driver fails on a value such as `infinity`.
    texts = [f"substr(CAST({dialect.quote(c.name)} AS CHAR({_WIDTH})), 1, {_WIDTH})" for c in read]
    query = f"SELECT {', '.join([*texts, '1'])} FROM {name}"
    some = tx.rows(f"{query} LIMIT {2 * ROWS}")
    if len(some) < 2 * ROWS or not key:
        return some
    orders = [", ".join(f"{dialect.quote(k)} {way}" for k in key) for way in ("ASC", "DESC")]
    return [row for order in orders for row in tx.rows(f"{query} ORDER BY {order} LIMIT {ROWS}")]


def _value(dialect: Dialect, column: UserColumn, text: str | None) -> Value:
    if text is None or isinstance(column.type, String):
        return text
    if is_boolean(column) and not dialect.loosely_typed and text in _TRUTHS:
        return _TRUTHS[text]
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text


def _as_written(dialect: Dialect, name: str) -> str:
    reserved = dialect.engine.dialect.identifier_preparer.reserved_words
    plain = re.fullmatch(r"[a-z_][a-z0-9_]*", name) and name not in reserved
    return name if plain else unescape(dialect.quote(name))
