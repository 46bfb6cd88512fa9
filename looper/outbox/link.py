"""Where Looper's transactions run: on connections of its own, or on a test's."""

import contextlib
import functools
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.errors import ConfigError, LooperError
from looper.outbox.dialects import dialect_for
from looper.outbox.dialects.base import Dialect, Trouble, raw
from looper.outbox.dialects.sqlite import SQLite
from looper.outbox.engines import in_memory
from looper.outbox.janitor import Line, hang_up, janitor
from looper.outbox.spec import Spec

T = TypeVar("T")

_CONNECTIONS = 4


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
        rows: Sequence[Any] = self._guard(self._execute, sql, params or {}, True)
        return rows

    def scalar(self, sql: str, params: dict[str, Any] | None = None) -> Any:
        return next((row[0] for row in self.rows(sql, params)), None)

    def count(self, sql: str, params: dict[str, Any] | None = None) -> int:
        """Run a write, and return how many rows it matched."""
        return int(self._guard(self._execute, sql, params or {}, False))

    def commit(self) -> None:
        self._guard(raw(self.connection).commit)

    def _execute(self, sql: str, params: dict[str, Any], fetch: bool) -> Any:
        statement, names, positional = _compile(sql, self.connection.dialect)
        values = [self._link.clock() if name == "clock" else params[name] for name in names]
        cursor = self._link.dialect.cursor(self.connection)
        cursor.execute(statement, values if positional else dict(zip(names, values, strict=True)))
        return cursor.fetchall() if fetch else cursor.rowcount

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
        self._link.dialect.before_writing(self.connection)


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
        self.nested = isinstance(bind, Connection) or in_memory(self.engine.url)
        self._opened = contextlib.ExitStack()

    @functools.cached_property
    def connection(self) -> Connection:
        if isinstance(self._bind, Connection):
            return self._bind
        if not in_memory(self.engine.url):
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


