"""What a database can say about its tables, and how it creates and alters them."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import tzinfo

from sqlalchemy import Connection, Dialect, Index, Table, inspect
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateTable

from looper.db.transaction import Transaction, unescape
from looper.db.types import UserColumn


@dataclass(frozen=True)
class TableFacts:
    """What reflection leaves out.

    Attributes:
        schema: The schema that the table is really in.
        rewritten: The columns that the database sets at each update.
        recycles_keys: The database gives the highest key to a new row once its row is deleted.
        has_rowid: The database numbers its rows, whatever their key.
        hides_rows: A policy may hide rows from this connection.
        index_hint: Follows the table's name in a scan, if the table has the index for one.
    """

    schema: str | None
    rewritten: frozenset[str] = frozenset()
    recycles_keys: bool = False
    has_rowid: bool = False
    hides_rows: bool = False
    index_hint: str = ""


@dataclass(frozen=True)
class SessionZone:
    """The zone of a connection: its name, and its offsets in seconds at some instants."""

    name: str
    offsets: Sequence[int]


class Catalog(abc.ABC):
    """DDL is returned as it would be typed, with nothing escaped."""

    partial_indexes = True
    ddl_commits = False

    def __init__(self, driver: Dialect, quote: Callable[..., str]) -> None:
        self.driver, self.quote = driver, quote

    @abc.abstractmethod
    def complete(self, tx: Transaction, table: Table) -> TableFacts:
        """Correct a reflected table's types, and return what else is known of it."""

    @abc.abstractmethod
    def definition(self, tx: Transaction, schema: str | None, name: str) -> str:
        """Text that changes when the table's columns or indexes do. It is quick to get."""

    def namespace(self, tx: Transaction) -> str:
        """Text that is equal whenever a table's name alone means the same table."""
        return ""

    @abc.abstractmethod
    def session_zone(self, tx: Transaction, instants: Sequence[int]) -> SessionZone:
        """The zone in which the server writes its own present to a column without one."""

    def zone_of_aware_values(self, zone: tzinfo) -> tzinfo | None:
        """Where a time in `zone` ends up in a column without one. None for the session's zone."""
        return zone

    def has_table(self, connection: Connection, schema: str | None, name: str) -> bool:
        return inspect(connection).has_table(name, schema)

    def may_read(self, tx: Transaction, schema: str | None, name: str) -> bool:
        """Whether this role has rights on such a table. Quick, but it may miss a temporary one."""
        return self.has_table(tx.connection, schema, name)

    def create_table(self, table: Table, *, temporary: bool = False) -> list[str]:
        """The statements that make a table and its indexes.

        `temporary` asks for a table whose creation does not commit the open transaction.
        """
        indexes = sorted(table.indexes, key=lambda index: str(index.name))
        create = self.render(CreateTable(table, if_not_exists=True))
        return [create, *map(self.create_index, indexes)]

    def create_index(self, index: Index) -> str:
        return self.render(CreateIndex(index, if_not_exists=True))

    def rename_table(self, schema: str | None, old: str, new: str) -> str:
        return unescape(f"ALTER TABLE {self.quote(schema, old)} RENAME TO {self.quote(new)}")

    def add_column(self, column: UserColumn, default: str | None) -> str:
        definition = self.render(CreateColumn(column)) + (f" DEFAULT {default}" if default else "")
        return f"ALTER TABLE {self.name_of(column.table)} ADD COLUMN {definition}"

    @abc.abstractmethod
    def change_column(self, column: UserColumn) -> list[str]:
        """The statements that give an existing column this one's type."""

    def index_term(self, column: UserColumn) -> str:
        return self.quote(column.name)

    def due_index(self, schema: str | None, table: str, name: str, terms: Sequence[str]) -> str:
        """The start of the statement for an index on the user's table."""
        listed = ", ".join(terms)
        return unescape(
            f"CREATE INDEX {self.quote(name)} ON {self.quote(schema, table)} ({listed})"
        )

    def notify_trigger(
        self, schema: str | None, table: str, name: str, scheduled: str | None
    ) -> str | None:
        """The optional trigger that wakes workers, where there is one."""
        return None

    def name_of(self, table: Table) -> str:
        return unescape(self.quote(table.schema, table.name))

    def render(self, element: CreateTable | CreateIndex | CreateColumn) -> str:
        sql = str(element.compile(dialect=self.driver)).strip()
        return sql.replace("%%", "%") if "format" in self.driver.paramstyle else sql
