"""Write and delete the rows of `looper_tasks`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DBAPIError

from looper.db.dialects import dialect_for
from looper.db.dialects.base.tasks import NewTask, without_zone
from looper.db.errors import ErrorKind, reason
from looper.db.resolve import single_connection
from looper.db.transaction import Transaction
from looper.db.types import Params
from looper.errors import ConfigError
from looper.ledger.schema import PARKED
from looper.tasks import creation, direct
from looper.tasks.schema import (
    CANCELLED,
    DJANGO_PREFIX,
    JOB_PREFIX,
    NAME,
    aware,
    clock,
    ledger,
    tasks,
)

T = TypeVar("T")

PRUNE_BATCH = 1000
_MOST_NAMES = 100
_MOST_RESULTS = 100
_PIECE_BYTES = 2_000_000


def add(connection: Connection, task: NewTask, *, full: bool = False) -> int:
    """As `insert`, on a connection of the application's, and creating the tables if need be."""
    return _with_tables(connection, lambda tx: insert(tx, task), full or task.has_flow)


def add_many(connection: Connection, like: NewTask, arguments: Sequence[str]) -> list[int]:
    """Insert a task for each of the `arguments`. Returns their ids, in order."""
    ops = dialect_for(connection.engine).tasks

    def insert_all(tx: Transaction) -> list[int]:
        table, _ = _names(tx)
        pieces = _in_pieces(arguments, len, ops.most_at_once)
        return [each for piece in pieces for each in ops.insert_tasks(tx, table, like, piece)]

    return _with_tables(connection, insert_all, like.has_flow)


def _with_tables(connection: Connection, write: Callable[[Transaction], T], full: bool) -> T:
    dialect = dialect_for(connection.engine)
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
        return write(tx)
    except DBAPIError as error:
        error.hide_parameters = True  # whatever the application's engine says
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
    try:
        return write(tx)
    except DBAPIError as error:
        error.hide_parameters = True
        raise


def _names(tx: Transaction) -> tuple[str, str]:
    """Those of the table and its ledger, ready for SQL."""
    dialect, schema = dialect_for(tx.connection.engine), tx.connection.schema_for_object(tasks)
    prefix = f"{dialect.quote(schema)}." if schema else ""
    return prefix + NAME, prefix + ledger.name


def _in_pieces(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """So that each statement fits in a packet."""
    piece: list[T] = []
    room = _PIECE_BYTES
    for item in items:
        if room < 0 or len(piece) == most:
            yield piece
            piece, room = [], _PIECE_BYTES
        piece.append(item)
        room -= size(item)
    yield piece


def insert(tx: Transaction, task: NewTask) -> int:
    """Insert a task. Returns its id, or that of its pending twin."""
    ops, (table, entries) = dialect_for(tx.connection.engine).tasks, _names(tx)
    while True:
        task_id, new = ops.insert_task(tx, table, task)
        if task_id is None:
            continue
        # A task that is finished or parked no longer stands for its key.
        if new or not (
            ops.is_finished(tx, table, task_id) or ops.is_held_until(tx, entries, task_id, PARKED)
        ):
            return task_id
        ops.free_key(tx, table, task_id)


def cancel(connection: Connection, task_id: int) -> bool:
    """Finish a task without running it, unless it is finished, held or parked."""
    tx = direct.transaction_on(connection)
    ops, (table, entries) = dialect_for(connection.engine).tasks, _names(tx)
    params: Params = {"id": task_id}
    # A claim takes these two locks as well, in this order.
    pending = f"SELECT 1 FROM {table} WHERE id = :id AND delivered_at IS NULL"
    if not tx.rows(ops.locking(tx, pending), params):
        return False
    ops.lock_entry(tx, entries, task_id)
    entry = f"SELECT token, held_until FROM {entries} WHERE key_1 = :id"
    ((token, held_until),) = tx.rows(ops.locking(tx, entry), params)
    if token is not None or held_until >= PARKED:
        return False
    tx.count(ops.writing(tx, f"DELETE FROM {entries} WHERE key_1 = :id"), params)
    finish = f"UPDATE {table} SET delivered_at = {ops.now_sql}, arguments = :none WHERE id = :id"
    params |= {"none": CANCELLED, "now": without_zone(datetime.now(UTC))}
    tx.count(ops.writing(tx, finish), params)
    return True


def write_results(tx: Transaction, results: Mapping[int, str]) -> None:
    table, _ = _names(tx)
    for piece in _in_pieces(results, lambda key: len(results[key]), _MOST_RESULTS):
        cases = " ".join(f"WHEN :id_{n} THEN :result_{n}" for n in range(len(piece)))
        ids = ", ".join(f":id_{n}" for n in range(len(piece)))
        params: Params = {f"id_{n}": key for n, key in enumerate(piece)}
        params |= {f"result_{n}": results[key] for n, key in enumerate(piece)}
        tx.count(f"UPDATE {table} SET result = CASE id {cases} END WHERE id IN ({ids})", params)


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
            ~tasks.c.name.startswith(DJANGO_PREFIX),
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
