"""Transactions, and the plainest way to run them: on a connection that someone else owns."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import DBAPIError

from looper.errors import LooperError
from looper.outbox.dialects import dialect_for
from looper.outbox.dialects.base import Dialect, raw
from looper.outbox.engines import single_connection

T = TypeVar("T")


@functools.lru_cache(maxsize=512)
def _compile(sql: str, dialect: Any) -> tuple[str, list[str], bool]:
    compiled = text(sql).compile(dialect=dialect)
    return str(compiled), list(compiled.positiontup or compiled.params), bool(compiled.positional)


class Busy(LooperError):
    """Another transaction holds a lock that Looper needs."""


class Tx:
    """One transaction.

    Looper's own statements go straight to the driver's cursor: for a claim of one row,
    SQLAlchemy's work on each would take longer than the database's.
    """

    def __init__(self, link: "Link", connection: Connection) -> None:
        self.connection = connection
        self._link = link

    def rows(self, sql: str, params: dict[str, Any] | None = None) -> Sequence[Any]:
        """Run a query, written with `:name` parameters, and return its rows as tuples."""
        rows: Sequence[Any] = self.read(sql, params or {}, lambda cursor: cursor.fetchall())
        return rows

    def read(self, sql: str, params: dict[str, Any], reader: Callable[[Any], T]) -> T:
        """Run a query, and return what `reader` makes of the driver's cursor."""
        result: T = self._guard(self._execute, sql, params, reader)
        return result

    def scalar(self, sql: str, params: dict[str, Any] | None = None) -> Any:
        return next((row[0] for row in self.rows(sql, params)), None)

    def count(self, sql: str, params: dict[str, Any] | None = None) -> int:
        """Run a write, and return how many rows it matched."""
        return self.read(sql, params or {}, lambda cursor: int(cursor.rowcount))

    def type_codes(self) -> list[Any]:
        """The driver's types for the columns of the last query."""
        return [column[1] for column in self._link.dialect.cursor(self.connection).description]

    def commit(self) -> None:
        self._guard(raw(self.connection).commit)

    def _execute(self, sql: str, params: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        statement, names, positional = _compile(sql, self.connection.dialect)
        values = [self._link.clock() if name == "clock" else params[name] for name in names]
        cursor = self._link.dialect.cursor(self.connection)
        cursor.execute(statement, values if positional else dict(zip(names, values, strict=True)))
        return read(cursor)

    def _guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """Raise the driver's errors as SQLAlchemy would."""
        dialect: Any = self.connection.dialect
        try:
            return function(*args)
        except dialect.loaded_dbapi.Error as error:
            if gone := dialect.is_disconnect(error, self.connection.connection, None):
                self.connection.invalidate()
            raise DBAPIError.instance(
                None, None, error, dialect.loaded_dbapi.Error, True, gone, dialect
            ) from None

    def write(self) -> None:
        """Call before the first write, and before the reads that it depends on."""
        self._guard(self._link.dialect.before_writing, self.connection)


class Link:
    """Runs transactions on a connection that someone else owns, inside any they have open."""

    shared = True
    _savepoints = itertools.count()

    def __init__(self, bind: Engine | Connection, clock: Callable[[], float] | None = None) -> None:
        self.engine = bind.engine
        self.dialect: Dialect = dialect_for(self.engine.url)(self.engine)
        self.clock = clock or (lambda: time.time())  # looked up late, for tests that freeze it
        self._bind = bind
        # Whether it is inside a transaction that someone else will roll back or commit.
        self.nested = isinstance(bind, Connection) or single_connection(self.engine.url)
        self._opened = contextlib.ExitStack()

    @functools.cached_property
    def connection(self) -> Connection:
        if isinstance(self._bind, Connection):
            return self._bind
        if not single_connection(self.engine.url):
            return self._opened.enter_context(self._bind.connect())
        # Kept as long as the pool: giving it back would roll back the application's work.
        kept = vars(self.engine.pool).setdefault("_looper", threading.local())
        if not hasattr(kept, "connection"):
            # Without the engine's listeners, so that this begins nothing in the database. It
            # keeps SQLAlchemy from ending a transaction that the application has open.
            kept.connection = Engine(
                self.engine.pool, self.engine.dialect, self.engine.url
            ).connect()
            kept.connection.begin()
        connection: Connection = kept.connection
        return connection

    def run(self, work: Callable[[Tx], T], **_: Any) -> T:
        """Call `work` in a transaction, and commit it unless `work` raises."""
        with self.atomic():
            return work(Tx(self, self.connection))

    def atomic(self) -> contextlib.ExitStack:
        connection, stack = self.connection, contextlib.ExitStack()
        self.dialect.adopt(connection)
        if not connection.in_transaction():
            stack.enter_context(connection.begin())
        # On SQLite this also begins and commits, if the application has no transaction open.
        connection.exec_driver_sql("SAVEPOINT " + (name := f"looper_{next(self._savepoints)}"))
        stack.push(functools.partial(self._end_savepoint, name))
        return stack

    def _end_savepoint(self, name: str, failed: object, *_: object) -> None:
        if failed:
            self.connection.exec_driver_sql(f"ROLLBACK TO SAVEPOINT {name}")
        self.connection.exec_driver_sql(f"RELEASE SAVEPOINT {name}")

    @contextlib.contextmanager
    def application_transaction(self) -> Iterator[Connection]:
        """A transaction for `claim.session`, which commits unless the block raises."""
        with self.atomic():
            yield self.connection

    def watching(self, connection: Connection) -> contextlib.AbstractContextManager[None]:
        """Cut one of the application's connections if its server goes silent during the block."""
        return contextlib.nullcontext()

    def close(self) -> None:
        """Close the connections that this link opened and is not using."""
        self._opened.close()
