"""Create and upgrade the tables, without ending or waiting for the caller's transaction."""

import contextlib
import contextvars
import weakref
from dataclasses import replace

from sqlalchemy import Connection, Engine, Pool, Table, inspect
from sqlalchemy.exc import DBAPIError

from looper import log, threads
from looper.db import tables
from looper.db.borrowed import BorrowedConnection
from looper.db.bridge import off_loop
from looper.db.dialects import dialect_for
from looper.db.errors import Busy, ErrorKind, reason
from looper.db.pool import OwnPool
from looper.db.resolve import single_connection
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.db.transactor import Transactor
from looper.errors import ConfigError, LooperError
from looper.tasks import direct
from looper.tasks.schema import NAME, tables_in, tasks

_PATIENCE = 30
# The pools of the engines whose tables this process has compared with the present format.
_checked: weakref.WeakSet[Pool] = weakref.WeakSet()


def missing(connection: Connection) -> list[Table]:
    catalog = dialect_for(connection.engine).catalog
    wanted = tables_in(connection.schema_for_object(tasks))
    return [each for each in wanted if not catalog.has_table(connection, each.schema, each.name)]


def prepare(transactor: Transactor, deadline: Deadline, *, full: bool = False) -> None:
    """Create or upgrade the tables for a worker. An outage raises as it is, to be waited out."""
    try:
        if transactor.borrowed:
            transactor.run(lambda tx: provide(tx.connection, full=full), deadline)
        else:
            transactor.dialect.tasks.create_database(transactor.engine)
            _ensure(transactor, deadline, full=full)
            # A role that may not add the later columns goes on without them.
            with contextlib.suppress(ConfigError, Busy):
                _ensure(transactor, replace(deadline, lock_wait=1), full=True)
    except DBAPIError as error:
        if transactor.dialect.error_kind(error) in (ErrorKind.UNEXPLAINED, ErrorKind.BUSY):
            raise
        raise ConfigError(
            f"can't use {NAME} in {transactor.engine.url.database!r}: {reason(error)}; "
            "check the URL and the user's rights"
        ) from None


def provide(connection: Connection, engine: Engine | None = None, *, full: bool = False) -> None:
    """See to it that a connection of the application's has the tables.

    Args:
        engine: The one that workers use, if the connection is not from it.
        full: It needs the columns that format 1 lacks.
    """
    engine = engine or connection.engine
    checked = engine.pool in _checked or single_connection(engine.url)
    if not checked or missing(connection) or (full and not is_full(connection)):
        repair(connection, engine, full=full)


def is_full(connection: Connection) -> bool:
    """Whether the table has the columns that format 1 lacks."""
    columns = inspect(connection).get_columns(NAME, connection.schema_for_object(tasks))
    return {column["name"] for column in columns}.issuperset(tasks.c.keys())


def repair(connection: Connection, engine: Engine, *, full: bool = False) -> None:
    """As `provide`, but whatever has been checked before."""
    dialect = dialect_for(engine)
    if dialect.in_process or single_connection(engine.url):
        # A second connection would wait for this one's write lock, or there can't be one.
        with dialect.tasks.changing_tables(connection):
            _ensure(BorrowedConnection(connection), ORDINARY, full=full)
    else:
        _repair_aside(connection, engine, full)
        dialect_for(connection.engine).catch_up(connection)
    _checked.add(engine.pool)


def forget(engine: Engine) -> None:
    """Have the next `provide` check the tables again."""
    _checked.discard(engine.pool)


def _repair_aside(connection: Connection, engine: Engine, full: bool) -> None:
    # On the caller's connection, DDL would commit its transaction, or hold up everyone else. This
    # one is outside the engine's pool, of which the caller may have the last connection.
    searched, absent = _searched(direct.transaction_on(connection)), missing(connection)

    def as_a_worker() -> None:
        with contextlib.closing(OwnPool(engine, _PATIENCE)) as pool:
            home = pool.run(_home)
            if home in searched:
                _ensure(pool, ORDINARY, full=full)
            elif absent:
                raise _elsewhere(searched, home)

    try:
        # Away from the request's context variables and thread, from which a listener may take a
        # tenant's schema that no worker looks in.
        off_loop(threads.start("looper-tables", contextvars.Context().run, as_a_worker).result)
    except (LooperError, DBAPIError):
        raise
    except Exception:
        as_a_worker()  # a listener can't do without them, so workers must have them too


def _ensure(transactor: Transactor, deadline: Deadline, *, full: bool) -> None:
    schema, absent = transactor.run(
        lambda tx: (tx.connection.schema_for_object(tasks), missing(tx.connection)), deadline
    )
    table, ledger = tables_in(schema, full=full or any(each.name == NAME for each in absent))
    tables.ensure(transactor, table, deadline, along_with=[ledger])
    if absent:
        log.info("tasks.created", table=NAME, database=transactor.engine.url.database)


def _searched(tx: Transaction) -> list[str]:
    schema = tx.connection.schema_for_object(tasks)
    return [schema] if schema else dialect_for(tx.connection.engine).tasks.searched_schemas(tx)


def _home(tx: Transaction) -> str | None:
    """The schema in which this connection finds the table, or else would create it."""
    catalog, searched = dialect_for(tx.connection.engine).catalog, _searched(tx)
    having = [schema for schema in searched if catalog.has_table(tx.connection, schema, NAME)]
    return next(iter(having or searched), None)


def _elsewhere(searched: list[str], home: str | None) -> ConfigError:
    return ConfigError(
        f"there is no {NAME} in this connection's schemas {searched}, and a worker on its engine "
        f"looks in {home!r}; add that to the connection's search path or, if this schema has "
        "workers of its own, create the tables in it by starting one, or with declare_tasks()"
    )
