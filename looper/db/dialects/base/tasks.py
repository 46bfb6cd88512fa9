"""The steps on `looper_tasks` that differ between the databases.

They mostly run on a connection of the application's, inside its transaction.
"""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Engine, literal_column, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.types import TypeEngine

from looper.db import internals
from looper.db.transaction import Transaction, cursor_of
from looper.db.types import Params


class NewTask(NamedTuple):
    """A row to insert. It is due `at` a time in UTC, or else after `delay` seconds."""

    name: str
    arguments: str
    key_lock: str | None
    at: datetime | None = None
    delay: float = 0
    priority: int = 0
    group_name: str | None = None

    @property
    def has_flow(self) -> bool:
        """Whether it needs the columns that format 1 lacks."""
        return bool(self.priority) or self.group_name is not None


class Inserted(NamedTuple):
    """The id of the new row, or of its twin: the row that has its `key_lock` already.

    Attributes:
        id: None if the twin has gone since.
        new: It is certainly not a twin's.
    """

    id: int | None
    new: bool


class TaskOps(abc.ABC):
    """`table` and `ledger` are always names that are ready for SQL."""

    most_at_once = 100_000  # for `insert_tasks`
    begin = "BEGIN"
    # The database's present. Where it has no clock of its own, that is the parameter `:now`.
    now_sql: str

    def clock(self, kind: TypeEngine[datetime]) -> ColumnElement[datetime]:
        """The database's present, in the form of the table's times."""
        return literal_column(self.now_sql, kind)

    @abc.abstractmethod
    def insert_task(self, tx: Transaction, table: str, task: NewTask) -> Inserted:
        """Insert a task, or lock its twin, which then can't start before the caller commits.

        A delay runs on the database's clock, as claims do. A task that is due at once is due on
        this machine's clock too, which `looper.testing.drain` goes by.
        """

    @abc.abstractmethod
    def insert_tasks(
        self, tx: Transaction, table: str, like: NewTask, arguments: Sequence[str]
    ) -> Sequence[int]:
        """Insert tasks that differ only in their arguments, and have no key. Returns their ids."""

    def locking(self, tx: Transaction, query: str) -> str:
        """The query, made to lock its rows and to read them as they are now."""
        return self.writing(tx, f"{query} FOR UPDATE")

    def writing(self, tx: Transaction, statement: str) -> str:
        """The statement, made able to write a row that is newer than the caller's snapshot."""
        return statement

    def lock_entry(self, tx: Transaction, ledger: str, task_id: int) -> None:
        """Lock a task's entry, or make a blank one. A read could miss it, or lock the whole gap."""
        sql = f"{blank_entry(ledger)} ON CONFLICT (key_1) DO UPDATE SET key_1 = excluded.key_1"
        tx.count(sql, {"id": task_id})

    def is_finished(self, tx: Transaction, table: str, task_id: int) -> bool:
        """Whether the task that `insert_task` gave is done, whatever the caller's snapshot says."""
        query = f"SELECT 1 FROM {table} WHERE id = :id AND delivered_at IS NOT NULL"
        return self._finds(tx, query, {"id": task_id}, as_now=True)

    def is_held_until(self, tx: Transaction, ledger: str, task_id: int, until: float) -> bool:
        query = f"SELECT 1 FROM {ledger} WHERE key_1 = :id AND held_until >= :until"
        return self._finds(tx, query, {"id": task_id, "until": until}, as_now=False)

    def _finds(self, tx: Transaction, query: str, params: Params, *, as_now: bool) -> bool:
        """With `as_now`, it must see the row that the insert locked, however new that is."""
        return bool(tx.rows(query, params))

    def free_key(self, tx: Transaction, table: str, task_id: int) -> None:
        update = f"UPDATE {table} SET key_lock = NULL WHERE id = :id"
        tx.count(self.writing(tx, update), {"id": task_id})

    def committing(self, connection: Connection) -> contextlib.AbstractContextManager[object]:
        """The quickest way to have statements committed, each of which can stand alone."""
        return connection.begin()

    def as_one(self, connection: Connection) -> contextlib.AbstractContextManager[None]:
        """Keep statements together on the caller's connection, though it may be in autocommit."""
        if internals.is_autocommit(connection):
            return self._in_a_transaction(connection)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _in_a_transaction(self, connection: Connection) -> Iterator[None]:
        """The one that is open, or else one that ends with the block."""
        if self.has_begun(connection):
            yield
            return
        connection.exec_driver_sql(self.begin)
        try:
            yield
            connection.exec_driver_sql("COMMIT")  # one that is refused may leave it open
        except BaseException:
            if not connection.invalidated:
                self._roll_back(connection)
            raise

    def _roll_back(self, connection: Connection) -> None:
        connection.exec_driver_sql("ROLLBACK")

    @abc.abstractmethod
    def has_begun(self, connection: Connection) -> bool:
        """Whether the database has a transaction open, whatever SQLAlchemy thinks."""

    def lost_a_race(self, error: DBAPIError) -> bool:
        """Whether the transaction was undone for another's sake, and can be run again at once."""
        return False

    def survives_errors(self, connection: Connection) -> bool:
        """Whether the connection can go on after a statement has failed."""
        return True

    def searched_schemas(self, tx: Transaction) -> list[str]:
        """Where a table's name alone is looked up. A new table goes to the first."""
        return ["main"]

    def create_database(self, engine: Engine) -> None:  # noqa: B027
        """Create the database, where it is only a file."""

    def changing_tables(self, connection: Connection) -> contextlib.AbstractContextManager[None]:
        """Entered around checking and creating tables on the application's own connection."""
        return contextlib.nullcontext()


def insert_sql(
    table: str, now: str, due: str, task: NewTask, arguments: Sequence[str] = (":arguments",)
) -> str:
    """With a row for each expression in `arguments`."""
    columns, values = "name, created_at, scheduled_at", f":name, {now}, {due}"
    if task.key_lock is not None:
        columns, values = f"{columns}, key_lock", f"{values}, :key_lock"
    if task.has_flow:
        columns, values = f"{columns}, priority, group_name", f"{values}, :priority, :group_name"
    rows = ", ".join(f"({each}, {values})" for each in arguments)
    return f"INSERT INTO {table} (arguments, {columns}) VALUES {rows}"


def blank_entry(ledger: str) -> str:
    columns = "key_1, held_until, attempts, flagged, deaths, replaced, seen, digest"
    return f"INSERT INTO {ledger} ({columns}) VALUES (:id, 0, 0, 0, 0, 0, 0, '')"


def insert_params(task: NewTask, now: str | datetime, at: str | datetime | None) -> Params:
    return {
        "name": task.name,
        "arguments": task.arguments,
        "key_lock": task.key_lock,
        "delay": task.delay,
        "priority": task.priority,
        "group_name": task.group_name,
        "now": now,
        "at": at,
    }


class Written(NamedTuple):
    rows: int
    last_id: int


def run_insert(tx: Transaction, sql: str, params: Params) -> Written:
    if tx.listened_to:
        result = tx.connection.execute(text(sql), params)
        return Written(result.rowcount, result.lastrowid)
    return Written(tx.count(sql, params), cursor_of(tx.connection).lastrowid)


def without_zone(moment: datetime) -> str:
    """A time in UTC, as a column without a zone takes it."""
    return moment.isoformat(" ", "microseconds").removesuffix("+00:00")
