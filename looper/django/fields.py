"""Options that name a model's fields, as the columns and values that the table holds."""

import enum
import uuid
from typing import Any, TypeAlias

from django.core.exceptions import ValidationError
from django.db.models import F, Field, ForeignKey, Model, OrderBy
from django.db.models.expressions import Combinable

from looper.django.connections import wrapper_for
from looper.errors import ConfigError
from looper.table.delivered import Flag
from looper.table.names import Sort, names_of, sorts_of

AnyField: TypeAlias = "Field[Any, Any]"
FieldNames: TypeAlias = str | list[str] | tuple[str, ...]
Order: TypeAlias = str | F | OrderBy
Ordering: TypeAlias = Order | list[Any] | tuple[Order, ...]

_INSTEAD = {
    "scheduled_at": " (or scheduled_at=None if it has no time)",
    "delivered_at": " (or delivered=Flag(...) for a flag, or delivered=Delete())",
}


def own_fields(model: type[Model]) -> list[AnyField]:
    """The fields in the model's own table, which leaves out a parent model's."""
    table_owner = model._meta.concrete_model or model
    return list(table_owner._meta.local_concrete_fields)


def column(model: type[Model], name: str | None, option: str) -> str | None:
    return None if name is None else str(_field(model, name, option).column)


def columns(model: type[Model], names: FieldNames | None, option: str) -> list[str]:
    listed = [part.strip() for name in names_of(option, names) for part in name.split(",")]
    return [str(_field(model, name, option).column) for name in listed]


def _field(model: type[Model], name: str, option: str) -> AnyField:
    fields = own_fields(model)
    for field in fields:
        if name in (field.name, field.attname):
            return field
    raise ConfigError(
        f"{model.__name__}'s own table has no field {name!r}; give {option} one of: "
        f"{', '.join(field.name for field in fields)}{_INSTEAD.get(option, '')}"
    )


def _fields(model: type[Model], name: str, option: str) -> list[AnyField]:
    return list(model._meta.pk_fields) if name == "pk" else [_field(model, name, option)]


def refuse_other_key(model: type[Model], key: FieldNames | None) -> None:
    """A handler's `save()` goes by the model's key, so Looper must know a row by the same."""
    given = {field for name in names_of("key", key) for field in _fields(model, name, "key")}
    if given and given != set(model._meta.pk_fields):
        raise ConfigError(
            f"a model's key is its primary key, and {key!r} is not {model.__name__}'s; declare it "
            "in the model, with primary_key=True or CompositePrimaryKey, and leave out key="
        )


def sorts(model: type[Model], order_by: Ordering | None) -> list[Sort]:
    if order_by is None:
        return []
    listed = order_by if isinstance(order_by, list | tuple) else [order_by]
    found = []
    for name, descending in sorts_of([_as_text(each) for each in listed]):
        for field in _fields(model, name, "order_by"):
            if (
                isinstance(field, ForeignKey)
                and name == field.name
                and field.related_model._meta.ordering
            ):
                raise ConfigError(
                    f"to Django, ordering by {name!r} means by another table's Meta.ordering, "
                    f"which order_by can't follow; write {field.attname!r} to order by the key"
                )
            found.append(Sort(str(field.column), descending))
    return found


def _as_text(order: Any) -> object:
    if not isinstance(order, Combinable):
        return order
    sort: Any = order.asc() if isinstance(order, F) else order
    if not (isinstance(sort, OrderBy) and type(sort.expression) is F):
        raise ConfigError(
            f"order_by takes fields, as in '-priority', not {order!r}; "
            "to order by a computed value, store it in a GeneratedField"
        )
    direction = "desc" if sort.descending else "asc"
    name = sort.expression.name  # type: ignore[attr-defined]
    return f"{name} {direction} nulls {'first' if sort.nulls_first else 'last'}"


def stored_flag(model: type[Model], flag: Flag, alias: str) -> Flag:
    field = _field(model, flag.column, "Flag")
    return Flag(
        str(field.column),
        pending=[_stored(field, value, alias) for value in flag.pending],
        done=_stored(field, flag.done, alias),
        running=[_stored(field, value, alias) for value in flag.running],
        failed=_stored(field, flag.failed, alias),
    )


def _stored(field: AnyField, value: Any, alias: str) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    elif isinstance(value, Model) and isinstance(field, ForeignKey):
        value = getattr(value, field.target_field.attname)
    if value is None or isinstance(value, bool):
        return value  # a text field would make "False" of Flag's default, and no row be pending
    try:
        value = field.get_prep_value(value)
    except (TypeError, ValueError, ValidationError):
        raise ConfigError(
            f"{field.name!r}, a {type(field).__name__}, can't hold {value!r}; "
            "give Flag the values that you would assign to the field"
        ) from None
    if isinstance(value, uuid.UUID):
        return str(field.get_db_prep_value(value, wrapper_for(alias)))
    return value
