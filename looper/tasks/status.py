"""`task_status` and `cancel`: follow one task by its id."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import Connection, Engine, select

from looper.db.dialects import dialect_for
from looper.db.resolve import Database
from looper.errors import ConfigError
from looper.ledger.schema import DISCARDED, PARKED, unpack_error
from looper.tasks import creation, store
from looper.tasks.destination import Destination
from looper.tasks.schema import CANCELLED, NAME, aware, clock, ledger, tasks

State = Literal[
    "scheduled", "due", "running", "retrying", "parked", "discarded", "done", "cancelled"
]


@dataclass(frozen=True)
class TaskStatus:
    """How a task stands. Times are in UTC.

    Attributes:
        id: What `offload` returned.
        name: The task's name.
        state: `scheduled`, `due`, `running`, `retrying`, `parked`, `discarded`, `done` or
            `cancelled`.
        attempts: How many attempts have started. None once it is done.
        error: The traceback of the last failed attempt. None once it is done.
        run_at: When it may next start. None while it runs, and once it is parked or done.
        finished_at: When it was done or cancelled.
        result: What a task with `keep_result` returned, once it is done.
    """

    id: int
    name: str
    state: State
    attempts: int | None
    error: str | None
    run_at: datetime | None
    finished_at: datetime | None
    result: Any = None


def task_status(db: Database, task_id: int) -> TaskStatus | None:
    """Look a task up. Writes nothing.

    Returns:
        None if there is no such task: it was rolled back or pruned, or is not committed yet.
    """
    destination = _destination(Destination.of, db, task_id)
    return None if destination is None else destination.run(lambda each: look_up(each, task_id))


def cancel(db: Database, task_id: int) -> bool:
    """Stop a task that waits for its turn or for a retry. It joins a transaction as `offload` does.

    Returns:
        Whether it did. False if a worker has taken the task, or it is finished, parked or unknown.
    """
    destination = _destination(Destination.joining, db, task_id)
    # A look first, so that a refusal seldom leaves locks on a task that is running.
    if destination is None or not destination.run(lambda each: _may_wait(each, task_id)):
        return False
    return destination.run(lambda connection: store.cancel(connection, task_id), as_one=True)


def _may_wait(connection: Connection, task_id: int) -> bool:
    if dialect_for(connection.engine).in_process:
        return not creation.missing(connection)  # a transaction that has read can't wait to write
    status = look_up(connection, task_id)
    return status is not None and status.run_at is not None


def _destination(
    find: Callable[[Database], Destination], db: Database, task_id: object
) -> Destination | None:
    """None if there can be no such task."""
    if isinstance(task_id, bool) or not isinstance(task_id, int):
        raise ConfigError(f"task_id must be the integer that offload() returned, not {task_id!r}")
    if not 0 < task_id < 2**63:
        return None
    destination = find(db)
    if isinstance(destination.bind, Engine):
        try:
            dialect_for(destination.bind).before_connecting()
        except ConfigError:
            return None  # there is no file yet, and connecting would make one
    return destination


def look_up(connection: Connection, task_id: int) -> TaskStatus | None:
    if creation.missing(connection):
        return None
    query = (
        select(
            *tasks.c["name", "scheduled_at", "delivered_at"],
            *ledger.c["token", "held_until", "attempts", "error"],
            (tasks.c.arguments == CANCELLED).label("cancelled"),
            clock(connection).label("now"),
        )
        .outerjoin(ledger, ledger.c.key_1 == tasks.c.id)
        .where(tasks.c.id == task_id)
    )
    if (row := connection.execute(query).first()) is None:
        return None
    if row.delivered_at is not None:
        ended: State = "cancelled" if row.cancelled else "done"
        finished_at, result = aware(row.delivered_at), _result(connection, task_id)
        return TaskStatus(task_id, row.name, ended, None, None, None, finished_at, result)
    now, until = aware(row.now), row.held_until or 0
    state: State
    if until >= PARKED:
        state, run_at = "discarded" if until >= DISCARDED else "parked", None
    elif row.token is not None and until > now.timestamp():
        state, run_at = "running", None
    else:
        run_at = max(aware(row.scheduled_at), datetime.fromtimestamp(until, UTC))
        state = "due" if run_at <= now else "retrying" if row.attempts else "scheduled"
    error = unpack_error(row.error)
    return TaskStatus(task_id, row.name, state, row.attempts or 0, error, run_at, None)


def _result(connection: Connection, task_id: int) -> Any:
    seen = (NAME, connection.schema_for_object(tasks), True)
    if seen not in connection.info and not creation.is_full(connection):
        return None
    connection.info[seen] = True
    stored = connection.scalar(select(tasks.c.result).where(tasks.c.id == task_id))
    return stored and json.loads(stored)
