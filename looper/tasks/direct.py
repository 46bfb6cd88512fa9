"""Short ways to the driver, for when the application isn't watching its engine.

SQLAlchemy's work on an offload's one insert would take about as long as the database's.
"""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError, DisconnectionError
from sqlalchemy.pool import ConnectionPoolEntry

from looper.db import scope
from looper.db.borrowed import BorrowedConnection
from looper.db.dialects import dialect_for
from looper.db.resolve import owned, single_connection
from looper.db.transaction import Transaction
from looper.db.types import DriverObject

T = TypeVar("T")

_TRUSTED_SECONDS = 1
_RETRIES = 10


def transaction_on(connection: Connection) -> Transaction:
    """For Looper's statements on a connection of the application's."""
    engine = connection.engine
    tx = Transaction(connection, time.time, dialect_for(engine).begin_writing)
    if engine.echo:
        tx.listened_to = True
    return tx


def commit(engine: Engine, work: Callable[[Connection], T], as_one: bool) -> T:
    """Call `work`, and commit: with `as_one` in one transaction, even on an autocommit engine."""
    if single_connection(engine.url):
        # Its one connection may be inside the application's transaction.
        return BorrowedConnection(engine).run(lambda tx: work(tx.connection))
    for _ in range(_RETRIES):
        try:
            return _commit_once(engine, work, as_one)
        except DBAPIError as error:
            if not dialect_for(engine).tasks.lost_a_race(error):
                raise
    return _commit_once(engine, work, as_one)


def _commit_once(engine: Engine, work: Callable[[Connection], T], as_one: bool) -> T:
    surroundings = scope.current()
    with engine.connect() as connection:
        dialect = dialect_for(engine)
        if as_one:
            with dialect.transaction_for_session(connection):
                surroundings.announce_begin(connection)
                return work(connection)
        dialect.catch_up(connection)
        # Listeners and options may select the schema or the role, for one transaction.
        if surroundings.is_listening(engine) or engine.get_execution_options() or engine.echo:
            with connection.begin():
                surroundings.announce_begin(connection)
                return work(connection)
        with dialect.tasks.committing(connection):
            return work(connection)


@functools.lru_cache(maxsize=64)
def seldom_pinged(engine: Engine, _loop: object) -> Engine:
    """Like an engine that Looper made from a URL, but it trusts a connection that just worked.

    Each event loop gets its own, as an async driver's connections work on only one.
    """
    dialect = dialect_for(engine)
    if dialect.in_process:
        return engine
    options = dialect.engine_options(engine.url) | {"pool_pre_ping": False}
    twin = create_engine(engine.url, hide_parameters=True, **options)

    @event.listens_for(twin.pool, "checkout")
    def ping(driver: DriverObject, record: ConnectionPoolEntry, _proxy: object) -> None:
        last, record.info["used"] = record.info.get("used"), time.monotonic()
        try:
            if last is not None and time.monotonic() - last > _TRUSTED_SECONDS:
                twin.dialect.do_ping(driver)
        except twin.dialect.loaded_dbapi.Error:
            raise DisconnectionError from None  # the pool then opens another

    return owned(twin)
