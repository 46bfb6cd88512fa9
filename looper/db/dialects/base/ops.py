"""The steps of the ledger's protocol that a database may do faster, or must do otherwise.

In the SQL, `_entry` is the ledger. Locks are always taken on the row first, and its entry second.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from looper.db.dialects.base.keys import Keys
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Key, Params, UserColumn, Value

# A row of more bytes than this is claimed by itself, and loaded only after the claim's commit.
OVERSIZE = 4_000_000
NEW_ENTRY = "seen, digest, replaced, token, holder, held_until, attempts, flagged, deaths"


class Oversize(Exception):
    """The next row is so large that loading it might kill the process."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The pieces of SQL from which one table's statements are built."""

    table: str
    alias: str  # its name without its schema, with which each column's SQL begins
    columns: Mapping[str, UserColumn]  # by that SQL
    ledger: str
    keys: Keys
    key_columns: Sequence[str]  # the table's
    value_columns: Sequence[str]  # those that a claim may read along with its rows, or none
    index_hint: str  # as the catalog gave it
    key_index: str | None  # the one on the key, unless that is the primary key
    has_rowid: bool  # as the catalog gave it
    clock: str
    # Of a row:
    pending: Sequence[str]  # it is pending if any of these holds
    wanted: str  # it is pending, and matches `where`
    markable: str  # it is pending, or in the application's own running state
    due: str  # NULL if its time can't be read
    due_if_found: str  # the same, for a row that a scan has found
    position: str
    size: str
    seen: str
    seen_is_position: bool  # but for NULL, which is -1
    stamp: str  # the second part of the digest
    digest: str
    layout: int
    flow_values: Mapping[str, str]  # further columns of its entry, and their values
    set_mark: str | None  # the assignments that mark it, or None if it is deleted
    clears_time: bool  # they empty its `scheduled_at`
    # Of a row and its entry:
    same: str  # they belong together
    unchanged: str  # the row is certainly the one that was claimed
    held: str  # the entry has one of `:tokens`


@dataclass(frozen=True)
class Scan:
    """A search for free rows among the pending ones. It takes `:limit`."""

    condition: str
    order: str
    sorts: bool = False  # no index has that order
    nulls: Sequence[str] = ()  # the index's terms ahead of `order`, where every row has NULL


class Candidate(NamedTuple):
    key: Key
    position: Value
    size: int
    copy: DriverRow | None = None  # as `read_ahead` made it


class Room(NamedTuple):
    rows: int
    bytes: float


@dataclass(frozen=True)
class Page:
    """The candidates that one step of a claim tried.

    Attributes:
        keys: Their keys, in order.
        tail: The last two of them.
        size: Their bytes.
        won: How many got a new entry.
        rows: Their `value_columns`, if all were won and those were read along with them.
        trimmed: More were found, for which there was no room.
    """

    keys: list[Key]
    tail: Sequence[Candidate]
    size: int
    won: int
    rows: Sequence[DriverRow] | None = None
    trimmed: bool = False


class Wait(NamedTuple):
    """What an entry says once its holder has let go of it."""

    key: Key
    until: float
    attempts: int
    deaths: int
    flagged: int
    error: str | None  # packed; None keeps the last one


def fitting(candidates: Sequence[Candidate], room: Room) -> Sequence[Candidate]:
    """The first candidates, as far as there is room. The last may overfill it."""
    left = room.bytes
    for count, candidate in enumerate(candidates):
        if candidate.size > OVERSIZE and not count:
            raise Oversize
        if candidate.size > OVERSIZE or left <= 0 or count == room.rows:
            return candidates[:count]
        left -= candidate.size
    return candidates


