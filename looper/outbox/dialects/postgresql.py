"""PostgreSQL. Behind a pooler nothing outlives a transaction, so PgBouncer works in any mode."""

import re
from collections.abc import Collection, Sequence
from typing import Any, ClassVar
from uuid import UUID

from sqlalchemy import (
    URL,
    Column,
    Connection,
    Enum,
    Integer,
    LargeBinary,
    String,
    Table,
    Uuid,
    text,
)
from sqlalchemy.exc import DBAPIError

from looper.outbox.dialects.base import Dialect, Key, Trouble, escape, raw, unescape

# Errors while connecting carry no SQLSTATE.
_MISTAKE = re.compile(
    "authentication failed|does not exist|pg_hba.conf|no password supplied|no such (user|database)"
    "|invalid (connection option|dsn)|permission denied"
)
_SETTINGS = (
    # A queue's statistics are always stale, and make a scan or a sort of it look cheap. A plan
    # that was prepared while the ledger was empty would go on scanning it once it is full.
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_sort = off",
    "jit = off",
    "plan_cache_mode = force_generic_plan",
    # Under deadlock_timeout, so that the application is never chosen as the victim.
    "lock_timeout = 50",
)


class PostgreSQL(Dialect):
    drivers: ClassVar = {"psycopg": "psycopg[binary]", "psycopg2": "psycopg2-binary"}
    clock = "(SELECT date_part('epoch', statement_timestamp()))"
    # Every transaction with a lower id than this had ended.
    horizon = "CAST(mod(txid_snapshot_xmin(txid_current_snapshot()), 4294967296) AS text)"
    lock_rows = "FOR NO KEY UPDATE SKIP LOCKED"
    insert_new = "INSERT {} ON CONFLICT DO NOTHING"

    @staticmethod
    def engine_options(url: URL) -> dict[str, Any]:
        unprepared = {"prepare_threshold": None} if url.get_driver_name() == "psycopg" else {}
        return Dialect.engine_options(url) | {"connect_args": unprepared}

    def prepare(self, connection: Connection, patience: float) -> None:
        self._require("PostgreSQL", (12,))
        raw(connection).autocommit = False
        settings = [
            *_SETTINGS,
            f"idle_in_transaction_session_timeout = {min(patience, 3600) * 1000:.0f}",
        ]
        # A pooler makes up the process id that it tells its clients.
        told = raw(connection).info.backend_pid
        pooled = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar() != told
        if self.engine.driver == "psycopg":
            raw(connection).prepare_threshold = None if pooled else 1
        if pooled:
            connection.info["looper_begin"] = "; ".join(
                [
                    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
                    *(f"SET LOCAL {s}" for s in settings),
                ]
            )
        else:
            settings.append("default_transaction_isolation = 'read committed'")
            connection.exec_driver_sql("; ".join(f"SET {setting}" for setting in settings))

    def begin(self, connection: Connection) -> None:
        if statements := connection.info.get("looper_begin"):
            connection.exec_driver_sql(statements)

    def complete(self, connection: Connection, table: Table) -> str | None:
        for column in table.c:
            while hasattr(column.type, "data_type"):  # a domain
                column.type = column.type.data_type
        name = unescape(self.quote(table.schema, table.name))
        query = text(
            "SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
            "WHERE pg_class.oid = to_regclass(:name)"
        )
        return str(connection.scalar(query, {"name": name}))

    def untouched(self, connection: Connection, table: str) -> str | None:
        # Rights on each of a table's columns do not reach its system columns.
        query = text("SELECT has_table_privilege(CAST(:name AS text), 'SELECT')")
        if not connection.scalar(query, {"name": unescape(table)}):
            return None
        return f"age({table}.xmin) > (SELECT age(CAST(CAST(:horizon AS text) AS xid)))"

    def among(self, columns: Sequence[str], keys: Sequence[Column[Any]]) -> str:
        types = [key.type.compile(self.engine.dialect).partition(" COLLATE ")[0] for key in keys]
        arrays = [f"CAST(:keys_{n} AS {escape(name)}[])" for n, name in enumerate(types)]
        if len(columns) == 1:
            return f"{columns[0]} = ANY({arrays[0]})"
        return f"({', '.join(columns)}) IN (SELECT * FROM unnest({', '.join(arrays)}))"

    def key_set(self, keys: Collection[Key], columns: Sequence[Column[Any]]) -> dict[str, Any]:
        parts = [keys] if len(columns) == 1 else [[k[n] for k in keys] for n in range(len(columns))]
        return {f"keys_{n}": _array(list(part), columns[n]) for n, part in enumerate(parts)}

    def checksum(self, sql: str) -> str:
        return f"coalesce(hashtext(nullif(CAST({sql} AS text) COLLATE \"C\", '')), 0)"

    def size(self, sql: str, column: Column[Any]) -> str:
        if isinstance(column.type, String | LargeBinary) and not isinstance(column.type, Enum):
            return f"octet_length({sql})"
        # pg_column_size would give the compressed size, which can be a hundredth of it.
        return f"octet_length(CAST({sql} AS text))"

    def trouble(self, error: DBAPIError) -> Trouble:
        code = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None)
        if not code:
            return Trouble.MISTAKE if _MISTAKE.search(str(error.orig)) else Trouble.OUTAGE
        if code in ("55P03", "40P01", "40001"):
            return Trouble.BUSY
        if code in ("42P01", "42703"):
            return Trouble.MISSING
        if code[:2] in ("08", "25", "26", "53", "57", "58", "72", "F0", "XX"):
            return Trouble.OUTAGE
        # A trigger may raise any code that it likes.
        return Trouble.MISTAKE if code[:2] in ("0A", "28", "3D", "3F", "42") else Trouble.REFUSED


def _array(values: list[Any], column: Column[Any]) -> Any:
    """The drivers take several times as long to write out a list of the usual keys."""
    if isinstance(column.type, Integer):
        return f"{{{str(values)[1:-1]}}}"
    if isinstance(column.type, Uuid) and set(map(type, values)) == {UUID}:
        return f"{{{','.join([value.hex for value in values])}}}"
    return values
