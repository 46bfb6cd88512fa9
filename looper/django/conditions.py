"""A `Q` as an outbox's `where`."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta

from django.core.exceptions import EmptyResultSet, FieldError, FullResultSet
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Lookup, Model, Q, QuerySet, Value
from django.db.models.expressions import BaseExpression, RawSQL
from django.db.models.functions import Now
from django.db.models.sql import Query
from django.utils import timezone, tree

from looper.django.backends import backend_of
from looper.errors import ConfigError

_ABOUT_NOW = timedelta(minutes=2)


def refuse_frozen_time(where: Q) -> None:
    """Python reads its clock once, so rows would be compared with that moment for ever."""
    for value in _values(where):
        if isinstance(value, datetime):
            if _is_about_now(value):
                raise ConfigError(
                    f"where holds the present time, {value}, which would stay as it is while the "
                    "worker runs; write Now(), from django.db.models.functions"
                )
        elif isinstance(value, date) and value in (date.today(), datetime.now(UTC).date()):
            raise ConfigError(
                "where holds today's date, which would stay as it is while the worker runs; write "
                f"TruncDate(Now()), from django.db.models.functions, or '{value}' for that one day"
            )


def _is_about_now(moment: datetime) -> bool:
    now = datetime.now(UTC)
    readings = [now] if timezone.is_aware(moment) else [datetime.now(), now.replace(tzinfo=None)]
    return any(abs(moment - reading) < _ABOUT_NOW for reading in readings)


def _values(part: object) -> Iterator[object]:
    """Every Python value in a condition, subqueries included."""
    yield part
    for child in _children(part):
        yield from _values(child)


def _children(part: object) -> list[object]:
    if isinstance(part, list | tuple | set | frozenset):
        return list(part)
    if isinstance(part, tree.Node):
        return list(part.children)
    if isinstance(part, QuerySet):
        return [part.query]
    if isinstance(part, Query):
        return [part.where, *part.annotations.values(), *part.combined_queries]
    if isinstance(part, Lookup):
        return [part.lhs, part.rhs]
    if isinstance(part, Value):
        return [part.value]
    if isinstance(part, RawSQL):
        return list(part.params)
    return list(part.get_source_expressions()) if isinstance(part, BaseExpression) else []


def as_sql(where: Q, model: type[Model], wrapper: BaseDatabaseWrapper) -> str | None:
    """As Django writes the condition of a partial index, so that such an index matches."""
    query = Query(model)
    compiler = query.get_compiler(connection=wrapper)
    try:
        sql, params = compiler.compile(query.build_where(where))
    except FullResultSet:
        return None
    except EmptyResultSet:
        return "1 = 0"
    except FieldError as error:
        raise ConfigError(
            f"where may use only {model.__name__}'s own fields, and Exists() for "
            f"other tables: {error}"
        ) from None
    now, _ = compiler.compile(Now())
    backend = backend_of(wrapper)
    if now in sql:
        sql = sql.replace(now, backend.now_as_stored(now))
    return str(sql) % tuple(map(backend.quote, params))
