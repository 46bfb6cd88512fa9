"""SQLite's catalog, and types for columns that hold whatever they were given."""

import itertools
import re
from collections.abc import Callable, Sequence
from operator import itemgetter

from sqlalchemy import INTEGER, Date, DateTime, Dialect, Integer, Table, UniqueConstraint
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.types import UserDefinedType

from looper.db import instants
from looper.db.dialects.base.catalog import Catalog, SessionZone, TableFacts
from looper.db.transaction import Transaction, unescape
from looper.db.types import UserColumn, Value


class AsStored(UserDefinedType[Value]):
    """A column whose values pass unconverted."""

    cache_ok = True

    def __init__(self, name: str = "NUMERIC") -> None:
        self.name = name

    def get_col_spec(self, **_: object) -> str:
        return self.name


class LooseInteger(Integer):
    """A ledger keyed by this takes text too. Spelt INTEGER, its key would be the rowid."""


@compiles(LooseInteger)
def _spell_int(*_: object, **__: object) -> str:
    return "INT"


class AnyTime(UserDefinedType[Value]):
    """A reflected time column. SQLAlchemy's own type fails on the numbers that Prisma stores."""

    cache_ok = True
    holds_times = True

    def __init__(self, date_only: bool) -> None:
        self.date_only = date_only

    def get_col_spec(self, **_: object) -> str:
        return "NUMERIC"

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[Value], Value]:
        return self._read

    def _read(self, value: Value) -> Value:
        if not value or (isinstance(value, str) and value.startswith("0000-00-00")):
            return value
        moment = instants.parse(value)
        return moment.date() if self.date_only else moment


class SQLiteCatalog(Catalog):
    def complete(self, tx: Transaction, table: Table) -> TableFacts:
        for column in table.c:
            if isinstance(column.type, Date | DateTime):
                column.type = AnyTime(isinstance(column.type, Date))
            elif type(column.type).__name__ == "NullType":
                column.type = AsStored("BLOB")
            elif type(column.type).__name__ == "NUMERIC":
                # So is any type name that SQLite doesn't know, such as UUID, whatever it holds.
                column.type = column.type if getattr(column.type, "precision", 0) else AsStored()
        self._loosen_integers(tx, table)
        if not table.primary_key:
            self._add_unique_constraints(tx, table)
        numbered = [isinstance(key.type, Integer) for key in table.primary_key] == [True]
        definition = self.definition(tx, table.schema, table.name)
        recycles = numbered and not re.search(r"\bAUTOINCREMENT\b", definition, re.I)
        # As in WITHOUT ROWID, or a column that hides it.
        has_rowid = not re.search("rowid|^CREATE VIRTUAL", definition, re.I)
        return TableFacts(table.schema, recycles_keys=recycles, has_rowid=has_rowid)

    def _loosen_integers(self, tx: Transaction, table: Table) -> None:
        """Only the rowid is sure to hold integers, and it is the one key that needs no index."""
        query = "SELECT 1 FROM pragma_index_list(:name, :schema) WHERE origin = 'pk'"
        key_has_index = tx.rows(query, {"name": table.name, "schema": table.schema or "main"})
        for column in table.c:
            if isinstance(column.type, INTEGER) and (key_has_index or not column.primary_key):
                column.type = LooseInteger()

    def _add_unique_constraints(self, tx: Transaction, table: Table) -> None:
        """Reflection reads them from the table's SQL, and misses `VARCHAR(9) UNIQUE`."""
        rows = tx.rows(
            "SELECT list.name, info.name FROM pragma_index_list(:name, :schema) list, "
            "pragma_index_info(list.name, :schema) info WHERE origin = 'u' ORDER BY 1, seqno",
            {"name": table.name, "schema": table.schema or "main"},
        )
        for name, parts in itertools.groupby(rows, itemgetter(0)):
            table.append_constraint(UniqueConstraint(*map(itemgetter(1), parts), name=name))

    def definition(self, tx: Transaction, schema: str | None, name: str) -> str:
        query = (
            f"SELECT group_concat(sql) FROM {self.quote(schema or 'main')}.sqlite_master "
            "WHERE tbl_name = :name COLLATE NOCASE AND type <> 'trigger'"
        )
        return tx.scalar(query, {"name": name}) or ""

    def session_zone(self, tx: Transaction, instants: Sequence[int]) -> SessionZone:
        return SessionZone("UTC", [0] * len(instants))

    def change_column(self, column: UserColumn) -> list[str]:
        return []  # it holds any value already

    def due_index(self, schema: str | None, table: str, name: str, terms: Sequence[str]) -> str:
        listed = ", ".join(terms)
        return unescape(
            f"CREATE INDEX {self.quote(schema, name)} ON {self.quote(table)} ({listed})"
        )
