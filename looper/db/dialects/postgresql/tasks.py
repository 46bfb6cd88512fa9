"""`looper_tasks` on PostgreSQL."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, literal_column
from sqlalchemy.types import TypeEngine

from looper.db.dialects.base.tasks import Inserted, NewTask, TaskOps, insert_params, insert_sql
from looper.db.transaction import Transaction, driver_of

_NOW = "statement_timestamp()"


class PostgreSQLTasks(TaskOps):
    def clock(self, kind: TypeEngine[datetime]) -> ColumnElement[datetime]:
        return literal_column(_NOW, kind)

    def insert_task(self, tx: Transaction, table: str, task: NewTask) -> Inserted:
        if task.at:
            due = "CAST(:at AS timestamptz)"
        elif task.delay:
            due = f"{_NOW} + :delay * interval '1 second'"
        else:
            due = f"least({_NOW}, CAST(:now AS timestamptz))"
        sql = insert_sql(table, _NOW, due, task)
        if task.key_lock is None:
            sql += " RETURNING id, true"
        else:
            # The update changes nothing, but locks the twin. Only that row has a lock in its xmax.
            sql += (
                " ON CONFLICT (key_lock) WHERE key_lock IS NOT NULL "
                f"DO UPDATE SET name = {table}.name RETURNING id, xmax = 0"
            )
        at = task.at.isoformat() if task.at else None
        ((task_id, new),) = tx.rows(sql, insert_params(task, datetime.now(UTC).isoformat(), at))
        return Inserted(task_id, new)

    def committing(self, connection: Connection) -> contextlib.AbstractContextManager[object]:
        # A pool's listener may have begun a transaction, to hold its settings.
        if driver_of(connection).info.transaction_status:
            return connection.begin()
        return _autocommit(connection)

    def survives_errors(self, connection: Connection) -> bool:
        return bool(driver_of(connection).autocommit)

    def searched_schemas(self, tx: Transaction) -> list[str]:
        return list(tx.scalar("SELECT CAST(current_schemas(false) AS text[])"))


@contextlib.contextmanager
def _autocommit(connection: Connection) -> Iterator[None]:
    """One round trip, where BEGIN and COMMIT would make three."""
    driver = driver_of(connection)
    before, driver.autocommit = driver.autocommit, True
    try:
        yield
    except BaseException:
        connection.invalidate()  # the application must never be handed it in this mode
        raise
    driver.autocommit = before
