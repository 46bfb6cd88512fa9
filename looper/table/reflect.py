"""Match what the user said about a table with what the database holds."""

import functools

from sqlalchemy import Table, inspect
from sqlalchemy.exc import NoSuchTableError

from looper.db import reflection
from looper.db.dialects import dialect_for
from looper.db.dialects.base.catalog import TableFacts
from looper.db.times import Sampler
from looper.db.transaction import Transaction
from looper.db.types import UserColumn, UserRow, Value
from looper.errors import ConfigError
from looper.table import columns
from looper.table.spec import Spec


class ReflectedTable:
    """A table's columns and indexes, as they stood when it was looked at.

    Attributes:
        real: The table as reflected. Its types decide how values are compared and written.
        declared: The table as the user declared it. Its types decide what a handler receives.
        name: Its name in SQL.
    """

    def __init__(self, spec: Spec[UserRow], tx: Transaction) -> None:
        self.spec = spec
        self.dialect = dialect_for(tx.connection.engine)
        declared = columns.declared_table(spec)
        self.real, self.facts = _reflect(tx, spec, declared)
        self.declared = self.real if declared is None else declared
        self.label = str(self.real.name)
        self.name = self.dialect.quote(self.facts.schema, self.real.name)
        self.delivered = columns.mark_column(spec, self.real)
        self.scheduled = columns.schedule_column(spec, self.real)
        self.version = columns.version_column(spec, self.real)
        self.key_columns = columns.key_columns(self.real, self.scheduled)
        for key in self.key_columns:
            if type(key.type).__name__ in ("NullType", "BIT"):
                raise ConfigError(
                    f"the key {key.name!r} of {self.label!r} has a type that Looper can't use; "
                    "it takes integer, text, UUID, binary and time keys"
                )
        self.keys = self.dialect.keys(self.key_columns, self.dialect.engine.dialect)

    def column(self, column: UserColumn) -> str:
        return self.dialect.quote(self.real.name, column.name)

    def as_declared(self, column: UserColumn) -> UserColumn | None:
        return next((c for c in self.declared.c if c.name.lower() == column.name.lower()), None)

    def is_rewritten(self, column: UserColumn) -> bool:
        """Whether the database or an ORM sets a column anew at each update."""
        declared = self.as_declared(column)
        if declared is not None and (declared.onupdate or declared.server_onupdate):
            return True
        return column.name in self.facts.rewritten | self.spec.rewritten_columns()

    def sampler(self, tx: Transaction, column: UserColumn) -> Sampler:
        return functools.partial(self._sample, tx, column)

    def _sample(self, tx: Transaction, column: UserColumn, condition: str) -> Value:
        """A value from among the last rows or the first, so that a large table costs no more."""
        for direction in ("DESC", "ASC"):
            order = ", ".join(f"{self.column(key)} {direction}" for key in self.key_columns)
            some = f"SELECT {self.column(column)} AS v FROM {self.name} ORDER BY {order} LIMIT 1000"
            stored = self.dialect.as_stored("v")
            value = tx.scalar(f"SELECT {stored} FROM ({some}) sample WHERE {condition} LIMIT 1")
            if value is not None:
                return value
        return None

    def refuse_null_keys(self, tx: Transaction) -> None:
        for key in self.key_columns:
            nulls = f"SELECT 1 FROM {self.name} WHERE {self.column(key)} IS NULL LIMIT 1"
            if self.dialect.loosely_typed and tx.rows(nulls):
                raise ConfigError(
                    f"table {self.label!r} has rows whose key {key.name!r} is NULL; fill them in, "
                    "and declare the column INTEGER PRIMARY KEY to have new rows numbered"
                )

    @functools.cached_property
    def ordered(self) -> bool:
        """Whether the schedule is in any index at all."""
        if self.scheduled is None or self.scheduled.primary_key:
            return True
        return any(self.scheduled.name in index.columns for index in self.real.indexes)

    @functools.cached_property
    def indexed(self) -> bool:
        """Whether some index finds pending rows in order, without reading delivered ones."""
        first = self.key_columns[0] if self.scheduled is None else self.scheduled
        mark = self.delivered.name
        for index in self.real.indexes:
            names = [column.name for column in index.columns]
            conditions = [str(v) for name, v in index.kwargs.items() if name.endswith("_where")]
            if first.name in names and any(mark in condition for condition in conditions):
                return True
            if mark in names and (
                self.scheduled is None or first.name in names[names.index(mark) :]
            ):
                return True
        return False


def _reflect(
    tx: Transaction, spec: Spec[UserRow], declared: Table | None
) -> tuple[Table, TableFacts]:
    if declared is None:
        schema, _, name = spec.table.rpartition(".")
    else:
        schema, name = declared.schema, declared.name
    schemas = tx.connection.get_execution_options().get("schema_translate_map") or {}
    schema = schemas.get(schema or None, schema or None)
    try:
        return reflection.reflect(tx, schema, name)
    except NoSuchTableError:
        inspector = inspect(tx.connection)
        exists = not schema or inspector.has_schema(schema)
        names = sorted(inspector.get_table_names(schema)) if exists else []
        found = ", ".join([each for each in names if not each.startswith("looper_")][:20])
        url = tx.connection.engine.url
        raise ConfigError(
            f"there is no table {f'{schema}.{name}' if schema else name!r} in {url.database!r}; "
            + (f"use one of: {found}" if found else "it has no tables there, so check the URL")
        ) from None
