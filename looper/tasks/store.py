"""Write and delete the rows of `looper_tasks`."""

import functools
import sqlite3
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, bindparam, func, literal_column, select
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, scoped_session

from looper.outbox.dialects.base import Trouble, raw
from looper.outbox.engines import resolve, single_connection
from looper.outbox.link import Busy, Link
from looper.outbox.schema import PARKED
from looper.tasks import creation, direct
from looper.tasks.schema import JOB_PREFIX, NAME, aware, clock, ledger, tasks

T = TypeVar("T")

PRUNE_BATCH = 1000
_MYSQL_TABLE_TOO_NEW = 1412


def bind_for(db: Any) -> Engine | Connection:
    """The Connection whose transaction to join, or the Engine on which to run one of our own."""
    bind = resolve(db)
    if isinstance(db, (str, URL)):
        return direct.seldom_pinged(bind.engine)
    if isinstance(db, (Session, scoped_session)):
        return db.connection()
    # No one is known to commit a Session that a function or a sessionmaker made.
    return bind if isinstance(db, Connection) else bind.engine


def transact(bind: Engine | Connection, work: Callable[[Connection], T]) -> T:
    if isinstance(bind, Connection):
        return work(bind)
    if single_connection(
        bind.url
    ):  # its one connection may be inside the application's transaction
        return Link(bind).run(lambda tx: work(tx.connection))
    with bind.connect() as connection:
        if bind.name == "postgresql":
            # Each statement here stands by itself, and this saves two round trips of three.
            connection.execution_options(isolation_level="AUTOCOMMIT")
        with connection.begin():
            return work(connection)


def offload(bind: Engine | Connection, row: dict[str, Any]) -> int:
    """`add`, by the quickest way that suits the row."""
    plain = row["key_lock"] is None and row.get("delay") == 0
    try:
        if plain and isinstance(bind, Engine):
            number = direct.add(bind, row["name"], row["arguments"])
            if number is not None:
                return number
        return transact(bind, lambda connection: add(connection, row))
    except (DBAPIError, sqlite3.Error) as error:
        if not (isinstance(bind, Engine) and direct.is_locked(getattr(error, "orig", error))):
            raise
        raise Busy(
            "the database stayed locked, so the task was not stored; if this program has a "
            "transaction open, pass its Session or Connection to offload()"
        ) from None


def add(connection: Connection, row: dict[str, Any]) -> int:
    """Insert a task, creating the tables if need be. Returns its id, or that of its pending twin.

    `row` has `name`, `arguments`, `key_lock`, and either `at` or `delay`.
    """
    engine, checked = connection.engine, (NAME, connection.schema_for_object(tasks))
    if checked not in connection.info or single_connection(engine.url):
        creation.create(connection)
        connection.info[checked] = True
    try:
        return _add(connection, row)
    except DBAPIError as error:
        if creation.trouble(engine, error) is not Trouble.MISSING:
            raise
        del connection.info[checked]
        if engine.name == "postgresql" and not raw(connection).autocommit:
            raise  # the error has ended the transaction
    creation.create(connection)  # they were dropped, or rolled back with an earlier transaction
    return _add(connection, row)


def _add(connection: Connection, row: dict[str, Any]) -> int:
    dialect, keyed = connection.dialect.name, row["key_lock"] is not None
    now = datetime.now(UTC)
    params: dict[str, Any] = row | {"now": now}
    if dialect == "sqlite" and "delay" in row:
        params["at"] = now + timedelta(seconds=params.pop("delay"))
    insert = _insert(dialect, keyed, bool(params.get("delay")), "at" in params)
    while True:
        result = connection.execute(insert, params)
        if dialect == "postgresql":
            number: int = result.scalar_one()
        elif dialect == "sqlite" and keyed:
            held = select(tasks.c.id).where(tasks.c.key_lock == row["key_lock"])
            number = connection.execute(held).scalar_one()
        else:
            number = result.lastrowid
        if not (keyed and _is_over(connection, number)):
            return number
        connection.execute(tasks.update().where(tasks.c.id == number).values(key_lock=None))


@functools.cache
def _insert(dialect: str, keyed: bool, delayed: bool, timed: bool) -> Any:
    here = bindparam("now", type_=tasks.c.created_at.type)
    now: Any = here if dialect == "sqlite" else clock(dialect)
    # A delay runs on the database's clock, as claims do. Due at once is due on both clocks, for
    # `looper.testing.drain` goes by this machine's.
    when: Any = func.least(now, here)
    if timed:
        when = bindparam("at", type_=tasks.c.scheduled_at.type)
    elif delayed and dialect == "postgresql":
        when = now + bindparam("delay") * literal_column("interval '1 second'")
    elif delayed:
        when = func.timestampadd(literal_column("MICROSECOND"), bindparam("delay") * 1e6, now)
    modules: dict[str, Any] = {"postgresql": postgresql, "sqlite": sqlite}
    insert = modules.get(dialect, mysql).insert(tasks).inline()
    insert = insert.values(created_at=now, scheduled_at=when)
    # The update changes nothing, but locks the twin: it can't start before the caller commits.
    if keyed and dialect in modules:
        insert = insert.on_conflict_do_update(
            index_elements=[tasks.c.key_lock],
            index_where=tasks.c.key_lock.is_not(None),
            set_={"name": tasks.c.name},
        )
    elif keyed:
        insert = insert.on_duplicate_key_update(id=func.last_insert_id(tasks.c.id))
    return insert.returning(tasks.c.id) if dialect == "postgresql" else insert


def _is_over(connection: Connection, number: int) -> bool:
    """Whether a task is finished or parked, and so no longer stands for its key."""
    # A locking read, since the row may be newer than the caller's snapshot.
    finished = select(tasks.c.delivered_at).where(tasks.c.id == number).with_for_update()
    parked = select(ledger.c.key_1).where(ledger.c.key_1 == number, ledger.c.held_until >= PARKED)
    try:
        return any(connection.scalar(query) is not None for query in (finished, parked))
    except DBAPIError as error:
        # The tables are newer than the snapshot. The insert passed, so it met no twin to read.
        if error.orig and error.orig.args[:1] == (_MYSQL_TABLE_TOO_NEW,):
            return False
        raise


def now(connection: Connection) -> datetime:
    return aware(connection.execute(select(clock(connection.dialect.name))).scalar_one())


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
