"""From whatever the user passed as `db` to an Engine."""

import abc
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeAlias

from sqlalchemy import URL, Connection, Engine, Table, create_engine, make_url
from sqlalchemy.exc import ArgumentError, UnboundExecutionError

from looper import forks
from looper.db import internals
from looper.db.bridge import require_greenlet, synchronous
from looper.db.dialects import dialect_class, usual_driver
from looper.db.types import UserRow
from looper.errors import ConfigError

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import (
        AsyncConnection,
        AsyncEngine,
        AsyncSession,
        async_scoped_session,
        async_sessionmaker,
    )
    from sqlalchemy.orm import Mapper, Session, scoped_session, sessionmaker

# In a URL's query: the engine has one connection, which belongs to someone else.
BORROWED = "looper_borrowed"


class Routed(Protocol):
    """What a Session or a framework may choose a database by."""

    table: UserRow
    mapper: "Mapper[UserRow] | None"


class Source(abc.ABC):
    """A database that a framework configures. It is looked up at each use."""

    @abc.abstractmethod
    def engine(self, spec: Routed | None) -> Engine: ...

    @abc.abstractmethod
    def atomically(
        self, deliver: Callable[[UserRow], object], engine: Engine
    ) -> Callable[[UserRow], object]:
        """The handler, in a transaction of the framework's that the mark will join."""

    def handler_thread(self) -> contextlib.AbstractContextManager[None]:
        """Entered for the life of each thread that Looper starts to run handlers."""
        return contextlib.nullcontext()

    def before_attempt(self) -> None:  # noqa: B027
        """Called on the thread that is about to run a plain handler, or a `with claim` block."""

    async def before_async_attempt(self) -> None:  # noqa: B027
        """Awaited on the event loop that is about to run a handler."""


_Database: TypeAlias = (
    "str | URL | Engine | Connection | Session | sessionmaker[UserRow] | scoped_session[UserRow]"
)
_AsyncDatabase: TypeAlias = (
    "AsyncEngine | AsyncConnection | AsyncSession | async_sessionmaker[UserRow] "
    "| async_scoped_session[UserRow]"
)
_Given: TypeAlias = "_Database | _AsyncDatabase | Source"
Database: TypeAlias = "_Given | Callable[[], _Given]"

_made: weakref.WeakSet[Engine] = weakref.WeakSet()
_sources: weakref.WeakKeyDictionary[Engine, Source] = weakref.WeakKeyDictionary()


def source_of(engine: Engine) -> Source | None:
    """The framework's database that gave this engine, if one did."""
    return _sources.get(engine)


def unwrap(db: object) -> object:
    """Call `db` for as long as it is a function, such as a sessionmaker. Gives nothing async."""
    while callable(db) and not isinstance(db, type | Source) and not hasattr(db, "get_bind"):
        db = db()
    return synchronous(db)


def resolve(db: object, spec: Routed | None = None) -> Engine | Connection:
    """Return the Engine behind `db`, or the Connection if that is what it is bound to."""
    db = unwrap(db)
    if isinstance(db, Engine | Connection):
        dialect_class(db.engine.url)
        return db
    if isinstance(db, Source):
        engine = db.engine(spec)
        _sources[engine] = db
        return engine
    if isinstance(db, str | URL):
        return _engine(_anchored(_parse(db)))
    if hasattr(db, "get_bind"):
        mapper = spec.mapper if spec else None
        table = spec.table if spec and isinstance(spec.table, Table) else None
        try:
            return resolve(_bind_for_writing(db, mapper, table))
        except UnboundExecutionError:
            raise ConfigError("db is a Session with no engine; pass the Engine instead") from None
    raise ConfigError(
        "db must be a URL, Engine, Session, sessionmaker, or a function that returns one, "
        f"not {type(db).__name__}"
    )


def _bind_for_writing(db: UserRow, mapper: "Mapper[UserRow] | None", table: Table | None) -> object:
    """A Session that sends reads to a replica tells writes by the statement, or by its flushing."""
    session = db() if callable(db) else db  # a scoped_session
    with internals.as_if_flushing(session):
        return session.get_bind(mapper=mapper, clause=None if table is None else table.update())


def single_connection(url: URL) -> bool:
    """Whether no second connection would see the rows, as in a test's open transaction."""
    return BORROWED in url.query or dialect_class(url).is_in_memory(url)


@functools.lru_cache(maxsize=64)
def _parse(text: str | URL) -> URL:
    try:
        url = make_url(text.strip() if isinstance(text, str) else text)
        if "@" in (url.host or ""):
            raise ValueError  # the rest of the password would be shown as the host
    except (ArgumentError, ValueError):
        # None of it is repeated: in text that doesn't parse, any part may be the password.
        raise ConfigError(
            "db is not a database URL; write it like sqlite:///app.db or "
            "postgresql://user:password@host:5432/name, with any @ in the password as %40"
        ) from None
    return url if "+" in url.drivername else url.set(drivername=usual_driver(url.drivername))


def _anchored(url: URL) -> URL:
    return dialect_class(url).anchored(url)


@functools.lru_cache(maxsize=64)
def _engine(url: URL) -> Engine:
    dialect = dialect_class(url)
    if url.get_dialect().is_async:
        require_greenlet(url.drivername)
    try:
        engine = create_engine(url, hide_parameters=True, **dialect.engine_options(url))
    except ImportError as error:
        raise ConfigError(
            f"the driver for {url.drivername} is not installed ({error}); "
            f"run: pip install {dialect.drivers[url.get_driver_name()]!r}"
        ) from None
    except (ArgumentError, ValueError, TypeError) as error:
        raise ConfigError(f"db is not a usable URL: {str(error).splitlines()[0]}") from None
    return owned(engine)


def owned(engine: Engine) -> Engine:
    """Note an engine that Looper made, so that a forked child won't use its connections."""
    _made.add(engine)
    return engine


def is_owned(engine: Engine) -> bool:
    return engine in _made


def _forget_parents_connections() -> None:
    for engine in _made:
        engine.dispose(close=False)


forks.in_each_child(_forget_parents_connections)
