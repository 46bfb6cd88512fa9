"""On SQLite a set is a JSON array, and whoever has the write lock has every row."""

import contextlib
import json
import sqlite3
from collections.abc import Collection, Iterator, Sequence

from looper.db.dialects.base.flow import FlowOps
from looper.db.dialects.base.keys import Keys
from looper.db.dialects.base.ops import OVERSIZE, LedgerOps
from looper.db.dialects.sqlite.buffers import make_room
from looper.db.dialects.sqlite.drivers import with_sqlite3
from looper.db.transaction import Transaction
from looper.db.types import Key, Params


class SQLiteKeys(Keys):
    def among(self, columns: Sequence[str]) -> str:
        return f"({', '.join(columns)}) IN ({self._listed()})"

    def rows_of(self, table: str, columns: Sequence[str]) -> str:
        # IN would first build an index of the keys. CROSS JOIN has them looked up one by one.
        pairs = (f"{column} = looper_key_{n}" for n, column in enumerate(columns))
        return f"({self._listed()}) CROSS JOIN {table} WHERE {' AND '.join(pairs)}"

    def _listed(self) -> str:
        paths = [f"$[{n}]" for n in range(len(self.columns))] if self.composite else ["$"]
        values = (f"{_from_json(path)} AS looper_key_{n}" for n, path in enumerate(paths))
        return f"SELECT {', '.join(values)} FROM json_each(:{self.name})"

    def bind(self, keys: Collection[Key]) -> Params:
        return {self.name: _encode(list(dict.fromkeys(keys)))}

    def select(self, columns: Sequence[str]) -> str:
        # An expression has no declared type for `detect_types` to go by.
        return super().select([f"+{column}" for column in columns])


class SQLiteOps(LedgerOps):
    lock_rows = ""
    insert_new = "INSERT OR IGNORE {}"

    @contextlib.contextmanager
    def sparing_memory(self, tx: Transaction) -> Iterator[None]:
        # Even to measure a text, SQLite reads all of it.
        def limit_length(most: int) -> int:
            category = sqlite3.SQLITE_LIMIT_LENGTH
            return with_sqlite3(tx.connection, lambda driver: driver.setlimit(category, most))

        before = limit_length(OVERSIZE)
        try:
            yield
        finally:
            limit_length(before)

    def insert_entries(
        self, tx: Transaction, keys: Collection[Key], params: Params, only: str = "1 = 1"
    ) -> int:
        make_room(tx.connection, len(keys))
        return super().insert_entries(tx, keys, params, only)

    def marked_rows(self, keys: Collection[Key]) -> str:
        # A statement that calls a function first copies each page that it changes, and the rows
        # may be on a page each. Only other keys than these need one to be read from JSON.
        if {int, str}.issuperset(map(type, keys)):
            return f"{self.terms.key_columns[0]} IN (SELECT +value FROM json_each(:keys))"
        return self.among


class SQLiteFlowOps(FlowOps):
    branch = "SELECT * FROM ({})"

    def lock_gates(self, tx: Transaction, query: str, params: Params) -> int:
        tx.write()
        return len(tx.rows(query, params))


def _to_json(value: object) -> object:
    # JSON has no bytes, and any column may hold them, whatever its declared type.
    return {"hex": value.hex()} if isinstance(value, bytes | memoryview) else str(value)


_encode = json.JSONEncoder(default=_to_json, ensure_ascii=False, check_circular=False).encode


def _from_json(path: str) -> str:
    kind, value = "type", "value"
    if path != "$":
        kind, value = f"json_type(value, '{path}')", f"json_extract(value, '{path}')"
    blob = f"looper_unhex(json_extract(value, '{path}.hex'))"
    return f"CASE {kind} WHEN 'object' THEN {blob} ELSE {value} END"
