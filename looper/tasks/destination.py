"""From the `db` that was passed to `offload`, to the transaction in which a task is stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sqlalchemy import URL, Connection, Engine, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, scoped_session

from looper.db import bridge
from looper.db.dialects import dialect_for
from looper.db.errors import Busy, ErrorKind
from looper.db.resolve import resolve, unwrap
from looper.db.scope import Scope, session_of
from looper.errors import ConfigError
from looper.tasks import creation, direct
from looper.tasks.schema import outbox

T = TypeVar("T")
B = TypeVar("B", bound=Engine | Connection)


@dataclass(frozen=True)
class Destination:
    """Where tasks are stored.

    Attributes:
        bind: The Connection whose transaction to join, or the Engine on which to run one.
        scope: Has the listeners of a Session that a function or a sessionmaker made.
    """

    bind: Engine | Connection
    scope: Scope | None = None

    @classmethod
    def of(cls, db: object) -> "Destination":
        db = bridge.synchronous(db)
        if isinstance(db, Connection | Engine):
            return cls(_usable(db))
        if isinstance(db, str | URL):
            engine = _usable(resolve(db).engine)
            loop = bridge.running_loop() if engine.dialect.is_async else None
            return cls(direct.seldom_pinged(engine, loop))
        found = unwrap(db)
        bind = _usable(resolve(found, outbox))
        if isinstance(db, Session | scoped_session):
            return cls(db.connection(bind_arguments={"bind": bind}))
        # No one is known to commit a Session that a function or a sessionmaker made.
        session = session_of(found, orm=False)
        return cls(bind.engine, None if session is None else Scope(session))

    @classmethod
    def joining(cls, db: object) -> "Destination":
        """As `of`, but a framework's database may have a transaction open in this thread."""
        own = cls.of(db)
        if not hasattr(db, "in_open_transaction") or (lent := db.in_open_transaction()) is None:
            return own
        joined = cls(lent)
        if not dialect_for(lent).in_process:
            # Left to itself, a borrowed connection would make temporary tables, or a tenant's.
            joined.run(lambda connection: creation.provide(connection, own.bind.engine))
        return joined

    def run(self, work: Callable[[Connection], T], *, as_one: bool = False) -> T:
        """Without `as_one`, each statement of `work` must be able to stand alone."""
        if isinstance(self.bind, Connection):
            if not as_one:
                return work(_begun(self.bind))
            with dialect_for(self.bind.engine).tasks.as_one(_begun(self.bind)):
                return work(self.bind)
        try:
            if self.scope is None:
                return direct.commit(self.bind, work, as_one)
            return self.scope.run(direct.commit, self.bind, work, as_one)
        except DBAPIError as error:
            dialect = dialect_for(self.bind)
            if not dialect.in_process or dialect.error_kind(error) is not ErrorKind.BUSY:
                raise
            raise Busy(
                "the database stayed locked, so nothing was stored or read; if this program has a "
                "transaction open, pass its Session or Connection as db"
            ) from None


def _usable(bind: B) -> B:
    if bind.dialect.is_async and not bridge.can_await():
        raise ConfigError(
            "db has an async driver, so await the function of this name in looper.asyncio"
        )
    return bind


def _begun(connection: Connection) -> Connection:
    if connection.get_transaction() is None:
        connection.begin()  # or its `commit()` would pass over what went straight to the driver
    elif not connection.in_transaction():
        connection.execute(select(1))  # raises, to say that the transaction has failed
    return connection
