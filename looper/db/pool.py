"""Connections of Looper's own, with retries on locks and a limit on silence."""

import contextlib
import queue
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

from sqlalchemy import Connection, Engine, Pool, event
from sqlalchemy.exc import DBAPIError

from looper import forks, threads
from looper.db.bridge import off_loop
from looper.db.checkout import Checkout
from looper.db.connection import PooledConnection
from looper.db.dialects import dialect_for
from looper.db.errors import Busy, ErrorKind, HungUp, is_disconnect, reason
from looper.db.scope import Scope, current
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.db.transactor import Transactor
from looper.db.watchdog import Socket, watchdog

T = TypeVar("T")

LEAST_PATIENCE = 5
_URGENT_CONNECTIONS = 2


class OwnPool(Transactor):
    """Runs transactions on connections made like the engine's, but outside its pool.

    So handlers that hold every pooled connection can't starve a renewal or a mark. All that use
    one engine share the same few connections.

    Args:
        patience: How long a statement may take, and a transaction may stay idle.
        find_again: Returns the engine to use after trouble, whose password may have changed.
    """

    def __init__(
        self, engine: Engine, patience: float, find_again: Callable[[], Engine] | None = None
    ) -> None:
        self.engine = engine
        self._patience = max(patience, LEAST_PATIENCE)
        self._find_again = find_again
        self._stretch: dict[str, float] = {}  # for the kinds of work that were hung up on
        self.checkout = Checkout()

    def run(self, work: Callable[[Transaction], T], deadline: Deadline = ORDINARY) -> T:
        if self.engine.dialect.is_async:
            return off_loop(lambda: self._run_past_locks(work, deadline))
        return self._run_past_locks(work, deadline)

    def _run_past_locks(self, work: Callable[[Transaction], T], deadline: Deadline) -> T:
        give_up_at = time.monotonic() + deadline.lock_wait
        while True:
            try:
                return self._run_in_scope(work, deadline)
            except _WasDropped:
                self.cut_offs += 1
                continue
            except DBAPIError as error:
                self.cut_offs += is_disconnect(error)
                kind = self.dialect.error_kind(error)
                if kind is not ErrorKind.BUSY:
                    self._after_trouble(kind)
                    raise
                if time.monotonic() >= give_up_at or deadline.cancelled():
                    raise Busy(reason(error)) from None
            time.sleep(random.random() / 200)

    def _run_in_scope(self, work: Callable[[Transaction], T], deadline: Deadline) -> T:
        surroundings = current()
        if not (surroundings.has_context and surroundings.is_listening(self.engine)):
            return self._run_once(work, deadline)
        with surroundings.entered():
            return self._run_once(work, deadline)

    def _run_once(self, work: Callable[[Transaction], T], deadline: Deadline) -> T:
        name, started = getattr(work, "__qualname__", ""), time.monotonic()
        usual = deadline.silence or self._patience
        limit = usual * self._stretch.get(name, 1)

        def overdue(seconds: float) -> bool:
            return seconds > limit or (seconds > 1 and deadline.cancelled())

        shared = _shared_by(self.engine)
        room = shared.urgent_room if deadline.urgent else shared.room
        room.enter(overdue)
        try:
            idle = shared.take_idle(self._patience)
            try:
                pooled = idle or self.connect(overdue)
                result = shared.transact(pooled, self.engine, work, overdue, deadline.urgent)
            except HungUp:
                self._stretch[name] = 2 * limit / usual  # it may be slow, and not silent
                raise
            except DBAPIError as error:
                if idle and is_disconnect(error):
                    raise _WasDropped from None
                raise
        finally:
            room.release()
        if self._stretch and time.monotonic() - started < usual:
            self._stretch.pop(name, None)
        return result

    def _after_trouble(self, kind: ErrorKind) -> None:
        if self._find_again and kind in (ErrorKind.MISTAKE, ErrorKind.UNEXPLAINED):
            with contextlib.suppress(Exception):  # the error in hand is the one to report
                self.engine = self._find_again()

    def connect(self, overdue: Callable[[float], bool]) -> PooledConnection:
        """Open a connection, for the caller to put back or discard."""
        # On a thread, since a driver can wait for ever on a server that accepts and says nothing.
        opening = threads.start("looper-connect", PooledConnection, self.engine, self._patience)
        started = time.monotonic()
        while not futures.wait([opening], 0.05).done:
            if overdue(seconds := time.monotonic() - started):
                opening.add_done_callback(_close_unwanted)
                raise HungUp.after(seconds, "a new connection")
        try:
            return opening.result()
        except DBAPIError as error:
            if not self.dialect.in_process:
                error.connection_invalidated = (
                    self.dialect.error_kind(error) is ErrorKind.UNEXPLAINED
                )
            raise

    @contextlib.contextmanager
    def application_transaction(self, scope: Scope) -> Iterator[Connection]:
        with (
            self.checkout.connect(self.engine) as connection,
            self.dialect.transaction_for_session(connection),
        ):
            scope.announce_begin(connection)
            yield connection

    @contextlib.contextmanager
    def watching(self, tx: Transaction) -> Iterator[None]:
        try:
            socket = Socket(self.dialect.socket(tx.connection))
        except Exception:  # it is closed, as the first statement will say in a known way
            socket = Socket(None)
        socket.overdue = lambda: time.monotonic() - tx.active_at > self._patience
        watchdog.watch(socket)
        try:
            yield
        except DBAPIError:
            if socket.was_cut:
                raise HungUp.after(self._patience, "a statement") from None
            raise
        finally:
            watchdog.forget(socket)
            socket.close()

    def close(self) -> None:
        _shared_by(self.engine).close_idle()


