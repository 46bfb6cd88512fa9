"""Connections to PostgreSQL, and its errors."""

import contextlib
import re
import selectors
import time
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from sqlalchemy import URL, Connection, Enum, Integer, LargeBinary, String
from sqlalchemy.exc import DBAPIError

from looper.db.dialects.base.dialect import Dialect, Watcher
from looper.db.dialects.postgresql.catalog import PostgreSQLCatalog
from looper.db.dialects.postgresql.drivers import driver_for
from looper.db.dialects.postgresql.flow import PostgreSQLFlowOps
from looper.db.dialects.postgresql.ops import PostgreSQLKeys, PostgreSQLOps
from looper.db.dialects.postgresql.tasks import PostgreSQLTasks
from looper.db.dialects.postgresql.times import PostgreSQLTextTimes, PostgreSQLTimes
from looper.db.errors import ErrorKind
from looper.db.transaction import Transaction, cursor_of, driver_of, unescape
from looper.db.types import UserColumn, Value

# Errors while connecting carry no SQLSTATE.
_MISTAKE = re.compile(
    "authentication failed|does not exist|pg_hba.conf|no password supplied|no such (user|database)"
    "|invalid (connection option|dsn)|permission denied"
)
_KINDS = {  # by SQLSTATE, or by its class
    **dict.fromkeys(["55P03", "40P01", "40001"], ErrorKind.BUSY),
    **dict.fromkeys(["42P01", "42703"], ErrorKind.MISSING),
    "23": ErrorKind.REFUSED,
    **dict.fromkeys(["0A", "22", "28", "3D", "3F", "42"], ErrorKind.MISTAKE),
}
_PREPARING = ("psycopg", "psycopg_async")
_SETTINGS = {
    # A queue's statistics are always stale, and make a scan or a sort of it look cheap. A plan
    # that was prepared while the ledger was empty would go on scanning it once it is full.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
    # Under deadlock_timeout, so that the application is never chosen as the victim.
    "lock_timeout": "50",
    # With fewer, a position that was read would not find its row again.
    "extra_float_digits": "3",
    "default_transaction_isolation": "read committed",  # for statements that commit by themselves
}


class Listener(Watcher):
    """Hears the optional trigger."""

    def start(self, schema: str | None, table: str) -> bool:
        # A pooler would pass the notifications to whoever gets the server's connection next.
        if _is_behind_pooler(self.connection):
            return False
        driver_of(self.connection).commit()
        driver_of(self.connection).autocommit = True
        self._driver = driver_for(self.connection)
        tx = Transaction(self.connection, time.time, self.dialect.begin_writing)
        self._driver.keep_no_notifications()
        found = tx.rows(
            "SELECT tgrelid FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid "
            "WHERE tgrelid = to_regclass(CAST(:name AS text)) AND proname = 'looper_notify'",
            {"name": unescape(self.dialect.quote(schema, table))},
        )
        for (table_id,) in found:
            cursor_of(self.connection).execute(f"LISTEN looper_{table_id:d}")
        self._descriptor, self._heard = self._driver.socket(), False
        return bool(found)

    def wait(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._descriptor, selectors.EVENT_READ)
            self._heard = bool(selector.select(0.5))

    def changed(self) -> bool:
        if self._heard:
            self._driver.read_notifications()
        return self._heard


