"""Match what the user said about a table with what the database holds."""

import functools
from collections.abc import Iterator

from sqlalchemy import Table, inspect
from sqlalchemy.exc import NoSuchTableError

from looper.db import reflection
from looper.db.dialects import dialect_for
from looper.db.dialects.base.catalog import TableFacts
from looper.db.times import Sampler
from looper.db.transaction import Transaction
from looper.db.types import UserColumn, UserRow, UserType, Value
from looper.errors import ConfigError
from looper.table import columns
from looper.table.groups import Grouping
from looper.table.order import Rank
from looper.table.spec import Spec


class ReflectedTable:
    """A table's columns and indexes, as they stood when it was looked at.

    Attributes:
        real: The table as reflected. Its types decide how values are compared and written.
        declared: The table as the user declared it. Its types decide what a handler receives.
        name: Its name in SQL.
        delivered: The column that tells a pending row from a delivered one, if there is one.
        unique: Where it has no primary key, the columns of each unique index, by its name.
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
        self.mark_name = columns.mark_name(self.delivered)
        self.delivered_at = columns.time_column(spec, self.real)
        self.scheduled = columns.schedule_column(spec, self.real)
        self.version = columns.version_column(spec, self.real)
        self.unique = {} if self.real.primary_key else columns.unique_keys(self.real)
        self.key_columns = columns.key_columns(spec, self.real, self.unique)
        for key in self.key_columns:
            if type(key.type).__name__ in ("NullType", "BIT"):
                raise ConfigError(
                    f"the key {key.name!r} of {self.label!r} has a type that Looper can't use; "
                    "it takes integer, text, UUID, binary and time keys"
                )
        self.keys = self.dialect.keys(self.key_columns, self.dialect.engine.dialect)
        grouped = [columns.find(spec, self.real, name, "group_by=...") for name in spec.group_by]
        self.grouping = Grouping(self.dialect, [self.column(each) for each in grouped], grouped)
        self.ranks = self._ranks()

    @property
    def reuses_keys_often(self) -> bool:
        """Where rows are deleted when done, the row in hand is usually the one with the top key."""
        return self.facts.recycles_keys and self.delivered is None

    @property
    def key_index(self) -> str | None:
        """The name in SQL of the index on the key, unless that is the primary key."""
        key = [column.name for column in self.key_columns]
        return next((self.dialect.quote(n) for n, each in self.unique.items() if each == key), None)

    def column(self, column: UserColumn) -> str:
        return self.dialect.quote(self.real.name, column.name)

    def as_declared(self, column: UserColumn) -> UserColumn | None:
        return next((c for c in self.declared.c if c.name.lower() == column.name.lower()), None)

    def declared_type(self, column: UserColumn) -> UserType:
        declared = self.as_declared(column)
        return column.type if declared is None else declared.type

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
        stored = self.dialect.as_stored("v")
        for end in self._ends(column):
            value = tx.scalar(f"SELECT {stored} FROM {end} WHERE {condition} LIMIT 1")
            if value is not None:
                return value
        return None

    def some_values(self, tx: Transaction, column: UserColumn, condition: str) -> list[Value]:
        """Distinct values from among the same rows."""
        stored = self.dialect.as_stored("v")
        return [
            value
            for end in self._ends(column)
            for (value,) in tx.rows(
                f"SELECT DISTINCT {stored} FROM {end} WHERE {condition} LIMIT 50"
            )
        ]

    def _ends(self, column: UserColumn) -> Iterator[str]:
        """Subqueries that have a column as `v`: in the last rows, and in the first."""
        for direction in ("DESC", "ASC"):
            order = ", ".join(f"{self.column(key)} {direction}" for key in self.key_columns)
            some = f"SELECT {self.column(column)} AS v FROM {self.name} ORDER BY {order} LIMIT 1000"
            yield f"({some}) sample"

    def refuse_null_keys(self, tx: Transaction, pending: str) -> None:
        for key in self.key_columns:
            nulls = f"SELECT 1 FROM {self.name} WHERE {self.column(key)} IS NULL AND {pending}"
            if (self.dialect.loosely_typed or key.nullable) and tx.rows(f"{nulls} LIMIT 1"):
                remedy = "NOT NULL" if self.unique else "INTEGER PRIMARY KEY to have rows numbered"
                raise ConfigError(
                    f"table {self.label!r} has rows whose key {key.name!r} is NULL; fill them in, "
                    f"and declare the column {remedy}"
                )

    def _ranks(self) -> list[Rank]:
        sorts: dict[UserColumn, bool] = {}
        for name, descending in self.spec.order_by:
            sorts.setdefault(columns.find(self.spec, self.real, name, "order_by=..."), descending)
        for column in self.grouping.columns:  # it is the same in all of a group's rows
            sorts.pop(column, None)
        # An end that only repeats the usual order would cost speed, and retries their place.
        usual = [(c.name, False) for c in (self.scheduled, *self.key_columns) if c is not None]
        given = [(column.name, descending) for column, descending in sorts.items()]
        count = next(n for n in range(len(given) + 1) if given[n:] == usual[: len(given) - n])
        return [Rank(self.dialect, self.column(c), c, sorts[c]) for c in list(sorts)[:count]]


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
        remedy = f"use one of: {found}" if found else "it has no tables there, so check the URL"
        raise ConfigError(
            f"there is no table {f'{schema}.{name}' if schema else name!r} in {url.database!r}; "
            f"{spec.if_missing or remedy}"
        ) from None
