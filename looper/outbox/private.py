"""Connections of Looper's own, with retries on locks and a limit on silence."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.errors import ConfigError
from looper.outbox.dialects.base import Trouble, raw
from looper.outbox.dialects.sqlite import SQLite
from looper.outbox.engines import single_connection
from looper.outbox.janitor import Line, hang_up, janitor
from looper.outbox.link import Busy, Link, Tx
from looper.outbox.spec import Spec

T = TypeVar("T")

_CONNECTIONS = 4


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
        self._longer: dict[str, float] = {}  # patience, for jobs that have run out of it
        # SQLite makes a second writer sleep and poll, and each commit empties the page cache of
        # every other connection. So within a process, take turns on one.
        self._sqlite = isinstance(self.dialect, SQLite)
        self._room = threading.Lock() if self._sqlite else threading.Semaphore(_CONNECTIONS)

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
        hung up on. An `urgent` transaction waits behind no other of this process's.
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
                    result = self._transact(reused or self._open(late), work, late, urgent)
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

    def _transact(
        self, line: Line, work: Callable[[Tx], T], late: Callable[[float], bool], urgent: bool
    ) -> T:
        connection = line.connection
        line.since, line.overdue = time.monotonic(), late
        try:
            self.dialect.begin(connection)
            result = work(tx := Tx(self, connection))
            if urgent and self._sqlite:
                self._insist(tx)
            else:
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

    def _insist(self, tx: Tx) -> None:
        """Commit on SQLite, keeping our place while its readers finish: new ones have to wait."""
        deadline = time.monotonic() + 0.5
        while True:
            try:
                return tx.commit()
            except DBAPIError as error:
                if self.dialect.trouble(error) is not Trouble.BUSY or time.monotonic() > deadline:
                    raise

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
    return Link(engine) if single_connection(engine.url) else PrivateLink(engine, spec.lease)
