"""The commonest offload, due at once and committed at once, sent straight to the driver.

SQLAlchemy's work on this one insert would take about as long as the database's.
"""

import functools
import os
import sqlite3
import threading
import time
import weakref
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Engine, QueuePool, create_engine, event
from sqlalchemy.exc import DBAPIError, DisconnectionError

from looper.outbox.dialects import dialect_for
from looper.outbox.dialects.base import Trouble, raw
from looper.outbox.engines import owned, single_connection
from looper.outbox.link import Link, Tx
from looper.tasks.schema import NAME, clock

_TRUSTED_SECONDS = 1
_MAX_WRITERS = 8
_writers: dict[tuple[int, Engine], "_SQLiteWriter"] = {}


def add(engine: Engine, name: str, arguments: str) -> int | None:
    """Insert a task and commit. None, with nothing written, if it has to go the ordinary way."""
    if writer := _writers.get((os.getpid(), engine)):
        return writer.add(name, arguments)
    # The application's listeners and options may be what selects the schema or the role.
    hooks = engine.dispatch
    watched = hooks.engine_connect or hooks.begin or hooks.before_cursor_execute or engine.echo
    if watched or engine.get_execution_options() or single_connection(engine.url):
        return None
    if engine.name == "sqlite":
        # With any other pool, the application wants no connection kept, or none shared.
        if type(engine.pool) is not QueuePool:
            return None
        try:
            writer = _keep_writer(engine)
        except sqlite3.Error:
            return None
        return writer.add(name, arguments)
    link, sql = Link(engine), _insert(engine.name)
    with engine.connect() as connection:
        if (NAME, None) not in connection.info:  # it has yet to see the tables
            return None
        tx = Tx(link, connection)
        now = datetime.now(UTC).isoformat(" ", "microseconds")
        row = {"name": name, "arguments": arguments, "now": now}
        try:
            if engine.name == "postgresql":
                return _autocommit(tx, sql, row)
            tx.count(sql, row | {"now": now.removesuffix("+00:00")})
            tx.commit()
            return int(link.dialect.cursor(connection).lastrowid)
        except DBAPIError as error:
            if link.dialect.trouble(error) is not Trouble.MISSING:
                raise
            return None


def is_locked(error: object) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


class _SQLiteWriter:
    """One connection, kept: a trip to the pool would add half again to SQLite's time."""

    def __init__(self, engine: Engine) -> None:
        self._lock, self._sql = threading.Lock(), _insert("sqlite")
        pooled = engine.raw_connection()
        self._driver: Any = pooled.dbapi_connection
        pooled.detach()  # so that the pool's size is as it was
        weakref.finalize(self, pooled.close)

    def add(self, name: str, arguments: str) -> int | None:
        if not self._lock.acquire(blocking=False):
            return None
        try:
            now = datetime.now(UTC).isoformat(" ", "microseconds")[:-6]
            with self._driver as driver:  # commits, or rolls back
                row = {"name": name, "arguments": arguments, "now": now}
                number: int = driver.execute(self._sql, row).lastrowid
            return number
        except sqlite3.Error as error:
            if is_locked(error):
                raise  # it has waited once already
            return None  # the ordinary way will mend it, or report it
        finally:
            self._lock.release()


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


def _autocommit(tx: Tx, sql: str, row: dict[str, str]) -> int:
    """One round trip, where BEGIN and COMMIT would make three."""
    driver = raw(tx.connection)
    before, driver.autocommit = driver.autocommit, True
    try:
        number = int(tx.scalar(sql, row))
    except BaseException:
        tx.connection.invalidate()  # the application must never be handed it in this mode
        raise
    driver.autocommit = before
    return number


@functools.cache
def _insert(dialect: str) -> str:
    times = ":now, :now"
    if dialect != "sqlite":
        here = "CAST(:now AS timestamptz)" if dialect == "postgresql" else ":now"
        times = f"{clock(dialect)}, least({clock(dialect)}, {here})"
    return (
        f"INSERT INTO {NAME} (name, arguments, created_at, scheduled_at) "
        f"VALUES (:name, :arguments, {times}){' RETURNING id' * (dialect == 'postgresql')}"
    )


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
