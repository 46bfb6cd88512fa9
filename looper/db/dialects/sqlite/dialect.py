"""Connections to SQLite, and its errors."""

import contextlib
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import tzinfo
from typing import ClassVar

from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import DBAPIError

from looper.db import checksums
from looper.db.dialects.base.dialect import Dialect, Watcher
from looper.db.dialects.sqlite.catalog import SQLiteCatalog
from looper.db.dialects.sqlite.drivers import execute, in_transaction, with_sqlite3
from looper.db.dialects.sqlite.keys import SQLiteKeys
from looper.db.dialects.sqlite.ops import SQLiteFlowOps, SQLiteOps
from looper.db.dialects.sqlite.tasks import SQLiteTasks
from looper.db.dialects.sqlite.times import SQLiteTimes, in_numbered_zone
from looper.db.errors import ErrorKind
from looper.db.times import TimeColumn
from looper.db.transaction import driver_of, unescape
from looper.db.types import DriverObject, UserColumn
from looper.errors import ConfigError

_KINDS = {
    sqlite3.SQLITE_BUSY: ErrorKind.BUSY,
    sqlite3.SQLITE_LOCKED: ErrorKind.BUSY,
    sqlite3.SQLITE_CONSTRAINT: ErrorKind.REFUSED,
    sqlite3.SQLITE_ERROR: ErrorKind.MISTAKE,
    sqlite3.SQLITE_CANTOPEN: ErrorKind.MISTAKE,
    sqlite3.SQLITE_NOTADB: ErrorKind.MISTAKE,
    sqlite3.SQLITE_READONLY: ErrorKind.MISTAKE,
}
# Short, because Looper retries by itself, and must stay able to stop meanwhile.
_BUSY_MILLISECONDS = 20
_LEGACY_CONTROL = getattr(sqlite3, "LEGACY_TRANSACTION_CONTROL", None)  # from Python 3.12


class VersionPoller(Watcher):
    """Asks SQLite whether another connection has committed, which costs microseconds."""

    sees_every_write = True

    def start(self, schema: str | None, table: str) -> bool:
        self._query = unescape(f"PRAGMA {self.dialect.quote(schema or 'main')}.data_version")
        self._seen: object = None
        return True

    def wait(self) -> None:
        time.sleep(0.03)

    def changed(self) -> bool:
        before = self._seen
        with contextlib.suppress(sqlite3.OperationalError):  # locked: look again next time
            self._seen = execute(self.connection, self._query)
        return self._seen != before


