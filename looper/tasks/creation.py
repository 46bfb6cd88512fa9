"""Create the tables on first use, without ending or waiting for the caller's transaction."""

import contextlib
import os
from collections.abc import Iterator

from sqlalchemy import Connection, Engine, Table, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateIndex, CreateTable

from looper import log
from looper.db.resolve import single_connection
from looper.errors import ConfigError
from looper.outbox.dialects import dialect_for
from looper.outbox.dialects.base import Trouble, raw
from looper.outbox.link import Link
from looper.tasks.schema import NAME, ledger, tasks

_LOCK_SECONDS = 5


def missing(connection: Connection) -> list[Table]:
    inspector = inspect(connection)
    schema = connection.schema_for_object(tasks)
    return [table for table in (tasks, ledger) if not inspector.has_table(table.name, schema)]


def trouble(engine: Engine, error: DBAPIError) -> Trouble:
    return dialect_for(engine.url)(engine).trouble(error)


def prepare(link: Link) -> None:
    """Create the tables for a worker. An outage raises as it is, to be waited out."""
    url = link.engine.url
    try:
        if url.get_backend_name() == "sqlite" and not os.path.exists(url.database or "."):
            link.engine.connect().close()  # makes the file, which a link would refuse to
        link.run(lambda tx: create(tx.connection))
    except DBAPIError as error:
        if trouble(link.engine, error) in (Trouble.OUTAGE, Trouble.BUSY):
            raise
        raise ConfigError(
            f"can't use {NAME} in {url.database!r}: {log.summary(error.orig or error)}; "
            "check the URL and the user's rights"
        ) from None


def create(connection: Connection) -> None:
    """Create whichever tables `connection` does not see."""
    # PostgreSQL's IF NOT EXISTS still fails for the loser of a race, at worst once for each table.
    for tries_left in (2, 1, 0):
        if not (tables := missing(connection)):
            return
        statements = [each for table in tables for each in _ddl(connection, table)]
        try:
            with _connection_for_ddl(connection) as writer:
                for statement in statements:
                    writer.exec_driver_sql(statement)
        except DBAPIError as error:
            if trouble(connection.engine, error) in (Trouble.OUTAGE, Trouble.BUSY):
                raise
            if not tries_left:
                raise ConfigError(
                    f"can't create {NAME} ({log.summary(error.orig or error)}); have someone "
                    "with the right run this, and grant access to it:\n"
                    + "".join(f"{statement};\n" for statement in statements)
                ) from None
        else:
            log.info("tasks.created", table=NAME, database=connection.engine.url.database)
            return


def _ddl(connection: Connection, table: Table) -> list[str]:
    schemas = connection.get_execution_options().get("schema_translate_map")

    def render(element: CreateTable | CreateIndex) -> str:
        compiled = element.compile(
            connection, schema_translate_map=schemas, render_schema_translate=bool(schemas)
        )
        return str(compiled).strip()

    create = render(CreateTable(table, if_not_exists=True))
    indexes = sorted(table.indexes, key=lambda index: str(index.name))
    if connection.dialect.name in ("postgresql", "sqlite"):
        return [create, *(render(CreateIndex(index, if_not_exists=True)) for index in indexes)]
    # Each of MySQL's statements commits, so only one can keep the table from being seen half made.
    inline = "".join(
        f",\n\t{'UNIQUE ' * index.unique}KEY {index.name} ({', '.join(index.columns.keys())})"
        for index in indexes
    )
    if single_connection(connection.engine.url):
        create = create.replace("TABLE", "TEMPORARY TABLE", 1)  # else it would commit a test's work
    return [create.replace("\n)", f"{inline}\n)")]


@contextlib.contextmanager
def _connection_for_ddl(connection: Connection) -> Iterator[Connection]:
    engine = connection.engine
    if engine.name == "sqlite" or single_connection(engine.url):
        # A second connection would wait for this one's write lock, or there can't be one.
        connection.exec_driver_sql("SAVEPOINT looper_create")
        try:
            yield connection
        except DBAPIError:
            connection.exec_driver_sql("ROLLBACK TO SAVEPOINT looper_create")
            raise
        finally:
            connection.exec_driver_sql("RELEASE SAVEPOINT looper_create")
        return
    # On the caller's connection MySQL would commit, and PostgreSQL would hold up everyone else.
    # This one is outside the pool, of which the caller may have the last connection.
    with contextlib.ExitStack() as stack:
        pool = engine.pool.recreate()
        stack.callback(pool.dispose)
        side = stack.enter_context(Engine(pool, engine.dialect, engine.url).connect())
        raw(side).commit()  # a pool's listener may have begun a transaction
        side.execution_options(isolation_level="READ COMMITTED")
        with side.begin():
            if engine.name == "postgresql":
                path = connection.exec_driver_sql("SHOW search_path").scalar()
                side.exec_driver_sql("SELECT set_config('search_path', %s, true)", (path,))
                side.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'")
            else:
                side.exec_driver_sql(f"SET SESSION lock_wait_timeout = {_LOCK_SECONDS}")
            yield side
