"""Load claimed rows as the user declared them."""

import contextlib
import contextvars
import traceback
import uuid
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter

from sqlalchemy import JSON, Dialect, Numeric, TypeDecorator, result_tuple, select, text
from sqlalchemy.exc import DBAPIError

from looper.db import scope
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Key, UserColumn, UserRow, Value
from looper.errors import ConfigError, LooperError
from looper.table.reflect import ReflectedTable

Converter = Callable[[Value], Value] | None


class UnreadableRow(LooperError):
    """Stands in for a row that can't be loaded."""


class Rows:
    """Reads one table's rows, and converts its keys.

    Attributes:
        plain_columns: Those to read straight from the driver, where SQLAlchemy has only time to
            add. Empty if the rows need SQLAlchemy or an ORM.
        present: From what `load` gives to what a handler gets, or to an `UnreadableRow`.
        lazy: Whether a row may load more of itself, and so needs a Session.
    """

    def __init__(self, table: ReflectedTable) -> None:
        self._table, driver = table, table.dialect.engine.dialect
        self._mapper = mapper = table.spec.mapper
        self._among = table.keys.among([table.column(key) for key in table.key_columns])
        self._reader = table.spec.reader(table.dialect.engine, self._among)
        self._key_columns = keys = [self._declared_key(key) for key in table.key_columns]
        types = [key.type.dialect_impl(driver) for key in keys]
        self._encoders = [kind.bind_processor(driver) for kind in types]
        self._decoders = [
            None if isinstance(kind, Numeric) else kind.result_processor(driver, None)
            for kind in types
        ]
        # A time that is held as text can be spelt in many ways, so the spelling is the key.
        self._public_decoders = [
            None if hasattr(key.type, "holds_times") else decode
            for key, decode in zip(keys, self._decoders, strict=True)
        ]
        self._key_of = self._key_getter()

        columns = list(table.declared.c)
        plain = (
            mapper is None and self._reader is None and all(_is_plain(c, driver) for c in columns)
        )
        self.plain_columns = [table.column(column) for column in columns] if plain else []
        self._make_row = result_tuple([str(c.name) for c in columns], [(c,) for c in columns])
        self.present: Callable[[UserRow], UserRow] = self._make_row if plain else lambda row: row
        self._converters: list[Converter] = []
        self._parsers: list[tuple[int, Callable[[Value], Value]]] = []  # by column number
        self._custom = self._reader is not None or any(_has_custom_type(c, driver) for c in columns)
        self.lazy = mapper is not None and bool(
            mapper.relationships
            or len(mapper.self_and_descendants) > 1
            or any(column.deferred for column in mapper.column_attrs)
        )

    def prepare(self, tx: Transaction) -> None:
        """Load no rows, to show any mistake, and to learn the types that the driver gives."""
        self._fetch(tx, [])
        if self.plain_columns:
            driver = tx.connection.dialect
            codes = tx.type_codes(self._plain_query(), self._table.keys.bind([]))
            self._converters = [
                column.type.dialect_impl(driver).result_processor(driver, code)
                for column, code in zip(self._table.declared.c, codes, strict=True)
            ]
            if not self._custom:
                self._parse_json_late(tx, codes)

    def _parse_json_late(self, tx: Transaction, codes: Sequence[object]) -> None:
        """Keep it as text until its row starts.

        Parsed, a batch takes several times the memory, and outlives enough of the garbage
        collector's rounds to set off its slowest.
        """
        dialect = self._table.dialect
        for n, column in enumerate(self._table.declared.c):
            if not isinstance(column.type, JSON):
                continue
            if parse := self._converters[n] or dialect.json_parser(tx.connection, codes[n]):
                self.plain_columns[n] = dialect.unparsed(self.plain_columns[n])
                self._converters[n] = None
                self._parsers.append((n, parse))
                self.present = self._with_json_parsed

    def presenter(self) -> Callable[[UserRow], UserRow]:
        """`present`, for other threads. A JSON parser may need the caller's context variables."""
        if not self._parsers:
            return self.present
        variables = contextvars.copy_context()
        return lambda stored: variables.copy().run(self._with_json_parsed, stored)

    def _with_json_parsed(self, stored: DriverRow) -> UserRow:
        values = list(stored)
        for n, parse in self._parsers:
            try:
                values[n] = None if values[n] is None else parse(values[n])
            except Exception as error:
                return UnreadableRow(
                    _undecodable(f"column {self._table.declared.c[n].name!r}", error)
                )
        return self._make_row(values)

    def public_key(self, key: Key) -> Value:
        """A key as the user's types give it or, if they can't, as it is stored."""
        try:
            return _convert(self._public_decoders, key)
        except Exception:
            return key

    def stored_key(self, key: Value) -> Key:
        """A key that the user gave, perhaps as text, as the database holds it."""
        composite = self._table.keys.composite
        given = key if composite and isinstance(key, tuple | list) else [key]
        try:
            parts = [self._typed(*pair) for pair in zip(self._key_columns, given, strict=True)]
            stored = [f(part) if f else part for f, part in zip(self._encoders, parts, strict=True)]
        except (ValueError, TypeError, AttributeError):
            names = ", ".join(column.name for column in self._key_columns)
            raise ConfigError(
                f"{key!r} is not a key of {self._table.label!r}, whose key is ({names})"
            ) from None
        stored = [bytes(part) if isinstance(part, memoryview) else part for part in stored]
        return tuple(stored) if composite else stored[0]

    def _typed(self, column: UserColumn, part: Value) -> Value:
        with contextlib.suppress(NotImplementedError):
            kind = column.type.python_type
            if kind in (int, uuid.UUID) and not isinstance(part, kind):
                try:
                    return kind(str(part))
                except ValueError:
                    holds_others = kind is int and self._table.dialect.loosely_typed
                    if not (holds_others and isinstance(part, str | float | bytes)):
                        raise
        return part

    def load(self, tx: Transaction, keys: Sequence[Key]) -> list[UserRow]:
        """Return the rows in the order of `keys`, with an `UnreadableRow` for each bad one."""
        try:
            rows = self._fetch(tx, keys)
            if len(keys) == 1:
                return [rows[0] if rows else UnreadableRow("the application's queries hide it")]
            by_key = dict(zip(map(self._key_of, rows), rows, strict=True))
            if any(self._decoders):
                return [by_key[_convert(self._decoders, key)] for key in keys]
            return [by_key[key] for key in keys]
        except Exception as error:
            if not self.is_undecodable(error):
                raise
            if len(keys) == 1:
                return [UnreadableRow(self._explain(tx, keys, error))]
        middle = len(keys) // 2
        return self.load(tx, keys[:middle]) + self.load(tx, keys[middle:])

    def usable(self, loaded: UserRow) -> UserRow:
        """What a handler would get of a row that `load` gave, or None if it can't be read."""
        row = loaded if isinstance(loaded, UnreadableRow) else self.present(loaded)
        return None if isinstance(row, UnreadableRow) else row

    def decode(self, rows: Sequence[DriverRow]) -> Sequence[UserRow]:
        """Convert the driver's values for `plain_columns`."""
        if not any(self._converters):
            return rows
        columns = []
        for n, convert in enumerate(self._converters):
            values = map(itemgetter(n), rows)
            columns.append(map(convert, values) if convert else values)
        with self._for_custom_types():
            return list(zip(*columns, strict=True))

    def _fetch(self, tx: Transaction, keys: Sequence[Key]) -> Sequence[UserRow]:
        params = self._table.keys.bind(keys)
        if self.plain_columns:
            return self.decode(tx.rows(self._plain_query(), params))
        with self._for_custom_types():
            if self._reader:
                return self._reader(tx.connection, params)
            if self._mapper is None:
                query = select(self._table.declared).where(text(self._among))
                return tx.connection.execute(query, params).all()
            from sqlalchemy.orm import Session, lazyload

            # An object loaded along with several rows could join only one claim's session.
            query = select(self._mapper).options(lazyload("*")).where(text(self._among))
            with Session(tx.connection, join_transaction_mode="rollback_only") as session:
                scope.current().lend_to(session)
                return session.scalars(query, params).all()

    def is_undecodable(self, error: Exception) -> bool:
        """Whether an error may be the doing of one value, and has harmed nothing else."""
        if isinstance(error, DBAPIError):
            return self._table.dialect.is_decoding_error(error)
        return not isinstance(error, MemoryError)

    def _for_custom_types(self) -> contextlib.AbstractContextManager[None]:
        surroundings = scope.current()
        needed = surroundings.has_context and (self._custom or surroundings.filters_queries)
        return surroundings.entered() if needed else contextlib.nullcontext()

    def _plain_query(self) -> str:
        return f"SELECT {', '.join(self.plain_columns)} FROM {self._table.name} WHERE {self._among}"

    def _declared_key(self, key: UserColumn) -> UserColumn:
        declared = self._table.as_declared(key)
        if declared is None:
            raise ConfigError(
                f"the declaration of {self._table.label!r} lacks {key.name!r}, which is part of "
                "its primary key in the database; add that column"
            )
        return declared

    def _key_getter(self) -> Callable[[UserRow], Value]:
        if self._reader:
            return attrgetter("pk")
        if self._mapper is None:
            names = [column.name for column in self._table.declared.c]
            return itemgetter(*(names.index(key.name) for key in self._key_columns))
        return attrgetter(*(self._mapper.get_property_by_column(k).key for k in self._key_columns))

    def _explain(self, tx: Transaction, keys: Sequence[Key], error: Exception) -> str:
        """Find which column failed."""
        culprit = "the row"
        for column in self._table.declared.c:
            try:
                with self._for_custom_types():
                    query = select(column).where(text(self._among))
                    tx.connection.execute(query, self._table.keys.bind(keys)).all()
            except Exception:
                culprit = f"column {column.name!r}"
                break
        return _undecodable(culprit, error)


def _undecodable(culprit: str, error: Exception) -> str:
    """Say what failed, and where. The error's own message would quote the value."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = ", ".join(f"{each.name} ({each.filename}:{each.lineno})" for each in frames)
    return f"{culprit} holds a value that can't be decoded ({type(error).__name__} in {places})"


def _is_plain(column: UserColumn, driver: Dialect) -> bool:
    """Whether a column is selected by its name alone, and goes by that name in the row."""
    kind = column.type.dialect_impl(driver)
    return column.key == column.name and kind.column_expression(column) is None


def _has_custom_type(column: UserColumn, driver: Dialect) -> bool:
    """Whether the application has a say in its values, if only through a variant."""
    return any(
        isinstance(kind, TypeDecorator)
        or type(kind).__module__.partition(".")[0] not in ("sqlalchemy", "looper")
        for kind in (column.type, column.type.dialect_impl(driver))
    )


def _convert(converters: Sequence[Converter], key: Key) -> Value:
    if len(converters) == 1:
        return converters[0](key) if converters[0] else key
    return tuple(f(part) if f else part for f, part in zip(converters, key, strict=True))
