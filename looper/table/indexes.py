"""What a table's indexes are good for, and the one that it should have."""

import functools
import re
from typing import NamedTuple

from looper.db.transaction import unescape
from looper.table.marks import Mark
from looper.table.reflect import ReflectedTable


class _Index(NamedTuple):
    columns: list[str]
    condition: str = ""


class Indexes:
    """With `by_time`, it is about the index that has the rows of all groups in one order."""

    def __init__(self, table: ReflectedTable, mark: Mark, *, by_time: bool = False) -> None:
        self._table, self._mark = table, mark
        leading = [*table.grouping.columns, *(rank.column for rank in table.ranks)]
        self._leading = [] if by_time else leading
        self._all = [_Index([column.name for column in table.real.primary_key])]
        self._all += [_Index(columns) for columns in table.unique.values()]
        for index in table.real.indexes:
            where = [str(v) for name, v in index.kwargs.items() if name.endswith("_where")]
            self._all.append(_Index([column.name for column in index.columns], " ".join(where)))
        first = table.key_columns[0] if table.scheduled is None else table.scheduled
        order = list(dict.fromkeys(column.name for column in (*self._leading, first)))
        if len(table.key_columns) == 1 and (key := table.key_columns[0].name) in order:
            del order[order.index(key) + 1 :]  # no two rows tie on it
        self._order = order

    @functools.cached_property
    def ordered(self) -> bool:
        """Whether some index has the rows in order, if only along with the delivered ones."""
        return any(self._start(index) is not None for index in self._all)

    @functools.cached_property
    def sufficient(self) -> bool:
        """Whether some index finds pending rows in order, without reading delivered ones."""
        return any(map(self._serves, self._all))

    @functools.cached_property
    def needs_where(self) -> bool:
        """Whether each index that serves also goes by some other column, as `where` may."""
        names = {column.name for column in self._table.real.c}
        others = names - {self._table.mark_name, *self._order}
        return all(
            others.intersection(index.columns[: self._start(index)])
            or others.intersection(re.findall(r"\w+", index.condition))
            for index in filter(self._serves, self._all)
        )

    def _start(self, index: _Index) -> int | None:
        """Where among its columns the order begins."""
        size = len(self._order)
        places = range(len(index.columns))
        return next((n for n in places if index.columns[n : n + size] == self._order), None)

    def _serves(self, index: _Index) -> bool:
        table, start = self._table, self._start(index)
        if table.delivered is None or table.delivered is table.scheduled:
            return start == 0 or (start is not None and table.spec.where is not None)
        mark = table.delivered.name
        if start is not None and re.search(rf"\b{re.escape(mark)}\b", index.condition):
            return True
        # Where there are partial indexes, it takes one to have several values' rows in one order.
        if table.dialect.catalog.partial_indexes and len(self._mark.pending_tests) > 1:
            return False
        if table.scheduled is None and not self._leading:
            return mark in index.columns
        return start is not None and mark in index.columns[:start]

    def ddl(self, name: str) -> str:
        """The index that lets a claim find due rows in order."""
        table, catalog, mark = self._table, self._table.dialect.catalog, self._mark
        leading = table.delivered is not table.scheduled and not catalog.partial_indexes
        columns = [table.delivered] if leading else []
        columns += [*self._leading, table.scheduled, *table.key_columns]
        descending = {r.column.name for r in table.ranks if r.descending and self._leading}
        terms = [
            catalog.index_term(column) + (" DESC" if column.name in descending else "")
            for column in dict.fromkeys(columns)
            if column is not None
        ]
        ddl = catalog.due_index(table.facts.schema, table.label, name, terms)
        if not (catalog.partial_indexes and mark.pending_tests):
            return ddl
        return f"{ddl} WHERE {unescape(mark.any_of(mark.pending_tests, mark.name))[1:-1]}"
