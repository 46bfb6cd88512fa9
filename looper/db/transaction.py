"""One transaction, and the limits on how long it may take."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from sqlalchemy import Connection, Dialect, text
from sqlalchemy.exc import DataError, DBAPIError

from looper.db import internals
from looper.db.types import DriverObject, DriverRow, Params, Value


@dataclass(frozen=True)
class Deadline:
    """How long a transaction may wait.

    Attributes:
        lock_wait: For how many seconds it is tried again while it meets locks.
        silence: How long one statement may take. By default, the transactor's patience.
        cancelled: Once this returns True, a statement gets only a second.
        urgent: It waits behind no ordinary transaction of this process's.
    """

    lock_wait: float = 5
    silence: float | None = None
    cancelled: Callable[[], bool] = bool
    urgent: bool = False


ORDINARY = Deadline()


class Transaction:
    """Runs SQL that is written with `:name` parameters. `:clock` is always bound.

    Statements go straight to the driver's cursor, unless the application listens to them: for a
    claim of one row, SQLAlchemy's work on each would take longer than the database's.
    """

    def __init__(
        self,
        connection: Connection,
        clock: Callable[[], float],
        begin_writing: Callable[[Connection], None],
    ) -> None:
        self.connection = connection
        self.active_at = time.monotonic()  # when the last statement began
        self._clock = clock
        self._begin_writing = begin_writing
        self.listened_to = internals.listens_to_statements(connection)

    def rows(self, sql: str, params: Params | None = None) -> Sequence[DriverRow]:
        """Run a query, and return its rows."""
        statement, values = self._prepare(sql, params or {})
        try:
            if self.listened_to:
                return list(map(tuple, self.connection.exec_driver_sql(statement, values)))
            cursor_of(self.connection).execute(statement, values)
            return self._fetch()
        except (self.connection.dialect.loaded_dbapi.Error, asyncio.CancelledError) as error:
            raise_wrapped(self.connection, error)
        except (ValueError, OverflowError) as error:  # some drivers' way to fail on a stored value
            raise _undecodable(error) from None

    def _fetch(self) -> Sequence[DriverRow]:
        try:
            rows: Sequence[DriverRow] = cursor_of(self.connection).fetchall()
        except Exception:
            # On SQLite, a query that is left half read keeps its lock, even past a rollback.
            self.connection.info.pop("looper_cursor").close()
            raise
        return rows

    def scalar(self, sql: str, params: Params | None = None) -> Value:
        """Run a query, and return the first value of its first row, or None."""
        return next((value for value, *_ in self.rows(sql, params)), None)

    def count(self, sql: str, params: Params | None = None) -> int:
        """Run a write, and return how many rows it matched."""
        statement, values = self._prepare(sql, params or {})
        if self.listened_to:
            return self.connection.exec_driver_sql(statement, values).rowcount
        try:
            cursor = cursor_of(self.connection)
            cursor.execute(statement, values)
        except (self.connection.dialect.loaded_dbapi.Error, asyncio.CancelledError) as error:
            raise_wrapped(self.connection, error)
        return int(cursor.rowcount)

    def for_each(self, sql: str, each: Sequence[Params]) -> None:
        """Run a write once for each set of parameters, through the driver's `executemany`."""
        statement = _compile(sql, self.connection.dialect).statement
        values = [self._prepare(sql, params)[1] for params in each]
        self.connection.exec_driver_sql(statement, values)

    def type_codes(self, sql: str, params: Params) -> list[object]:
        """The driver's types for the columns of a query."""
        with self.connection.exec_driver_sql(*self._prepare(sql, params)) as result:
            return [code for _name, code, *_ in result.cursor.description]

    def write(self) -> None:
        """Call before the first write, and before the reads that it depends on."""
        try:
            self._begin_writing(self.connection)
        except self.connection.dialect.loaded_dbapi.Error as error:
            raise_wrapped(self.connection, error)

    def _prepare(self, sql: str, params: Params) -> tuple[str, DriverObject]:
        self.active_at = time.monotonic()
        statement, names, positional = _compile(sql, self.connection.dialect)
        if "clock" in names:
            params = params | {"clock": self._clock()}
        if positional:
            return statement, tuple(map(params.__getitem__, names))
        return statement, {name: params[name] for name in names}


class _Compiled(NamedTuple):
    statement: str
    names: list[str]
    positional: bool


@functools.lru_cache(maxsize=4096)
def _compile(sql: str, dialect: Dialect) -> _Compiled:
    compiled = text(sql).compile(dialect=dialect)
    names = list(compiled.positiontup or compiled.params)
    return _Compiled(str(compiled), names, bool(compiled.positional))


def driver_of(connection: Connection) -> DriverObject:
    """The driver's own connection."""
    return connection.connection.dbapi_connection


def cursor_of(connection: Connection) -> DriverObject:
    """A cursor of the driver's, kept for the life of the connection."""
    cursor = connection.info.get("looper_cursor")
    if cursor is None:
        cursor = connection.info["looper_cursor"] = driver_of(connection).cursor()
    return cursor


def raise_wrapped(connection: Connection, error: DriverObject) -> NoReturn:
    """Raise a driver's error as SQLAlchemy would."""
    if isinstance(error, asyncio.CancelledError):
        connection.invalidate()  # the reply is still to come
        raise error
    dialect = connection.dialect
    lost = dialect.is_disconnect(error, connection.connection, None)
    if lost:
        connection.invalidate()
    base = dialect.loaded_dbapi.Error
    raise DBAPIError.instance(None, None, error, base, True, lost, dialect) from None


def _undecodable(error: Exception) -> DataError:
    """Without the message, which may quote the value. The traceback still shows who raised it."""
    # These are sqlite3's own words, by which its dialect knows that one row may be to blame.
    cause = ValueError(f"Could not decode a value ({type(error).__name__})")
    return DataError(None, None, cause).with_traceback(error.__traceback__)


def escape(sql: str) -> str:
    """Keep a colon in the user's SQL or names from being read as a parameter."""
    return sql.replace(":", "\\:")


def unescape(sql: str) -> str:
    """For SQL that is shown, or run without a `Transaction`."""
    return sql.replace("\\:", ":")
