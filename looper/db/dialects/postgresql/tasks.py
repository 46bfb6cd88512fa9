"""`looper_tasks` on PostgreSQL."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from sqlalchemy import Connection

from looper.db.dialects.base.tasks import Inserted, NewTask, TaskOps, insert_params, insert_sql
from looper.db.dialects.postgresql.drivers import driver_for
from looper.db.transaction import Transaction, driver_of

_NOW = "statement_timestamp()"


class PostgreSQLTasks(TaskOps):
    now_sql = _NOW

    def insert_task(self, tx: Transaction, table: str, task: NewTask) -> Inserted:
        sql = insert_sql(table, _NOW, _due(task), task)
        if task.key_lock is None:
            sql += " RETURNING id, true"
        else:
            # The update changes nothing, but locks the twin. Only that row has a lock in its xmax.
            sql += (
                " ON CONFLICT (key_lock) WHERE key_lock IS NOT NULL "
                f"DO UPDATE SET name = {table}.name RETURNING id, xmax = 0"
            )
        ((task_id, new),) = tx.rows(sql, insert_params(task, datetime.now(UTC), task.at))
        return Inserted(task_id, new)

    def insert_tasks(
        self, tx: Transaction, table: str, like: NewTask, arguments: Sequence[str]
    ) -> Sequence[int]:
        # JSON in ASCII has no line break, and one text is much quicker to send than an array.
        each = "unnest(string_to_array(:arguments, chr(10)))"
        sql = insert_sql(table, _NOW, _due(like), like, [each])
        params = insert_params(like, datetime.now(UTC), like.at)
        ids = tx.scalar(
            f"WITH new AS ({sql} RETURNING id) SELECT array_agg(id ORDER BY id) FROM new",
            params | {"arguments": "\n".join(arguments)},
        )
        return list(ids)

    def committing(self, connection: Connection) -> contextlib.AbstractContextManager[object]:
        # A pool's listener may have begun a transaction, to hold its settings.
        if self.has_begun(connection):
            return connection.begin()
        return _autocommit(connection)

    def has_begun(self, connection: Connection) -> bool:
        return driver_for(connection).in_transaction()

    def survives_errors(self, connection: Connection) -> bool:
        return bool(driver_of(connection).autocommit)

    def searched_schemas(self, tx: Transaction) -> list[str]:
        return list(tx.scalar("SELECT CAST(current_schemas(false) AS text[])"))


def _due(task: NewTask) -> str:
    if task.at:
        return "CAST(:at AS timestamptz)"
    if task.delay:
        return f"{_NOW} + CAST(:delay AS float8) * interval '1 second'"
    return f"least({_NOW}, CAST(:now AS timestamptz))"


@contextlib.contextmanager
def _autocommit(connection: Connection) -> Iterator[None]:
    """One round trip, where BEGIN and COMMIT would make three."""
    with driver_for(connection).autocommit():
        try:
            yield
        except BaseException:
            connection.invalidate()  # the application must never be handed it in this mode
            raise
