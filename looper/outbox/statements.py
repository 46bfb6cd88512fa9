"""The SQL that claims, renews and settles, written once for all databases.

Locks are always taken on the row first and on its entry second.
"""

import zlib
from typing import Any

from sqlalchemy import Boolean, Column, Enum, Float, Integer, Numeric, Uuid

from looper.outbox import identity
from looper.outbox.table import Description
from looper.outbox.times import Times, times_for

_FIXED_SIZE = (Integer, Numeric, Float, Boolean, Enum, Uuid, *identity.TIMES)


class Statements:
    """The statements for one table. In them, `_entry` is the ledger."""

    def __init__(self, table: Description, clock: str) -> None:
        self.table, self.clock = table, clock
        self.dialect = dialect = table.dialect
        self.times = None if table.scheduled is None else self._times(table.scheduled)
        self.marks = None if table.done else self._times(table.delivered)
        self.ledger = dialect.quote(table.ledger.schema, table.ledger.name)

        keys = [table.column(key) for key in table.keys]
        self.key_names = [f"key_{n}" for n in range(1, len(keys) + 1)]
        entry_keys = [f"_entry.{name}" for name in self.key_names]
        self.keys, self.entry_keys = ", ".join(keys), ", ".join(entry_keys)
        self._descending = ", ".join(f"{key} DESC" for key in keys)
        self.same = " AND ".join(f"{e} = {k}" for e, k in zip(entry_keys, keys, strict=True))
        self.among = dialect.among(keys, table.keys)
        self.among_entries = dialect.among(self.key_names, table.keys)
        self.one_entry = " AND ".join(f"{name} = :{name}" for name in self.key_names)

        self.pending = table.pending()
        # Hidden from the planner, which would else answer a look-up by key from the due index.
        self.still_pending = f"CASE WHEN {self.pending} THEN 1 ELSE 0 END = 1"
        self.position = self.times.position if self.times else "0"
        self.seen = f"coalesce({self.position}, -1)"
        self.stage = zlib.crc32(table.pending(qualified=False).encode()) % 1000
        self.digest = self._digest()
        self.changed = f"(_entry.seen <> {self.seen} OR _entry.digest <> {self.digest})"
        # NOT EXISTS would be planned as a join, which scans the ledger.
        free = f"_entry.held_until <= {clock} OR (_entry.token IS NULL AND {self.changed})"
        self.free = f"coalesce({self.entry(free)}, 1 = 1)"
        # Whether the time has come, or NULL if it can't be read.
        self.due = (
            f"({self.times.sql} IS NOT NULL AND {self.times.passed})" if self.times else "(1 = 1)"
        )
        # Of the columns that can be large.
        self.sizes = {
            column.name: dialect.size(table.column(column), column)
            for column in table.real.c
            if not isinstance(column.type, _FIXED_SIZE)
            and (getattr(column.type, "length", None) or 1000) >= 1000
        }
        self.size = " + ".join(f"coalesce({size}, 0)" for size in self.sizes.values()) or "0"
        self.version = dialect.version(table.real.schema)

        self._by_key = f"{table.name} {dialect.by_key} WHERE {self.among}"
        self._claims()
        self._settlements()

    def entry(self, value: str) -> str:
        """A value from the row's ledger entry, or NULL if it has none."""
        return f"(SELECT {value} FROM {self.ledger} _entry WHERE {self.same})"

    def _times(self, column: Column[Any]) -> Times:
        return times_for(self.dialect, self.table.column(column), column, self.table.spec.zone)

    def _digest(self) -> str:
        table = self.table
        own = {c.name for c in (*table.keys, table.delivered, table.scheduled) if c is not None}
        others = [column for column in table.real.c if column.name not in own]
        created = identity.creation_time(others)
        values: list[str | None] = [None]
        if created is not None:
            # As text, a time would depend on the connection's zone.
            typed = isinstance(created.type, identity.TIMES[:2])
            values = [self._times(created).position if typed else table.column(created)]
        values += [table.column(column) for column in identity.content(others)]
        # Padded, so that adding a column to the table leaves the digests as they are.
        values += [None] * (1 + identity.CONTENT_COLUMNS - len(values))
        # Workers for two steps of one status column share a ledger; the stage keeps them apart.
        parts = [self.dialect.checksum(value) if value else "0" for value in values]
        return self.dialect.join([str(self.stage), *parts])

    def candidates(self, scan: str, *extra: str) -> str:
        """A query for the next free rows. Each gives its key, position and size, and `extra`."""
        condition, order = self.scans[scan]
        keys = zip(map(self.table.column, self.table.keys), self.key_names, strict=True)
        values = [
            *(f"{key} AS {name}" for key, name in keys),
            f"{self.position} AS looper_at",
            f"{self.size} AS looper_size",
            *extra,
        ]
        parts = [
            f"SELECT {', '.join(values)} FROM {self.table.name} {self.table.by_range} "
            f"WHERE {pending} AND {self.table.where} AND {condition} AND {self.free} "
            f"ORDER BY {order} LIMIT :limit"
            for pending in ([self.pending] if scan == "sorted" else self.table.pending_ranges())
        ]
        if len(parts) == 1:
            return parts[0]
        merged = f"ORDER BY looper_at, {', '.join(self.key_names)} LIMIT :limit"
        return f"({') UNION ALL ('.join(parts)}) {merged}"

    def entering(self, values: str) -> str:
        """The start of an insert of new entries, from a row's key, `seen` and digest."""
        return (
            f"INTO {self.ledger} ({', '.join(self.key_names)}, seen, digest, token, holder, "
            "held_until, attempts, flagged, deaths, replaced) "
            f"SELECT {values}, :token, :holder, {self.clock} + :expiry, 1, 0, 0, 0"
        )

    def insert_where(self, more: str) -> str:
        """Give an entry to each of a set of rows that is due, is not locked, and has none."""
        return self.dialect.insert_new.format(
            f"{self.entering(f'{self.keys}, {self.seen}, {self.digest}')} FROM {self._by_key} "
            f"AND {self.still_pending} AND {self.table.where} "
            f"AND coalesce({self.due}, :unreadable = 1) {more} {self.dialect.lock_rows}"
        )

    def _claims(self) -> None:
        table, times, clock = self.table, self.times, self.clock
        after_key = f"({self.keys}) > ({', '.join(f':{name}' for name in self.key_names)})"
        scans = {"top": ("1 = 1", self.keys), "ties": (after_key, self.keys)}
        last = f"{self.entry('1')} = 1 ORDER BY {self._descending}"
        if times:
            at, order = times.stored(":at"), f"{times.sql}, {self.keys}"
            # A time that can't be read is a candidate too, so that it gets reported.
            due = f"coalesce({self.due}, 1 = 1)"
            reached = (
                f"{times.sql} <= {times.stored(':high')} "
                f"AND CASE WHEN {times.sql} < {times.stored(':low')} THEN 1 = 1 ELSE {due} END"
            )
            scans = {
                "top": (reached, order),
                "ties": (f"{times.sql} = {at} AND {after_key}", self.keys),
                "later": (f"{times.sql} > {at} AND {reached}", order),
                "onward": (
                    f"{times.sql} >= {at} AND ({times.sql} > {at} OR {after_key}) AND {reached}",
                    order,
                ),
                "sorted": (due, f"coalesce({times.seconds}, 0), {self.keys}"),
            }
            last = (
                f"{reached} AND {self.entry('1')} = 1 ORDER BY {times.sql} DESC, {self._descending}"
            )
        self.scans = scans
        self.peek = {name: self.candidates(name) for name in scans}
        self.last_held = (
            f"SELECT {self.keys}, {self.position} FROM {table.name} WHERE {self.pending} "
            f"AND {last} LIMIT 1"
        )

        self.insert = self.insert_where("")
        self.lock = (
            f"SELECT {self.keys}, {self.still_pending} AND {table.where}, {self.due} "
            f"FROM {self._by_key} {self.dialect.lock_rows}"
        )
        self.entries = (
            f"SELECT {self.entry_keys}, _entry.token, _entry.held_until <= {clock}, "
            "_entry.attempts, _entry.flagged, _entry.deaths, _entry.replaced, "
            f"_entry.digest, {self.digest}, "
            f"_entry.seen <> {self.seen}, {table.column(table.keys[0])} IS NOT NULL, "
            f"{self.still_pending}, {self.position} IS NOT NULL AND NOT {self.due} "
            f"FROM {self.ledger} _entry LEFT JOIN {table.name} {self.dialect.by_key} "
            f"ON {self.same} "
            f"WHERE {self.dialect.among([f'_entry.{n}' for n in self.key_names], table.keys)}"
        )

        def update(values: str, condition: str) -> str:
            return f"UPDATE {self.ledger} SET {values} WHERE {self.among_entries} AND {condition}"

        # A renewal takes no row lock, so these two look again at what it may just have changed.
        expired = f"token IS NOT NULL AND held_until <= {clock}"
        self.flag = update(
            f"flagged = 1, held_until = {clock} + :grace", f"flagged = 0 AND {expired}"
        )
        self.evict = update(
            f"token = NULL, flagged = 0, deaths = deaths + 1, held_until = {clock} + :delay, "
            "error = :error",
            f"flagged = 1 AND {expired}",
        )
        self.retake = update(
            f"token = :token, holder = :holder, held_until = {clock} + :expiry, "
            "attempts = attempts + 1",
            f"token IS NULL AND held_until <= {clock}",
        )
        self.lock_entries = (
            f"SELECT {', '.join(self.key_names)} FROM {self.ledger} "
            f"WHERE {self.among_entries} {self.dialect.lock_rows}"
        )
        now = f"FROM {table.name} WHERE {self.among}"
        self.note_edit = (
            f"UPDATE {self.ledger} SET seen = (SELECT {self.seen} {now}), "
            f"digest = (SELECT {self.digest} {now}) WHERE {self.one_entry}"
        )
        self.count_replacement = (
            f"UPDATE {self.ledger} SET replaced = :replaced WHERE {self.one_entry}"
        )
        self.renew = update(f"flagged = 0, held_until = {clock} + :expiry", "token = :token")

    def _settlements(self) -> None:
        table, dialect = self.table, self.dialect
        value = self.marks.mark_sql if self.marks else table.done
        self.mark = (
            f"UPDATE {table.name} {dialect.by_key} "
            f"SET {dialect.quote(table.delivered.name)} = {value} "
            f"WHERE {self.among} AND {self.still_pending}"
        )
        self.forget = f"DELETE FROM {self.ledger} WHERE {self.among_entries}"
        if dialect.by_key:
            # MariaDB scans a small ledger despite FORCE INDEX, and deadlocks on others' entries.
            self.forget = (
                f"DELETE _entry FROM {table.name} {dialect.by_key} "
                f"STRAIGHT_JOIN {self.ledger} _entry {dialect.by_key} "
                f"ON {self.same} WHERE {self.among}"
            )
        # Each pair settles rows that are still held and unchanged, if both match every one.
        if dialect.by_key:
            untouched = f"_entry.token = :token AND NOT {self.changed}"
            self.quick = self.mark, f"{self.forget} AND {untouched}"
            # One key is never scanned for, and the join would take longer to plan than to run.
            self.quick_one = (
                self.mark,
                f"DELETE FROM {self.ledger} WHERE {self.among_entries} AND token = :token "
                f"AND (seen, digest) = (SELECT {self.seen}, {self.digest} FROM {self._by_key})",
            )
        else:
            unchanged = self.entry(f"NOT {self.changed}")
            if table.untouched:
                unchanged = f"({table.untouched} OR {unchanged})"
            self.quick = f"{self.mark} AND {unchanged}", f"{self.forget} AND token = :token"
            self.quick_one = self.quick
        self.forget_one = f"DELETE FROM {self.ledger} WHERE {self.one_entry}"
        # The token goes, or a late renewal would shorten the wait or un-park the row.
        self.put_back = (
            f"UPDATE {self.ledger} SET token = NULL, flagged = 0, held_until = :until, "
            "attempts = :attempts, deaths = :deaths, replaced = :replaced, "
            f"error = coalesce(:error, error) WHERE {self.one_entry}"
        )

    def one(self, key: Any) -> dict[str, Any]:
        """The parameters that name one key."""
        parts = key if len(self.key_names) > 1 else (key,)
        return dict(zip(self.key_names, parts, strict=True))

    def many(self, keys: Any, **more: Any) -> dict[str, Any]:
        """The parameters that name a set of keys."""
        return self.dialect.key_set(keys, self.table.keys) | more

    def keys_of(self, rows: Any) -> list[Any]:
        """The keys that result rows begin with."""
        width = len(self.key_names)
        keys = [row[0] for row in rows] if width == 1 else [row[:width] for row in rows]
        if self.dialect.engine.driver != "psycopg2":
            return keys
        return [tuple(map(_hashable, k)) if width > 1 else _hashable(k) for k in keys]


def _hashable(value: Any) -> Any:
    return bytes(value) if isinstance(value, memoryview) else value
