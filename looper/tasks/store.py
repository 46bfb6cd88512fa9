"""Write and delete the rows of `looper_tasks`."""

import functools
import sqlite3
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, func, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, scoped_session

from looper.db.resolve import resolve
from looper.ledger.schema import PARKED
from looper.outbox.dialects.base import Trouble, raw
from looper.outbox.link import Busy, Link, Tx
from looper.tasks import creation, direct
from looper.tasks.schema import JOB_PREFIX, NAME, aware, clock, ledger, tasks

T = TypeVar("T")

PRUNE_BATCH = 1000
_MOST_NAMES = 100
_MYSQL_TABLE_TOO_NEW = 1412


def bind_for(db: Any) -> Engine | Connection:
    """The Connection whose transaction to join, or the Engine on which to run one of our own."""
    if isinstance(db, (Connection, Engine)):
        return db
    engine = resolve(db).engine
    if isinstance(db, (str, URL)):
        return direct.seldom_pinged(engine)
    # No one is known to commit a Session that a function or a sessionmaker made.
    return db.connection() if isinstance(db, (Session, scoped_session)) else engine


def bind_to_join(db: Any) -> Engine | Connection:
    """As `bind_for`, but a framework's database may have a transaction open in this thread."""
    if not hasattr(db, "in_open_transaction") or (borrowed := db.in_open_transaction()) is None:
        return bind_for(db)
    # On a borrowed connection, MySQL's tables would be temporary ones.
    if borrowed.name != "sqlite" and transact(borrowed, creation.missing):
        transact(bind_for(db), creation.create)
    engine: Engine = borrowed
    return engine


def transact(bind: Engine | Connection, work: Callable[[Connection], T]) -> T:
    if isinstance(bind, Connection):
        if bind.get_transaction() is None:
            bind.begin()  # or its `commit()` would pass over what went straight to the driver
        elif not bind.in_transaction():
            bind.execute(select(1))  # raises, to say that the transaction has failed
        return work(bind)
    try:
        return direct.commit(bind, work)
    except DBAPIError as error:
        if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        raise Busy(
            "the database stayed locked, so nothing was stored or read; if this program has a "
            "transaction open, pass its Session or Connection as db"
        ) from None


def add(connection: Connection, row: dict[str, Any]) -> int:
    """Insert a task, creating the tables if need be. Returns its id, or that of its pending twin.

    `row` has `name`, `arguments`, `key_lock`, and either `at` or `delay`.
    """
    # A connection that has seen the tables keeps a link.
    info, seen = connection.info, (NAME, schema := connection.schema_for_object(tasks))
    link = info.get(seen)
    if link is None or link.nested:
        link = Link(connection.engine)
        # Inside a transaction, SQLite doesn't wait for the write lock after a read.
        if not (link.nested and connection.dialect.name == "sqlite"):
            creation.create(connection)
        info[seen] = link
    table = f"{link.dialect.quote(schema)}.{NAME}" if schema else NAME
    try:
        return _add(link, connection, table, row)
    except DBAPIError as error:
        error.hide_parameters = True  # whatever the application's engine says
        if link.dialect.trouble(error) is not Trouble.MISSING:
            raise
        del info[seen]
        if connection.dialect.name == "postgresql" and not raw(connection).autocommit:
            raise  # the error has ended the transaction
    creation.create(connection)  # they were dropped, or rolled back with an earlier transaction
    return _add(link, connection, table, row)


def _add(link: Link, connection: Connection, table: str, row: dict[str, Any]) -> int:
    dialect, lock = connection.dialect.name, row["key_lock"]
    now, at, delay = datetime.now(UTC), row.get("at"), row.get("delay")
    if delay and dialect == "sqlite":
        at = now + timedelta(seconds=delay)
    params = row | {"now": _text(now, dialect), "at": at and _text(at, dialect)}
    sql = _insert(dialect, table, lock is not None, "at" if at else "delay" if delay else "now")
    while True:
        cursor = _execute(link, connection, sql, params)
        if dialect == "postgresql":
            number, new = cursor.fetchone()
        elif dialect != "sqlite":
            number, new = cursor.lastrowid, lock is None  # MySQL counts a twin as a row too
        elif new := cursor.rowcount:
            number = cursor.lastrowid
        else:
            number = connection.scalar(select(tasks.c.id).where(tasks.c.key_lock == lock))
        if new or (number and not _is_over(connection, number)):
            return int(number)
        connection.execute(tasks.update().where(tasks.c.id == number).values(key_lock=None))


def _text(moment: datetime, dialect: str) -> str:
    """A time in UTC, as the column takes it."""
    written = moment.isoformat(" ", "microseconds")
    return written if dialect == "postgresql" else written.removesuffix("+00:00")


def _execute(link: Link, connection: Connection, sql: str, params: dict[str, Any]) -> Any:
    if link.nested or connection.dispatch.before_cursor_execute or connection.engine.echo:
        return connection.execute(text(sql), params)
    Tx(link, connection).count(sql, params)
    return link.dialect.cursor(connection)


@functools.lru_cache(maxsize=256)
def _insert(dialect: str, table: str, keyed: bool, due: str) -> str:
    now = ":now" if dialect == "sqlite" else clock(dialect)
    # A delay runs on the database's clock, as claims do. Due at once is due on both clocks, for
    # `looper.testing.drain` goes by this machine's.
    # An update of a twin changes nothing, but locks it: it can't start before the caller commits.
    conflict = " ON CONFLICT (key_lock) WHERE key_lock IS NOT NULL DO "
    if dialect == "sqlite":
        times, ending = {"now": now, "at": ":at"}, f"{conflict}NOTHING" * keyed
    elif dialect == "postgresql":
        times = {
            "now": f"least({now}, CAST(:now AS timestamptz))",
            "at": "CAST(:at AS timestamptz)",
            "delay": f"{now} + :delay * interval '1 second'",
        }
        # Only a twin's row bears a lock, which is kept in xmax.
        twin = f"{conflict}UPDATE SET name = {NAME}.name RETURNING id, xmax = 0"
        ending = twin if keyed else " RETURNING id, true"
    else:
        times = {
            "now": f"least({now}, :now)",
            "at": ":at",
            "delay": f"timestampadd(MICROSECOND, :delay * 1e6, {now})",
        }
        ending = " ON DUPLICATE KEY UPDATE id = last_insert_id(id)" * keyed
    return (
        f"INSERT INTO {table} (name, arguments, created_at, scheduled_at{', key_lock' * keyed}) "
        f"VALUES (:name, :arguments, {now}, {times[due]}{', :key_lock' * keyed}){ending}"
    )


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


def count_unknown(connection: Connection, known: Collection[str]) -> dict[str, int]:
    """How many tasks of each other name are due, with no worker holding them."""
    moment = now(connection)
    held_until = select(ledger.c.held_until).where(ledger.c.key_1 == tasks.c.id).scalar_subquery()
    query = (
        select(tasks.c.name, func.count())
        .where(
            tasks.c.delivered_at.is_(None),
            tasks.c.scheduled_at <= moment,
            tasks.c.name.not_in(sorted(known)),
            ~tasks.c.name.startswith(JOB_PREFIX),
            func.coalesce(held_until, 0) <= moment.timestamp(),
        )
        .group_by(tasks.c.name)
        .order_by(tasks.c.name)
        .limit(_MOST_NAMES)
    )
    return {name: count for name, count in connection.execute(query)}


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
