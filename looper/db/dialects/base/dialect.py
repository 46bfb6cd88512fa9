"""What each database supplies: how to set up a connection, and the names of its functions."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import tzinfo
from typing import ClassVar

from sqlalchemy import (
    URL,
    Connection,
    Date,
    DateTime,
    Engine,
    Enum,
    Float,
    Integer,
    Numeric,
    String,
)
from sqlalchemy.exc import DataError, DBAPIError

from looper.db.dialects.base.catalog import Catalog
from looper.db.dialects.base.flow import FlowOps
from looper.db.dialects.base.keys import Keys
from looper.db.dialects.base.ops import LedgerOps
from looper.db.dialects.base.tasks import TaskOps
from looper.db.errors import ErrorKind
from looper.db.times import EpochTimes, TimeColumn
from looper.db.transaction import Transaction, driver_of, escape, raise_wrapped
from looper.db.types import UserColumn, Value
from looper.errors import ConfigError


class Watcher(abc.ABC):
    """Notices changes to a table, over a connection that does nothing else."""

    sees_every_write: ClassVar[bool] = False

    def __init__(self, dialect: "Dialect", connection: Connection) -> None:
        self.dialect, self.connection = dialect, connection

    @abc.abstractmethod
    def start(self, schema: str | None, table: str) -> bool:
        """Begin to watch. False if this table can't be watched, as things stand."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Block for a moment, or until there is news. It does not use the connection."""

    @abc.abstractmethod
    def changed(self) -> bool: ...


