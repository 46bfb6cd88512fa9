"""Load claimed rows as the user declared them."""

from collections.abc import Callable, Collection, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import Column, Numeric, result_tuple, select, text
from sqlalchemy.exc import DataError, DBAPIError

from looper.errors import ConfigError, LooperError
from looper.outbox.carrying import Carrying
from looper.outbox.dialects.base import Key
from looper.outbox.dialects.sqlite import AnyTime
from looper.outbox.link import Tx
from looper.outbox.statements import Statements


class UnreadableRow(LooperError):
    """A row holds a value that its column's type can't decode."""


class Rows:
    def __init__(self, sql: Statements) -> None:
        self._sql = sql
        table, dialect = sql.table, sql.dialect.engine.dialect
        self._mapper = mapper = table.spec.mapper
        keys: list[Column[Any]] = []
        for key in table.keys:
            if (declared := table.as_declared(key)) is None:
                raise ConfigError(
                    f"the declaration of {table.label!r} lacks {key.name!r}, which is part of "
                    "its primary key in the database; add that column"
                )
            keys.append(declared)
        types = [key.type.dialect_impl(dialect) for key in keys]
        self._decoders = [
            None if isinstance(t, Numeric) else t.result_processor(dialect, None) for t in types
        ]
        # A time that SQLite holds as text can be spelt in many ways, so the spelling is the key.
        self._public = [
            None if isinstance(key.type, AnyTime) else decode
            for key, decode in zip(keys, self._decoders, strict=True)
        ]
        self._encoders = [t.bind_processor(dialect) for t in types]
        self.key_types = [key.type for key in keys]
        self._key_of: Callable[[Any], Any]
        if mapper is None:
            self._query = select(table.declared)
            self._key_of = itemgetter(*(list(table.declared.c).index(key) for key in keys))
        else:
            from sqlalchemy.orm import lazyload

            # An object loaded along with several rows could join only one claim's session.
            self._query = select(mapper).options(lazyload("*"))
            self._key_of = attrgetter(*(mapper.get_property_by_column(key).key for key in keys))
        self._query = self._query.where(text(sql.among))
        self._reader = table.spec.reader(sql.dialect.engine, sql.among)
        if self._reader:
            self._key_of = attrgetter("pk")
        # The columns to read straight from the driver, where SQLAlchemy has only time to add.
        plain = mapper is None and self._reader is None
        columns = list(table.declared.c)
        self._columns = columns if plain and all(_is_plain(c, dialect) for c in columns) else []
        names = ", ".join(map(table.column, self._columns))
        self._direct = f"SELECT {names} FROM {table.name} WHERE {sql.among}"
        make_row = result_tuple([str(c.name) for c in columns], [(c,) for c in columns])
        # From what `load` gives to what a handler gets.
        self.present: Callable[[Any], Any] = make_row if self._columns else lambda row: row
        self._converters: list[Any] = []
        self.carrying = Carrying(sql, self._columns)
        self.lazy = mapper is not None and bool(
            mapper.relationships
            or len(mapper.self_and_descendants) > 1
            or any(column.deferred for column in mapper.column_attrs)
        )

    def prepare(self, tx: Tx) -> None:
        """Load no rows, to show any mistake, and to learn the types that the driver gives."""
        self.fetch(tx, [])
        if self._columns:
            dialect = tx.connection.dialect
            self._converters = [
                column.type.dialect_impl(dialect).result_processor(dialect, code)
                for column, code in zip(self._columns, tx.type_codes(), strict=True)
            ]

    def public_key(self, key: Key) -> Any:
        """A key as the user's types give it or, if they can't, as it is stored."""
        try:
            return _convert(self._public, key)
        except Exception:
            return key

    def stored_key(self, key: Any) -> Key:
        return _convert(self._encoders, key)

    def read(self, tx: Tx, key: Key) -> Any:
        """Return one row as a handler gets it, or an `UnreadableRow`."""
        (row,) = self.load(tx, [key])
        return row if isinstance(row, UnreadableRow) else self.present(row)

    def load(self, tx: Tx, keys: Collection[Key]) -> list[Any]:
        """Return the rows in the order of `keys`, with an `UnreadableRow` for each bad one."""
        try:
            rows = self.fetch(tx, keys)
            if len(keys) == 1:
                return [rows[0]]
            by_key = dict(zip(map(self._key_of, rows), rows, strict=True))
            wanted = (
                (_convert(self._decoders, key) for key in keys) if any(self._decoders) else keys
            )
            return [by_key[key] for key in wanted]
        except Exception as error:
            if not is_undecodable(error):
                raise
            if len(keys) > 1:
                return [row for key in keys for row in self.load(tx, [key])]
            kind = type(error).__name__
        # The original message would quote the value.
        return [
            UnreadableRow(f"{self._culprit(tx, keys)} holds a value that can't be decoded ({kind})")
        ]

    def fetch(self, tx: Tx, keys: Collection[Key]) -> Any:
        if self._reader:
            return self._reader(tx.connection, self._sql.many(keys))
        if self._columns:
            return self.decode(tx.rows(self._direct, self._sql.many(keys)))
        if self._mapper is None:
            return tx.connection.execute(self._query, self._sql.many(keys)).all()
        from sqlalchemy.orm import Session

        with Session(tx.connection, join_transaction_mode="rollback_only") as session:
            return session.scalars(self._query, self._sql.many(keys)).all()

    def decode(self, rows: Sequence[Any], skip: int = 0) -> list[Any]:
        """Convert the driver's values, which follow `skip` others in each row."""
        if not any(self._converters):
            return list(map(itemgetter(slice(skip, None)), rows))
        columns = []
        for n, convert in enumerate(self._converters, skip):
            values = map(itemgetter(n), rows)
            columns.append(map(convert, values) if convert else values)
        return list(zip(*columns, strict=True))

    def _culprit(self, tx: Tx, keys: Collection[Key]) -> str:
        for column in self._sql.table.declared.c:
            try:
                query = select(column).where(text(self._sql.among))
                tx.connection.execute(query, self._sql.many(keys)).all()
            except Exception:
                return f"column {column.name!r}"
        return "the row"


def is_undecodable(error: Exception) -> bool:
    """Whether an error in reading rows may be the doing of one value."""
    return not isinstance(error, DBAPIError) or (
        isinstance(error, DataError) or "Could not decode" in str(error.orig)
    )


def _is_plain(column: Column[Any], dialect: Any) -> bool:
    """Whether a column is selected by its name alone, and goes by that name in the row."""
    kind = column.type.dialect_impl(dialect)
    return column.key == column.name and kind.column_expression(column) is None


def _convert(converters: list[Any], key: Any) -> Any:
    if len(converters) == 1:
        return converters[0](key) if converters[0] else key
    return tuple(f(part) if f else part for f, part in zip(converters, key, strict=True))
