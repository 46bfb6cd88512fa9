"""What runs transactions: on someone else's connection, or on connections of Looper's own."""

import abc
import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection, Engine

from looper.db.dialects import Dialect, dialect_for
from looper.db.scope import Scope
from looper.db.transaction import ORDINARY, Deadline, Transaction

T = TypeVar("T")


class Transactor(abc.ABC):
    """Runs transactions on one database.

    Attributes:
        borrowed: The connection is someone else's, so no other thread may use it, and time is
            taken from `clock` and not from the database.
        cut_offs: How often it has lost a connection, or found the database not working.
        nested: All happens inside a transaction that someone else will commit or roll back.
    """

    engine: Engine
    borrowed = False
    cut_offs = 0
    nested = False

    @property
    def dialect(self) -> Dialect:
        return dialect_for(self.engine)

    def clock(self) -> float:
        return time.time()

    @abc.abstractmethod
    def run(self, work: Callable[[Transaction], T], deadline: Deadline = ORDINARY) -> T:
        """Call `work` in a transaction, and commit unless it raises. It may be called again."""

    @abc.abstractmethod
    def application_transaction(
        self, scope: Scope
    ) -> contextlib.AbstractContextManager[Connection]:
        """A transaction for `claim.session`, which commits unless the block raises."""

    def over(self, connection: Connection) -> Transaction:
        """For Looper's statements inside a transaction that is open already."""
        return Transaction(connection, self.clock, self.dialect.begin_writing)

    def watching(self, tx: Transaction) -> contextlib.AbstractContextManager[None]:
        """Cut one of the application's connections if its server goes silent during the block."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def close(self) -> None:
        """Close the connections that were opened for this and are not in use."""