class Dialect(abc.ABC):
    """One database, as reached through one engine. It has no state of its own."""

    drivers: ClassVar[dict[str, str]]  # the name in a URL, and what to install
    usual_driver: ClassVar[str]
    keys: ClassVar[type[Keys]]
    ops: ClassVar[type[LedgerOps]]
    flow_ops: ClassVar[type[FlowOps]]
    tasks: ClassVar[TaskOps]
    catalog_class: ClassVar[type[Catalog]]
    typed_times: ClassVar[type[TimeColumn]]
    text_times: ClassVar[type[TimeColumn]]
    watcher: ClassVar[type[Watcher] | None] = None
    clock: ClassVar[str]  # the database's time, in seconds since 1970
    given_clock: ClassVar[str] = ":clock"  # this process's, in its place
    connections: ClassVar[int] = 4  # that are worth using at once
    quick_claim: ClassVar[int] = 2000  # about how many rows a claim takes in 25 ms
    largest_set: ClassVar[int] = 16_000  # of outcomes that are written at once
    slow_begin: ClassVar[bool] = False  # a transaction spends a round trip on beginning
    in_process: ClassVar[bool] = False  # there is no server
    loosely_typed: ClassVar[bool] = False  # a column may hold values of any type
    zero_marks_are_common: ClassVar[bool] = False  # and cost nothing to look for
    quote_mark: ClassVar[str] = '"'

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @property
    def catalog(self) -> Catalog:
        return self.catalog_class(self.engine.dialect, self.quote)

    # Engines and connections.

    @classmethod
    def engine_options(cls, url: URL) -> dict[str, object]:
        """Options for an engine made from a URL, whose pool only `claim.session` draws on."""
        return {"max_overflow": -1, "pool_pre_ping": True}

    @classmethod
    def anchored(cls, url: URL) -> URL:
        """The URL, made to mean the same after the process has changed its directory."""
        return url

    @classmethod
    def is_in_memory(cls, url: URL) -> bool:
        return False

    def before_connecting(self) -> None:  # noqa: B027
        """Refuse what is plainly a mistake."""

    @abc.abstractmethod
    def configure(self, connection: Connection, patience: float) -> bool:
        """Set up a connection that only Looper uses, whatever the application's engine has set.

        Returns whether the settings outlast the transaction. It may raise the driver's errors.
        """

    def connect_errors(self) -> tuple[type[Exception], ...]:
        """What the driver raises when it can't connect."""
        return (self.engine.dialect.loaded_dbapi.Error,)

    @abc.abstractmethod
    def socket(self, connection: Connection) -> int | None:
        """The descriptor to shut down when the server has gone silent."""

    def after_begin(self, connection: Connection) -> None:  # noqa: B027
        """Called on Looper's own connection, once the application's listeners have run."""

    def begin_writing(self, connection: Connection) -> None:  # noqa: B027
        """Take the write lock, where there is only one."""

    def autocommit(self, tx: Transaction) -> contextlib.AbstractContextManager[None]:
        """On Looper's own connection, let the block's statements commit by themselves."""
        return contextlib.nullcontext()

    def commit(self, connection: Connection, commit: Callable[[], None], *, urgent: bool) -> None:
        """Call `commit`, which ends a transaction on Looper's own connection."""
        commit()

    def adopt(self, connection: Connection) -> None:  # noqa: B027
        """Make a connection of the application's able to run Looper's statements."""

    def catch_up(self, connection: Connection) -> None:  # noqa: B027
        """Have the application's connection see all that a cluster's other nodes have committed.

        It has no effect once a transaction has read or written.
        """

    @contextlib.contextmanager
    def transaction_for_session(self, connection: Connection) -> Iterator[None]:
        """Have all that happens on the application's connection be one transaction."""
        self.adopt(connection)
        # Under a stricter level the renewals would clash with the mark, and under autocommit
        # there would be no transaction to share.
        connection.execution_options(isolation_level="READ COMMITTED")
        with connection.begin():
            self.catch_up(connection)
            yield

    def undo_work(self, connection: Connection) -> None:
        """Roll back such a transaction, so that the connection can run statements again."""
        try:
            driver_of(connection).rollback()
        except connection.dialect.loaded_dbapi.Error as error:
            raise_wrapped(connection, error)

    @abc.abstractmethod
    def error_kind(self, error: DBAPIError) -> ErrorKind: ...

    def is_decoding_error(self, error: DBAPIError) -> bool:
        """Whether it was the driver that failed, on a value that the database gave it."""
        return isinstance(error, DataError)

    def require(self, name: str, oldest: tuple[int, ...]) -> None:
        version = self.engine.dialect.server_version_info or ()
        if version[: len(oldest)] < oldest:
            raise ConfigError(
                f"{name} {'.'.join(map(str, version[:3]))} is too old; "
                f"Looper needs {'.'.join(map(str, oldest))} or later"
            )

    # SQL, in the `:name` style of `Transaction`.

    def quote(self, *names: str | None) -> str:
        mark = self.quote_mark
        return escape(".".join(mark + n.replace(mark, mark * 2) + mark for n in names if n))

    def time_column(self, sql: str, column: UserColumn, zone: tzinfo | None) -> TimeColumn:
        if isinstance(column.type, Integer | Numeric | Float):
            return EpochTimes(sql, column, zone)
        if isinstance(column.type, Date | DateTime):
            return self.typed_times(sql, column, zone)
        if isinstance(column.type, String) and not isinstance(column.type, Enum):
            return self.text_times(sql, column, zone)
        raise ConfigError(
            f"column {column.name!r} is {type(column.type).__name__}, not a date, a time or a "
            "number; for a flag or a status, pass Outbox(delivered=Flag(...))"
        )

    def as_stored(self, sql: str) -> str:
        """A column's value, past any converter that the application gave the driver."""
        return sql

    def json_parser(self, connection: Connection, code: object) -> Callable[[str], Value] | None:
        """How the driver parses JSON of this type, if it does so itself, and says how."""
        return None

    def unparsed(self, sql: str) -> str:
        """A JSON value, as the driver will leave it alone."""
        return sql

    def sortable(self, sql: str, column: UserColumn) -> str:
        """A value that sorts as the column does, and is equal to it when it is sent back."""
        # A single-precision number is shown rounded.
        return f"({sql} + 0e0)" if isinstance(column.type, Float) else self.as_stored(sql)

    @abc.abstractmethod
    def checksum(self, sql: str) -> str:
        """A number that depends on a value, and is 0 for NULL or empty."""

    @abc.abstractmethod
    def group_id(self, names: Sequence[str], columns: Sequence[UserColumn]) -> str:
        """Short text that is equal for values which the columns' own `=` takes as equal."""

    def size(self, sql: str, column: UserColumn) -> str:
        """About how many bytes a value takes."""
        return f"length({sql})"

    def join(self, parts: Sequence[str]) -> str:
        """The values, as text with commas between them."""
        merged: list[str] = []  # numbers are written as text here, and not for each row
        for is_number, group in itertools.groupby(parts, str.isdigit):
            run = list(group)
            merged += [f"'{','.join(run)}'"] if is_number else run
        return f"concat_ws(',', {', '.join(merged)})"

    def overwritten(self, then: str, now: str) -> str:
        """As `checksums.overwritten`, or as near to it as the database can tell."""
        return f"{then} <> {now}"
