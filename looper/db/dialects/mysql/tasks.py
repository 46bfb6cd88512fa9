"""`looper_tasks` on MariaDB and MySQL."""

from datetime import UTC, datetime

from sqlalchemy import ColumnElement, literal_column
from sqlalchemy.exc import DBAPIError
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
from looper.db.dialects.mysql.catalog import error_code
from looper.db.transaction import Transaction
from looper.db.types import Params

_NOW = "UTC_TIMESTAMP(6)"
_TABLE_TOO_NEW = 1412


class MySQLTasks(TaskOps):
    def clock(self, kind: TypeEngine[datetime]) -> ColumnElement[datetime]:
        return literal_column(_NOW, kind)

    def insert_task(self, tx: Transaction, table: str, task: NewTask) -> Inserted:
        if task.at:
            due = ":at"
        elif task.delay:
            due = f"timestampadd(MICROSECOND, :delay * 1e6, {_NOW})"
        else:
            due = f"least({_NOW}, :now)"
        sql = insert_sql(table, _NOW, due, task)
        if task.key_lock is not None:
            sql = self.on_latest_rows(tx, f"{sql} ON DUPLICATE KEY UPDATE id = last_insert_id(id)")
        at = without_zone(task.at) if task.at else None
        params = insert_params(task, without_zone(datetime.now(UTC)), at)
        # Whether a twin counts as a written row depends on how the driver has connected.
        return Inserted(run_insert(tx, sql, params).last_id, new=task.key_lock is None)

    def is_finished(self, tx: Transaction, table: str, task_id: int) -> bool:
        # A locking read, since the row may be newer than the caller's snapshot.
        query = f"SELECT 1 FROM {table} WHERE id = :id AND delivered_at IS NOT NULL FOR UPDATE"
        return _finds(tx, self.on_latest_rows(tx, query), {"id": task_id})

    def is_held_until(self, tx: Transaction, ledger: str, task_id: int, until: float) -> bool:
        query = f"SELECT 1 FROM {ledger} WHERE key_1 = :id AND held_until >= :until"
        return _finds(tx, query, {"id": task_id, "until": until})

    def free_key(self, tx: Transaction, table: str, task_id: int) -> None:
        update = f"UPDATE {table} SET key_lock = NULL WHERE id = :id"
        tx.count(self.on_latest_rows(tx, update), {"id": task_id})

    def searched_schemas(self, tx: Transaction) -> list[str]:
        return [tx.scalar("SELECT database()")]

    def on_latest_rows(self, tx: Transaction, sql: str) -> str:
        """The statement, made able to lock a row that has changed since the caller's snapshot."""
        return sql


class MariaDBTasks(MySQLTasks):
    def on_latest_rows(self, tx: Transaction, sql: str) -> str:
        # With this setting, which older servers lack, it would roll back the caller's transaction.
        setting, info = "innodb_snapshot_isolation", tx.connection.info
        if "looper_snapshot_isolation" not in info:
            info["looper_snapshot_isolation"] = bool(tx.rows(f"SHOW VARIABLES LIKE '{setting}'"))
        if info["looper_snapshot_isolation"]:
            return f"SET STATEMENT {setting} = OFF FOR {sql}"
        return sql


def _finds(tx: Transaction, query: str, params: Params) -> bool:
    try:
        return bool(tx.rows(query, params))
    except DBAPIError as error:
        # The tables are newer than the snapshot. The insert passed, so it met no twin to read.
        if error_code(error) == _TABLE_TOO_NEW:
            return False
        raise
