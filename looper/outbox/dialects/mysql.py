"""MariaDB and MySQL, on InnoDB."""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from sqlalchemy import Column, Connection, String, Table, text
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError, ProgrammingError

from looper.errors import ConfigError
from looper.outbox.dialects.base import Dialect, Key, Trouble, raw

_NO_SUCH_INDEX = 1176
_CODES = {
    Trouble.BUSY: (1020, 1205, 1213, 1412, 3572),
    Trouble.MISSING: (1054, 1146, _NO_SUCH_INDEX),
    Trouble.REFUSED: (1292, 1364, 1442, 1643, 1644, 3819, 4025),
    Trouble.MISTAKE: (1044, 1045, 1049, 1142, 1143, 1267, 1305, 1698),
}


class MySQL(Dialect):
    drivers: ClassVar = {"pymysql": "pymysql", "mysqldb": "mysqlclient"}
    # UNIX_TIMESTAMP(NOW()) passes through the connection's zone, and is wrong for an hour a year.
    clock = "(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP'1970-01-01 00:00:00', UTC_TIMESTAMP(6)) / 1e6)"
    lock_rows = "FOR UPDATE SKIP LOCKED"
    insert_new = "INSERT IGNORE {}"
    by_key = "FORCE INDEX (PRIMARY)"
    partial_indexes = False
    _quote = "`"

    @property
    def _mariadb(self) -> bool:
        return bool(getattr(self.engine.dialect, "is_mariadb", False))

    def prepare(self, connection: Connection, patience: float) -> None:
        self._require(*(("MariaDB", (10, 6)) if self._mariadb else ("MySQL", (8, 0, 1))))
        raw(connection).autocommit(False)
        # REPEATABLE READ would lock the gaps between rows, and block the application's inserts.
        connection.exec_driver_sql("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # The idle limit ends the transaction of a frozen or cut-off worker, and frees its locks.
        settings = "innodb_lock_wait_timeout = 1, lock_wait_timeout = 1, "
        if self._mariadb:
            # From 1,000 keys it would turn an IN list into a join, and scan the table.
            settings += "in_predicate_conversion_threshold = 0, idle_transaction_timeout"
        else:
            settings += "wait_timeout"
        connection.exec_driver_sql(f"SET SESSION {settings} = {math.ceil(patience)}")

    def socket(self, driver_connection: Any) -> int | None:
        return int(getattr(driver_connection, "_sock", driver_connection).fileno())

    def complete(self, connection: Connection, table: Table) -> str | None:
        engine = table.kwargs.get(f"{self.engine.name}_engine", "InnoDB")
        if engine != "InnoDB":
            raise ConfigError(
                f"table {table.name!r} uses {engine}, which has no transactions; "
                f"run: ALTER TABLE {self.quote(table.name)} ENGINE=InnoDB"
            )
        # The ledger's key must compare as the table's does, whatever the database's default.
        query = text(
            "SELECT column_name, collation_name FROM information_schema.columns "
            "WHERE table_schema = coalesce(:schema, database()) AND table_name = :name"
        )
        for name, collation in connection.execute(
            query, {"schema": table.schema, "name": table.name}
        ):
            if name in table.c and isinstance(kind := table.c[name].type, String):
                kind.collation = collation
        return table.schema

    def by_range(self, connection: Connection, table: Table) -> str:
        # Where a range covers much of the table, the planner drops it and reads every pending row
        # before the cursor. Forcing prevents that, and naming all leaves it the choice of index.
        usable, name = ["PRIMARY"], self.quote(table.schema, table.name)
        for index in sorted(self.quote(index.name) for index in table.indexes):
            try:
                connection.execute(text(f"SELECT 1 FROM {name} FORCE INDEX ({index}) LIMIT 0"))
                usable.append(index)
            except DBAPIError as error:  # one that is ignored, or invisible
                if self.trouble(error) is not Trouble.MISSING:
                    raise
        return f"FORCE INDEX ({', '.join(usable)})"

    def among(self, columns: Sequence[str], keys: Sequence[Column[Any]]) -> str:
        return f"({', '.join(columns)}) IN :keys"

    def key_set(self, keys: Collection[Key], columns: Sequence[Column[Any]]) -> dict[str, Any]:
        nothing = None if len(columns) == 1 else (None,) * len(columns)
        return {"keys": tuple(keys) or (nothing,)}  # both drivers write a tuple as (a, b, ...)

    def checksum(self, sql: str) -> str:
        return f"coalesce(crc32({sql}), 0)"

    def size(self, sql: str, column: Column[Any]) -> str:
        return f"length({sql})"

    def without_waiting(self, update: str) -> str | None:
        # Not for the whole session: with no wait, MariaDB's SKIP LOCKED fails on a locked row.
        return f"SET STATEMENT innodb_lock_wait_timeout = 0 FOR {update}" if self._mariadb else None

    def trouble(self, error: DBAPIError) -> Trouble:
        code = error.orig.args[0] if error.orig and error.orig.args else None
        for trouble, codes in _CODES.items():
            if code in codes:
                return trouble
        # The server's own codes end below 5000. A trigger may choose any.
        if isinstance(error, IntegrityError | DataError) or (
            isinstance(code, int) and code >= 5000
        ):
            return Trouble.REFUSED
        return Trouble.MISTAKE if isinstance(error, ProgrammingError) else Trouble.OUTAGE
