"""Columns and orders, as the user may write them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from sqlalchemy import ColumnClause, ColumnElement, UnaryExpression
from sqlalchemy.sql import operators

from looper.db.types import Value
from looper.errors import ConfigError

if TYPE_CHECKING:
    from sqlalchemy.orm import QueryableAttribute

ColumnName: TypeAlias = "str | ColumnElement[Value] | QueryableAttribute[Value]"
ColumnNames: TypeAlias = "ColumnName | Sequence[ColumnName]"

_SORT = re.compile(r"""(-?)["`]?([^"`()]+?)["`]?(?:\s+(asc|desc))?(?:\s+nulls\s+(\w+))?""", re.I)
_NULLS_GO_LAST = "order_by puts NULL last; to have those rows go first, give the column a default"


class Sort(NamedTuple):
    column: str
    descending: bool = False


def is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def name_of(option: str, column: object) -> str:
    name = column if isinstance(column, str) else getattr(column, "name", None)
    if not is_text(name):
        raise ConfigError(f"{option} must be a column or its name, not {column!r}")
    return str(name)


def names_of(option: str, columns: object) -> tuple[str, ...]:
    return tuple(name_of(option, column) for column in _listed(columns))


def sorts_of(order_by: object) -> tuple[Sort, ...]:
    sorts: list[Sort] = []
    for each in _listed(order_by):
        if isinstance(each, Sort):
            sorts.append(each)
        elif isinstance(each, str):
            sorts += map(_sort_of_text, each.split(","))
        else:
            sorts.append(_sort_of_expression(each))
    return tuple(sorts)


def _listed(given: object) -> Sequence[object]:
    if given is None:
        return ()
    return given if isinstance(given, list | tuple) else [given]


def _sort_of_text(text: str) -> Sort:
    if not (found := _SORT.fullmatch(text.strip())):
        raise _not_a_column(repr(text))
    minus, name, direction, nulls = found.groups("")
    if nulls.lower() not in ("", "last"):
        raise ConfigError(_NULLS_GO_LAST)
    return Sort(name, bool(minus) or direction.lower() == "desc")


def _sort_of_expression(given: Value) -> Sort:
    element, descending = getattr(given, "expression", given), False
    while isinstance(element, UnaryExpression) and element.modifier is not None:
        if element.modifier is operators.nulls_first_op:
            raise ConfigError(_NULLS_GO_LAST)
        descending |= element.modifier is operators.desc_op
        element = element.element
    if isinstance(element, ColumnClause):
        return Sort(element.name, descending)
    if isinstance(name := getattr(element, "element", None), str):  # as in desc("priority")
        return Sort(name, descending)
    raise _not_a_column(str(given))


def _not_a_column(what: str) -> ConfigError:
    return ConfigError(
        f"order_by takes columns, as in 'priority desc, id', not {what}; "
        "to order by a computed value, store it in a generated column"
    )
