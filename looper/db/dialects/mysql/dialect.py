"""Connections to MariaDB and MySQL, and their errors."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from datetime import tzinfo
from typing import ClassVar

from sqlalchemy import Connection, Enum, String
from sqlalchemy.exc import DBAPIError, IntegrityError, ProgrammingError

from looper.db.dialects.base.dialect import Dialect
from looper.db.dialects.mysql import galera
from looper.db.dialects.mysql.catalog import DEADLOCK, NO_SUCH_SAVEPOINT, MySQLCatalog, error_code
from looper.db.dialects.mysql.flow import MariaDBFlowOps, MySQLFlowOps
from looper.db.dialects.mysql.ops import MariaDBOps, MySQLKeys, MySQLOps
from looper.db.dialects.mysql.tasks import MariaDBTasks, MySQLTasks
from looper.db.dialects.mysql.times import MySQLTextTimes, MySQLTimes, MySQLTimestamps
from looper.db.errors import ErrorKind
from looper.db.times import TimeColumn
from looper.db.transaction import cursor_of, driver_of
from looper.db.types import DriverObject, UserColumn
from looper.errors import ConfigError

_KINDS = {
    **dict.fromkeys([1020, 1205, 1213, 1412, 3572], ErrorKind.BUSY),
    **dict.fromkeys([1054, 1146, 1176], ErrorKind.MISSING),
    **dict.fromkeys([3819, 4025], ErrorKind.REFUSED),
    **dict.fromkeys([1044, 1045, 1049, 1142, 1143, 1267, 1305, 1698], ErrorKind.MISTAKE),
}


class MySQL(Dialect):
    drivers: ClassVar = {
        "pymysql": "pymysql[rsa]",
        "mysqldb": "mysqlclient",
        "aiomysql": "aiomysql",
    }
    usual_driver = "mysql+pymysql"
    keys = MySQLKeys
    ops: ClassVar[type[MySQLOps]] = MySQLOps
    flow_ops: ClassVar[type[MySQLFlowOps]] = MySQLFlowOps
    tasks = MySQLTasks()
    catalog_class = MySQLCatalog
    typed_times = MySQLTimes
    text_times = MySQLTextTimes
    # UNIX_TIMESTAMP(NOW()) passes through the connection's zone, and is wrong for an hour a year.
    clock = "(TIMESTAMPDIFF(MICROSECOND, TIMESTAMP'1970-01-01 00:00:00', UTC_TIMESTAMP(6)) / 1e6)"
    quick_claim = 750
    zero_marks_are_common = True
    quote_mark = "`"

    def configure(self, connection: Connection, patience: float) -> bool:
        self._check_driver(connection)
        self.adopt(connection)
        settings = self._own_settings(connection, math.ceil(patience))
        driver_of(connection).autocommit(False)
        cursor = cursor_of(connection)
        # REPEATABLE READ would lock the gaps between rows, and block the application's inserts.
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        cursor.execute(
            "SET SESSION innodb_lock_wait_timeout = 1, lock_wait_timeout = 1, "
            f"sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = DEFAULT, {settings}"
        )
        connection.info["looper_patient"] = True
        return True

    def _check_driver(self, connection: Connection) -> None:
        if self.engine.driver == "pymysql" and self.engine.dialect.loaded_dbapi.VERSION < (1, 2, 4):
            cursor = cursor_of(connection)
            cursor.execute("SELECT @@sql_mode")
            if "NO_BACKSLASH_ESCAPES" in str(cursor.fetchone()):
                raise ConfigError(
                    "this PyMySQL escapes a set of keys wrongly under NO_BACKSLASH_ESCAPES; "
                    "run: pip install -U 'pymysql[rsa]'"
                )

    def _own_settings(self, connection: Connection, idle_seconds: int) -> str:
        """The idle limit frees the locks of a frozen or cut-off worker."""
        self.require("MySQL", (8, 0, 1))
        # A sort fails unless fifteen whole rows fit in its buffer, which grows only as needed.
        return f"sort_buffer_size = 268435456, wait_timeout = {idle_seconds}"

    def adopt(self, connection: Connection) -> None:
        own: DriverObject = connection.connection.driver_connection
        if self.engine.driver == "aiomysql" and "escape" not in vars(own):
            own.escape = functools.partial(_escape_lists, weakref.proxy(own), type(own).escape)

    def socket(self, connection: Connection) -> int | None:
        # Only mysqlclient has a public way to it. `tests/db/test_internals.py` has the canary.
        own: DriverObject = connection.connection.driver_connection
        if self.engine.driver == "aiomysql":
            return int(own._writer.get_extra_info("socket").fileno())
        owner: DriverObject = getattr(own, "_sock", own)
        return int(owner.fileno())

    def error_kind(self, error: DBAPIError) -> ErrorKind:
        if error_code(error) == NO_SUCH_SAVEPOINT and _follows_deadlock(error):
            return ErrorKind.BUSY
        if kind := _KINDS.get(error_code(error)):
            return kind
        if isinstance(error, IntegrityError):
            return ErrorKind.REFUSED
        return ErrorKind.MISTAKE if isinstance(error, ProgrammingError) else ErrorKind.UNEXPLAINED

    def time_column(self, sql: str, column: UserColumn, zone: tzinfo | None) -> TimeColumn:
        if type(column.type).__name__ == "TIMESTAMP":
            return MySQLTimestamps(sql, column, zone)
        return super().time_column(sql, column, zone)

    def sortable(self, sql: str, column: UserColumn) -> str:
        # An enum sorts by its place in the list, but is compared with text as text.
        is_enum = isinstance(column.type, Enum)
        return f"CAST({sql} AS UNSIGNED)" if is_enum else super().sortable(sql, column)

    def group_id(self, names: Sequence[str], columns: Sequence[UserColumn]) -> str:
        # A text's weights are what its collation compares. Most also ignore spaces at the end.
        parts = [
            f"weight_string(rtrim({name}))"
            if isinstance(column.type, String)
            else f"concat({name})"
            for name, column in zip(names, columns, strict=True)
        ]
        joined = self.join([f"coalesce(hex({part}), 'null')" for part in parts])
        return f"CONVERT(left(sha2({joined}, 256), 32) USING ascii)"

    def checksum(self, sql: str) -> str:
        return f"coalesce(crc32({sql}), 0)"


class MariaDB(MySQL):
    ops = MariaDBOps
    flow_ops = MariaDBFlowOps
    tasks = MariaDBTasks()

    def _own_settings(self, connection: Connection, idle_seconds: int) -> str:
        self.require("MariaDB", (10, 6))
        # From 1,000 keys it would turn an IN list into a join, and scan the table.
        own = f"in_predicate_conversion_threshold = 0, idle_transaction_timeout = {idle_seconds}"
        return f"{own}, {galera.CATCH_UP}" if galera.detect(connection) else own

    def catch_up(self, connection: Connection) -> None:
        galera.catch_up(connection)


def _follows_deadlock(error: BaseException) -> bool:
    """A deadlock ends the transaction. A flush then fails to undo its savepoint, and says that."""
    earlier = error.__context__
    if isinstance(earlier, DBAPIError) and error_code(earlier) == DEADLOCK:
        return True
    return earlier is not None and _follows_deadlock(earlier)


def _escape_lists(own: DriverObject, escape: Callable[..., str], value: object) -> str:
    """aiomysql can't write a tuple as (a, b, ...), which the other drivers do, nor bytes in one."""
    if isinstance(value, tuple):
        return f"({','.join(_escape_lists(own, escape, each) for each in value)})"
    return f"_binary X'{value.hex()}'" if isinstance(value, bytes) else escape(own, value)
