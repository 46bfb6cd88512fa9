"""`looper_tasks` on SQLite."""

import contextlib
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, Connection, Engine, literal
from sqlalchemy.types import TypeEngine

from looper.db.dialects.base.tasks import (
    Inserted,
    NewTask,
    TaskOps,
    insert_params,
    insert_sql,
    run_insert,
    without_zone,
)
from looper.db.transaction import Transaction, driver_of


class SQLiteTasks(TaskOps):
    def clock(self, kind: TypeEngine[datetime]) -> ColumnElement[datetime]:
        return literal(datetime.now(UTC), kind)

    def insert_task(self, tx: Transaction, table: str, task: NewTask) -> Inserted:
        now = datetime.now(UTC)
        due = task.at or now + timedelta(seconds=task.delay)
        params = insert_params(task, without_zone(now), without_zone(due))
        sql = insert_sql(table, ":now", ":at", task)
        if task.key_lock is not None:
            sql += " ON CONFLICT (key_lock) WHERE key_lock IS NOT NULL DO NOTHING"
        written = run_insert(tx, sql, params)
        if written.rows:
            return Inserted(written.last_id, new=True)
        twin = tx.scalar(f"SELECT id FROM {table} WHERE key_lock = :key_lock", params)
        return Inserted(twin, new=False)

    def create_database(self, engine: Engine) -> None:
        if not os.path.exists(engine.url.database or "."):
            engine.connect().close()

    @contextlib.contextmanager
    def changing_tables(self, connection: Connection) -> Iterator[None]:
        driver = driver_of(connection)
        if driver.in_transaction:
            yield
            return
        # A transaction that has read does not wait for the write lock, so take that first.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            if driver.in_transaction:
                driver.execute("ROLLBACK")
