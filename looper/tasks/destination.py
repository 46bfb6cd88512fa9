"""From the `db` that was passed to `offload`, to the transaction in which a task is stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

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


class Resolved(NamedTuple):
    """What a `db` stands for. To find that out may call the user's function, but never waits.

    Attributes:
        given: The `db`, or what an async one wraps.
        made: The same or, if that is a function, its answer.
    """

    given: object
    made: object
    bind: Engine | Connection

    @classmethod
    def of(cls, db: object) -> "Resolved":
        if isinstance(db, Resolved):
            return db
        db = bridge.synchronous(db)
        if isinstance(db, Connection | Engine):
            return cls(db, db, db)
        if isinstance(db, scoped_session):
            db = db()  # another thread would be given another Session, which no one commits
        made = unwrap(db)
        return cls(db, made, resolve(made, outbox))

    @property
    def is_callers(self) -> bool:
        """Whether the transaction is the caller's to commit."""
        return isinstance(self.given, Connection | Session)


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
        given, made, bind = Resolved.of(db)
        _check_usable(bind)
        if given is bind:
            return cls(bind)
        if isinstance(given, str | URL):
            loop = bridge.running_loop() if bind.dialect.is_async else None
            return cls(direct.seldom_pinged(bind.engine, loop))
        if isinstance(given, Session):
            return cls(given.connection(bind_arguments={"bind": bind}))
        # No one is known to commit a Session that a function or a sessionmaker made.
        session = session_of(made, orm=False)
        return cls(bind.engine, None if session is None else Scope(session))

    @classmethod
    def joining(cls, db: object) -> "Destination":
        """As `of`, but a framework's database may have a transaction open in this thread."""
        resolved = Resolved.of(db)
        own, db = cls.of(resolved), resolved.given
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


def _check_usable(bind: Engine | Connection) -> None:
    if bind.dialect.is_async and not bridge.can_await():
        raise ConfigError(
            "db has an async driver, so await the function of this name in looper.asyncio"
        )


def _begun(connection: Connection) -> Connection:
    if connection.get_transaction() is None:
        connection.begin()  # or its `commit()` would pass over what went straight to the driver
    elif not connection.in_transaction():
        connection.execute(select(1))  # raises, to say that the transaction has failed
    return connection
