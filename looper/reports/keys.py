"""Keys as they are listed and typed: hex for bytes, and commas between their parts."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import TypeVar

from sqlalchemy import Enum, Integer, String, Uuid

from looper import log
from looper.db.tables import integer_range
from looper.db.transaction import Transaction
from looper.db.types import Key, UserColumn, Value
from looper.errors import ConfigError
from looper.ledger.ledger import Ledger
from looper.wording import one_line, plain

T = TypeVar("T")

AT_ONCE = 1000
_PARSERS = {
    bytes: bytes.fromhex,
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    Decimal: Decimal,
}
_HEX_PART = re.compile(r"(^|,)([0-9a-f]{2})+(,|$)")


def key_text(key: Value) -> str:
    if not isinstance(key, tuple):
        return one_line(log.clean(plain(key)))
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(key_text, key))
    return line.getvalue()


def keys_for(ledger: Ledger, tx: Transaction, texts: Sequence[str]) -> dict[str, Value]:
    """The keys of the rows that these texts stand for. A text that stands for none is left out."""
    sql = ledger.sql
    parsed = {text: key for text in texts if (key := _parse(ledger, text)) is not None}
    query = f"SELECT {sql.ops.select_keys} FROM {sql.ops.rows_by_key}"
    found: dict[str, Value] = {}
    for text, key in parsed.items():  # one by one, as the database may take two texts as equal
        for stored in sql.keys.read(tx.rows(query, sql.keys.bind([key]))):
            found[text] = ledger.public_key(stored)
    if ledger.exists and any(_may_be_inexact(ledger, t) for t in texts if t not in found):
        # What was listed can always be typed, though its text has lost something.
        entries = tx.rows(f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry")
        found = _by_text(ledger, sql.keys.read(entries)) | found
    return {text: found[text] for text in texts if text in found}


def stored_keys(ledger: Ledger, keys: Iterable[Value]) -> list[Key]:
    """Less any that the key's columns can't hold, for which some databases fail the query."""
    table = ledger.target.table
    ranges = [_range_of(ledger, column) for column in table.key_columns]

    def fits(key: Key) -> bool:
        parts = zip(key if table.keys.composite else [key], ranges, strict=True)
        return all(type(part) is not int or not held or part in held for part, held in parts)

    return list(filter(fits, dict.fromkeys(map(ledger.target.rows.stored_key, keys))))


def in_sets(keys: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(keys)
    while some := list(itertools.islice(rest, AT_ONCE)):
        yield some


def _range_of(ledger: Ledger, column: UserColumn) -> range | None:
    table = ledger.target.table
    if table.dialect.loosely_typed:
        return integer_range("BIGINT")
    is_integer = isinstance(column.type, Integer)
    return integer_range(column.type.compile(table.keys.driver)) if is_integer else None


def _may_be_inexact(ledger: Ledger, text: str) -> bool:
    """Whether a key may be listed as this text, and yet not be found by parsing it."""
    if "\\" in text or "***" in text:  # an escaped character, or a hidden password
        return True
    table = ledger.target.table
    names = {column.name for column in table.key_columns}
    kinds = [c.type for c in (*table.key_columns, *table.declared.c) if c.name in names]
    if any(isinstance(k, Enum) or not isinstance(k, Integer | String | Uuid) for k in kinds):
        return True
    if not table.dialect.loosely_typed:
        return False
    # There, a column of text may hold bytes too, and one of integers an infinite real.
    has_text = any(isinstance(k, String) for k in kinds)
    return "inf" in text or (has_text and bool(_HEX_PART.search(text)))


def _by_text(ledger: Ledger, keys: Iterable[Key]) -> dict[str, Value]:
    return {key_text(public): public for public in map(ledger.public_key, keys)}


def _parse(ledger: Ledger, text: str) -> Key:
    """None if no row can have such a key."""
    columns = ledger.target.table.key_columns
    with contextlib.suppress(ConfigError, ValueError, ArithmeticError, csv.Error, StopIteration):
        parts = next(csv.reader([text])) if len(columns) > 1 else [text]
        typed = tuple(_typed(*pair) for pair in zip(columns, parts, strict=True))
        return next(iter(stored_keys(ledger, [typed if len(typed) > 1 else typed[0]])))
    return None


def _typed(column: UserColumn, text: str) -> Value:
    if "\0" in text:
        raise ValueError
    with contextlib.suppress(NotImplementedError):
        if not hasattr(column.type, "holds_times"):
            return _PARSERS.get(column.type.python_type, str)(text)
    return text