class PostgreSQL(Dialect):
    drivers: ClassVar = {
        "psycopg": "psycopg[binary]",
        "psycopg2": "psycopg2-binary",
        "psycopg_async": "psycopg[binary]",
        "asyncpg": "asyncpg",
    }
    usual_driver = "postgresql+psycopg"
    keys = PostgreSQLKeys
    ops = PostgreSQLOps
    flow_ops = PostgreSQLFlowOps
    tasks = PostgreSQLTasks()
    catalog_class = PostgreSQLCatalog
    typed_times = PostgreSQLTimes
    text_times = PostgreSQLTextTimes
    watcher = Listener
    largest_set = 32_000
    slow_begin = True
    clock = "(SELECT date_part('epoch', statement_timestamp()))"
    given_clock = "CAST(:clock AS float8)"

    @classmethod
    def engine_options(cls, url: URL) -> dict[str, object]:
        unprepared = {"prepare_threshold": None} if url.get_driver_name() in _PREPARING else {}
        return super().engine_options(url) | {"connect_args": unprepared}

    def configure(self, connection: Connection, patience: float) -> bool:
        self.require("PostgreSQL", (12,))
        driver = driver_for(connection)
        if connection.info.get("looper_mode", ()) != driver.mode():
            driver_of(connection).commit()
            connection.dialect.set_isolation_level(driver_of(connection), "READ COMMITTED")
            connection.info["looper_mode"] = driver.mode()
        pooled = _is_behind_pooler(connection)
        # The idle limit ends the transaction of a frozen or cut-off worker, and frees its locks.
        idle = {"idle_in_transaction_session_timeout": f"{min(patience, 3600) * 1000:.0f}"}
        driver.apply(_SETTINGS | idle, pooled=pooled)
        return not pooled

    def connect_errors(self) -> tuple[type[Exception], ...]:
        if self.engine.driver != "asyncpg":
            return super().connect_errors()
        own = self.engine.dialect.loaded_dbapi.asyncpg  # SQLAlchemy 2.0 passes these on as they are
        return (*super().connect_errors(), OSError, own.PostgresError, own.InterfaceError)

    def socket(self, connection: Connection) -> int | None:
        return driver_for(connection).socket()

    def autocommit(self, tx: Transaction) -> contextlib.AbstractContextManager[None]:
        driver = driver_for(tx.connection)
        # What a listener sets, and the settings behind a pooler, last for one transaction.
        if tx.listened_to or driver.in_transaction():
            return contextlib.nullcontext()
        return driver.autocommit()

    @contextlib.contextmanager
    def transaction_for_session(self, connection: Connection) -> Iterator[None]:
        # The driver can't change the level inside a transaction that a listener has left open.
        if not driver_for(connection).in_transaction():
            connection.execution_options(isolation_level="READ COMMITTED")
        elif connection.default_isolation_level != "READ COMMITTED":
            driver_of(connection).commit()
            connection.execution_options(isolation_level="READ COMMITTED")
        with connection.begin():
            yield

    def error_kind(self, error: DBAPIError) -> ErrorKind:
        code = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None)
        if not code:
            return ErrorKind.MISTAKE if _MISTAKE.search(str(error.orig)) else ErrorKind.UNEXPLAINED
        return _KINDS.get(code) or _KINDS.get(code[:2], ErrorKind.UNEXPLAINED)

    def json_parser(self, connection: Connection, code: object) -> Callable[[str], Value] | None:
        return driver_for(connection).json_parser(code)

    def unparsed(self, sql: str) -> str:
        return f"CAST({sql} AS text)"

    def checksum(self, sql: str) -> str:
        return f"coalesce(hashtext(nullif(CAST({sql} AS text) COLLATE \"C\", '')), 0)"

    def group_id(self, names: Sequence[str], columns: Sequence[UserColumn]) -> str:
        parts = [_hash(name, column) for name, column in zip(names, columns, strict=True)]
        texts = [f"coalesce(CAST({part} AS text), 'null')" for part in parts]
        if any(isinstance(column.type, Enum) for column in columns):
            return f"left(encode(sha256(convert_to({self.join(texts)}, 'UTF8')), 'hex'), 32)"
        return texts[0] if len(texts) == 1 else self.join(texts)

    def size(self, sql: str, column: UserColumn) -> str:
        if isinstance(column.type, String | LargeBinary) and not isinstance(column.type, Enum):
            return f"octet_length({sql})"
        # pg_column_size would give the compressed size, which can be a hundredth of it.
        return f"octet_length(CAST({sql} AS text))"


def _hash(name: str, column: UserColumn) -> str:
    """A value that is equal wherever the column's own `=` says so."""
    if isinstance(column.type, Integer | Enum):
        return name  # an enum's hash changes with a restore
    if type(column.type).__name__ in ("TEXT", "VARCHAR", "CHAR"):
        return f"hashtextextended({name}, 0)"  # 12.3 can't hash an array of these
    # An array is hashed by its elements' own equality, which may ignore case, as in citext.
    return f"hash_array_extended(ARRAY[{name}], 0)"


def _is_behind_pooler(connection: Connection) -> bool:
    if "looper_pooled" not in connection.info:
        # A pooler makes up the process id that it tells its clients.
        cursor = cursor_of(connection)
        cursor.execute("SELECT pg_backend_pid()")
        (real,) = cursor.fetchone()
        connection.info["looper_pooled"] = real != driver_for(connection).server_pid()
    return bool(connection.info["looper_pooled"])