class LedgerOps:
    """The portable way to do each step, on one table."""

    lock_rows = "FOR UPDATE SKIP LOCKED"
    by_key = ""  # follows the table's name, to have it searched by its key
    entry_by_key = ""  # the same for the ledger
    insert_new = "INSERT {} ON CONFLICT DO NOTHING"
    lookahead_pays = True  # a claim of one row is quicker if its candidate is known already
    settles_one_at_once = False  # for one row, `settle_unchanged` leaves nothing to roll back

    def __init__(self, terms: Terms) -> None:
        self.terms, self.keys = terms, terms.keys
        self.among = self.keys.among(terms.key_columns)
        self.among_entries = self.keys.among(self.keys.names)
        self.rows_by_key = f"{terms.table} {self.by_key} WHERE {self.among}"
        self.select_keys = self.keys.select(terms.key_columns)

    def sparing_memory(self, tx: Transaction) -> contextlib.AbstractContextManager[None]:
        """In the block, a statement fails sooner than read an oversize value in this process."""
        return contextlib.nullcontext()

    def find(self, tx: Transaction, scan: Scan, params: Params) -> list[Candidate]:
        """The next free rows. Nothing is locked."""
        return [Candidate(*row) for row in self.keys.fold(tx.rows(self.scan_query(scan), params))]

    def read_ahead(self, tx: Transaction, candidates: list[Candidate]) -> list[Candidate]:
        """Prepare candidates that are likely to be claimed one at a time."""
        return candidates

    def claim_page(self, tx: Transaction, scan: Scan, params: Params, room: Room) -> Page:
        """Find the next free rows, and give an entry to each that has none."""
        found = self.keys.fold(tx.rows(self.scan_query(scan), params | {"limit": room.rows}))
        keys, _, sizes = zip(*found, strict=True) if found else ((), (), ())
        if not found or sum(sizes) > min(room.bytes, OVERSIZE):
            return self.claim_fitting(tx, [Candidate(*row) for row in found], params, room)
        won = self.insert_entries(tx, keys, params | {"unreadable": 0})
        return Page(list(keys), [Candidate(*row) for row in found[-2:]], sum(sizes), won)

    def claim_fitting(
        self, tx: Transaction, candidates: Sequence[Candidate], params: Params, room: Room
    ) -> Page:
        page = self.claim_candidates(tx, fitting(candidates, room), params)
        return replace(page, trimmed=len(page.keys) < len(candidates))

    def claim_candidates(
        self, tx: Transaction, candidates: Sequence[Candidate], params: Params
    ) -> Page:
        keys = [candidate.key for candidate in candidates]
        size = sum([candidate.size for candidate in candidates])
        won = self.insert_entries(tx, keys, params | {"unreadable": 0}) if keys else 0
        return Page(keys, candidates[-2:], size, won)

    def insert_entries(
        self, tx: Transaction, keys: Collection[Key], params: Params, only: str = "1 = 1"
    ) -> int:
        """Give an entry to each of these rows that is due, is not locked, and has none."""
        return self.enter(tx, f"{self.rows_by_key} AND {only}", params | self.keys.bind(keys))

    def enter(self, tx: Transaction, rows: str, params: Params) -> int:
        """The same, for the rows that a FROM and its WHERE give."""
        terms = self.terms
        values = self.new_entry(", ".join(terms.key_columns), terms.seen, terms.digest)
        insert = self.insert_new.format(
            f"{values} FROM {rows} AND {terms.wanted} "
            f"AND coalesce({terms.due}, :unreadable = 1) {self.lock_rows}"
        )
        tx.write()
        return tx.count(insert, params)

    def lock(self, tx: Transaction, keys: Collection[Key]) -> list[Key]:
        """Lock those of the rows that no one else has, and return their keys."""
        tx.write()
        query = f"SELECT {self.select_keys} FROM {self.rows_by_key} {self.lock_rows}"
        return self.keys.read(tx.rows(query, self.keys.bind(keys)))

    def mark_query(self, rows: str | None = None) -> str:
        """`rows` is a condition that stands in for `among`, here and in the next two."""
        mark = self.terms.set_mark
        write = self.delete_rows(rows) if mark is None else self.update_rows(mark, rows)
        return f"{write} AND {self.terms.markable}"

    def update_rows(self, assignments: str, rows: str | None = None) -> str:
        table = f"{self.terms.table} {self.by_key}"
        return f"UPDATE {table} SET {assignments} WHERE {rows or self.among}"

    def delete_rows(self, rows: str | None = None) -> str:
        return f"DELETE FROM {self.terms.table} WHERE {rows or self.among}"

    def marked_rows(self, keys: Collection[Key]) -> str:
        """`among`, for the mark of these very keys."""
        return self.among

    def settle_unchanged(self, tx: Transaction, keys: Collection[Key], params: Params) -> bool:
        """Mark rows that are still held and unchanged. If any is not, the caller rolls back."""
        terms, params = self.terms, params | self.keys.bind(keys)
        unchanged = f"(SELECT {terms.unchanged} FROM {terms.ledger} _entry WHERE {terms.same})"
        delete = f"DELETE FROM {terms.ledger} WHERE {self.among_entries} AND {terms.held}"
        mark = f"{self.mark_query(self.marked_rows(keys))} AND {unchanged}"
        tx.write()
        if tx.count(mark, params) < len(keys):
            return False
        return tx.count(delete, params) == len(keys)

    def delete_entries(self, tx: Transaction, keys: Collection[Key]) -> None:
        """Delete the entries of rows that this transaction has locked."""
        delete = f"DELETE FROM {self.terms.ledger} WHERE {self.among_entries}"
        tx.count(delete, self.keys.bind(keys))

    def put_back(self, tx: Transaction, waits: Sequence[Wait]) -> None:
        """Let go of the entries of rows that this transaction has locked."""
        entry = " AND ".join(f"{name} = :{name}" for name in self.keys.names)
        # The token goes, or a late renewal would shorten the wait or un-park the row.
        tx.for_each(
            f"UPDATE {self.terms.ledger} SET token = NULL, held_until = :until, "
            "attempts = :attempts, deaths = :deaths, flagged = :flagged, "
            f"error = coalesce(:error, error) WHERE {entry}",
            [wait._asdict() | self.keys.bind_one(wait.key) for wait in waits],
        )

    def pending_ranges(self) -> Sequence[str]:
        """The pending rows, in parts that the index has in order."""
        return [f"({' OR '.join(self.terms.pending)})"]

    def scan_query(self, scan: Scan, *extra: str) -> str:
        """A query that gives each candidate's key, position and size, and then `extra`."""
        return self.range_query(scan, " OR ".join(self.terms.pending), "", extra)

    def range_query(self, scan: Scan, pending: str, hint: str, extra: Sequence[str]) -> str:
        terms = self.terms
        values = [f"{terms.position} AS looper_at", f"{terms.size} AS looper_size", *extra]
        return (
            f"SELECT {self.select_keys}, {', '.join(values)} FROM {terms.table} {hint} "
            f"WHERE ({pending}) AND {scan.condition} ORDER BY {self.order_by(scan)} LIMIT :limit"
        )

    def nth(self, scan: Scan, value: str, direction: str, n: str, offset: str) -> str:
        """A subquery for the nth pending row's `value`, which orders them. `offset` is n - 1."""
        return (
            f"(SELECT {value} FROM {self.terms.table} WHERE ({' OR '.join(self.terms.pending)}) "
            f"AND {scan.condition} ORDER BY {self.order_by(scan)} LIMIT 1 OFFSET {offset})"
        )

    def order_by(self, scan: Scan) -> str:
        return scan.order

    def new_entry(self, keys: str, seen: str, digest: str, group: str | None = None) -> str:
        """The middle of an insert of new entries, up to its FROM."""
        terms = self.terms
        names = [*self.keys.names, *terms.flow_values, NEW_ENTRY]
        flow = {**terms.flow_values, "group_id": group} if group else terms.flow_values
        values = [keys, *flow.values(), seen, digest, str(terms.layout)]
        return (
            f"INTO {terms.ledger} ({', '.join(names)}) SELECT {', '.join(values)}, "
            f":token, :holder, {terms.clock} + :expiry, 1, 0, 0"
        )
