"""Load claimed rows as the user declared them."""

from collections.abc import Callable, Collection
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import Column, Date, DateTime, Integer, Numeric, String, result_tuple, select, text
from sqlalchemy.exc import DataError, DBAPIError

from looper.errors import ConfigError, LooperError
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
        # Where no value needs converting, SQLAlchemy has nothing to add but time.
        self._direct = None
        columns = list(table.declared.c)
        if mapper is None and all(_is_as_given(column, dialect) for column in columns):
            names = ", ".join(map(table.column, columns))
            self._direct = f"SELECT {names} FROM {table.name} WHERE {sql.among}"
            self._make_row = result_tuple([str(c.name) for c in columns], [(c,) for c in columns])
        self._reader = table.spec.reader(sql.dialect.engine, sql.among)
        if self._reader:
            self._key_of = attrgetter("pk")
        self.lazy = mapper is not None and bool(
            mapper.relationships
            or len(mapper.self_and_descendants) > 1
            or any(column.deferred for column in mapper.column_attrs)
        )

    def public_key(self, key: Key) -> Any:
        """A key as the user's types give it or, if they can't, as it is stored."""
        try:
            return _convert(self._public, key)
        except Exception:
            return key

    def stored_key(self, key: Any) -> Key:
        return _convert(self._encoders, key)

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
            if isinstance(error, DBAPIError) and not (
                isinstance(error, DataError) or "Could not decode" in str(error.orig)
            ):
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
        if self._direct:
            return list(map(self._make_row, tx.rows(self._direct, self._sql.many(keys))))
        if self._mapper is None:
            return tx.connection.execute(self._query, self._sql.many(keys)).all()
        from sqlalchemy.orm import Session

        with Session(tx.connection, join_transaction_mode="rollback_only") as session:
            return session.scalars(self._query, self._sql.many(keys)).all()

    def _culprit(self, tx: Tx, keys: Collection[Key]) -> str:
        for column in self._sql.table.declared.c:
            try:
                query = select(column).where(text(self._sql.among))
                tx.connection.execute(query, self._sql.many(keys)).all()
            except Exception:
                return f"column {column.name!r}"
        return "the row"


def _is_as_given(column: Column[Any], dialect: Any) -> bool:
    """Whether the driver's value is the one that the handler should get."""
    kind = column.type.dialect_impl(dialect)
    return (
        column.key == column.name
        and isinstance(kind, Integer | String | Date | DateTime)
        and kind.column_expression(column) is None
        and kind.result_processor(dialect, None) is None
    )


def _convert(converters: list[Any], key: Any) -> Any:
    if len(converters) == 1:
        return converters[0](key) if converters[0] else key
    return tuple(f(part) if f else part for f, part in zip(converters, key, strict=True))
