"""The `sqlite3` connection, whether or not aiosqlite wraps it."""

import sqlite3
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from looper.db.internals import await_only
from looper.db.types import DriverObject, DriverRow

T = TypeVar("T")


def with_sqlite3(connection: Connection, function: Callable[[sqlite3.Connection], T]) -> T:
    """Call `function` with it, on the thread that may use it."""
    own: DriverObject = connection.connection.driver_connection
    if not connection.dialect.is_async:
        return function(own)
    # aiosqlite passes on only some methods. `tests/db/test_internals.py` has the canary.
    result: T = await_only(own._execute(function, own._conn))
    return result


def execute(connection: Connection, sql: str) -> list[DriverRow]:
    """Run a statement that no listener hears of."""
    return with_sqlite3(connection, lambda driver: driver.execute(sql).fetchall())


def in_transaction(connection: Connection) -> bool:
    own: DriverObject = connection.connection.driver_connection
    return bool(own.in_transaction)
