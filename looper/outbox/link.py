"""Where Looper's transactions run: on connections of its own, or on a test's."""

import contextlib
import functools
import itertools
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.errors import ConfigError, LooperError
from looper.outbox.dialects import dialect_for
from looper.outbox.dialects.base import Dialect, Trouble, raw
from looper.outbox.dialects.sqlite import SQLite
from looper.outbox.engines import in_memory
from looper.outbox.spec import Spec

T = TypeVar("T")

_IDLE_SECONDS = 5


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

    def close(self) -> None:
        """Close the connections that this link opened and is not using."""
        self._opened.close()


@dataclass(eq=False)
class _Use:
    """A private connection, and what the janitor needs to know of it."""

    link: "PrivateLink"
    connection: Connection
    since: float = 0
    overdue: Callable[[float], bool] | None = None  # None while idle


class PrivateLink(Link):
    """Runs transactions on connections made like the engine's, but outside its pool.

    So handlers that hold every pooled connection can't starve a renewal or a mark.
    """

    shared = False

    def __init__(self, engine: Engine, lease: float) -> None:
        super().__init__(engine)
        self.patience = max(lease, 10)
        self._overdue: Callable[[float], bool] | None = None
        self._idle: list[_Use] = []
        # SQLite makes a second writer sleep and poll; within a process, take turns instead.
        self._turn = threading.Lock() if isinstance(self.dialect, SQLite) else None

    def run(
        self,
        work: Callable[[Tx], T],
        *,
        wait: float = 5,
        overdue: Callable[[float], bool] | None = None,
        **_: Any,
    ) -> T:
        """Call `work` in a transaction, again for up to `wait` seconds while it meets locks.

        A server that stays silent until `overdue(seconds)`, or past the link's patience, is
        hung up on.
        """
        deadline = time.monotonic() + wait
        overdue = overdue or self._overdue

        def late(seconds: float) -> bool:
            return seconds > self.patience or (overdue is not None and overdue(seconds))

        while True:
            reused = None
            with contextlib.suppress(IndexError):
                reused = self._idle.pop()
            use = reused or self._open(late)
            try:
                return self._transact(use, work, late)
            except DBAPIError as error:
                if (
                    error.connection_invalidated
                    and reused
                    and not late(time.monotonic() - use.since)
                ):
                    self.close()  # the server restarted or hung up while these lay idle
                elif self.dialect.trouble(error) is not Trouble.BUSY:
                    raise
                elif time.monotonic() >= deadline or late(wait - (deadline - time.monotonic())):
                    raise Busy(log.summary(error.orig or error)) from None
                else:
                    time.sleep(random.random() / 200)

    @contextlib.contextmanager
    def hurried(self, overdue: Callable[[float], bool]) -> Iterator[None]:
        """Apply `overdue` to every transaction in the block."""
        self._overdue = overdue
        try:
            yield
        finally:
            self._overdue = None

    def _transact(self, use: _Use, work: Callable[[Tx], T], late: Callable[[float], bool]) -> T:
        connection = use.connection
        use.since, use.overdue = time.monotonic(), late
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
            with _janitor.lock:
                use.overdue = None
            if connection.invalidated:
                _janitor.discard(use)
            else:
                use.since = time.monotonic()
                self._idle.append(use)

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

    def _open(self, late: Callable[[float], bool]) -> _Use:
        # On a thread, since a driver can wait for ever on a server that accepts and says nothing.
        opened: futures.Future[_Use] = futures.Future()
        started = time.monotonic()

        def connect() -> None:
            try:
                use = _Use(self, self.connect(), started)
            except BaseException as error:
                opened.set_exception(error)
            else:
                opened.set_result(use)

        threading.Thread(target=connect, name="looper-connect", daemon=True).start()
        while not futures.wait([opened], 0.05).done:
            if late(time.monotonic() - started):
                opened.add_done_callback(_close_unwanted)
                raise TimeoutError("the database did not answer a new connection")
        _janitor.watch(opened.result())
        return opened.result()

    def close(self) -> None:
        for use in self._idle.copy():
            self.retire(use)

    def retire(self, use: _Use) -> None:
        with contextlib.suppress(ValueError):  # someone has just taken it
            self._idle.remove(use)
            _janitor.discard(use)


def _close_unwanted(opened: "futures.Future[_Use]") -> None:
    if opened.exception() is None:
        hang_up(opened.result().connection)


def _roll_back(connection: Connection) -> None:
    try:
        if not connection.invalidated:
            raw(connection).rollback()
    except Exception:
        connection.invalidate()


def hang_up(connection: Connection) -> None:
    with contextlib.suppress(Exception):
        connection.invalidate()
        connection.close()


class _Janitor:
    """One thread that closes idle connections, and cuts those whose server has gone silent."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._uses: set[_Use] = set()
        self._running = False

    def watch(self, use: _Use) -> None:
        with self.lock:
            self._uses.add(use)
            if not self._running:
                self._running = True
                threading.Thread(target=self._patrol, name="looper-janitor", daemon=True).start()

    def discard(self, use: _Use) -> None:
        with self.lock:
            self._uses.discard(use)
        hang_up(use.connection)

    def _patrol(self) -> None:
        while True:
            time.sleep(0.25)
            with self.lock:
                now, uses = time.monotonic(), list(self._uses)
                self._running = bool(uses)
                for use in uses:
                    if use.overdue and use.overdue(now - use.since):
                        self._cut(use)
            if not uses:
                return
            for use in uses:
                if now - use.since > _IDLE_SECONDS:
                    use.link.retire(use)

    @staticmethod
    def _cut(use: _Use) -> None:
        with contextlib.suppress(Exception):  # it may have just closed
            descriptor = (
                None if use.connection.invalidated else use.link.dialect.socket(raw(use.connection))
            )
            if descriptor is not None:
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as twin:
                    twin.shutdown(socket.SHUT_RDWR)

    def after_fork(self) -> None:
        # Kept, not closed: closing would end the parent's sessions too.
        _inherited.extend(self._uses)
        for use in self._uses:
            use.link._idle.clear()
        self.lock, self._uses, self._running = threading.Lock(), set(), False


_janitor = _Janitor()
_inherited: list[_Use] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_janitor.after_fork)


def link_to(engine: Engine, spec: Spec[Any]) -> Link:
    # A second connection to in-memory SQLite would be to another, empty database.
    return Link(engine) if in_memory(engine.url) else PrivateLink(engine, spec.lease)
