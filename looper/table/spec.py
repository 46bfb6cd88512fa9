"""What the user says about a table. Nothing here touches a database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from sqlalchemy import BindParameter, ColumnElement, Connection, Engine, Row, Table, inspect
from sqlalchemy.sql import visitors

from looper import options
from looper.backoff import Backoff, checked
from looper.db.types import Params, UserRow, Value
from looper.errors import ConfigError
from looper.options import Duration

if TYPE_CHECKING:
    import typing_extensions
    from sqlalchemy.orm import Mapper, QueryableAttribute

    R = typing_extensions.TypeVar("R", default=Row[Value])  # what a handler receives
else:
    R = TypeVar("R")

ColumnName: TypeAlias = "str | ColumnElement[Value] | QueryableAttribute[Value]"
# Given a Connection and a statement's parameters, returns objects whose `pk` is their key.
Reader = Callable[[Connection, Params], Sequence[UserRow]]


@dataclass(frozen=True, init=False)
class Flag:
    """A delivered mark that is a flag or a status, not a time.

    Args:
        column: The column's name.
        pending: The value of a row that waits. By default 0, false or NULL.
        done: The value to write. By default 1 or true.
        running: The value, or values, that your own code writes while it sends a row. Looper
            never writes it, and goes on treating a row that it has claimed as its own.
    """

    column: str
    pending: Value
    done: Value
    running: tuple[Value, ...]

    def __init__(
        self, column: ColumnName, *, pending: Value = False, done: Value = True, running: Value = ()
    ) -> None:
        if pending == done or isinstance(pending, list | tuple | set):
            raise ConfigError(
                f"Flag needs one pending value and another for done, not {pending!r} and {done!r}"
            )
        running = tuple(running) if isinstance(running, list | tuple | set) else (running,)
        if any(value in (pending, done, None) for value in running):
            raise ConfigError(
                f"Flag's running values must differ from pending, done and None, not {running!r}"
            )
        name = _name("Flag's column", column)
        vars(self).update(column=name, pending=pending, done=done, running=running)


class Spec(Generic[R]):
    """The options of an `Outbox`, checked."""

    retries_vary = False  # whether `retries_for` depends on the row

    def __init__(
        self,
        table: type[R] | str | Table,
        *,
        scheduled_at: "ColumnName | None" = "scheduled_at",
        delivered_at: "ColumnName | None" = None,
        delivered: Flag | None = None,
        where: str | ColumnElement[bool] | None = None,
        timezone: str | tzinfo | None = None,
        version: "ColumnName | None" = None,
        lease: Duration = 30,
        max_attempts: int = 25,
        backoff: Backoff | None = None,
    ) -> None:
        self.table: UserRow = table
        self.mapper = _mapper_of(table)
        if delivered is not None and (delivered_at is not None or not isinstance(delivered, Flag)):
            raise ConfigError(
                "pass either delivered_at='column' for a time, or delivered=Flag('column')"
            )
        if not (where is None or _is_text(where) or hasattr(where, "self_group")):
            raise ConfigError(f"where must be SQL text or an expression, not {where!r}")
        _refuse_frozen_time(where)
        self.scheduled_at = None if scheduled_at is None else _name("scheduled_at", scheduled_at)
        self.flag = delivered
        self.delivered_at = (
            delivered.column
            if delivered
            else _name("delivered_at", "delivered_at" if delivered_at is None else delivered_at)
        )
        if self.scheduled_at == self.delivered_at:
            raise ConfigError(f"{self.delivered_at!r} can't be both the schedule and the mark")
        self.where = where
        self.zone = None if timezone is None else options.zone(timezone)
        self.version = None if version is None else _name("version", version)
        if self.version == self.delivered_at:
            raise ConfigError(f"{self.version!r} can't be both the version and the mark")
        self.lease = options.seconds("lease", lease, least=0.5)
        self.max_attempts = options.count("max_attempts", max_attempts, most=1_000_000_000)
        self.backoff = checked(backoff, _DEFAULT_BACKOFF)

    def __repr__(self) -> str:
        return f"Outbox({getattr(self.table, '__name__', None) or str(self.table)!r})"

    def condition(self, engine: Engine) -> str | ColumnElement[bool] | None:
        """`where`, for this database. An adapter for another ORM translates it here."""
        return self.where

    def reader(self, engine: Engine, among: str) -> Reader | None:
        """How an adapter for another ORM loads the rows that match the SQL `among`."""
        return None

    def rewritten_columns(self) -> frozenset[str]:
        """The columns that another ORM sets anew whenever it saves a row."""
        return frozenset()

    def retries_for(self, row: UserRow) -> "Spec[UserRow]":
        """The spec whose `max_attempts` and `backoff` apply to `row`."""
        return self

    def signature(self) -> tuple[object, ...]:
        """Equal for outboxes that say the same, so that one made anew in a loop is known."""
        where: object = self.where
        if not isinstance(self.where, str | None):
            compiled = self.where.compile()
            where = str(compiled), repr(compiled.params)
        return type(self), *(vars(self) | {"where": where}).values()


_DEFAULT_BACKOFF = Backoff()


def _mapper_of(table: object) -> "Mapper[UserRow] | None":
    mapper: Mapper[UserRow] | None = (
        inspect(table, raiseerr=False) if isinstance(table, type) else None
    )
    if mapper is None and not (isinstance(table, Table) or _is_text(table)):
        what = table.__name__ if isinstance(table, type) else type(table).__name__
        if hasattr(table, "_default_manager"):
            raise ConfigError(f"{what} is a Django model; pass looper.django.outbox({what})")
        raise ConfigError(f"table must be a name, a Table, an ORM class or an Outbox, not {what}")
    return mapper


def _refuse_frozen_time(where: object) -> None:
    """`where` is written as SQL once, so `datetime.now()` in it would stay that moment."""
    if not isinstance(where, ColumnElement):
        return
    for element in visitors.iterate(where):
        value = element.effective_value if isinstance(element, BindParameter) else None
        if isinstance(value, datetime) and _is_about_now(value):
            raise ConfigError(
                "where holds the present time, which would stay as it is while the clock goes on; "
                "use the database's clock, as in func.now()"
            )


def _is_about_now(moment: datetime) -> bool:
    # A fixed time is not written to the microsecond. A naive one may be in any zone.
    seconds = (datetime.now(moment.tzinfo) - moment).total_seconds()
    in_some_zone = moment.tzinfo is None and abs(seconds) < 86400
    return moment.microsecond > 0 and 0 <= (seconds % 900 if in_some_zone else seconds) < 5


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _name(option: str, column: object) -> str:
    name = column if isinstance(column, str) else getattr(column, "name", None)
    if not _is_text(name):
        raise ConfigError(f"{option} must be a column or its name, not {column!r}")
    return str(name)
