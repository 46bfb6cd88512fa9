"""One table in one database: checked, with its ledger in place, and ready for SQL."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateTable

from looper import log
from looper.errors import ConfigError
from looper.outbox.dialects.base import Key, Trouble
from looper.outbox.dialects.mysql import MySQL
from looper.outbox.link import Busy, Link, Tx
from looper.outbox.rows import Rows
from looper.outbox.samples import check_values, mark_spelling
from looper.outbox.spec import Spec
from looper.outbox.statements import Statements
from looper.outbox.table import Description

T = TypeVar("T")

_advised: set[str] = set()


class Entry(NamedTuple):
    """A ledger entry, and how its row stands now."""

    token: int | None
    expired: bool
    attempts: int
    flagged: bool
    deaths: int
    replaced: int
    digest: str
    digest_now: str
    moved: bool
    row_exists: bool
    pending: bool
    in_future: bool


class Ledger:
    def __init__(self, link: Link, spec: Spec[Any], *, read_only: bool = False) -> None:
        """Check the set-up, raising `ConfigError` for what no retry would cure."""
        self.link, self.spec = link, spec
        self.holder = f"{socket.gethostname()[:60]}:{os.getpid()}"
        # A holder that was cut off by the same outage as everyone else gets the grace to renew in.
        self.expiry, self.grace = spec.lease * 2 / 3, spec.lease / 3
        self.held: Callable[[], dict[int, list[Key]]] = dict
        self.like: Any = None  # a stored `scheduled_at`, to show how the others are spelt
        self.horizon: Any = None  # as of the last reading of the clock
        self._read_only = read_only
        self._clock = (-math.inf, 0.0)
        self._repairing = threading.Lock()
        try:
            self._open()
        except DBAPIError as error:
            if link.dialect.trouble(error) in (Trouble.OUTAGE, Trouble.BUSY):
                raise
            where = link.engine.url.set(query={}).render_as_string(hide_password=True)
            raise ConfigError(
                f"can't use {spec!r} in {where}: {log.summary(error.orig or error)}; "
                "check the URL, the user's rights and the Outbox's options"
            ) from None

    def _open(self) -> None:
        link = self.link
        table = link.run(lambda tx: Description(self.spec, link.dialect, tx.connection))
        sql = Statements(table, ":clock" if link.shared else link.dialect.clock)
        rows = Rows(sql)
        if not self._read_only:
            link.run(rows.prepare)
        self.sql, self.rows, self.label = sql, rows, table.label
        self.exists = link.run(self._has_ledger)
        if self._read_only:
            return
        link.run(lambda tx: check_values(tx, sql))
        if not self.exists:
            self._create()
        self._mark_like = link.run(lambda tx: mark_spelling(tx, sql))
        with contextlib.suppress(Busy):  # not worth waiting for SQLite's write lock
            link.run(self.rehearse, wait=0)
        if not (link.shared or table.indexed() or table.index_ddl() in _advised):
            _advised.add(table.index_ddl())
            log.warning("table.unindexed", table=self.label, run=table.index_ddl())

    def _has_ledger(self, tx: Tx) -> bool:
        ledger = self.sql.table.ledger
        try:
            return inspect(tx.connection).has_table(ledger.name, ledger.schema)
        except DBAPIError as error:
            if self.link.dialect.trouble(error) is Trouble.MISTAKE:
                return False  # MySQL won't say, to someone with no rights on it
            raise

    def ddl(self) -> str:
        """The statement that creates the ledger."""
        create = CreateTable(self.sql.table.ledger, if_not_exists=True)
        return str(create.compile(self.link.engine)).strip()

    def _create(self) -> None:
        ddl = self.ddl()
        if self.link.nested and isinstance(self.link.dialect, MySQL):
            ddl = ddl.replace("TABLE", "TEMPORARY TABLE", 1)  # else it would commit the test's work

        def create(tx: Tx) -> None:
            tx.write()
            tx.connection.exec_driver_sql(ddl, ())
            self._restore(tx)

        try:
            self.link.run(create)
        except DBAPIError as error:
            # PostgreSQL's IF NOT EXISTS still fails for the loser of a race.
            if not self.link.run(self._has_ledger):
                if self.link.dialect.trouble(error) is Trouble.OUTAGE:
                    raise
                raise ConfigError(
                    f"can't create the ledger ({log.summary(error.orig or error)}); "
                    f"have someone with the right run this, and grant access to it:\n{ddl};"
                ) from None
        self.exists = True

    def rehearse(self, tx: Tx) -> None:
        """Run the writes on no rows, so that a missing right shows before any handler runs."""
        sql = self.sql
        params = sql.many([], **self.lease(0), **self.window(tx), **self.mark(tx), unreadable=0)
        tx.rows(sql.lock, params)
        tx.write()
        for statement in (sql.insert, sql.mark, sql.renew, sql.forget):
            tx.count(statement, params)

    def run(self, work: Callable[[Tx], T], **options: Any) -> T:
        """Run a transaction. If a table or column has gone, look at the table afresh first."""
        with self._repairing:  # or a claim could take the rows in hand before they are restored
            sql = self.sql
        try:
            return self.link.run(work, **options)
        except DBAPIError as error:
            if self.link.dialect.trouble(error) is not Trouble.MISSING:
                raise
        with self._repairing:
            if self.sql is sql:
                self._open()
                self.link.run(self._restore)  # in case another worker made the ledger again
                log.warning("ledger.reopened", table=self.label)
        return self.link.run(work, **options)

    def _restore(self, tx: Tx) -> None:
        """Write the entries of rows in hand again, in case the ledger was dropped."""
        tx.write()
        for token, keys in self.held().items():
            params = self.sql.many(keys, **self.lease(token), **self.window(tx), unreadable=0)
            tx.count(self.sql.insert, params)

    def now(self, tx: Tx, *, within: float = 1) -> float:
        """The database's time, from a reading at most `within` seconds old. Never ahead of it."""
        if self.sql.clock == ":clock":
            return self.link.clock()
        read_at, reading = self._clock
        if time.monotonic() - read_at >= within:
            ((reading, self.horizon),) = tx.rows(
                f"SELECT {self.sql.clock}, {self.sql.dialect.horizon}"
            )
            reading = float(reading)
            self._clock = time.monotonic(), reading
            return reading
        return reading + time.monotonic() - read_at

    def window(self, tx: Tx, now: float | None = None) -> dict[str, Any]:
        """The parameters that say which times have passed."""
        times = self.sql.times
        return times.window(self.now(tx) if now is None else now, self.like) if times else {}

    def lease(self, token: int) -> dict[str, Any]:
        return {"token": token, "holder": self.holder, "expiry": self.expiry}

    def mark(self, tx: Tx) -> dict[str, Any]:
        marks = self.sql.marks
        return {"mark": marks.mark(self.now(tx), self._mark_like(self.like))} if marks else {}

    def lock(self, tx: Tx, keys: Collection[Key]) -> dict[Key, tuple[bool, int | None]]:
        """Lock the rows that no one else has. For each: whether it is wanted, and is due."""
        tx.write()
        rows = tx.rows(self.sql.lock, self.sql.many(keys, **self.window(tx)))
        return {key: row[-2:] for key, row in zip(self.sql.keys_of(rows), rows, strict=True)}

    def entries(self, tx: Tx, keys: Collection[Key]) -> dict[Key, Entry]:
        rows = tx.rows(self.sql.entries, self.sql.many(keys, **self.window(tx)))
        width = len(self.sql.table.keys)
        return {k: Entry(*row[width:]) for k, row in zip(self.sql.keys_of(rows), rows, strict=True)}

    def renew(self, holds: dict[int, list[Key]], tx: Tx) -> None:
        tx.write()
        for token, keys in holds.items():
            # One entry that a cut-off transaction still has locked must not cost the rest.
            free = self.sql.keys_of(tx.rows(self.sql.lock_entries, self.sql.many(keys)))
            tx.count(self.sql.renew, self.sql.many(free, **self.lease(token)))

    def reread(self, token: int, key: Key) -> Any:
        """Return a claimed row as it is now, or None if it is no longer due or no longer held."""

        def read(tx: Tx) -> Any:
            sql = self.sql
            query = (
                f"SELECT {sql.entry('_entry.token')}, {sql.entry(sql.changed)}, "
                f"{sql.entry(f'_entry.flagged = 1 OR _entry.held_until <= {sql.clock}')} "
                f"FROM {sql.table.name} WHERE {sql.among} AND {sql.still_pending} "
                f"AND {sql.table.where} AND {sql.due}"
            )
            found = tx.rows(query, sql.many([key], **self.window(tx, self.now(tx, within=0))))
            if not found or found[0][0] != token:
                return None
            if found[0][1]:
                entry = self.entries(tx, [key]).get(key) if self.lock(tx, [key]) else None
                if entry is None or entry.token != token:
                    return None
                self.note_edit(tx, key)  # or the version about to run would pass for a new row
            if found[0][2]:  # after a freeze or an outage, it could be taken over as it starts
                tx.write()
                if not tx.count(sql.renew, sql.many([key], **self.lease(token))):
                    return None
            return self.rows.read(tx, key)

        return self.run(read)

    def note_edit(self, tx: Tx, key: Key) -> None:
        """Bring the entry of a locked row up to date with it."""
        tx.count(self.sql.note_edit, self.sql.many([key], **self.sql.one(key)))

    def sweep(self, tx: Tx) -> bool:
        """Delete entries whose rows the application has deleted or marked. True if any were."""
        sql = self.sql
        # Long expired, so that a holder that is only late still finds its entry.
        unheld = f"(token IS NULL OR held_until < {sql.clock} - 3600)"
        query = (
            f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE {unheld} AND coalesce("
            f"(SELECT NOT {sql.still_pending} AND _entry.digest LIKE '{sql.stage},%' "
            f"FROM {sql.table.name} WHERE {sql.same}), 1 = 1) LIMIT 1000"
        )
        if keys := sql.keys_of(tx.rows(query)):
            tx.write()
            for key in keys:
                tx.count(f"{sql.forget_one} AND {unheld}", sql.one(key))
        return bool(keys)
