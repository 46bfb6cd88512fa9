"""On MariaDB and MySQL, a statement locks whatever it reads, so each must go by an index."""

import functools
from collections.abc import Collection, Sequence

from looper.db.dialects.base.keys import Keys
from looper.db.dialects.base.ops import NEW_ENTRY, Candidate, LedgerOps, Page, Scan, Terms, Wait
from looper.db.errors import Outdated
from looper.db.transaction import Transaction, cursor_of, driver_of
from looper.db.types import Key, Params

_COPIED_BYTES = 2000  # a copy may never be used
CONVERTED = "looper_converted"  # in a column's `info`: its character set is not the connection's


class MySQLKeys(Keys):
    def among(self, columns: Sequence[str]) -> str:
        if not self._converted:
            return f"({', '.join(columns)}) IN :{self.name}"
        # MariaDB converts no text in a list of tuples. The lists of parts keep the index in use.
        parts = [f"{column} IN :{self.name}_{n}" for n, column in enumerate(columns)]
        exact = [
            f"CAST(CAST({column} AS CHAR) AS BINARY)" if key.info.get(CONVERTED) else column
            for column, key in zip(columns, self.columns, strict=True)
        ]
        return f"({' AND '.join(parts)} AND ({', '.join(exact)}) IN :{self.name})"

    def bind(self, keys: Collection[Key]) -> Params:
        nothing = (None,) * len(self.columns) if self.composite else None
        listed = tuple(keys) or (nothing,)  # both drivers write a tuple as (a, b, ...)
        if not self._converted:
            return {self.name: listed}
        parts = zip(*listed, strict=True)
        return {self.name: listed} | {f"{self.name}_{n}": part for n, part in enumerate(parts)}

    @functools.cached_property
    def _converted(self) -> bool:
        return self.composite and any(key.info.get(CONVERTED) for key in self.columns)


