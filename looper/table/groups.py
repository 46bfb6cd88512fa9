"""The columns of `group_by`, in SQL. With none, all rows are one group."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ARRAY, JSON, Date, DateTime, Float, Interval, LargeBinary, Time

from looper.db.dialects.base.dialect import Dialect
from looper.db.types import UserColumn, Value
from looper.errors import ConfigError

_REFUSED = (JSON, ARRAY, LargeBinary, Float, Date, DateTime, Time, Interval)
_REFUSED_BY_NAME = ("NullType", "BIT", "SET", "MONEY", "INTERVAL")

Values = tuple[Value, ...]  # one for each column, with None for NULL


class Pin(NamedTuple):
    """A condition that a row's first group columns have certain values."""

    condition: str = "1 = 1"
    params: tuple[tuple[str, Value], ...] = ()
    nulls: tuple[str, ...] = ()  # the columns that are NULL


EVERY_GROUP = Pin()


class Grouping:
    """
    Attributes:
        id: Short text that is equal for the rows of one group, as the database compares them.
        values: Those of a row's group, as a driver carries them exactly.
    """

    def __init__(self, dialect: Dialect, names: Sequence[str], columns: Sequence[UserColumn]):
        for column in columns:
            kind = type(column.type).__name__
            if isinstance(column.type, _REFUSED) or kind in _REFUSED_BY_NAME:
                raise ConfigError(
                    f"group_by can't use {column.name!r}, which is {kind}; "
                    "it takes integers, text, UUIDs, enums and booleans"
                )
        self._dialect, self.names, self.columns = dialect, names, columns
        self.id, self.values = self.id_of(names), self.values_of(names)

    def id_of(self, names: Sequence[str]) -> str:
        return self._dialect.group_id(names, self.columns) if names else "''"

    def values_of(self, names: Sequence[str]) -> list[str]:
        return [self._dialect.sortable(*pair) for pair in zip(names, self.columns, strict=True)]

    def pin(self, values: Values) -> Pin:
        pairs = list(enumerate(zip(self.names, values, strict=False)))
        tests = [
            f"{name} IS NULL" if v is None else f"{name} = :group_{n}" for n, (name, v) in pairs
        ]
        return Pin(
            " AND ".join(tests) or "1 = 1",
            tuple((f"group_{n}", value) for n, (_, value) in pairs),
            tuple(name for _, (name, value) in pairs if value is None),
        )
