"""Write and delete the rows of `looper_tasks`."""

from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DBAPIError

from looper.db.dialects import dialect_for
from looper.db.dialects.base.tasks import NewTask
from looper.db.errors import ErrorKind, reason
from looper.db.resolve import single_connection
from looper.db.transaction import Transaction
from looper.errors import ConfigError
from looper.ledger.schema import PARKED
from looper.tasks import creation, direct
from looper.tasks.schema import JOB_PREFIX, NAME, aware, clock, ledger, tasks

PRUNE_BATCH = 1000
_MOST_NAMES = 100


def add(connection: Connection, task: NewTask) -> int:
    """As `insert`, on a connection of the application's, and creating the tables if need be."""
    dialect = dialect_for(connection.engine)
    full = task.has_flow
    seen = (NAME, connection.schema_for_object(tasks), full)
    if single_connection(connection.engine.url):
        # Nothing is remembered, since a test's rollback takes the tables with it. With no server
        # the insert is its own check: after a read, it would not wait for the write lock.
        if not dialect.in_process:
            creation.provide(connection, full=full)
    elif seen not in connection.info:
        creation.provide(connection, full=full)
        connection.info[seen] = True
    tx = direct.transaction_on(connection)
    try:
        return insert(tx, task)
    except DBAPIError as error:
        if dialect.error_kind(error) not in (ErrorKind.MISSING, ErrorKind.MISTAKE):
            raise
        connection.info.pop(seen, None)
        if not dialect.tasks.survives_errors(connection):
            creation.forget(connection.engine)
            raise ConfigError(
                f"can't add to {NAME} ({reason(error)}); roll back, and check that it is on this "
                "connection's search path, and the user's rights"
            ) from None
    # They were dropped or altered, or rolled back with an earlier transaction.
    creation.repair(connection, connection.engine, full=full)
    return insert(tx, task)


def insert(tx: Transaction, task: NewTask) -> int:
    """Insert a task. Returns its id, or that of its pending twin."""
    dialect, schema = dialect_for(tx.connection.engine), tx.connection.schema_for_object(tasks)
    ops, prefix = dialect.tasks, f"{dialect.quote(schema)}." if schema else ""
    table, entries = prefix + NAME, prefix + ledger.name
    while True:
        try:
            task_id, new = ops.insert_task(tx, table, task)
        except DBAPIError as error:
            error.hide_parameters = True  # whatever the application's engine says
            raise
        if task_id is None:
            continue
        # A task that is finished or parked no longer stands for its key.
        if new or not (
            ops.is_finished(tx, table, task_id) or ops.is_held_until(tx, entries, task_id, PARKED)
        ):
            return task_id
        ops.free_key(tx, table, task_id)


def now(connection: Connection) -> datetime:
    return aware(connection.execute(select(clock(connection))).scalar_one())


def count_unknown(connection: Connection, known: Collection[str]) -> dict[str, int]:
    """How many tasks of each other name are due, with no worker holding them."""
    moment = now(connection)
    held_until = select(ledger.c.held_until).where(ledger.c.key_1 == tasks.c.id).scalar_subquery()
    query = (
        select(tasks.c.name, func.count())
        .where(
            tasks.c.delivered_at.is_(None),
            tasks.c.scheduled_at <= moment,
            tasks.c.name.not_in(sorted(known)),
            ~tasks.c.name.startswith(JOB_PREFIX),
            func.coalesce(held_until, 0) <= moment.timestamp(),
        )
        .group_by(tasks.c.name)
        .order_by(tasks.c.name)
        .limit(_MOST_NAMES)
    )
    return {name: count for name, count in connection.execute(query)}


def prune(connection: Connection, keep: timedelta) -> bool:
    """Delete a batch of the tasks that finished over `keep` ago. Returns whether more may wait."""
    old = select(tasks.c.id).where(
        tasks.c.delivered_at < now(connection) - keep, ~tasks.c.name.startswith(JOB_PREFIX)
    )
    numbers = connection.scalars(old.order_by(tasks.c.delivered_at).limit(PRUNE_BATCH)).all()
    if numbers:
        still = tasks.c.delivered_at.is_not(None)
        connection.execute(tasks.delete().where(tasks.c.id.in_(numbers), still))
    return len(numbers) == PRUNE_BATCH
