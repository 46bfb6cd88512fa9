"""`looper_tasks` on MariaDB and MySQL."""

from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from looper.db.dialects.base.tasks import (
    Inserted,
    NewTask,
    TaskOps,
    blank_entry,
    insert_params,
    insert_sql,
    run_insert,
    without_zone,
)
from looper.db.dialects.mysql.catalog import DEADLOCK, NO_SUCH_SAVEPOINT, error_code
from looper.db.transaction import Transaction
from looper.db.types import Params

_NOW = "UTC_TIMESTAMP(6)"
_TABLE_TOO_NEW = 1412


class MySQLTasks(TaskOps):
    most_at_once = 250
    now_sql = _NOW

    def insert_task(self, tx: Transaction, table: str, task: NewTask) -> Inserted:
        sql = insert_sql(table, _NOW, _due(task), task)
        if task.key_lock is not None:
            sql = self.writing(tx, f"{sql} ON DUPLICATE KEY UPDATE id = last_insert_id(id)")
        # Whether a twin counts as a written row depends on how the driver has connected.
        return Inserted(run_insert(tx, sql, _params(task)).last_id, new=task.key_lock is None)

    def insert_tasks(
        self, tx: Transaction, table: str, like: NewTask, arguments: Sequence[str]
    ) -> Sequence[int]:
        first = run_insert(tx, *_insert_many(table, like, arguments)).last_id
        # A list of values takes its ids all at once. In a cluster, they go up by more than 1.
        step = tx.scalar("SELECT @@auto_increment_increment")
        return range(first, first + step * len(arguments), step)

    def lock_entry(self, tx: Transaction, ledger: str, task_id: int) -> None:
        sql = f"{blank_entry(ledger)} ON DUPLICATE KEY UPDATE key_1 = key_1"
        tx.count(self.writing(tx, sql), {"id": task_id})

    def _finds(self, tx: Transaction, query: str, params: Params, *, as_now: bool) -> bool:
        try:
            # Only a locking read sees a row that is newer than the caller's snapshot.
            return bool(tx.rows(self.locking(tx, query) if as_now else query, params))
        except DBAPIError as error:
            # The tables are newer than the snapshot. The insert passed, so it met no twin to read.
            if error_code(error) == _TABLE_TOO_NEW:
                return False
            raise

    def has_begun(self, connection: Connection) -> bool:
        # Not every driver says. Outside a transaction, a savepoint is gone at once.
        connection.exec_driver_sql("SAVEPOINT looper_probe")
        try:
            connection.exec_driver_sql("RELEASE SAVEPOINT looper_probe")
        except DBAPIError as error:
            if error_code(error) == NO_SUCH_SAVEPOINT:
                return False
            raise  # a cluster can undo the caller's transaction between any two statements
        return True

    def lost_a_race(self, error: DBAPIError) -> bool:
        return error_code(error) == DEADLOCK  # as when two nodes of a cluster insert one key

    def searched_schemas(self, tx: Transaction) -> list[str]:
        return [tx.scalar("SELECT database()")]


class MariaDBTasks(MySQLTasks):
    def insert_tasks(
        self, tx: Transaction, table: str, like: NewTask, arguments: Sequence[str]
    ) -> Sequence[int]:
        # On Galera, the step between ids changes whenever a node comes or goes.
        sql, params = _insert_many(table, like, arguments)
        return [task_id for (task_id,) in tx.rows(f"{sql} RETURNING id", params)]

    def writing(self, tx: Transaction, statement: str) -> str:
        # With this setting, which older servers lack, it would roll back the caller's transaction.
        setting, info = "innodb_snapshot_isolation", tx.connection.info
        if "looper_snapshot_isolation" not in info:
            info["looper_snapshot_isolation"] = bool(tx.rows(f"SHOW VARIABLES LIKE '{setting}'"))
        if info["looper_snapshot_isolation"]:
            return f"SET STATEMENT {setting} = OFF FOR {statement}"
        return statement


def _insert_many(table: str, like: NewTask, arguments: Sequence[str]) -> tuple[str, Params]:
    named = {f"arguments_{n}": each for n, each in enumerate(arguments)}
    sql = insert_sql(table, _NOW, _due(like), like, [f":{name}" for name in named])
    return sql, _params(like) | named


def _due(task: NewTask) -> str:
    if task.at:
        return ":at"
    if task.delay:
        return f"timestampadd(MICROSECOND, :delay * 1e6, {_NOW})"
    return f"least({_NOW}, :now)"


def _params(task: NewTask) -> Params:
    at = without_zone(task.at) if task.at else None
    return insert_params(task, without_zone(datetime.now(UTC)), at)
