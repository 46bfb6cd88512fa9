"""The columns of `order_by`, in SQL. Each is a *rank*, and each of its values a *level*."""

from collections.abc import Callable, Sequence
from datetime import UTC

from sqlalchemy import ARRAY, JSON, Date, DateTime, LargeBinary

from looper.db.dialects.base.dialect import Dialect
from looper.db.types import UserColumn
from looper.errors import ConfigError

_UNORDERED = ("NullType", "BIT", "SET", "MONEY")


class Rank:
    """NULL is its last level, in either direction.

    Attributes:
        level: SQL for a value that sorts as the column does, and that a driver carries exactly.
    """

    def __init__(self, dialect: Dialect, sql: str, column: UserColumn, descending: bool) -> None:
        kind = type(column.type).__name__
        if isinstance(column.type, JSON | ARRAY | LargeBinary) or kind in _UNORDERED:
            raise ConfigError(
                f"order_by can't use {column.name!r}, which is {kind}; "
                "it takes numbers, times, text, enums and booleans"
            )
        self.sql, self.column, self.descending = sql, column, descending
        is_time = isinstance(column.type, Date | DateTime)
        self._times = dialect.time_column(sql, column, UTC) if is_time else None
        self.level = self._times.position if self._times else dialect.sortable(sql, column)

    def compared(self, operator: str, level: str) -> str:
        """SQL that compares the column with a level. `>` means later in the order."""
        if self.descending:
            operator = operator.translate(str.maketrans("<>", "><"))
        return f"{self.sql} {operator} {self._times.stored(level) if self._times else level}"

    def direction(self, *, backwards: bool = False) -> str:
        return "DESC" if self.descending != backwards else "ASC"


def order_terms(ranks: Sequence[Rank], of_row: Callable[[str], str] = str) -> list[str]:
    """The terms of an ORDER BY. `of_row` makes a subquery of each, where that is needed."""
    terms = []
    for rank in ranks:
        level = of_row(rank.level)
        if rank.column.nullable:
            terms.append(f"CASE WHEN {level} IS NULL THEN 1 ELSE 0 END")
        terms.append(f"{level} {rank.direction()}")
    return terms