class PrivateLink(Link):
    """Runs transactions on connections made like the engine's, but outside its pool.

    So handlers that hold every pooled connection can't starve a renewal or a mark.
    """

    shared = False

    def __init__(self, engine: Engine, lease: float) -> None:
        super().__init__(engine)
        self.patience = max(lease, 5)
        self._overdue: Callable[[float], bool] | None = None
        self._idle: list[Line] = []
        self._room = threading.BoundedSemaphore(_CONNECTIONS)
        self._longer: dict[str, float] = {}  # patience, for jobs that have run out of it
        # SQLite makes a second writer sleep and poll; within a process, take turns instead.
        self._turn = threading.Lock() if isinstance(self.dialect, SQLite) else None

    def run(
        self,
        work: Callable[[Tx], T],
        *,
        wait: float = 5,
        urgent: bool = False,
        overdue: Callable[[float], bool] | None = None,
        **_: Any,
    ) -> T:
        """Call `work` in a transaction, again for up to `wait` seconds while it meets locks.

        A server that stays silent until `overdue(seconds)`, or past the link's patience, is
        hung up on. Only an `urgent` transaction may open more than the usual few connections.
        """
        started, overdue = time.monotonic(), overdue or self._overdue
        job = getattr(work, "__qualname__", "")
        patience = self._longer.get(job, self.patience)

        def late(seconds: float) -> bool:
            return seconds > patience or (overdue is not None and overdue(seconds))

        while True:
            reused = None
            try:
                with contextlib.nullcontext() if urgent else self._room:
                    with contextlib.suppress(IndexError):
                        reused = self._idle.pop()
                    result = self._transact(reused or self._open(late), work, late)
            except DBAPIError as error:
                seconds = time.monotonic() - started
                if error.connection_invalidated:
                    self.close()  # whatever ended this connection ended the idle ones too
                    if seconds > patience:
                        self._longer[job] = 2 * patience  # it may be slow, not silent
                    if not reused or late(seconds):
                        raise
                elif self.dialect.trouble(error) is not Trouble.BUSY:
                    raise
                elif seconds >= wait or late(seconds):
                    raise Busy(log.summary(error.orig or error)) from None
                else:
                    time.sleep(random.random() / 200)
            else:
                if time.monotonic() - started < self.patience:
                    self._longer.pop(job, None)
                return result

    @contextlib.contextmanager
    def hurried(self, overdue: Callable[[float], bool]) -> Iterator[None]:
        """Apply `overdue` to every transaction in the block."""
        self._overdue = overdue
        try:
            yield
        finally:
            self._overdue = None

    @contextlib.contextmanager
    def application_transaction(self) -> Iterator[Connection]:
        with self.engine.connect() as connection:
            # Under a stricter level the renewals would clash with the mark, and under
            # autocommit there would be no transaction to share.
            connection.execution_options(isolation_level=self.dialect.isolation)
            self.dialect.adopt(connection)
            with connection.begin():
                self.dialect.begin_for_application(connection)
                yield connection

    @contextlib.contextmanager
    def watching(self, connection: Connection) -> Iterator[None]:
        line = Line(connection, self.dialect.socket(raw(connection)), [])
        line.overdue = lambda seconds: seconds > self.patience
        janitor.watch(line)
        try:
            yield
        finally:
            line.let_go()

    def _transact(self, line: Line, work: Callable[[Tx], T], late: Callable[[float], bool]) -> T:
        connection = line.connection
        line.since, line.overdue = time.monotonic(), late
        try:
            with self._turn or contextlib.nullcontext():
                try:
                    self.dialect.begin(connection)
                    result = work(tx := Tx(self, connection))
                    tx.commit()
                    return result
                except BaseException:
                    _roll_back(connection)
                    raise
        finally:
            line.overdue, line.since = None, time.monotonic()
            if connection.invalidated:
                line.close()
            else:
                self._idle.append(line)

    def connect(self) -> Connection:
        """Open a connection for the caller to keep and close."""
        self.dialect.before_connecting()
        user = self.engine
        options = {"schema_translate_map": user.get_execution_options().get("schema_translate_map")}
        engine = Engine(
            user.pool.recreate(), user.dialect, user.url, hide_parameters=True, query_cache_size=100
        )
        try:
            connection = engine.connect().execution_options(**options)
        except TypeError as error:
            raise ConfigError(f"the driver refuses an option in the URL: {error}") from None
        try:
            # SQLAlchemy learns about the server on one first connection, which may be another's.
            deadline = time.monotonic() + 5
            while (
                not getattr(user.dialect, "default_isolation_level", None)
                and time.monotonic() < deadline
            ):
                time.sleep(0.02)
            self.dialect.prepare(connection, self.patience)
            connection.commit()
            # Left open for good, so that nothing of SQLAlchemy's ends the real transactions.
            connection.begin()
        except BaseException:
            hang_up(connection)
            raise
        return connection

    def _open(self, late: Callable[[float], bool]) -> Line:
        # On a thread, since a driver can wait for ever on a server that accepts and says nothing.
        opened: futures.Future[Line] = futures.Future()
        started = time.monotonic()

        def connect() -> None:
            try:
                connection = self.connect()
                opened.set_result(
                    Line(connection, self.dialect.socket(raw(connection)), self._idle)
                )
            except BaseException as error:
                opened.set_exception(error)

        threading.Thread(target=connect, name="looper-connect", daemon=True).start()
        while not futures.wait([opened], 0.05).done:
            if late(time.monotonic() - started):
                opened.add_done_callback(_close_unwanted)
                raise TimeoutError("the database did not answer a new connection")
        janitor.watch(opened.result())
        return opened.result()

    def close(self) -> None:
        for line in self._idle.copy():
            line.retire()


def _close_unwanted(opened: "futures.Future[Line]") -> None:
    if opened.exception() is None:
        opened.result().close()


def _roll_back(connection: Connection) -> None:
    try:
        if not connection.invalidated:
            raw(connection).rollback()
    except Exception:
        connection.invalidate()


def link_to(engine: Engine, spec: Spec[Any]) -> Link:
    # A second connection to in-memory SQLite would be to another, empty database.
    return Link(engine) if in_memory(engine.url) else PrivateLink(engine, spec.lease)
