"""What the user says about a table. Nothing here touches a database."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Generic, TypeVar

from sqlalchemy import BindParameter, ColumnElement, Connection, Engine, Row, Table, inspect
from sqlalchemy.sql import visitors

from looper import options
from looper.backoff import Backoff, checked
from looper.db.transaction import Transaction
from looper.db.types import Key, Params, UserRow, Value
from looper.errors import ConfigError
from looper.options import Duration
from looper.table.delivered import Clear, Delete, Delivered, Flag
from looper.table.limit import Limit, checked_limit
from looper.table.names import ColumnName, ColumnNames, is_text, name_of, names_of, sorts_of

if TYPE_CHECKING:
    import typing_extensions
    from sqlalchemy.orm import Mapper

    R = typing_extensions.TypeVar("R", default=Row[Value])  # what a handler receives
else:
    R = TypeVar("R")

# Given a Connection and a statement's parameters, returns objects whose `pk` is their key.
Reader = Callable[[Connection, Params], Sequence[UserRow]]


class Spec(Generic[R]):
    """The options of an `Outbox`, checked."""

    retries_vary = False  # whether `retries_for` depends on the row
    if_missing: str | None = None  # the remedy, for a table that Looper creates
    keeps_results = False  # whether it has `store_results`
    in_line: str | None = None  # in order, SQL for the rows that keep their place, if not `where`

    def __init__(
        self,
        table: type[R] | str | Table,
        *,
        scheduled_at: "ColumnName | None" = "scheduled_at",
        delivered_at: "ColumnName | None" = None,
        delivered: Delivered | None = None,
        null_is_due: bool = False,
        order_by: "ColumnNames | None" = None,
        key: "ColumnNames | None" = None,
        where: str | ColumnElement[bool] | None = None,
        timezone: str | tzinfo | None = None,
        version: "ColumnName | None" = None,
        group_by: "ColumnNames | None" = None,
        in_order: bool = False,
        limit: Limit | None = None,
        group_limit: Limit | None = None,
        lease: Duration = 30,
        max_attempts: int = 25,
        backoff: Backoff | None = None,
    ) -> None:
        self.table: UserRow = table
        self.mapper = _mapper_of(table)
        if not isinstance(delivered, Delivered | None):
            raise ConfigError(
                "delivered takes Flag('column'), Delete() or Clear(); "
                "for a time, pass delivered_at='column'"
            )
        if not (where is None or is_text(where) or hasattr(where, "self_group")):
            raise ConfigError(f"where must be SQL text or an expression, not {where!r}")
        _refuse_frozen_time(where)
        for name, switch in (("null_is_due", null_is_due), ("in_order", in_order)):
            if not isinstance(switch, bool):
                raise ConfigError(f"{name} must be True or False, not {switch!r}")
        if delivered is None and delivered_at is None:
            delivered_at = "delivered_at"
        self.scheduled_at = None if scheduled_at is None else name_of("scheduled_at", scheduled_at)
        self.delivered_at = None if delivered_at is None else name_of("delivered_at", delivered_at)
        self.delivered, self.null_is_due = delivered, null_is_due
        self.order_by, self.key = sorts_of(order_by), names_of("key", key)
        self.where = where
        self.zone = None if timezone is None else options.zone(timezone)
        self.version = None if version is None else name_of("version", version)
        self.group_by, self.in_order = _group_columns(group_by), in_order
        self.limit = checked_limit("limit", limit)
        self.group_limit = checked_limit("group_limit", group_limit)
        if self.group_limit and not self.group_by:
            raise ConfigError("group_limit needs group_by; for the whole outbox, pass limit=")
        self.lease = options.seconds("lease", lease, least=0.5)
        self.max_attempts = options.count("max_attempts", max_attempts, most=1_000_000_000)
        self.backoff = checked(backoff, _DEFAULT_BACKOFF)
        self._refuse_contradictions()

    @property
    def flag(self) -> Flag | None:
        return self.delivered if isinstance(self.delivered, Flag) else None

    @property
    def grouped(self) -> bool:
        """With `in_order` alone, all rows are one group."""
        return bool(self.group_by or self.in_order)

    @property
    def gated(self) -> bool:
        """Whether what a process may claim depends on what others hold."""
        return self.grouped or self.limit is not None

    @property
    def counts_running(self) -> bool:
        limits = (self.limit, self.group_limit)
        return self.in_order or any(limit and limit.running for limit in limits)

    @property
    def mark(self) -> str | None:
        """The column that tells a pending row from a delivered one. `Delete()` has none."""
        if isinstance(self.delivered, Clear):
            return self.scheduled_at
        return self.flag.column if self.flag else self.delivered_at

    def _refuse_contradictions(self) -> None:
        written = [name for name in (self.flag and self.flag.column, self.delivered_at) if name]
        roles = [("schedule", self.scheduled_at), ("version", self.version)]
        roles += [("group", name) for name in self.group_by]
        for role, name in roles:
            if name in written:
                other = "; to have it emptied, pass delivered=Clear()" if role == "schedule" else ""
                raise ConfigError(f"{name!r} can't be both the {role} and the mark{other}")
        if len(set(written)) < len(written):
            raise ConfigError(f"{written[0]!r} can't be both the flag and delivered_at")
        if isinstance(self.delivered, Delete) and self.delivered_at:
            raise ConfigError("Delete() leaves no row to hold a time; leave out delivered_at")
        clears = isinstance(self.delivered, Clear)
        if self.scheduled_at is None and (clears or self.null_is_due):
            option = "Clear()" if clears else "null_is_due"
            raise ConfigError(f"{option} is about a row's time; name its column as scheduled_at")
        if clears and self.null_is_due:
            raise ConfigError("with Clear(), NULL means delivered; leave out null_is_due")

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

    def origin_of(self, row: UserRow) -> tuple[str | None, Mapping[str, str]]:
        """For a span: the name of the row's task, and the headers of its producer's span."""
        return None, {}

    def explain_row(self, tx: Transaction, key: Key, state: str) -> tuple[str, str] | None:
        """The end of a sentence about a row, and advice, where this kind of table knows better."""
        return None

    def store_results(self, tx: Transaction, results: Mapping[Key, str]) -> None:
        """Write what handlers gave to `Attempt.keep`. Their rows are locked."""
        raise NotImplementedError

    def signature(self) -> tuple[object, ...]:
        """Equal for outboxes that say the same, so that one made anew in a loop is known."""
        where: object = self.where
        if not isinstance(self.where, str | None):
            compiled = self.where.compile()
            where = str(compiled), repr(compiled.params)
        return type(self), *(vars(self) | {"where": where}).values()


_DEFAULT_BACKOFF = Backoff()
_MOST_GROUP_COLUMNS = 4


def _group_columns(group_by: object) -> tuple[str, ...]:
    names = [part.strip() for name in names_of("group_by", group_by) for part in name.split(",")]
    if len(set(names)) > _MOST_GROUP_COLUMNS:
        raise ConfigError(f"group_by takes up to {_MOST_GROUP_COLUMNS} columns, not {len(names)}")
    return tuple(dict.fromkeys(names))


def _mapper_of(table: object) -> "Mapper[UserRow] | None":
    mapper: Mapper[UserRow] | None = (
        inspect(table, raiseerr=False) if isinstance(table, type) else None
    )
    if mapper is None and not (isinstance(table, Table) or is_text(table)):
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
