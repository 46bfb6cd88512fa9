"""The parts of SQLAlchemy that Looper uses and that it does not document.

Each has a canary in `tests/db/test_internals.py`.
"""

import contextlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

from sqlalchemy import Connection, Engine, NullPool, PoolProxiedConnection, QueuePool
from sqlalchemy.util.concurrency import await_only as await_only
from sqlalchemy.util.concurrency import greenlet_spawn as greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet as in_greenlet

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# What `sqlalchemy.inspect` gives for an ORM object, at a tenth of the cost.
state_of = attrgetter("_sa_instance_state")


def pool_of_one(engine: Engine) -> QueuePool:
    """A pool that connects as the engine's does, with its listeners, and keeps one connection."""
    return QueuePool(
        engine.pool._creator,
        pool_size=1,
        max_overflow=0,
        reset_on_return=None,
        dialect=engine.dialect,
        _dispatch=engine.pool.dispatch,
    )


def unpooled(engine: Engine) -> NullPool:
    """The same, but it keeps none."""
    return NullPool(engine.pool._creator, dialect=engine.dialect, _dispatch=engine.pool.dispatch)


def is_autocommit(connection: Connection) -> bool:
    return bool(connection._is_autocommit_isolation())


def connection_over(engine: Engine, checked_out: PoolProxiedConnection) -> Connection:
    """A Connection with the engine's listeners and options, over one that is not from its pool."""
    return Connection(engine, checked_out)


def listens_to_checkout(engine: Engine) -> bool:
    return bool(engine.pool.dispatch.checkout or engine.dispatch.engine_connect)


def listens_to_begin(engine: Engine) -> bool:
    return bool(engine.dispatch.begin or engine.dispatch.commit)


def listens_to_statements(bind: Engine | Connection) -> bool:
    return bool(bind.dispatch.before_cursor_execute or bind.dialect.dispatch.do_execute)


@contextlib.contextmanager
def as_if_flushing(session: "Session") -> Iterator[None]:
    """Set the flag by which SQLAlchemy's recipe for `get_bind` picks the primary."""
    before = getattr(session, "_flushing", False)
    session._flushing = True
    try:
        yield
    finally:
        session._flushing = before


def listeners_of(session: "Session", event: str) -> list[Callable[..., object]]:
    """Those on the session itself, on its sessionmaker and on its class."""
    return list(getattr(session.dispatch, event))
