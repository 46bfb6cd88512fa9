"""MariaDB's and MySQL's catalog."""

import re
from collections.abc import Sequence

from sqlalchemy import Connection, Index, String, Table
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateTable

from looper.db.dialects.base.catalog import Catalog, SessionZone, TableFacts
from looper.db.dialects.mysql.ops import CONVERTED
from looper.db.dialects.mysql.times import EPOCH
from looper.db.transaction import Transaction, unescape
from looper.db.types import UserColumn
from looper.errors import ConfigError

DEADLOCK = 1213
NO_SUCH_SAVEPOINT = 1305
_NO_SUCH_INDEX = 1176
_NO_SUCH_TABLE = 1146
_NO_RIGHTS_ON_TABLE = 1142  # which it also says of one that does not exist


def _encoding(collation: str) -> str:
    return "utf8" if collation.startswith("utf8") else collation.partition("_")[0]


def error_code(error: DBAPIError) -> int:
    code = error.orig.args[0] if error.orig and error.orig.args else None
    return code if isinstance(code, int) else 0


class MySQLCatalog(Catalog):
    partial_indexes = False
    ddl_commits = True

    def complete(self, tx: Transaction, table: Table) -> TableFacts:
        engine = table.kwargs.get(f"{self.driver.name}_engine", "InnoDB")
        if engine != "InnoDB":
            raise ConfigError(
                f"table {table.name!r} uses {engine}, which has no transactions; "
                f"run: ALTER TABLE {self.quote(table.name)} ENGINE=InnoDB"
            )
        columns = tx.rows(
            "SELECT column_name, collation_name, extra FROM information_schema.columns "
            "WHERE table_schema = coalesce(:schema, database()) AND table_name = :name",
            {"schema": table.schema, "name": table.name},
        )
        ours = _encoding(tx.scalar("SELECT @@collation_connection"))
        for name, collation, _ in columns:
            # The ledger's key must compare as the table's does, whatever the database's default.
            if name in table.c and isinstance(kind := table.c[name].type, String):
                kind.collation = collation
                table.c[name].info[CONVERTED] = _encoding(collation) != ours
        rewritten = {name for name, _, extra in columns if "on update" in str(extra).lower()}
        return TableFacts(table.schema, frozenset(rewritten), index_hint=self._hint(tx, table))

    def _hint(self, tx: Transaction, table: Table) -> str:
        # Where a range covers much of the table, the planner drops it and reads every pending row
        # before the position. Forcing prevents that, and naming all leaves it the choice of index.
        usable = ["PRIMARY"] if table.primary_key else []
        name = self.quote(table.schema, table.name)
        for index in sorted(self.quote(index.name) for index in table.indexes):
            try:
                tx.rows(f"SELECT 1 FROM {name} FORCE INDEX ({index}) LIMIT 0")
                usable.append(index)
            except DBAPIError as error:  # one that is ignored, or invisible
                if error_code(error) != _NO_SUCH_INDEX:
                    raise
        return f"FORCE INDEX ({', '.join(usable)})"

    def definition(self, tx: Transaction, schema: str | None, name: str) -> str:
        ((_, create, *_),) = tx.rows(f"SHOW CREATE TABLE {self.quote(schema, name)}")
        return re.sub(r" AUTO_INCREMENT=\d+", "", create)

    def namespace(self, tx: Transaction) -> str:
        return str(tx.scalar("SELECT database()"))

    def session_zone(self, tx: Transaction, instants: Sequence[int]) -> SessionZone:
        offsets = ", ".join(
            f"TIMESTAMPDIFF(SECOND, {EPOCH}, FROM_UNIXTIME({at:d})) - {at:d}" for at in instants
        )
        name = "IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone)"
        ((zone, *seconds),) = tx.rows(f"SELECT {name}, {offsets}")
        return SessionZone(zone, list(map(round, seconds)))

    def has_table(self, connection: Connection, schema: str | None, name: str) -> bool:
        # DESCRIBE, which SQLAlchemy sends, keeps a lock that would block the table's creation.
        preparer = self.driver.identifier_preparer
        table = ".".join(preparer.quote_identifier(part) for part in (schema, name) if part)
        try:
            connection.exec_driver_sql(f"SHOW CREATE TABLE {table}", ()).close()
        except DBAPIError as error:
            if error_code(error) in (_NO_SUCH_TABLE, _NO_RIGHTS_ON_TABLE):
                return False
            raise
        return True

    def may_read(self, tx: Transaction, schema: str | None, name: str) -> bool:
        # With no error to catch, whose traceback would keep the caller's dropped claims alive.
        query = (
            "SELECT 1 FROM information_schema.tables "
            "WHERE table_schema = coalesce(:schema, database()) AND table_name = :name"
        )
        return bool(tx.rows(query, {"schema": schema, "name": name}))

    def create_table(self, table: Table, *, temporary: bool = False) -> list[str]:
        # Each statement commits, so only a single one keeps the table from being seen half made.
        create = self.render(CreateTable(table, if_not_exists=True))
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            kind = "UNIQUE KEY" if index.unique else "KEY"
            columns = ", ".join(index.columns.keys())
            create = create.replace(
                "\n)", f",\n\t{kind} {unescape(self.quote(index.name))} ({columns})\n)"
            )
        return [create.replace("TABLE", "TEMPORARY TABLE", 1) if temporary else create]

    def create_index(self, index: Index) -> str:
        return self.render(CreateIndex(index))  # MySQL has no IF NOT EXISTS for it

    def index_term(self, column: UserColumn) -> str:
        # It indexes only the start of a TEXT. That is enough for a time or a status.
        return super().index_term(column) + ("(64)" if "TEXT" in type(column.type).__name__ else "")

    def rename_table(self, schema: str | None, old: str, new: str) -> str:
        return unescape(f"RENAME TABLE {self.quote(schema, old)} TO {self.quote(schema, new)}")

    def change_column(self, column: UserColumn) -> list[str]:
        definition = self.render(CreateColumn(column))
        return [f"ALTER TABLE {self.name_of(column.table)} MODIFY {definition}"]