class SQLite(Dialect):
    drivers: ClassVar = {"pysqlite": "pysqlite3", "aiosqlite": "aiosqlite"}
    usual_driver = "sqlite"
    keys = SQLiteKeys
    ops = SQLiteOps
    flow_ops = SQLiteFlowOps
    tasks = SQLiteTasks()
    catalog_class = SQLiteCatalog
    watcher = VersionPoller
    clock = ":clock"  # the database's clock is this machine's
    # A second writer would sleep and poll, and each commit empties the others' page caches.
    connections = 1
    in_process = True
    loosely_typed = True

    @classmethod
    def engine_options(cls, url: URL) -> dict[str, object]:
        on_disk = not cls.is_in_memory(url) and "mode" not in url.query
        return {"max_overflow": -1, "connect_args": {"timeout": 30}} if on_disk else {}

    @classmethod
    def anchored(cls, url: URL) -> URL:
        if cls.is_in_memory(url) or "uri" in url.query or os.path.isabs(url.database or ""):
            return url
        return url.set(database=os.path.join(os.getcwd(), url.database or ""))

    @classmethod
    def is_in_memory(cls, url: URL) -> bool:
        return not url.database or ":memory:" in url.database or url.query.get("mode") == "memory"

    def before_connecting(self) -> None:
        path = self.engine.url.database or ""
        # Connecting would create an empty database, and hide the mistake.
        if os.path.isabs(path) and not os.path.exists(path):
            raise ConfigError(f"there is no SQLite file at {path}; check the path in the URL")

    def configure(self, connection: Connection, patience: float) -> bool:
        self.require("SQLite", (3, 31))
        with_sqlite3(connection, _begin_nothing)
        execute(connection, f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")
        connection.info["looper_own"] = True
        self.adopt(connection)
        return True

    def socket(self, connection: Connection) -> int | None:
        return None

    def after_begin(self, connection: Connection) -> None:
        # A transaction that a listener began could not go from reading to writing.
        if in_transaction(connection):
            driver_of(connection).commit()

    def begin_writing(self, connection: Connection) -> None:
        if in_transaction(connection):
            return
        if "looper_own" in connection.info:
            execute(connection, "BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # for `_LateBegin` to hear of it

    def commit(self, connection: Connection, commit: Callable[[], None], *, urgent: bool) -> None:
        if not urgent:
            return commit()
        # While a commit waits for the readers to finish, new ones have to wait for it.
        execute(connection, "PRAGMA busy_timeout = 500")
        try:
            commit()
        finally:
            execute(connection, f"PRAGMA busy_timeout = {_BUSY_MILLISECONDS}")

    def adopt(self, connection: Connection) -> None:
        if not connection.info.get("looper_functions"):
            define = driver_of(connection).create_function
            define("looper_time", 2, in_numbered_zone, deterministic=True)
            define("looper_crc", 1, zlib.crc32, deterministic=True)
            define("looper_unhex", 1, bytes.fromhex, deterministic=True)
            define("looper_loads", 1, json.loads, deterministic=True)
            define("looper_overwritten", 2, checksums.overwritten, deterministic=True)
            connection.info["looper_functions"] = True

    @contextlib.contextmanager
    def transaction_for_session(self, connection: Connection) -> Iterator[None]:
        self.adopt(connection)
        with contextlib.ExitStack() as stack:
            if _LEGACY_CONTROL is not None and with_sqlite3(connection, _commits_nothing):
                _set_autocommit(connection, _LEGACY_CONTROL)
                stack.callback(_set_autocommit, connection, True)
            with connection.begin():
                event.listen(connection, "before_cursor_execute", _LateBegin(), retval=True)
                yield

    def error_kind(self, error: DBAPIError) -> ErrorKind:
        if str(error.orig).startswith(("no such table", "no such column")):
            return ErrorKind.MISSING
        return _KINDS.get(getattr(error.orig, "sqlite_errorcode", 0) & 0xFF, ErrorKind.UNEXPLAINED)

    def is_decoding_error(self, error: DBAPIError) -> bool:
        return "Could not decode" in str(error.orig)

    def time_column(self, sql: str, column: UserColumn, zone: tzinfo | None) -> TimeColumn:
        return SQLiteTimes(sql, column, zone)

    def as_stored(self, sql: str) -> str:
        return f"+{sql}"  # an expression has no declared type for `detect_types` to go by

    def checksum(self, sql: str) -> str:
        return f"CASE WHEN {sql} IS NULL THEN 0 ELSE looper_crc(CAST({sql} AS BLOB)) END"

    def group_id(self, names: Sequence[str], columns: Sequence[UserColumn]) -> str:
        # Each comparison goes by the column's collation, which may be NOCASE or RTRIM.
        parts = [
            f"CASE WHEN typeof({name}) <> 'text' THEN quote({name}) "
            f"WHEN {name} = rtrim(lower({name})) THEN quote(rtrim(lower({name}))) "
            f"WHEN {name} = lower({name}) THEN quote(lower({name})) "
            f"WHEN {name} = rtrim({name}) THEN quote(rtrim({name})) ELSE quote({name}) END"
            for name in names
        ]
        return parts[0] if len(parts) == 1 else self.join(parts)

    def join(self, parts: Sequence[str]) -> str:
        pattern = ",".join(part if part.isdigit() else "%s" for part in parts)
        return f"printf({', '.join([repr(pattern), *(p for p in parts if not p.isdigit())])})"

    def overwritten(self, then: str, now: str) -> str:
        return f"({then} <> {now} AND looper_overwritten({then}, {now}))"


def _begin_nothing(driver: DriverObject) -> None:
    """Leave it to Looper to begin transactions."""
    if _LEGACY_CONTROL is not None:
        driver.autocommit = _LEGACY_CONTROL
    driver.isolation_level = None
    driver.commit()


def _commits_nothing(driver: DriverObject) -> bool:
    return driver.autocommit is True


def _set_autocommit(connection: Connection, value: object) -> None:
    if not connection.invalidated:
        with_sqlite3(connection, lambda driver: setattr(driver, "autocommit", value))


class _LateBegin:
    """Begins the transaction of `claim.session` at its first write.

    The driver begins one only for a plain INSERT, UPDATE or DELETE, and releasing a savepoint
    outside one commits. But to begin before the first write would have a lazy load lock out every
    writer. So savepoints are put off until there is a transaction.
    """

    def __init__(self) -> None:
        self._savepoints: list[str] = []

    def __call__(
        self, connection: Connection, _cursor: object, sql: str, params: object, *_: object
    ) -> tuple[str, object]:
        verb = sql.lstrip()[:9].upper()
        if in_transaction(connection) or verb.startswith("SELECT"):
            return sql, params
        if verb == "SAVEPOINT":
            self._savepoints.append(sql)
        elif verb.startswith(("RELEASE", "ROLLBACK")):
            del self._savepoints[-1:]
        else:
            self._begin(connection)
            if not verb.startswith("BEGIN"):
                return sql, params
        return "SELECT 1", params

    def _begin(self, connection: Connection) -> None:
        try:
            for each in ["BEGIN IMMEDIATE", *self._savepoints]:
                execute(connection, each)
        except sqlite3.Error as error:  # SQLAlchemy 2.0 would not wrap it here
            raise DBAPIError.instance(None, None, error, sqlite3.Error) from None
        self._savepoints.clear()
