"""`task_status`: how one task stands."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from sqlalchemy import Connection, Engine, select

from looper.db.dialects import dialect_for
from looper.db.resolve import Database
from looper.errors import ConfigError
from looper.ledger.schema import PARKED, unpack_error
from looper.tasks import creation
from looper.tasks.destination import Destination
from looper.tasks.schema import aware, clock, ledger, tasks

State = Literal["scheduled", "due", "running", "retrying", "parked", "done"]


@dataclass(frozen=True)
class TaskStatus:
    """How a task stands. Times are in UTC.

    Attributes:
        id: What `offload` returned.
        name: The task's name.
        state: `scheduled`, `due`, `running`, `retrying`, `parked` or `done`.
        attempts: How many attempts have started. None once it is done.
        error: The traceback of the last failed attempt. None once it is done.
        run_at: When it may next start. None while it runs, and once it is parked or done.
        finished_at: When it was done.
    """

    id: int
    name: str
    state: State
    attempts: int | None
    error: str | None
    run_at: datetime | None
    finished_at: datetime | None


def task_status(db: Database, task_id: int) -> TaskStatus | None:
    """Look a task up. Writes nothing.

    Returns:
        None if there is no such task: it was rolled back or pruned, or is not committed yet.
    """
    if isinstance(task_id, bool) or not isinstance(task_id, int):
        raise ConfigError(f"task_id must be the integer that offload() returned, not {task_id!r}")
    if not 0 < task_id < 2**63:
        return None
    destination = Destination.of(db)
    if isinstance(destination.bind, Engine):
        try:
            dialect_for(destination.bind).before_connecting()
        except ConfigError:
            return None  # there is no file yet, and connecting would make one
    return destination.run(lambda connection: look_up(connection, task_id))


def look_up(connection: Connection, task_id: int) -> TaskStatus | None:
    if creation.missing(connection):
        return None
    query = (
        select(
            *tasks.c["name", "scheduled_at", "delivered_at"],
            *ledger.c["token", "held_until", "attempts", "error"],
            clock(connection).label("now"),
        )
        .outerjoin(ledger, ledger.c.key_1 == tasks.c.id)
        .where(tasks.c.id == task_id)
    )
    if (row := connection.execute(query).first()) is None:
        return None
    if row.delivered_at is not None:
        return TaskStatus(task_id, row.name, "done", None, None, None, aware(row.delivered_at))
    now, until = aware(row.now), row.held_until or 0
    state: State
    if until >= PARKED:
        state, run_at = "parked", None
    elif row.token is not None and until > now.timestamp():
        state, run_at = "running", None
    else:
        run_at = max(aware(row.scheduled_at), datetime.fromtimestamp(until, UTC))
        state = "due" if run_at <= now else "retrying" if row.attempts else "scheduled"
    error = unpack_error(row.error)
    return TaskStatus(task_id, row.name, state, row.attempts or 0, error, run_at, None)
