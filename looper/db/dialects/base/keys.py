"""Sets of keys, in SQL and as parameters."""

import abc
from collections.abc import Collection, Sequence
from operator import itemgetter

from sqlalchemy import Dialect

from looper.db.types import DriverRow, Key, Params, UserColumn


class Keys(abc.ABC):
    """The keys of one table. A set of any size is bound to a fixed number of parameters.

    Attributes:
        names: What the ledger calls the key's columns.
    """

    def __init__(self, columns: Sequence[UserColumn], driver: Dialect, name: str = "keys") -> None:
        self.columns, self.driver, self.name = columns, driver, name
        self.names = [f"key_{n}" for n in range(1, len(columns) + 1)]
        self.composite = len(columns) > 1

    @abc.abstractmethod
    def among(self, columns: Sequence[str]) -> str:
        """A condition that `columns`, typed like the key's, are in the set that `bind` gives."""

    @abc.abstractmethod
    def bind(self, keys: Collection[Key]) -> Params:
        """The parameters for `among`."""

    def bind_one(self, key: Key) -> Params:
        """One parameter for each column, by the ledger's name for it."""
        return dict(zip(self.names, key if self.composite else (key,), strict=True))

    def select(self, columns: Sequence[str]) -> str:
        """The start of a select list that gives the key as it is stored."""
        return ", ".join(
            f"{each} AS {name}" for each, name in zip(columns, self.names, strict=True)
        )

    def fold(self, rows: Sequence[DriverRow]) -> Sequence[DriverRow]:
        """Rows that begin with the key's columns, with those made into one value."""
        if not self.composite:
            return rows
        width = len(self.names)
        return [(row[:width], *row[width:]) for row in rows]

    def read(self, rows: Sequence[DriverRow]) -> list[Key]:
        """The keys that rows begin with."""
        return list(map(itemgetter(0), self.fold(rows)))
