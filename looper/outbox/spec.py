"""What the user says about a table. Nothing here touches a database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from sqlalchemy import ColumnElement, Connection, Engine, Row, Table, inspect

from looper import options
from looper.backoff import Backoff, checked
from looper.errors import ConfigError
from looper.options import Duration

if TYPE_CHECKING:
    import typing_extensions
    from sqlalchemy.orm import Mapper, QueryableAttribute

    R = typing_extensions.TypeVar("R", default=Row[Any])  # what a handler receives
else:
    R = TypeVar("R")

ColumnName: TypeAlias = "str | ColumnElement[Any] | QueryableAttribute[Any]"
# Given a Connection and a statement's parameters, returns objects whose `pk` is their key.
Reader = Callable[[Connection, dict[str, Any]], Sequence[Any]]


@dataclass(frozen=True, init=False)
class Flag:
    """A delivered mark that is a flag or a status, not a time.

    Args:
        column: The column's name.
        pending: The value of a row that waits. By default 0, false or NULL.
        done: The value to write. By default 1 or true.
    """

    column: str
    pending: Any
    done: Any

    def __init__(self, column: ColumnName, *, pending: Any = False, done: Any = True) -> None:
        if pending == done or isinstance(pending, list | tuple | set):
            raise ConfigError(
                f"Flag needs one pending value and another for done, not {pending!r} and {done!r}"
            )
        vars(self).update(column=_name("Flag's column", column), pending=pending, done=done)


class Spec(Generic[R]):
    """The options of an `Outbox`, checked."""

    def __init__(
        self,
        table: type[R] | str | Table,
        *,
        scheduled_at: "ColumnName | None" = "scheduled_at",
        delivered_at: "ColumnName | None" = None,
        delivered: Flag | None = None,
        where: str | ColumnElement[bool] | None = None,
        timezone: str | tzinfo = "UTC",
        lease: Duration = 30,
        max_attempts: int = 25,
        backoff: Backoff | None = None,
    ) -> None:
        mapper = inspect(table, raiseerr=False) if isinstance(table, type) else None
        if not (mapper is not None or isinstance(table, Table) or _is_text(table)):
            what = table.__name__ if isinstance(table, type) else type(table).__name__
            if hasattr(table, "_default_manager"):
                raise ConfigError(f"{what} is a Django model; pass looper.django.outbox({what})")
            raise ConfigError(
                f"table must be a name, a Table, an ORM class or an Outbox, not {what}"
            )
        if delivered is not None and (delivered_at is not None or not isinstance(delivered, Flag)):
            raise ConfigError(
                "pass either delivered_at='column' for a time, or delivered=Flag('column')"
            )
        if not (where is None or _is_text(where) or hasattr(where, "self_group")):
            raise ConfigError(f"where must be SQL text or an expression, not {where!r}")
        self.table: Any = table
        self.mapper: Mapper[Any] | None = mapper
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
        self.zone = options.zone(timezone)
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

    def signature(self) -> tuple[object, ...]:
        """Equal for outboxes that say the same, so that one made anew in a loop is known."""
        where: object = self.where
        if not isinstance(self.where, str | None):
            compiled = self.where.compile()
            where = str(compiled), repr(compiled.params)
        return type(self), *(vars(self) | {"where": where}).values()


_DEFAULT_BACKOFF = Backoff()


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _name(option: str, column: object) -> str:
    name = column if isinstance(column, str) else getattr(column, "name", None)
    if not _is_text(name):
        raise ConfigError(f"{option} must be a column or its name, not {column!r}")
    return str(name)
