"""From whatever the user passed as `db` to an Engine."""

import abc
import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError, UnboundExecutionError

from looper.errors import ConfigError
from looper.outbox.dialects import dialect_for
from looper.outbox.spec import Spec

if TYPE_CHECKING:
    from sqlalchemy.orm import Session, scoped_session, sessionmaker

# In a URL's query: the engine has one connection, which belongs to someone else.
BORROWED = "looper_borrowed"


class Source(abc.ABC):
    """A database that a framework configures. It is looked up at each use."""

    @abc.abstractmethod
    def engine(self, spec: Spec[Any] | None) -> Engine: ...

    def handler_thread(self) -> contextlib.AbstractContextManager[None]:
        """Entered for the life of each thread that Looper starts to run handlers."""
        return contextlib.nullcontext()

    def before_attempt(self) -> None:  # noqa: B027
        """Called on the thread that is about to run a plain handler, or a `with claim` block."""

    async def before_async_attempt(self) -> None:  # noqa: B027
        """Awaited on the event loop that is about to run a handler."""


_Database: TypeAlias = (
    "str | URL | Engine | Connection | Session | sessionmaker[Any] | scoped_session[Any]"
)
Database: TypeAlias = "_Database | Source | Callable[[], _Database | Source]"

_made: weakref.WeakSet[Engine] = weakref.WeakSet()
_sources: weakref.WeakKeyDictionary[Engine, Source] = weakref.WeakKeyDictionary()


def source_of(engine: Engine) -> Source | None:
    """The framework's database that gave this engine, if one did."""
    return _sources.get(engine)


def resolve(db: Any, spec: Spec[Any] | None = None) -> Engine | Connection:
    """Return the Engine behind `db`, or the Connection if that is what it is bound to."""
    if isinstance(db, Engine | Connection):
        dialect_for(db.engine.url)
        return db
    if isinstance(db, Source):
        engine = db.engine(spec)
        _sources[engine] = db
        return engine
    if isinstance(db, str | URL):
        return _engine(db, os.getcwd())
    if hasattr(db, "get_bind"):
        table = spec.table if spec and not isinstance(spec.table, str) else None
        try:
            mapper = spec.mapper if spec else None
            return resolve(db.get_bind(mapper=mapper, clause=None if mapper else table))
        except UnboundExecutionError:
            raise ConfigError("db is a Session with no engine; pass the Engine instead") from None
    if type(db).__name__ in ("AsyncEngine", "AsyncSession", "AsyncConnection"):
        url = getattr(db, "url", None) or getattr(getattr(db.bind, "engine", None), "url", None)
        backend = url.get_backend_name() if url else "postgresql"
        driver = {"postgresql": "postgresql+psycopg", "sqlite": "sqlite"}.get(
            backend, "mysql+pymysql"
        )
        raise ConfigError(
            f"db can't be an {type(db).__name__}, though handlers may be async; "
            f"write db=async_engine.url.set(drivername={driver!r})"
        )
    if callable(db) and not isinstance(db, type):
        return resolve(db(), spec)
    raise ConfigError(
        "db must be a URL, Engine, Session, sessionmaker, or a function that returns one, "
        f"not {type(db).__name__}"
    )


def single_connection(url: URL) -> bool:
    """Whether no second connection would see the rows, as in a test's open transaction."""
    return BORROWED in url.query or (
        url.get_backend_name() == "sqlite"
        and (not url.database or ":memory:" in url.database or url.query.get("mode") == "memory")
    )


@functools.lru_cache(maxsize=64)
def _engine(text: str | URL, directory: str) -> Engine:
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
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    elif url.drivername in ("mysql", "mariadb"):
        url = url.set(drivername="mysql+pymysql")
    elif url.get_backend_name() == "sqlite" and not (single_connection(url) or "uri" in url.query):
        url = url.set(database=os.path.join(directory, url.database or ""))
    dialect = dialect_for(url)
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


def _forget_parents_connections() -> None:
    for engine in _made:
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_connections)
