"""SQLite. One write lock stands in for row locks, and Python functions for those it lacks."""

import json
import os
import re
import sqlite3
import zlib
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from sqlalchemy import (
    URL,
    Column,
    Connection,
    Date,
    DateTime,
    Integer,
    Numeric,
    Table,
    TypeDecorator,
    event,
    text,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.types import UserDefinedType

from looper.errors import ConfigError
from looper.outbox import instants
from looper.outbox.dialects.base import Dialect, Key, Trouble, raw

_TROUBLES = {
    sqlite3.SQLITE_BUSY: Trouble.BUSY,
    sqlite3.SQLITE_LOCKED: Trouble.BUSY,
    sqlite3.SQLITE_CONSTRAINT: Trouble.REFUSED,
    sqlite3.SQLITE_ERROR: Trouble.MISTAKE,
    sqlite3.SQLITE_CANTOPEN: Trouble.MISTAKE,
    sqlite3.SQLITE_NOTADB: Trouble.MISTAKE,
    sqlite3.SQLITE_READONLY: Trouble.MISTAKE,
}


class AsStored(UserDefinedType[Any]):
    """A column whose values pass unconverted."""

    cache_ok = True

    def __init__(self, name: str = "NUMERIC") -> None:
        self.name = name

    def get_col_spec(self, **_: Any) -> str:
        return self.name


class AnyTime(TypeDecorator[Any]):
    """A reflected time column. SQLAlchemy's own type fails on the numbers that Prisma stores."""

    impl = AsStored
    cache_ok = True

    def __init__(self, date_only: bool) -> None:
        super().__init__()
        self.date_only = date_only

    def result_processor(self, dialect: Any, coltype: Any) -> Any:
        if self.date_only:
            return lambda value: value and instants.parse(value).date()
        return lambda value: value and instants.parse(value)


class SQLite(Dialect):
    drivers: ClassVar = {"pysqlite": "pysqlite3"}
    isolation = "SERIALIZABLE"
    clock = ":clock"  # the database's clock is this machine's
    lock_rows = ""
    insert_new = "INSERT OR IGNORE {}"

    @staticmethod
    def engine_options(url: URL) -> dict[str, Any]:
        on_disk = url.database and ":memory:" not in url.database and "mode" not in url.query
        return {"max_overflow": -1, "connect_args": {"timeout": 30}} if on_disk else {}

    def before_connecting(self) -> None:
        path = self.engine.url.database or ""
        # Connecting would create an empty database, and hide the mistake.
        if os.path.isabs(path) and not os.path.exists(path):
            raise ConfigError(f"there is no SQLite file at {path}; check the path in the URL")

    def prepare(self, connection: Connection, patience: float) -> None:
        self._require("SQLite", (3, 31))
        if hasattr(raw(connection), "autocommit"):
            raw(connection).autocommit = getattr(sqlite3, "LEGACY_TRANSACTION_CONTROL", None)
        raw(connection).isolation_level = None
        raw(connection).rollback()
        # Short, because Looper retries by itself, and must stay able to stop meanwhile.
        raw(connection).execute("PRAGMA busy_timeout = 20")
        connection.info["looper_own"] = True
        self.adopt(connection)

    def adopt(self, connection: Connection) -> None:
        if not connection.info.get("looper"):
            define = raw(connection).create_function
            define("looper_time", 2, instants.in_numbered_zone, deterministic=True)
            define("looper_crc", 1, zlib.crc32, deterministic=True)
            define("looper_unhex", 1, bytes.fromhex, deterministic=True)
            connection.info["looper"] = True

    def before_writing(self, connection: Connection) -> None:
        if not raw(connection).in_transaction:
            # On the application's connections, `begin_for_application` has to hear of it.
            own = "looper_own" in connection.info
            (raw(connection).execute if own else connection.exec_driver_sql)("BEGIN IMMEDIATE")

    def begin_for_application(self, connection: Connection) -> None:
        # The driver begins a transaction only for a plain INSERT, UPDATE or DELETE, and releasing
        # a savepoint outside one commits. But to begin before the first write would have a lazy
        # load lock out every writer. So savepoints are put off until there is a transaction.
        savepoints: list[str] = []
        database = raw(connection)

        @event.listens_for(connection, "before_cursor_execute", retval=True)
        def begin_late(_c: object, _cursor: object, sql: str, params: Any, *_: object) -> Any:
            verb = sql.lstrip()[:9].upper()
            if not database.in_transaction:
                if verb == "SAVEPOINT":
                    savepoints.append(sql)
                    return "SELECT 1", params
                if verb.startswith(("RELEASE", "ROLLBACK")):
                    del savepoints[-1:]
                    return "SELECT 1", params
                if not verb.startswith("SELECT"):
                    try:
                        for each in ["BEGIN IMMEDIATE", *savepoints]:
                            database.execute(each)
                    except sqlite3.Error as error:  # SQLAlchemy 2.0 would not wrap it here
                        raise DBAPIError.instance(None, None, error, sqlite3.Error) from None
                    savepoints.clear()
                    return ("SELECT 1" if verb.startswith("BEGIN") else sql), params
            return sql, params

    def socket(self, driver_connection: Any) -> int | None:
        return None

    def complete(self, connection: Connection, table: Table) -> str | None:
        for column in table.c:
            if isinstance(column.type, Date | DateTime):
                column.type = AnyTime(isinstance(column.type, Date))
            elif type(column.type).__name__ == "NullType":
                column.type = AsStored("BLOB")
            elif isinstance(column.type, Numeric) and type(column.type).__name__ == "NUMERIC":
                # So is any type name that SQLite doesn't know, such as UUID, whatever it holds.
                column.type = column.type if column.type.precision else AsStored()
        return table.schema

    def recycles_keys(self, connection: Connection, table: Table) -> bool:
        master = f"{self.quote(table.schema or 'main')}.sqlite_master"
        query = text(f"SELECT sql FROM {master} WHERE name = :name COLLATE NOCASE")
        definition = connection.scalar(query, {"name": table.name}) or ""
        return [isinstance(key.type, Integer) for key in table.primary_key] == [True] and (
            not re.search(r"\bAUTOINCREMENT\b", definition, re.I)
        )

    def version(self, schema: str | None) -> str | None:
        return f"PRAGMA {self.quote(schema or 'main')}.data_version"

    def among(self, columns: Sequence[str], keys: Sequence[Column[Any]]) -> str:
        paths = ["$"] if len(columns) == 1 else [f"$[{n}]" for n in range(len(columns))]
        values = ", ".join(map(_from_json, paths))
        return f"({', '.join(columns)}) IN (SELECT {values} FROM json_each(:keys))"

    def key_set(self, keys: Collection[Key], columns: Sequence[Column[Any]]) -> dict[str, Any]:
        return {"keys": _encode(list(keys))}

    def checksum(self, sql: str) -> str:
        return f"CASE WHEN {sql} IS NULL THEN 0 ELSE looper_crc(CAST({sql} AS BLOB)) END"

    def size(self, sql: str, column: Column[Any]) -> str:
        return f"length({sql})"

    def join(self, parts: Sequence[str]) -> str:
        pattern = ",".join(part if part.isdigit() else "%s" for part in parts)
        return f"printf({', '.join([repr(pattern), *(p for p in parts if not p.isdigit())])})"

    def trouble(self, error: DBAPIError) -> Trouble:
        if str(error.orig).startswith(("no such table", "no such column")):
            return Trouble.MISSING
        return _TROUBLES.get(getattr(error.orig, "sqlite_errorcode", 0) & 0xFF, Trouble.OUTAGE)


def _to_json(value: object) -> object:
    # JSON has no bytes, and any column may hold them, whatever its declared type.
    return {"hex": value.hex()} if isinstance(value, bytes | memoryview) else str(value)


_encode = json.JSONEncoder(default=_to_json, ensure_ascii=False, check_circular=False).encode


def _from_json(path: str) -> str:
    kind, value = "type", "value"
    if path != "$":
        kind, value = f"json_type(value, '{path}')", f"json_extract(value, '{path}')"
    blob = f"looper_unhex(json_extract(value, '{path}.hex'))"
    return f"CASE {kind} WHEN 'object' THEN {blob} ELSE {value} END"
