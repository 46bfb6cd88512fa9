"""`looper_tasks` on SQLite."""

import contextlib
import os
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, Connection, Engine, literal
from sqlalchemy.exc import DBAPIError
from sqlalchemy.types import TypeEngine

from looper.db import internals
from looper.db.bridge import bridge_for
from looper.db.dialects.base.tasks import (
    Inserted,
    NewTask,
    TaskOps,
    insert_params,
    insert_sql,
    run_insert,
    without_zone,
)
from looper.db.dialects.sqlite.drivers import execute, in_transaction
from looper.db.transaction import Transaction
from looper.db.types import Params


class SQLiteTasks(TaskOps):
    begin = "BEGIN IMMEDIATE"
    now_sql = ":now"

    def clock(self, kind: TypeEngine[datetime]) -> ColumnElement[datetime]:
        return literal(datetime.now(UTC), kind)

    def insert_task(self, tx: Transaction, table: str, task: NewTask) -> Inserted:
        params = _params(task)
        sql = insert_sql(table, ":now", ":at", task)
        if task.key_lock is not None:
            sql += " ON CONFLICT (key_lock) WHERE key_lock IS NOT NULL DO NOTHING"
        written = run_insert(tx, sql, params)
        if written.rows:
            return Inserted(written.last_id, new=True)
        twin = tx.scalar(f"SELECT id FROM {table} WHERE key_lock = :key_lock", params)
        return Inserted(twin, new=False)

    def insert_tasks(
        self, tx: Transaction, table: str, like: NewTask, arguments: Sequence[str]
    ) -> Sequence[int]:
        params = _params(like)
        sql = insert_sql(table, ":now", ":at", like)
        tx.for_each(sql, [params | {"arguments": each} for each in arguments])
        last = tx.scalar(f"SELECT max(id) FROM {table}")  # no one else can write meanwhile
        return range(last - len(arguments) + 1, last + 1)

    def locking(self, tx: Transaction, query: str) -> str:
        tx.write()
        return query

    def has_begun(self, connection: Connection) -> bool:
        return in_transaction(connection)

    def create_database(self, engine: Engine) -> None:
        if os.path.exists(engine.url.database or "."):
            return
        # Outside the engine's pool, which must have no connection of another event loop's.
        with contextlib.closing(bridge_for(engine)) as bridge:
            try:
                bridge.call(lambda: internals.unpooled(engine).connect().close())
            except sqlite3.Error as error:
                raise DBAPIError.instance(None, None, error, sqlite3.Error) from None

    def changing_tables(self, connection: Connection) -> contextlib.AbstractContextManager[None]:
        # A transaction that has read does not wait for the write lock, so take that first.
        return self._in_a_transaction(connection)

    def _roll_back(self, connection: Connection) -> None:
        if in_transaction(connection):  # some errors have rolled it back already
            execute(connection, "ROLLBACK")


def _params(task: NewTask) -> Params:
    now = datetime.now(UTC)
    due = task.at or now + timedelta(seconds=task.delay)
    return insert_params(task, without_zone(now), without_zone(due))
