"""An `Outbox` whose rows are a Django model's instances."""

from datetime import datetime, tzinfo
from typing import Any, TypeVar

from django.db import router
from django.db.backends.utils import split_identifier
from django.db.models import Field, ForeignKey, IntegerField, Model, Q, UUIDField
from django.db.models.sql import Query
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Engine,
    MetaData,
    Table,
    Uuid,
    text,
)
from sqlalchemy.types import NullType, TypeEngine

from looper.backoff import Backoff
from looper.db.dialects import dialect_for
from looper.db.transaction import escape
from looper.django import conditions, deletion, fields
from looper.django.backends import Wrapper, backend_of
from looper.django.connections import alias_of, wrapper_for
from looper.errors import ConfigError
from looper.options import Duration
from looper.outbox import Outbox
from looper.table.delivered import Delete, Delivered, Flag
from looper.table.limit import Limit
from looper.table.names import Sort
from looper.table.spec import Reader

M = TypeVar("M", bound=Model)


def outbox(
    model: type[M],
    *,
    using: str | None = None,
    scheduled_at: str | None = "scheduled_at",
    delivered_at: str | None = None,
    delivered: Delivered | None = None,
    null_is_due: bool = False,
    order_by: fields.Ordering | None = None,
    key: fields.FieldNames | None = None,
    where: Q | str | None = None,
    version: str | None = None,
    group_by: fields.FieldNames | None = None,
    in_order: bool = False,
    limit: Limit | None = None,
    group_limit: Limit | None = None,
    lease: Duration = 30,
    max_attempts: int = 25,
    backoff: Backoff | None = None,
) -> Outbox[M]:
    """An `Outbox` that delivers a model's instances. Use it with `database()`.

    Args:
        model: The model. Its managers' filters don't apply; use `where`.
        using: The database's alias. By default, the one that the routers write the model to.
        scheduled_at: The field that says when a row is due. None if rows are due at once.
        delivered_at: The field that Looper writes the time of delivery to. Without `delivered`,
            it is NULL until then, and is called `delivered_at` by default.
        delivered: A `Flag` that names a field, `Delete()` or `Clear()`. `Delete()` sends no
            signals, and is refused for a model that needs Django's `on_delete`.
        null_is_due: A NULL `scheduled_at` means now. By default it means not scheduled.
        order_by: The fields that order due rows ahead of their time, as in `"-priority"`,
            `F("priority").desc()` or a list. NULL goes last. `Meta.ordering` doesn't apply.
        key: Never needed: it is the model's primary key, be it only a unique index in the table.
        where: Deliver only rows that match this `Q` or SQL text. Write the present as `Now()`.
        version: A row runs again if, and only if, this field changed since it was claimed.
        group_by: The field or fields that put rows in groups, which take turns.
        in_order: A group's rows run one at a time, and none overtakes one that has failed.
        limit: A `Limit` on the whole outbox, across all hosts.
        group_limit: A `Limit` on each group.
        lease: How long after its worker's death a row is given to another.
        max_attempts: How often a row is tried before it is parked.
        backoff: The waits between attempts.
    """
    if not (isinstance(model, type) and issubclass(model, Model)) or model._meta.abstract:
        what = getattr(model, "__name__", f"a {type(model).__name__}")
        raise ConfigError(f"outbox() takes a model class that has a table, not {what}")
    if not isinstance(where, Q | str | None):
        raise ConfigError(f"where must be a Q or SQL text, not {type(where).__name__}")
    if isinstance(where, Q):
        conditions.refuse_frozen_time(where)
    fields.refuse_other_key(model, key)
    alias = using or router.db_for_write(model)
    if isinstance(delivered, Flag):
        delivered = fields.stored_flag(model, delivered, alias)
    elif delivered is None:
        delivered_at = delivered_at or "delivered_at"
    return ModelOutbox(
        model,
        alias,
        where=where,
        version=fields.column(model, version, "version"),
        scheduled_at=fields.column(model, scheduled_at, "scheduled_at"),
        delivered_at=fields.column(model, delivered_at, "delivered_at"),
        delivered=delivered,
        null_is_due=null_is_due,
        order_by=fields.sorts(model, order_by),
        group_by=fields.columns(model, group_by, "group_by"),
        in_order=in_order,
        limit=limit,
        group_limit=group_limit,
        lease=lease,
        max_attempts=max_attempts,
        backoff=backoff,
    )


