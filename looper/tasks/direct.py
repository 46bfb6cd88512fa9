"""Short ways to the driver, for when the application isn't watching its engine.

SQLAlchemy's work on an offload's one insert would take about as long as the database's.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, QueuePool, create_engine, event
from sqlalchemy.exc import DisconnectionError

from looper.db.resolve import owned, single_connection
from looper.outbox.dialects import dialect_for
from looper.outbox.dialects.base import raw
from looper.outbox.link import Link, Tx

T = TypeVar("T")

_TRUSTED_SECONDS = 1
_MAX_WRITERS = 8
_writers: dict[tuple[int, Engine], "_SQLiteWriter"] = {}


def _watched(engine: Engine) -> bool:
    """Whether listeners or options, which may select the schema or the role, need their say."""
    hooks = engine.dispatch
    listening = hooks.engine_connect or hooks.begin or hooks.before_cursor_execute
    return bool(listening or engine.get_execution_options() or engine.echo)


def commit(engine: Engine, work: Callable[[Connection], T]) -> T:
    """Call `work`, each of whose statements must be able to stand alone, and commit."""
    writer = _writers.get((os.getpid(), engine))
    if not writer and single_connection(engine.url):
        # Its one connection may be inside the application's transaction.
        return Link(engine).run(lambda tx: work(tx.connection))
    plain = not _watched(engine)
    # With any other pool, the application wants no connection kept, or none shared.
    if plain and engine.name == "sqlite" and type(engine.pool) is QueuePool:
        writer = writer or _keep_writer(engine)
        if writer.lock.acquire(blocking=False):
            try:
                return writer.run(work)
            finally:
                writer.lock.release()
    with engine.connect() as connection:
        # A pool's listener may have begun a transaction, to hold its settings.
        if plain and engine.name == "postgresql" and not raw(connection).info.transaction_status:
            with _autocommit(connection):
                return work(connection)
        with connection.begin():
            return work(connection)


@contextlib.contextmanager
def _autocommit(connection: Connection) -> Iterator[None]:
    """One round trip, where BEGIN and COMMIT would make three."""
    driver = raw(connection)
    before, driver.autocommit = driver.autocommit, True
    try:
        yield
    except BaseException:
        connection.invalidate()  # the application must never be handed it in this mode
        raise
    driver.autocommit = before


class _SQLiteWriter:
    """One connection, kept: a trip to the pool would add half again to SQLite's time."""

    def __init__(self, engine: Engine) -> None:
        self.lock = threading.Lock()
        self._tx = Tx(Link(engine), connection := engine.connect())
        connection.detach()  # so that the pool's size is as it was
        raw(connection).isolation_level = None  # each statement commits by itself
        weakref.finalize(self, connection.close)

    def run(self, work: Callable[[Connection], T]) -> T:
        connection = self._tx.connection
        try:
            result = work(connection)
            self._tx.commit()
        except BaseException:
            _drop_writer(connection.engine)
            if not connection.invalidated:
                raw(connection).rollback()
            raise
        return result


def _keep_writer(engine: Engine) -> _SQLiteWriter:
    key = os.getpid(), engine  # a forked child must not use its parent's connection
    _writers[key] = writer = _SQLiteWriter(engine)
    for oldest in list(_writers)[:-_MAX_WRITERS]:
        _writers.pop(oldest, None)
    if not event.contains(engine, "engine_disposed", _drop_writer):
        event.listen(engine, "engine_disposed", _drop_writer)
    return writer


def _drop_writer(engine: Engine) -> None:
    _writers.pop((os.getpid(), engine), None)


@functools.lru_cache(maxsize=64)
def seldom_pinged(engine: Engine) -> Engine:
    """Like an engine that Looper made from a URL, but it trusts a connection that just worked."""
    if engine.name == "sqlite":
        return engine
    options = dialect_for(engine.url).engine_options(engine.url) | {"pool_pre_ping": False}
    twin = create_engine(engine.url, hide_parameters=True, **options)

    @event.listens_for(twin.pool, "checkout")
    def ping(driver: Any, record: Any, _proxy: Any) -> None:
        last, record.info["used"] = record.info.get("used"), time.monotonic()
        try:
            if last is not None and time.monotonic() - last > _TRUSTED_SECONDS:
                twin.dialect.do_ping(driver)
        except twin.dialect.loaded_dbapi.Error:
            raise DisconnectionError from None  # the pool then opens another

    return owned(twin)
