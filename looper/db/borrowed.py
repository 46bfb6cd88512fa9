"""Transactions on a connection that someone else owns."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from sqlalchemy import Connection, Engine

from looper.db.resolve import single_connection
from looper.db.scope import Scope, current
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.db.transactor import Transactor

T = TypeVar("T")

_savepoints = itertools.count()


class BorrowedConnection(Transactor):
    """Each transaction is a savepoint, inside any transaction that the owner has open."""

    borrowed = True

    def __init__(self, bind: Engine | Connection, clock: Callable[[], float] | None = None) -> None:
        self.engine = bind.engine
        self.nested = isinstance(bind, Connection) or single_connection(self.engine.url)
        self._bind = bind
        self._clock = clock
        self._opened = contextlib.ExitStack()

    def clock(self) -> float:
        return self._clock() if self._clock else time.time()

    def run(self, work: Callable[[Transaction], T], deadline: Deadline = ORDINARY) -> T:
        with self.application_transaction(current()) as connection:
            return work(self.over(connection))

    @contextlib.contextmanager
    def application_transaction(self, scope: Scope) -> Iterator[Connection]:
        connection, name = self._connection, f"looper_{next(_savepoints)}"
        self.dialect.adopt(connection)
        with contextlib.ExitStack() as stack:
            if not connection.in_transaction():
                stack.enter_context(connection.begin())
                scope.announce_begin(connection)
            # With a driver that has begun nothing yet, this also begins, and its release commits.
            connection.exec_driver_sql(f"SAVEPOINT {name}")
            try:
                yield connection
            except BaseException:
                connection.exec_driver_sql(f"ROLLBACK TO SAVEPOINT {name}")
                raise
            finally:
                connection.exec_driver_sql(f"RELEASE SAVEPOINT {name}")

    def close(self) -> None:
        self._opened.close()

    @functools.cached_property
    def _connection(self) -> Connection:
        if isinstance(self._bind, Connection):
            return self._bind
        if single_connection(self.engine.url):
            return _the_only_connection(self.engine)
        return self._opened.enter_context(self._bind.connect())


def _the_only_connection(engine: Engine) -> Connection:
    # Kept as long as the pool: giving it back would roll back the application's work.
    kept = vars(engine.pool).setdefault("_looper", threading.local())
    if not hasattr(kept, "connection"):
        # Without the engine's listeners, so that this begins nothing in the database. It keeps
        # SQLAlchemy from ending a transaction that the application has open.
        kept.connection = Engine(engine.pool, engine.dialect, engine.url).connect()
        kept.connection.begin()
    connection: Connection = kept.connection
    return connection