class ModelOutbox(Outbox[M]):
    """What `outbox()` returns. Its options name columns, not fields."""

    def __init__(
        self,
        model: type[M],
        alias: str,
        *,
        where: Q | str | None,
        version: str | None,
        scheduled_at: str | None,
        delivered_at: str | None,
        delivered: Delivered | None,
        null_is_due: bool,
        order_by: list[Sort],
        group_by: list[str],
        in_order: bool,
        limit: Limit | None,
        group_limit: Limit | None,
        lease: Duration,
        max_attempts: int,
        backoff: Backoff | None,
    ) -> None:
        self.model, self.alias = model, alias
        self.q = where if isinstance(where, Q) else None
        schema, name = split_identifier(model._meta.db_table)
        keys = (
            Column(str(key.column), _key_type(key), primary_key=True)
            for key in model._meta.pk_fields
        )
        super().__init__(
            Table(name, MetaData(), *keys, schema=schema or None),
            scheduled_at=scheduled_at,
            delivered_at=delivered_at,
            delivered=delivered,
            null_is_due=null_is_due,
            order_by=order_by,  # type: ignore[arg-type]
            where=None if isinstance(where, Q) else where,
            version=version,
            group_by=group_by,
            in_order=in_order,
            limit=limit,
            group_limit=group_limit,
            timezone=wrapper_for(alias).timezone_name,
            lease=lease,
            max_attempts=max_attempts,
            backoff=backoff,
        )

    def __repr__(self) -> str:
        return f"outbox({self.model.__name__})"

    def rewritten_columns(self) -> frozenset[str]:
        """The columns that Django sets anew on every save."""
        own = fields.own_fields(self.model)
        return frozenset(str(field.column) for field in own if getattr(field, "auto_now", False))

    def condition(self, engine: Engine) -> str | ColumnElement[bool] | None:
        if self.q is None:
            return self.where
        return conditions.as_sql(self.q, self.model, self._wrapper(engine))

    def reader(self, engine: Engine, among: str) -> Reader:
        """Django writes the SELECT and converts the values. Looper's transaction runs it."""
        # Not in `outbox()`, which may be called before every model that points here is loaded.
        if isinstance(self.delivered, Delete):
            deletion.refuse_partial_delete(self.model)
        self._refuse_reordered_key(engine, among)
        wrapper, query = self._wrapper(engine), Query(self.model)
        query.clear_ordering(force=True)
        compiler = query.get_compiler(connection=wrapper)
        select, params = compiler.as_sql()
        statement = text(f"{escape(select % params)} WHERE {among}")
        loaded = [column.target for column, *_ in compiler.select]
        names = [field.attname for field in loaded]
        zoned = backend_of(wrapper).zoned_by_cursor
        times = [n for n, field in enumerate(loaded) if zoned and field.db_type(wrapper) == zoned]
        alias, from_db = wrapper.alias, self.model.from_db

        def read(connection: Connection, keys: dict[str, Any]) -> list[M]:
            rows: Any = connection.execute(statement, keys).all()
            if times:
                rows = [_in_zone(list(row), times, wrapper.timezone) for row in rows]
            return [from_db(alias, names, row) for row in compiler.results_iter([rows])]

        return read

    def _refuse_reordered_key(self, engine: Engine, among: str) -> None:
        """Instances are matched to claims by `pk`, so (1, 2) would be taken for (2, 1)."""
        quote = dialect_for(engine).quote
        places = {
            field.attname: among.index(name)
            for field in self.model._meta.pk_fields
            if (name := quote(self.table.name, str(field.column))) in among
        }
        in_table = sorted(places, key=places.__getitem__)
        if in_table != list(places):
            raise ConfigError(
                f"{self.model.__name__}'s key is in another order than its table's; "
                f"write CompositePrimaryKey({', '.join(map(repr, in_table))})"
            )

    def _wrapper(self, engine: Engine) -> Wrapper:
        wrapper = wrapper_for(alias_of(engine))
        if wrapper.timezone_name != wrapper_for(self.alias).timezone_name:
            raise ConfigError(
                f"the databases {wrapper.alias!r} and {self.alias!r} differ in TIME_ZONE; "
                f"write outbox({self.model.__name__}, using={wrapper.alias!r})"
            )
        return wrapper


def _key_type(field: "Field[object, object]") -> TypeEngine[Any]:
    """The type that makes `claim.key` equal the instance's `pk`."""
    while isinstance(field, ForeignKey):
        field = field.target_field
    if isinstance(field, UUIDField):
        return Uuid()
    return BigInteger() if isinstance(field, IntegerField) else NullType()


def _in_zone(row: list[Any], times: list[int], zone: tzinfo | None) -> list[Any]:
    for n in times:
        if isinstance(row[n], datetime):
            row[n] = row[n].replace(tzinfo=zone)
    return row
