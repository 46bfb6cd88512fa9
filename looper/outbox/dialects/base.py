"""The pieces that each database supplies. SQL here is in the `:name` style of `text()`."""

import abc
import enum
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from sqlalchemy import URL, Column, Connection, Engine, Table
from sqlalchemy.exc import DBAPIError

from looper.errors import ConfigError

Key = Any  # as the driver gives it: one value, or a tuple for a composite key


class Trouble(enum.Enum):
    """What an error from the database means for Looper."""

    BUSY = enum.auto()  # someone holds a lock; soon they won't
    MISSING = enum.auto()  # no such table, column or index
    REFUSED = enum.auto()  # a constraint or a trigger rejected one row
    MISTAKE = enum.auto()  # a wrong password, database name, right or piece of SQL
    OUTAGE = enum.auto()  # anything else, which waiting may cure


class Dialect(abc.ABC):
    drivers: ClassVar[dict[str, str]]  # the name in a URL, and what to install
    isolation = "READ COMMITTED"
    clock: str  # the database's time, in seconds since 1970
    horizon = "NULL"  # a point in the database's history, for `untouched`
    lock_rows: str  # ends a SELECT, to lock its rows and skip those that are locked
    insert_new: str  # turns `{}`, an INTO ... SELECT, into an insert that skips taken keys
    by_key = ""  # follows a table's name, to have it searched by primary key
    partial_indexes = True
    _quote = '"'

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @staticmethod
    def engine_options(url: URL) -> dict[str, Any]:
        """Options for an engine made from a URL, whose pool only `claim.session` draws on."""
        return {"max_overflow": -1, "pool_pre_ping": True}

    def quote(self, *names: str | None) -> str:
        mark = self._quote
        return escape(".".join(mark + n.replace(mark, mark * 2) + mark for n in names if n))

    def before_connecting(self) -> None:  # noqa: B027
        """Refuse what is plainly a mistake."""

    @abc.abstractmethod
    def prepare(self, connection: Connection, patience: float) -> None:
        """Set up a connection that only Looper uses, and check the server's version."""

    def begin(self, connection: Connection) -> None:  # noqa: B027
        """Start a transaction on such a connection."""

    def cursor(self, connection: Connection) -> Any:
        """A cursor that gives tuples, kept for the life of the connection."""
        if (cursor := connection.info.get("looper_cursor")) is None:
            cursor = connection.info["looper_cursor"] = raw(connection).cursor()
        return cursor

    def before_writing(self, connection: Connection) -> None:  # noqa: B027
        """Take the write lock, where there is only one."""

    def adopt(self, connection: Connection) -> None:  # noqa: B027
        """Make a connection of the application's able to run Looper's statements."""

    def begin_for_application(self, connection: Connection) -> None:  # noqa: B027
        """See to it that all which follows on such a connection is in one transaction."""

    def socket(self, driver_connection: Any) -> int | None:
        """The descriptor to shut down when the server has gone silent."""
        return int(driver_connection.fileno())

    def complete(self, connection: Connection, table: Table) -> str | None:
        """Add what reflection leaves out. Return the schema that the table is really in."""
        return table.schema

    def recycles_keys(self, connection: Connection, table: Table) -> bool:
        """Whether the database itself gives a deleted row's key to the next row."""
        return False

    def by_range(self, connection: Connection, table: Table) -> str:
        """What follows the name of an indexed table, to have a scan begin at the cursor."""
        return ""

    def version(self, schema: str | None) -> str | None:
        """A query whose answer changes whenever another connection commits, if there is one."""
        return None

    def untouched(self, connection: Connection, table: str) -> str | None:
        """A condition that holds only for rows last written before `:horizon`, if there is one."""
        return None

    @abc.abstractmethod
    def among(self, columns: Sequence[str], keys: Sequence[Column[Any]]) -> str:
        """A condition that `columns`, typed like `keys`, are in the set bound by `key_set`."""

    @abc.abstractmethod
    def key_set(self, keys: Collection[Key], columns: Sequence[Column[Any]]) -> dict[str, Any]:
        """The parameters for `among`."""

    @abc.abstractmethod
    def checksum(self, sql: str) -> str:
        """A number that depends on a value, and is 0 for NULL or empty."""

    @abc.abstractmethod
    def size(self, sql: str, column: Column[Any]) -> str:
        """About how many bytes a value takes."""

    def join(self, parts: Sequence[str]) -> str:
        """The values with commas between them."""
        return f"concat_ws(',', {', '.join(parts)})"

    def without_waiting(self, update: str) -> str | None:
        """`update`, made to give up quickly on a locked row. None where it can't be."""
        return update

    @abc.abstractmethod
    def trouble(self, error: DBAPIError) -> Trouble: ...

    def _require(self, name: str, oldest: tuple[int, ...]) -> None:
        version = self.engine.dialect.server_version_info or ()
        if version[: len(oldest)] < oldest:
            raise ConfigError(
                f"{name} {'.'.join(map(str, version[:3]))} is too old; "
                f"Looper needs {'.'.join(map(str, oldest))} or later"
            )


def escape(sql: str) -> str:
    """Keep `text()` from reading a colon in the user's SQL or names as a parameter."""
    return sql.replace(":", "\\:")


def unescape(sql: str) -> str:
    """For SQL that is shown, or run without `text()`."""
    return sql.replace("\\:", ":")


def raw(connection: Connection) -> Any:
    """The driver's own connection."""
    return connection.connection.dbapi_connection
