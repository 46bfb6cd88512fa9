"""On SQLite, whoever has the write lock has every row."""

import contextlib
import functools
import re
import sqlite3
from collections.abc import Collection, Iterator, Sequence

from looper.db.dialects.base.flow import FlowOps
from looper.db.dialects.base.ops import OVERSIZE, Candidate, LedgerOps, Page, Room, Scan
from looper.db.dialects.sqlite.buffers import make_room
from looper.db.dialects.sqlite.drivers import in_transaction, with_sqlite3
from looper.db.dialects.sqlite.keys import are_plain, encode
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Key, Params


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

    def claim_page(self, tx: Transaction, scan: Scan, params: Params, room: Room) -> Page:
        """The rows are found again by their rowids, which spares each two searches of an index."""
        if not self._goes_by_rowid:
            return super().claim_page(tx, scan, params, room)
        found = tx.rows(self.scan_query(scan, "_rowid_"), params | {"limit": room.rows})
        keys, _, sizes, rowids = zip(*found, strict=True) if found else ((), (), (), ())
        if not (keys and are_plain(keys)) or sum(sizes) > min(room.bytes, OVERSIZE):
            return self.claim_fitting(tx, [Candidate(*row[:-1]) for row in found], params, room)
        params = params | {"rowids": encode(dict(zip(keys, rowids, strict=True))), "unreadable": 0}
        make_room(tx.connection, len(keys))
        won = self.enter(tx, self._rows_by_rowid, params)
        tail = [Candidate(*row[:-1]) for row in found[-2:]]
        rows = self._values(tx, params) if won == len(keys) and self.terms.value_columns else None
        return Page(list(keys), tail, sum(sizes), won, rows)

    @functools.cached_property
    def _goes_by_rowid(self) -> bool:
        # In a join, the application's own condition could not name it without its table.
        named = re.search(r"\b(_?rowid_?|oid)\b", self.terms.wanted, re.I)
        return self.terms.has_rowid and not (self.keys.composite or named)

    @functools.cached_property
    def _rows_by_rowid(self) -> str:
        terms = self.terms
        listed = "SELECT rowid AS looper_n, key AS looper_key, value AS looper_rowid"
        return (
            f"({listed} FROM json_each(:rowids)) CROSS JOIN {terms.table} "
            f"WHERE {terms.alias}._rowid_ = looper_rowid "
            # The scan had no lock, so a rowid may have gone to another row since.
            f"AND CAST({terms.key_columns[0]} AS TEXT) = looper_key"
        )

    def _values(self, tx: Transaction, params: Params) -> Sequence[DriverRow] | None:
        values = ", ".join(self.terms.value_columns)
        try:
            return tx.rows(f"SELECT {values} FROM {self._rows_by_rowid} ORDER BY looper_n", params)
        except Exception:
            if not in_transaction(tx.connection):  # the error has undone the claim
                raise
            return None  # the load will find the row that is at fault

    def insert_entries(
        self, tx: Transaction, keys: Collection[Key], params: Params, only: str = "1 = 1"
    ) -> int:
        make_room(tx.connection, len(keys))
        return super().insert_entries(tx, keys, params, only)

    def marked_rows(self, keys: Collection[Key]) -> str:
        # A statement that calls a function first copies each page that it changes, and the rows
        # may be on a page each. Only other keys need one, to be read from JSON.
        if are_plain(keys):
            return f"{self.terms.key_columns[0]} IN (SELECT +value FROM json_each(:keys))"
        return self.among


class SQLiteFlowOps(FlowOps):
    branch = "SELECT * FROM ({})"

    def lock_gates(self, tx: Transaction, query: str, params: Params) -> int:
        tx.write()
        return len(tx.rows(query, params))
