"""What differs between Django's database backends, as `db/dialects/` has it for SQL."""

import os
from datetime import datetime, timedelta
from typing import Any, ClassVar, TypeAlias
from zoneinfo import ZoneInfo

from sqlalchemy import URL

from looper.db.types import DriverObject
from looper.errors import ConfigError

# Django's connection, whose attributes differ by backend and are not all in its type stubs.
Wrapper: TypeAlias = Any


class Backend:
    borrowing_options: ClassVar[dict[str, object]] = {}  # for `create_engine`
    zoned_by_cursor: ClassVar[str | None] = None  # the type whose zone no converter sets or drops

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper

    def url(self) -> URL:
        """Names the driver and the database. Nothing connects by it, so it holds no password."""
        driver = f"{self.wrapper.vendor}+{self.wrapper.Database.__name__.lower()}"
        return URL.create(driver, database=str(self.wrapper.settings_dict["NAME"]))

    def is_in_memory(self) -> bool:
        return False

    def before_connecting(self) -> None:
        """Adjust the settings of a connection that only Looper will use."""

    def after_connecting(self) -> None:
        """Adjust such a connection itself."""

    def require_read_committed(self) -> None:
        """In a snapshot, the mark could not see that its lease has been renewed, or lost."""
        level = self.wrapper.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        if str(getattr(level, "name", level)).lower().replace("_", " ") != "read committed":
            raise ConfigError(
                f"atomic needs READ COMMITTED, and DATABASES[{self.wrapper.alias!r}] sets "
                "another isolation_level; leave that out of the worker's settings"
            )

    def lent_cursor(self, driver: DriverObject) -> DriverObject:
        """A cursor for Looper, on a connection that Django goes on using."""
        return driver.cursor()

    def now_as_stored(self, now: str) -> str:
        """Django's SQL for `Now()`, put into the zone in which Django stores times."""
        return now

    def quote(self, value: object) -> str:
        quoted = self.wrapper.schema_editor().quote_value(value)
        return quoted.decode() if isinstance(quoted, bytes) else str(quoted)  # as from mysqlclient


class SQLite(Backend):
    def url(self) -> URL:
        name = str(self.wrapper.settings_dict["NAME"])
        path = name if name.startswith((":memory:", "file:")) else os.path.abspath(name)
        return URL.create("sqlite", database=path, query={"uri": "true"})

    def is_in_memory(self) -> bool:
        return bool(self.wrapper.is_in_memory_db())

    def require_read_committed(self) -> None:
        """There is one writer at a time."""

    def before_connecting(self) -> None:
        # Looper compares times as they are stored.
        self.wrapper.settings_dict["OPTIONS"]["detect_types"] = 0

    def lent_cursor(self, driver: DriverObject) -> DriverObject:
        cursor = driver.cursor()
        cursor.row_factory = _times_as_stored
        return cursor

    def now_as_stored(self, now: str) -> str:
        if (zone := self.wrapper.timezone_name) == "UTC":
            return now
        return f"django_datetime_trunc('second', {now}, {self.quote(zone)}, 'UTC')"


class PostgreSQL(Backend):
    borrowing_options: ClassVar = {"use_native_hstore": False}
    zoned_by_cursor = "timestamp with time zone"

    def after_connecting(self) -> None:
        driver, module = self.wrapper.connection, self.wrapper.Database
        if module.__name__ == "psycopg":
            # Django's binds on the client, and prepares nothing.
            driver.cursor_factory = module.Cursor
            # Without USE_TZ, Django's would drop the zone from the times in Looper's tables too.
            driver.adapters.register_loader("timestamptz", module.types.datetime.TimestamptzLoader)


class MySQL(Backend):
    def now_as_stored(self, now: str) -> str:
        """As Django writes it, it is in the session's zone."""
        if (zone := self.wrapper.timezone_name) == "UTC":
            return "UTC_TIMESTAMP(6)"
        if self.wrapper.features.has_zoneinfo_database:
            return f"CONVERT_TZ(UTC_TIMESTAMP(6), '+00:00', {self.quote(zone)})"
        with self.wrapper.cursor() as cursor:
            cursor.execute("SELECT timestampdiff(SECOND, UTC_TIMESTAMP(), NOW())")
            session_offset = timedelta(seconds=cursor.fetchone()[0])
        if session_offset != datetime.now(ZoneInfo(zone)).utcoffset():
            raise ConfigError(
                f"Now() would be hours off, as times are stored in {zone} and the server's session "
                "is in another zone; load the server's time zone tables (mysql_tzinfo_to_sql)"
            )
        return now


_BY_VENDOR = {"sqlite": SQLite, "postgresql": PostgreSQL, "mysql": MySQL}


def backend_of(wrapper: Wrapper) -> Backend:
    if wrapper.vendor not in _BY_VENDOR:
        raise ConfigError(
            f"Looper works on SQLite, PostgreSQL, MariaDB and MySQL, not {wrapper.display_name}; "
            f"check DATABASES[{wrapper.alias!r}]['ENGINE']"
        )
    return _BY_VENDOR[wrapper.vendor](wrapper)


def _times_as_stored(_cursor: object, row: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(str(value) if hasattr(value, "isoformat") else value for value in row)