class MySQLOps(LedgerOps):
    # On MariaDB 11.8, an update that scans the ledger waits for others' entries.
    entry_by_key = "FORCE INDEX (PRIMARY)"
    insert_new = "INSERT IGNORE {}"

    def __init__(self, terms: Terms) -> None:
        self.by_key = f"FORCE INDEX ({terms.key_index or 'PRIMARY'})"
        super().__init__(terms)

    def pending_ranges(self) -> Sequence[str]:
        # With an OR between them, all of the rows would be sorted.
        return self.terms.pending if self.terms.index_hint else super().pending_ranges()

    def scan_query(self, scan: Scan, *extra: str) -> str:
        hint = self.terms.index_hint
        if scan.sorts or not hint:
            return super().scan_query(scan, *extra)
        parts = [self.range_query(scan, pending, hint, extra) for pending in self.pending_ranges()]
        if len(parts) == 1:
            return parts[0]
        order = ", ".join(["looper_at", *self.keys.names])
        return f"({') UNION ALL ('.join(parts)}) ORDER BY {order} LIMIT :limit"

    def nth(self, scan: Scan, value: str, direction: str, n: str, offset: str) -> str:
        terms = self.terms
        queries = [
            f"(SELECT {value} AS v FROM {terms.table} {terms.index_hint} WHERE {pending} "
            f"AND {scan.condition} ORDER BY {scan.order} LIMIT"
            for pending in self.pending_ranges()
        ]
        if len(queries) == 1:
            return f"{queries[0]} 1 OFFSET {offset})"
        union = " UNION ALL ".join(f"{query} {n})" for query in queries)
        return f"(SELECT v FROM ({union}) found ORDER BY v {direction} LIMIT 1 OFFSET {offset})"

    def delete_rows(self, rows: str | None = None) -> str:
        # Only the form for several tables takes an index's name.
        table = self.terms.table
        return f"DELETE {table} FROM {table} {self.by_key} WHERE {rows or self.among}"

    def read_ahead(self, tx: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        """Copy the small rows, each with a fingerprint, to save each claim a statement."""
        small = [each.key for each in candidates if each.size <= _COPIED_BYTES]
        if not (small and self.terms.value_columns):
            return candidates
        values = ", ".join([self._fingerprint(), *self.terms.value_columns])
        query = f"SELECT {self.select_keys}, {values} FROM {self.rows_by_key}"
        rows = self.keys.fold(tx.rows(query, self.keys.bind(small)))
        copies = {key: tuple(copy) for key, *copy in rows}
        return [each._replace(copy=copies.get(each.key)) for each in candidates]

    def claim_candidates(
        self, tx: Transaction, candidates: Sequence[Candidate], params: Params
    ) -> Page:
        if len(candidates) != 1 or (copy := candidates[0].copy) is None:
            return super().claim_candidates(tx, candidates, params)
        (candidate,), (fingerprint, *values) = candidates, copy
        params = params | {"unreadable": 0, "fingerprint": fingerprint}
        unedited = f"{self._fingerprint()} = :fingerprint"
        won = self.insert_entries(tx, [candidate.key], params, only=unedited)
        return Page([candidate.key], candidates, candidate.size, won, [tuple(values)])

    def _fingerprint(self) -> str:
        checksums = [f"coalesce(crc32({column}), -1)" for column in self.terms.value_columns]
        return f"concat_ws(',', {', '.join(checksums)})"

    def insert_entries(
        self, tx: Transaction, keys: Collection[Key], params: Params, only: str = "1 = 1"
    ) -> int:
        won = super().insert_entries(tx, keys, params, only)
        if won and _may_have_warned(tx):
            # IGNORE also clips a key that has outgrown the ledger's column.
            query = (
                f"SELECT count(*) FROM {self.terms.ledger} "
                f"WHERE {self.among_entries} AND token = :token"
            )
            if tx.scalar(query, params | self.keys.bind(keys)) < won:
                raise Outdated("a key does not fit in the ledger")
        return won

    def settle_unchanged(self, tx: Transaction, keys: Collection[Key], params: Params) -> bool:
        terms, params = self.terms, params | self.keys.bind(keys)
        delete = f"{self._delete_query()} AND {terms.held} AND {terms.unchanged}"
        if terms.set_mark is None or terms.clears_time:
            # The mark leaves nothing to compare the entry with, so it comes last.
            return (
                len(self.lock(tx, keys)) == len(keys)
                and tx.count(delete, params) == len(keys)
                and tx.count(self.mark_query(), params) == len(keys)
            )
        if not self._mark_without_waiting(tx, keys, params):
            return False
        if len(keys) == 1:
            # One key is never scanned for, and the join would take longer to plan than to run.
            delete = (
                f"DELETE FROM {terms.ledger} WHERE {self.among_entries} AND {terms.held} "
                "AND (seen, substring_index(substring_index(digest, ',', 2), ',', -1)) "
                f"= (SELECT {terms.seen}, {terms.stamp} FROM {self.rows_by_key})"
            )
        return tx.count(delete, params) == len(keys)

    def _mark_without_waiting(self, tx: Transaction, keys: Collection[Key], params: Params) -> bool:
        terms = self.terms
        named = {f"looper_key_{n}": column for n, column in enumerate(terms.key_columns)}
        columns = ", ".join(f"{column} AS {name}" for name, column in named.items())
        same = " AND ".join(f"{column} = _locked.{name}" for name, column in named.items())
        # The LIMIT keeps the subquery from being merged into the update, which can't skip locks.
        locked = f"SELECT {columns} FROM {self.rows_by_key} LIMIT :count {self.lock_rows}"
        mark = (
            f"UPDATE ({locked}) _locked STRAIGHT_JOIN {terms.table} {self.by_key} ON {same} "
            f"SET {terms.set_mark} WHERE {terms.markable}"
        )
        return tx.count(mark, params | {"count": len(keys)}) == len(keys)

    def delete_entries(self, tx: Transaction, keys: Collection[Key]) -> None:
        tx.count(self._delete_query(), self.keys.bind(keys))

    def _delete_query(self) -> str:
        # By itself, a small ledger is scanned despite FORCE INDEX, and others' entries deadlock.
        terms = self.terms
        return (
            f"DELETE _entry FROM {terms.table} {self.by_key} STRAIGHT_JOIN {terms.ledger} _entry "
            f"{self.entry_by_key} ON {terms.same} WHERE {self.among}"
        )

    def put_back(self, tx: Transaction, waits: Sequence[Wait]) -> None:
        # An upsert, which the drivers send as one statement if every value is a parameter.
        unused = {"seen": 0, "digest": "", "replaced": 0, "token": None, "holder": None}
        names = [*self.keys.names, *NEW_ENTRY.split(", "), "error"]
        changes = [f"{n} = VALUES({n})" for n in ("held_until", "attempts", "deaths", "flagged")]
        tx.for_each(
            f"INSERT INTO {self.terms.ledger} ({', '.join(names)}) "
            f"VALUES ({', '.join(f':{name}' for name in names)}) ON DUPLICATE KEY UPDATE "
            f"token = NULL, {', '.join(changes)}, error = coalesce(VALUES(error), error)",
            [
                unused | wait._asdict() | self.keys.bind_one(wait.key) | {"held_until": wait.until}
                for wait in waits
            ],
        )


class MariaDBOps(MySQLOps):
    def _mark_without_waiting(self, tx: Transaction, keys: Collection[Key], params: Params) -> bool:
        # Not for the whole session: with no wait, SKIP LOCKED fails on a locked row.
        mark = f"SET STATEMENT innodb_lock_wait_timeout = 0 FOR {self.mark_query()}"
        return tx.count(mark, params) == len(keys)


def _may_have_warned(tx: Transaction) -> bool:
    # The statement went through another cursor, or the driver keeps the count to itself.
    if tx.listened_to or tx.connection.dialect.is_async:
        return True
    if tx.connection.dialect.driver == "pymysql":
        return bool(cursor_of(tx.connection).warning_count)
    return bool(driver_of(tx.connection).warning_count())
