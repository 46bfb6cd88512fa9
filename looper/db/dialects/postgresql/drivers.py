"""What differs between PostgreSQL's drivers."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping

from sqlalchemy import Connection

from looper.db.transaction import cursor_of, driver_of
from looper.db.types import DriverObject, Value

_decode = json.JSONDecoder().raw_decode


def _parse(text: str) -> Value:
    """`json.loads`, less the checks that the server has made, which double a small value's time."""
    return _decode(text.lstrip())[0]


class Psycopg:
    """One connection. `_own` is the driver's object, past SQLAlchemy's adapter if it is async."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._own: DriverObject = connection.connection.driver_connection

    def socket(self) -> int:
        return int(self._own.fileno())

    def server_pid(self) -> int:
        """As it was told when it connected."""
        return int(self._own.info.backend_pid)

    def in_transaction(self) -> bool:
        return bool(self._own.info.transaction_status)

    def mode(self) -> object:
        """Changes when someone sets its isolation level, or autocommit."""
        return self._own.autocommit, self._own.isolation_level

    def apply(self, settings: Mapping[str, str], *, pooled: bool) -> None:
        """Behind a pooler, they last for this transaction, and nothing is prepared."""
        self._own.prepare_threshold = None
        self._set(settings, pooled)
        self._own.prepare_threshold = None if pooled else 1

    def _set(self, settings: Mapping[str, str], pooled: bool) -> None:
        verb = "SET LOCAL" if pooled else "SET"
        statements = (f"{verb} {name} = '{value}'" for name, value in settings.items())
        cursor_of(self._connection).execute("; ".join(statements))

    @contextlib.contextmanager
    def autocommit(self) -> Iterator[None]:
        driver = driver_of(self._connection)
        before, driver.autocommit = driver.autocommit, True
        try:
            yield
        finally:
            if not self._connection.invalidated:
                driver.autocommit = before

    def json_parser(self, code: object) -> Callable[[str], Value] | None:
        """The application may have given the driver a function of its own."""
        loader = self._own.adapters.get_loader(code, 0)
        if not hasattr(loader := loader and loader(code, self._own), "loads"):
            return None
        load, encoding = loader.load, self._own.info.encoding
        return _parse if loader.loads is json.loads else lambda text: load(text.encode(encoding))

    def keep_no_notifications(self) -> None:
        """Where reading them does not drop them."""

    def read_notifications(self) -> None:
        """Take what has arrived off the socket."""
        list(self._own.notifies(timeout=0))


class Psycopg2(Psycopg):
    def apply(self, settings: Mapping[str, str], *, pooled: bool) -> None:
        self._set(settings, pooled)

    @contextlib.contextmanager
    def autocommit(self) -> Iterator[None]:
        # If it had a level, it would spend a round trip on resetting the server's.
        level, self._own.isolation_level = self._own.isolation_level, None
        try:
            with super().autocommit():
                yield
        finally:
            if not self._connection.invalidated:
                self._own.isolation_level = level

    def json_parser(self, code: object) -> None:
        return None

    def read_notifications(self) -> None:
        self._own.poll()
        self._own.notifies.clear()


class AsyncPsycopg(Psycopg):
    def keep_no_notifications(self) -> None:
        self._own.add_notify_handler(lambda _: None)

    def read_notifications(self) -> None:
        cursor_of(self._connection).execute("SELECT 1")


class Asyncpg(AsyncPsycopg):
    def socket(self) -> int:
        # It has no public way to its socket. `tests/db/test_internals.py` has the canary.
        return int(self._own._transport.get_extra_info("socket").fileno())

    def server_pid(self) -> int:
        return int(self._own.get_server_pid())

    def in_transaction(self) -> bool:
        return bool(self._own.is_in_transaction())

    def mode(self) -> object:
        return driver_of(self._connection).isolation_level

    def apply(self, settings: Mapping[str, str], *, pooled: bool) -> None:
        """It prepares every statement, as the application's engine says, so there can be one."""
        calls = (f"set_config('{name}', '{value}', {pooled})" for name, value in settings.items())
        cursor_of(self._connection).execute(f"SELECT {', '.join(calls)}")

    def json_parser(self, code: object) -> None:
        return None

    def keep_no_notifications(self) -> None:
        pass


def driver_for(connection: Connection) -> Psycopg:
    dialect = connection.dialect
    if dialect.is_async:
        return Asyncpg(connection) if dialect.driver == "asyncpg" else AsyncPsycopg(connection)
    return Psycopg2(connection) if dialect.driver == "psycopg2" else Psycopg(connection)