class _WasDropped(Exception):
    """The connection had ended while it was idle, so a new one may well work."""


class _Room:
    """A semaphore. The standard library's is written in Python, and is several times as slow."""

    def __init__(self, size: int) -> None:
        self._places: queue.SimpleQueue[None] = queue.SimpleQueue()
        # Held by one who waits, or whoever has just left would get back in first.
        self._door = threading.Lock()
        for _ in range(size):
            self.release()

    def enter(self, overdue: Callable[[float], bool]) -> None:
        started = time.monotonic()
        while not overdue(time.monotonic() - started):
            if not self._door.acquire(timeout=0.25):
                continue
            try:
                return self._places.get(timeout=0.25)
            except queue.Empty:
                continue
            finally:
                self._door.release()
        raise Busy("all of Looper's connections to this database stayed in use")

    def release(self) -> None:
        self._places.put(None)


class _SharedConnections:
    """Owns the idle connections of one engine, and the limit on how many are in use."""

    def __init__(self, size: int) -> None:
        self._idle: list[PooledConnection] = []
        self.room, self.urgent_room = _Room(size), _Room(_URGENT_CONNECTIONS)

    def take_idle(self, patience: float) -> PooledConnection | None:
        while True:
            try:
                pooled = self._idle.pop()
            except IndexError:
                return None
            if pooled.patience > patience:
                pooled.retire()  # frozen, it would keep its locks past this outbox's lease
            elif pooled.take():
                return pooled

    def transact(
        self,
        pooled: PooledConnection,
        engine: Engine,
        work: Callable[[Transaction], T],
        overdue: Callable[[float], bool],
        urgent: bool,
    ) -> T:
        suspect = False
        try:
            return pooled.transact(engine, work, overdue, urgent=urgent)
        except DBAPIError as error:
            suspect = pooled.dialect.error_kind(error) in (ErrorKind.MISTAKE, ErrorKind.UNEXPLAINED)
            raise
        except (MemoryError, KeyboardInterrupt):
            suspect = True  # it may have stopped in the middle of a reply
            raise
        finally:
            if suspect or not pooled.usable:
                # They may all lead to a server that is gone, or is no longer the primary.
                pooled.discard()
                self.close_idle()
            else:
                pooled.put_back()
                self._idle.append(pooled)

    def close_idle(self) -> None:
        for pooled in self._idle.copy():
            pooled.retire()


# By the engine's pool, which the variants that `execution_options` makes have in common.
_shared: weakref.WeakKeyDictionary[Pool, _SharedConnections] = weakref.WeakKeyDictionary()
_to_close: weakref.WeakKeyDictionary[Engine, list[_SharedConnections]] = weakref.WeakKeyDictionary()


def _shared_by(engine: Engine) -> _SharedConnections:
    shared = _shared.get(engine.pool)
    if shared is None:
        shared = _shared.setdefault(
            engine.pool, _SharedConnections(dialect_for(engine).connections)
        )
        if engine not in _to_close:
            _to_close[engine] = []
            event.listen(engine, "engine_disposed", _close_on_dispose)
        _to_close[engine].append(shared)
    return shared


def _close_on_dispose(engine: Engine) -> None:
    """Its owner may be about to drop the database. By now the engine has a new pool."""
    known = _to_close.get(engine, [])
    for shared in known.copy():
        shared.close_idle()
    known[:] = [shared for shared in known if shared is _shared.get(engine.pool)]


def _close_unwanted(opening: "futures.Future[PooledConnection]") -> None:
    if opening.exception() is None:
        opening.result().discard()


forks.in_each_child(_shared.clear)
