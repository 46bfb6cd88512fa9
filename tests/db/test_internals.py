"""Canaries: each fails if a dependency changes something that it never documented."""

import asyncio
import socket
import warnings

import pytest
from sqlalchemy import event, inspect, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from looper import Worker, next_for_delivery
from looper.db import internals
from looper.db.dialects import dialect_for
from looper.db.dialects.sqlite.drivers import with_sqlite3
from tests.asyncio.conftest import async_url
from tests.support import LazyMailing, Mailing

on_one_database = pytest.mark.only("sqlite")


def test_a_pool_of_one_connects_as_the_engine_does_and_leaves_its_pool_alone(db):
    heard = []
    for name in ("connect", "checkout"):
        event.listen(db.engine, name, lambda *_, name=name: heard.append(name))
    event.listen(db.engine, "begin", lambda _: heard.append("begin"))
    pool = internals.pool_of_one(db.engine)
    with internals.connection_over(db.engine, pool.connect()) as connection:
        assert connection.scalar(text("SELECT count(*) FROM mailings")) == 0
        assert (heard, db.engine.pool.checkedout()) == (["connect", "checkout", "begin"], 0)
    pool.dispose()


@on_one_database
@pytest.mark.parametrize(
    ("name", "listens"),
    [
        ("checkout", internals.listens_to_checkout),
        ("engine_connect", internals.listens_to_checkout),
        ("begin", internals.listens_to_begin),
        ("before_cursor_execute", internals.listens_to_statements),
        ("do_execute", internals.listens_to_statements),
    ],
)
def test_an_engines_listeners_can_be_seen(db, name, listens):
    assert not listens(db.engine)
    event.listen(db.engine, name, lambda *_: None)
    assert listens(db.engine)


@on_one_database
def test_a_sessions_listeners_can_be_listed(db):
    maker = sessionmaker(db.engine)
    event.listen(maker, "after_begin", listener := lambda *_: None)
    assert internals.listeners_of(maker(), "after_begin") == [listener]
    assert internals.listeners_of(Session(), "after_begin") == []


def test_an_objects_state_is_the_one_that_inspect_gives():
    assert internals.state_of(row := Mailing()) is inspect(row)


@on_one_database
def test_a_lazy_rows_session_is_set_up_only_when_it_is_used(db):
    db.add(2)
    unused, used = next_for_delivery(db.engine, LazyMailing, limit=2)
    with unused as row:
        assert inspect(row).persistent and inspect(row).session.dormant
    assert inspect(row).detached
    with used as row:
        session = inspect(row).session
        session.autoflush = False
        assert row.body == "hi" and not session.dormant
        assert row in session and session.get(LazyMailing, 2) is row and not session.autoflush


@pytest.mark.only("postgresql", "mariadb")
def test_the_drivers_socket_can_be_found(db):
    with db.engine.connect() as connection:
        descriptor = dialect_for(db.engine).socket(connection)
        with socket.socket(fileno=socket.dup(descriptor)) as copy:
            assert copy.getpeername()[1] == db.server.port


@pytest.mark.only("postgresql")
def test_what_reflection_says_of_an_unknown_type_is_kept_from_the_application(db):
    db.execute("ALTER TABLE mailings ADD spot point")
    db.add()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Worker(db.engine, "mailings", deliver=id).drain().delivered == 1


@on_one_database
def test_a_session_sets_the_same_flag_while_it_flushes(db):
    flags = []
    with Session(db.engine) as session:
        event.listen(session, "after_flush", lambda *_: flags.append(session._flushing))
        session.add(Mailing())
        session.flush()
        with internals.as_if_flushing(session):
            flags.append(session._flushing)
        assert flags == [True, True] and session._flushing is False


def test_an_async_drivers_socket_or_sqlite3_connection_can_be_found(db):
    engine = create_async_engine(async_url(db.url))

    def look(connection):
        assert internals.in_greenlet()
        if db.kind == "sqlite":
            assert with_sqlite3(connection, lambda own: own.execute("SELECT 7").fetchall()) == [
                (7,)
            ]
            return
        descriptor = dialect_for(connection.engine).socket(connection)
        with socket.socket(fileno=socket.dup(descriptor)) as copy:
            assert copy.getpeername()[1] == db.server.port

    async def main():
        async with engine.connect() as connection:
            await connection.run_sync(look)
        await engine.dispose()

    asyncio.run(main())
