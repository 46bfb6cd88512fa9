"""On PostgreSQL a set is an array, and one statement finds, locks, claims and reads a page."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from uuid import UUID

from sqlalchemy import Integer, Uuid

from looper.db.dialects.base.keys import Keys
from looper.db.dialects.base.ops import (
    NEW_ENTRY,
    OVERSIZE,
    Candidate,
    LedgerOps,
    Page,
    Room,
    Scan,
    Wait,
)
from looper.db.transaction import Transaction, escape
from looper.db.types import DriverRow, Key, Params, UserColumn, Value

# In a result of the fused claim, after the key has been folded:
_KEY, _SIZE, _WON = itemgetter(0), itemgetter(2), itemgetter(3)
_CANDIDATE = itemgetter(slice(3))
_FIRST_VALUE = 4
_STORED_STAMP = "split_part(digest, ',', 2)"
_LONG, _MOST_GAPS = 100, 32  # each row of a range is compared with each gap


class PostgreSQLKeys(Keys):
    def among(self, columns: Sequence[str]) -> str:
        if self.composite:
            return f"({', '.join(columns)}) IN (SELECT * FROM unnest({self.arrays()}))"
        return f"{columns[0]} = ANY({self.arrays()})"

    def arrays(self) -> str:
        return ", ".join(
            f"CAST(:{self.name}_{n} AS {escape(self._type_name(column))}[])"
            for n, column in enumerate(self.columns)
        )

    def _type_name(self, column: UserColumn) -> str:
        name = column.type.compile(self.driver).partition(" COLLATE ")[0]
        # A cast to a length would cut a longer key short, in silence.
        name = re.sub(r"^VARCHAR\(\d+\)$", "VARCHAR", name)
        return re.sub(r"^CHAR(\(\d+\))?$", "bpchar", name)

    def bind(self, keys: Collection[Key]) -> Params:
        if not self.composite:
            return {f"{self.name}_0": self._array(list(keys), self.columns[0])}
        return {
            f"{self.name}_{n}": self._array([key[n] for key in keys], column)
            for n, column in enumerate(self.columns)
        }

    def as_range(self, keys: Collection[Key]) -> Params | None:
        """The parameters for `_in_range`, if the keys are nearly consecutive integers."""
        if self.composite or not isinstance(self.columns[0].type, Integer) or len(keys) < _LONG:
            return None
        span = range(min(keys), max(keys) + 1)
        missing = span.stop - span.start - len(keys)
        if missing > _MOST_GAPS:
            return None
        gaps = [key for key in span if key not in keys] if missing else []
        return {"first": span[0], "last": span[-1], "gaps": self._array(gaps, self.columns[0])}

    def _array(self, values: list[Value], column: UserColumn) -> str | list[Value]:
        """psycopg takes several times as long to write out a list of the usual keys."""
        if self.driver.driver == "asyncpg":
            return values
        if isinstance(column.type, Integer):
            return f"{{{str(values)[1:-1]}}}"
        if isinstance(column.type, Uuid) and set(map(type, values)) == {UUID}:
            return f"{{{','.join([value.hex for value in values])}}}"
        return values

    def fold(self, rows: Sequence[DriverRow]) -> Sequence[DriverRow]:
        if self.driver.driver == "psycopg2":  # whose binary values can't be hashed
            width = len(self.names)
            rows = [(*map(_hashable, row[:width]), *row[width:]) for row in rows]
        return super().fold(rows)


class PostgreSQLOps(LedgerOps):
    lock_rows = "FOR NO KEY UPDATE SKIP LOCKED"
    lookahead_pays = False
    settles_one_at_once = True
    keys: PostgreSQLKeys

    def claim_page(self, tx: Transaction, scan: Scan, params: Params, room: Room) -> Page:
        limits = {"limit": room.rows, "bytes": min(room.bytes, 1e18)}
        query = self.fused_claim(functools.partial(self._locking_scan, scan))
        *found, totals = self.keys.fold(tx.rows(query, params | limits))
        if (won := _WON(totals)) is None:
            candidates = [Candidate(*_CANDIDATE(row)) for row in found]
            return self.claim_fitting(tx, candidates, params, room)
        return Page(
            keys=list(map(_KEY, found)),
            tail=[Candidate(*_CANDIDATE(row)) for row in found[-2:]],
            size=_SIZE(totals),
            won=int(won),
            rows=self.values_in(found),
        )

    def _locking_scan(self, scan: Scan, values: list[str]) -> str:
        """A `jsonb` value is slow to turn into text, which its size, digest and copy all need.

        So the scan does that once, and those are worked out from a stand-in for the table's row.
        """
        terms = self.terms
        if not self._as_text:
            return f"{self.scan_query(scan, *values)} {self.lock_rows}"
        wanted = ", ".join([f"{terms.size} AS looper_size", *values])
        scanned, stand_in = [], []
        for n, column in enumerate(each for each in terms.columns if each in wanted):
            value = f"CAST({column} AS text)" if column in self._as_text else column
            scanned.append(f"{value} AS column_{n}")
            stand_in.append(f"column_{n} AS {column.removeprefix(f'{terms.alias}.')}")
        return (
            f"SELECT {', '.join(self.keys.names)}, looper_at, wanted.* "
            f"FROM ({self.scan_query(scan, *scanned)} {self.lock_rows}) scanned, "
            f"LATERAL (SELECT {wanted} FROM (SELECT {', '.join(stand_in)}) {terms.alias}) wanted"
        )

    @functools.cached_property
    def _as_text(self) -> set[str]:
        """The `jsonb` columns that the driver need not see as such."""
        from sqlalchemy.dialects.postgresql import JSONB  # slow to import, for other databases

        binary = {sql for sql, each in self.terms.columns.items() if isinstance(each.type, JSONB)}
        return binary.difference(self.terms.value_columns, self.terms.key_columns)

    @functools.cached_property
    def _sent_columns(self) -> list[str]:
        """The key is not sent again among the values: a UUID takes the driver long to make."""
        columns, keys = self.terms.value_columns, self.terms.key_columns
        sends_all = self.keys.composite or len(columns) == 1
        return [column for column in columns if sends_all or column not in keys]

    @functools.cached_property
    def _values_of(self) -> Callable[[DriverRow], DriverRow]:
        columns, sent = self.terms.value_columns, self._sent_columns
        if len(sent) == len(columns):
            return itemgetter(slice(_FIRST_VALUE, None))
        return itemgetter(*(_FIRST_VALUE + sent.index(c) if c in sent else 0 for c in columns))

    def values_in(self, found: Sequence[DriverRow]) -> list[DriverRow] | None:
        """The `value_columns` of each candidate that a fused claim gave."""
        return list(map(self._values_of, found)) if self.terms.value_columns else None

    def fused_claim(self, search: Callable[[list[str]], str], *, grouped: bool = False) -> str:
        """Gives each candidate with its group and its values, and then a row of totals.

        `search` makes a query that locks the candidates, and selects what it is given too.
        Nothing is claimed if there are too many bytes, or a candidate has no size. If they fit,
        sizes and all but the latest position are left out, as each costs time on both sides.
        """
        terms, keys = self.terms, ", ".join(self.keys.names)
        values = [f"{column} AS value_{n}" for n, column in enumerate(self._sent_columns)]
        entry = [f"{terms.digest} AS digest", f"{terms.due_if_found} AS due"]
        entry += [] if terms.seen_is_position else [f"{terms.seen} AS seen"]
        seen = "coalesce(looper_at, -1)" if terms.seen_is_position else "seen"
        found = search([*entry, *values])
        group = "looper_group" if grouped else None
        fits = "(SELECT fits FROM total)"
        results = [
            f"CASE WHEN NOT {fits} OR looper_at = (SELECT latest FROM total) THEN looper_at END",
            f"CASE WHEN NOT {fits} THEN looper_size END",
            group or "NULL",
            *(f"CASE WHEN {fits} THEN value_{n} END" for n in range(len(values))),
        ]
        totals = [
            *["NULL"] * (len(self.keys.names) + 1),
            "size",
            "CASE WHEN fits THEN (SELECT CAST(count(*) AS text) FROM won) END",
            *["NULL"] * len(values),
        ]
        return (
            f"WITH found AS MATERIALIZED ({found}), "
            "total AS (SELECT max(looper_at) AS latest, CAST(sum(looper_size) AS bigint) AS size, "
            f"sum(looper_size) <= :bytes AND max(looper_size) <= {OVERSIZE} "
            "AND count(looper_size) = count(*) AS fits FROM found), "
            # The scan's subquery read an older snapshot, so only this write can say who won.
            f"won AS (INSERT {self.new_entry(keys, seen, 'digest', group)} "
            f"FROM found WHERE due AND {fits} ON CONFLICT DO NOTHING RETURNING 1) "
            f"SELECT {keys}, {', '.join(results)} FROM found "
            f"UNION ALL SELECT {', '.join(totals)} FROM total"
        )

    def settle_unchanged(self, tx: Transaction, keys: Collection[Key], params: Params) -> bool:
        terms = self.terms
        if len(keys) == 1:
            return tx.count(self._settle_one_query, params | self.keys.bind(keys)) == 1
        if terms.clears_time:  # RETURNING would give the new value
            return super().settle_unchanged(tx, keys, params)
        if bounds := self.keys.as_range(keys):  # one descent of each index, not one for each key
            rows, entries = _in_range(terms.key_columns[0]), _in_range("key_1")
        else:
            rows, entries, bounds = self.among, self.among_entries, self.keys.bind(keys)
        # Rows and entries are compared by a sum of 64-bit hashes, which spares each a look-up.
        query = (
            f"WITH marked AS ({self.mark_query(rows)} "
            f"RETURNING {_hash(terms.seen, terms.stamp)} AS hash), "
            "total AS MATERIALIZED (SELECT count(*), sum(hash) FROM marked), "
            f"deleted AS (DELETE FROM {terms.ledger} WHERE {entries} AND {terms.held} "
            # This also has every row locked before any entry is.
            "AND (SELECT count FROM total) = :count "
            f"RETURNING {_hash('seen', _STORED_STAMP)} AS hash) "
            "SELECT count(*) = :count AND sum(hash) = (SELECT sum FROM total) FROM deleted"
        )
        return bool(tx.scalar(query, params | bounds | {"count": len(keys)}))

    @functools.cached_property
    def _settle_one_query(self) -> str:
        """Lock the row, then its entry, then mark, then delete: each only if the last was done."""
        terms, entry = self.terms, f"FROM {self.terms.ledger} WHERE {self.among_entries}"
        return (
            f"WITH looper_row AS MATERIALIZED (SELECT {_hash(terms.seen, terms.stamp)} AS hash "
            f"FROM {self.rows_by_key} AND {terms.markable} FOR NO KEY UPDATE), "
            f"looper_entry AS MATERIALIZED (SELECT 1 {entry} AND {terms.held} "
            f"AND {_hash('seen', _STORED_STAMP)} = (SELECT hash FROM looper_row) FOR UPDATE), "
            f"looper_marked AS ({self.mark_query()} AND EXISTS (SELECT FROM looper_entry) "
            f"RETURNING 1) DELETE {entry} AND EXISTS (SELECT FROM looper_marked)"
        )

    def order_by(self, scan: Scan) -> str:
        # The planner does not see that a column which IS NULL is the same in every row.
        return ", ".join([*scan.nulls, scan.order])

    def put_back(self, tx: Transaction, waits: Sequence[Wait]) -> None:
        # An upsert, since the planner may answer a join with a scan. Every entry exists.
        keys = ", ".join(self.keys.names)
        # Each list goes as one text, as the drivers take longer over arrays than the server over
        # the whole write. A packed error has no line break.
        listed, *numbers, errors = zip(*waits, strict=True)
        names = Wait._fields[1:]
        texts = ["\n".join(map(str, each)) for each in numbers]
        texts.append("\n".join([error or "" for error in errors]))
        arrays = [f"string_to_array(CAST(:{name} AS text), chr(10), '')" for name in names]
        tx.count(
            f"INSERT INTO {self.terms.ledger} AS _entry ({keys}, {NEW_ENTRY}, error) "
            f"SELECT {keys}, 0, '', 0, NULL, NULL, CAST(until AS float8), CAST(attempts AS int), "
            "CAST(flagged AS int), CAST(deaths AS int), error "
            f"FROM unnest({self.keys.arrays()}, {', '.join(arrays)}) "
            f"AS waits({keys}, {', '.join(names)}) "
            f"ON CONFLICT ({keys}) DO UPDATE SET token = NULL, held_until = excluded.held_until, "
            "attempts = excluded.attempts, deaths = excluded.deaths, flagged = excluded.flagged, "
            "error = coalesce(excluded.error, _entry.error)",
            dict(zip(names, texts, strict=True)) | self.keys.bind(listed),
        )


def _in_range(column: str) -> str:
    return (
        f"{column} BETWEEN CAST(:first AS bigint) AND CAST(:last AS bigint) "
        f"AND {column} <> ALL(CAST(:gaps AS bigint[]))"
    )


def _hash(seen: str, stamp: str) -> str:
    return f"hashfloat8extended(CAST({seen} AS float8), CAST({stamp} AS bigint))"


def _hashable(value: Value) -> Value:
    return bytes(value) if isinstance(value, memoryview) else value
