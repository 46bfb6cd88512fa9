"""A connection of Looper's own: made as the application's are, and seen by its listeners."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from looper.db import internals, scope
from looper.db.bridge import bridge_for
from looper.db.dialects import dialect_for
from looper.db.errors import HungUp
from looper.db.first_connection import one_first_connection
from looper.db.transaction import Transaction, driver_of, raise_wrapped
from looper.db.watchdog import Socket, watchdog
from looper.errors import ConfigError

T = TypeVar("T")

_IDLE_SECONDS = 5


class PooledConnection:
    """Owns one driver connection. It starts out taken, and closes itself when left unused."""

    def __init__(self, engine: Engine, patience: float) -> None:
        self.closed = False
        self.patience = patience
        self._pid = os.getpid()
        self._broken = False
        self._in_use = threading.Lock()
        self._in_use.acquire()
        self._idle_since = math.inf
        self._socket = Socket(None)
        self._pool = internals.pool_of_one(engine)
        self.dialect = dialect_for(engine)
        self.dialect.before_connecting()
        self.bridge = bridge_for(engine)
        with watchdog.no_fork if self.dialect.in_process else contextlib.nullcontext():
            try:
                self.bridge.call(lambda: self._connect(engine))
            except BaseException:
                self._close()
                raise
            watchdog.watch(self)

    def take(self) -> bool:
        """Reserve it for the caller. False if it has been closed."""
        self._in_use.acquire()
        if self.closed:
            self._in_use.release()
        return not self.closed

    def put_back(self) -> None:
        self._idle_since = time.monotonic()
        self._in_use.release()

    def discard(self) -> None:
        """Close a connection that the caller has taken."""
        self._close()
        self._in_use.release()

    def retire(self, wait: float = 0) -> None:
        """Close it, unless someone is using it."""
        # A child's hooks may dispose of an engine before `in_child` has been called.
        if self._pid == os.getpid() and self._in_use.acquire(timeout=wait):
            self.discard()

    def transact(
        self,
        engine: Engine,
        work: Callable[[Transaction], T],
        overdue: Callable[[float], bool],
        *,
        urgent: bool,
    ) -> T:
        """Run one transaction. A statement is cut once `overdue` says so of its seconds."""
        return self.bridge.call(lambda: self._transact(engine, work, overdue, urgent))

    def _transact(
        self,
        engine: Engine,
        work: Callable[[Transaction], T],
        overdue: Callable[[float], bool],
        urgent: bool,
    ) -> T:
        started, tx = time.monotonic(), None

        def waited() -> float:
            return time.monotonic() - (tx.active_at if tx else started)

        self._socket.overdue = lambda: overdue(waited())
        try:
            self._begin(engine)
            tx = self._transaction()
            result = work(tx)
            tx.active_at = time.monotonic()
            self._commit(urgent)
        except BaseException as error:
            self._roll_back()
            if self._socket.was_cut and isinstance(error, DBAPIError):
                raise HungUp.after(waited(), "a statement") from None
            raise
        finally:
            self._socket.overdue = bool
        return result

    @property
    def usable(self) -> bool:
        return not (self._broken or self.connection.invalidated or self._socket.was_cut)

    def _connect(self, engine: Engine) -> None:
        try:
            with one_first_connection(engine):
                self._checked_out = self._pool.connect()
            self._checked_out.commit()  # or a rollback would undo what a listener has set
        except self.dialect.connect_errors() as error:
            raise DBAPIError.instance(None, None, error, Exception, True) from None
        except TypeError as error:
            raise ConfigError(f"the driver refuses an option in the URL: {error}") from None
        self.dialect = dialect_for(engine)  # now that the server has said what it is
        self.connection = internals.connection_over(engine, self._checked_out)
        self._driver = driver_of(self.connection)
        self._socket = Socket(self.dialect.socket(self.connection))
        self.connection.commit()
        self._keeps_settings = self._configure()
        self._call_driver(self._driver.commit)

    def _begin(self, engine: Engine) -> None:
        listening = internals.listens_to_checkout(engine)
        if listening:
            self._check_out_again()
        if listening or self.connection.engine is not engine:
            self.connection = internals.connection_over(engine, self._checked_out)
        if listening and driver_of(self.connection) is not self._driver:
            self._follow_replacement()
        if listening or not self._keeps_settings:
            self._configure()
        self._announced = internals.listens_to_begin(engine)
        if self._announced or not self.connection.in_transaction():
            self._announce_begin()
        scope.current().announce_begin(self.connection)
        self._call_driver(lambda: self.dialect.after_begin(self.connection))

    def _announce_begin(self) -> None:
        if self.connection.in_transaction():  # only as SQLAlchemy sees it: see `_commit`
            self.connection.commit()
        self.connection.begin()

    def _commit(self, urgent: bool) -> None:
        # With no one listening, SQLAlchemy's transaction stays open, which saves a tenth of the
        # time of a claim of one row.
        commit = self.connection.commit if self._announced else self._driver.commit
        self._call_driver(lambda: self.dialect.commit(self.connection, commit, urgent=urgent))

    def _check_out_again(self) -> None:
        """Such listeners set up each use of a connection, for whoever is using it."""
        try:
            self._checked_out.close()
            self._checked_out = self._pool.connect()
        except self.dialect.connect_errors() as error:
            raise DBAPIError.instance(None, None, error, Exception, True, True) from None

    def _follow_replacement(self) -> None:
        """A listener had the pool open another connection."""
        overdue, self._driver = self._socket.overdue, driver_of(self.connection)
        self._socket.close()
        self._socket = Socket(self.dialect.socket(self.connection))
        self._socket.overdue = overdue

    def _configure(self) -> bool:
        return self._call_driver(lambda: self.dialect.configure(self.connection, self.patience))

    def _call_driver(self, function: Callable[[], T]) -> T:
        try:
            return function()
        except self.connection.dialect.loaded_dbapi.Error as error:
            raise_wrapped(self.connection, error)

    def _transaction(self) -> Transaction:
        return Transaction(self.connection, lambda: time.time(), self.dialect.begin_writing)

    def _roll_back(self) -> None:
        try:
            # After a failed commit, SQLAlchemy takes the transaction to be over. It may not be.
            if not (self.connection.in_transaction() or self.connection.invalidated):
                self._driver.rollback()
            self.connection.rollback()
        except Exception:
            self._broken = True

    def _close(self) -> None:
        if self.closed:
            return
        self.closed = True
        watchdog.forget(self)
        self._socket.close()
        with contextlib.suppress(Exception), contextlib.closing(self.bridge):
            if self._checked_out.is_valid:
                self.bridge.call(self._checked_out.invalidate)

    def patrol(self) -> None:
        self._socket.patrol()
        if time.monotonic() - self._idle_since > _IDLE_SECONDS:
            self.retire()

    def before_fork(self) -> None:
        # A child that opened the same file would take this connection's locks for its own.
        if self.dialect.in_process:
            self.retire(wait=1)

    def in_child(self) -> None:
        self._socket.in_child()
        self.closed, self._in_use = True, threading.Lock()
