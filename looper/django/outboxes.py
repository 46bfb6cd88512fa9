"""An `Outbox` whose rows are a Django model's instances."""

import enum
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
from looper.db.transaction import escape
from looper.django import conditions
from looper.django.connections import Wrapper, alias_of, wrapper_for
from looper.errors import ConfigError
from looper.options import Duration
from looper.outbox import Outbox
from looper.table.delivered import Flag
from looper.table.spec import Reader

M = TypeVar("M", bound=Model)


def outbox(
    model: type[M],
    *,
    using: str | None = None,
    scheduled_at: str | None = "scheduled_at",
    delivered_at: str | None = None,
    delivered: Flag | None = None,
    where: Q | str | None = None,
    version: str | None = None,
    lease: Duration = 30,
    max_attempts: int = 25,
    backoff: Backoff | None = None,
) -> Outbox[M]:
    """An `Outbox` that delivers a model's instances. Use it with `database()`.

    Args:
        model: The model. Its managers' filters don't apply; use `where`.
        using: The database's alias. By default, the one that the routers write the model to.
        scheduled_at: The field that says when a row is due. None if rows are due at once.
        delivered_at: The field that is NULL until Looper writes the time of delivery to it.
            By default `delivered_at`.
        delivered: A `Flag` that names a field, in place of `delivered_at`.
        where: Deliver only rows that match this `Q` or SQL text. Write the present as `Now()`.
        version: A row runs again if, and only if, this field changed since it was claimed.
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
    if isinstance(delivered, Flag):
        delivered = _as_stored(model, delivered)
    elif delivered is None:
        delivered_at = _column(model, delivered_at or "delivered_at", "delivered_at")
    return ModelOutbox(
        model,
        using or router.db_for_write(model),
        where=where,
        version=version and _column(model, version, "version"),
        scheduled_at=scheduled_at and _column(model, scheduled_at, "scheduled_at"),
        delivered_at=delivered_at,
        delivered=delivered,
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
        delivered: Flag | None,
        lease: Duration,
        max_attempts: int,
        backoff: Backoff | None,
    ) -> None:
        self.model, self.alias = model, alias
        self.q = where if isinstance(where, Q) else None
        schema, name = split_identifier(model._meta.db_table)
        keys = (Column(str(key.column), _key_type(key)) for key in model._meta.pk_fields)
        super().__init__(
            Table(name, MetaData(), *keys, schema=schema or None),
            scheduled_at=scheduled_at,
            delivered_at=delivered_at,
            delivered=delivered,
            where=None if isinstance(where, Q) else where,
            version=version,
            timezone=wrapper_for(alias).timezone_name,
            lease=lease,
            max_attempts=max_attempts,
            backoff=backoff,
        )

    def __repr__(self) -> str:
        return f"outbox({self.model.__name__})"

    def rewritten_columns(self) -> frozenset[str]:
        """The columns that Django sets anew on every save."""
        fields = _own_fields(self.model).values()
        return frozenset(str(field.column) for field in fields if getattr(field, "auto_now", False))

    def condition(self, engine: Engine) -> str | ColumnElement[bool] | None:
        if self.q is None:
            return self.where
        return conditions.as_sql(self.q, self.model, self._wrapper(engine))

    def reader(self, engine: Engine, among: str) -> Reader:
        """Django writes the SELECT and converts the values. Looper's transaction runs it."""
        wrapper, query = self._wrapper(engine), Query(self.model)
        query.clear_ordering(force=True)
        compiler = query.get_compiler(connection=wrapper)
        select, params = compiler.as_sql()
        statement = text(f"{escape(select % params)} WHERE {among}")
        fields = [column.target for column, *_ in compiler.select]
        names = [field.attname for field in fields]
        # On PostgreSQL it is Django's cursor, not a converter, that sets or drops a time's zone.
        kinds = [field.db_type(wrapper) for field in fields] if engine.name == "postgresql" else []
        times = [n for n, kind in enumerate(kinds) if kind == "timestamp with time zone"]
        alias, from_db = wrapper.alias, self.model.from_db

        def read(connection: Connection, keys: dict[str, Any]) -> list[M]:
            rows: Any = connection.execute(statement, keys).all()
            if times:
                rows = [_in_zone(list(row), times, wrapper.timezone) for row in rows]
            return [from_db(alias, names, row) for row in compiler.results_iter([rows])]

        return read

    def _wrapper(self, engine: Engine) -> Wrapper:
        wrapper = wrapper_for(alias_of(engine))
        if wrapper.timezone_name != wrapper_for(self.alias).timezone_name:
            raise ConfigError(
                f"the databases {wrapper.alias!r} and {self.alias!r} differ in TIME_ZONE; "
                f"write outbox({self.model.__name__}, using={wrapper.alias!r})"
            )
        return wrapper


def _as_stored(model: type[Model], flag: Flag) -> Flag:
    """The flag with its field's column, and with the values of any choices."""
    settings = {name: _plain(value) for name, value in vars(flag).items() if name != "column"}
    return Flag(_column(model, flag.column, "Flag"), **settings)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(each) for each in value]
    return value.value if isinstance(value, enum.Enum) else value


def _own_fields(model: type[Model]) -> dict[str, "Field[object, object]"]:
    """The fields in the model's own table, which leaves out a parent model's."""
    table_owner = model._meta.concrete_model or model
    return {field.name: field for field in table_owner._meta.local_concrete_fields}


def _column(model: type[Model], name: str, option: str) -> str:
    fields = _own_fields(model)
    if name not in fields:
        other = {
            "scheduled_at": " (or scheduled_at=None if it has no time)",
            "delivered_at": " (or delivered=Flag(...) for a flag)",
        }
        raise ConfigError(
            f"{model.__name__}'s own table has no field {name!r}; give {option} one of: "
            f"{', '.join(fields)}{other.get(option, '')}"
        )
    return str(fields[name].column)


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
