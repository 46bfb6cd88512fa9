"""One table in one database: checked, with its ledger in place, and ready for SQL."""

import contextlib
import functools
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db import tables
from looper.db.clock import Clock
from looper.db.errors import Busy, ErrorKind, Outdated, is_disconnect, reason
from looper.db.reflection import reflect
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.db.transactor import Transactor
from looper.db.types import Key, Params, UserRow, Value
from looper.errors import ConfigError
from looper.ledger import names
from looper.ledger.entries import Entry, read_entries
from looper.ledger.sql import Sql
from looper.ledger.target import Target
from looper.processes import supervision
from looper.table.spec import Spec

T = TypeVar("T")
Held = Mapping[int, Collection[Key]]  # the keys under each token

UNCOUNTED = 10**9  # the slots of a holder that may run all of its rows at once
_DEFINITION_SECONDS = 5
_advised: set[str] = set()


class Ledger:
    """Owns what is known of the table, and looks at it afresh when it has changed.

    Opening raises `ConfigError` for what no retry would cure.

    Args:
        held: Returns the rows that this process holds.
        read_only: Create and upgrade nothing. `exists` then says whether there is a ledger.
    """

    def __init__(
        self,
        transactor: Transactor,
        spec: Spec[UserRow],
        *,
        held: Callable[[], Held] = dict,
        read_only: bool = False,
        deadline: Deadline = ORDINARY,
    ) -> None:
        self.transactor, self.spec, self.held = transactor, spec, held
        self.clock = Clock(transactor)
        # A holder that was cut off by the same outage as everyone else gets the grace to renew in.
        self.expiry, self.grace = spec.lease * 2 / 3, spec.lease / 3
        self.example: Value = None  # a stored `scheduled_at`, to show how the others are spelt
        self.worker_id = secrets.randbits(63)  # `host:pid` may be another's too
        self._read_only = read_only
        self._reopening = threading.RLock()
        try:
            self._open(deadline, dict)
        except DBAPIError as error:
            if transactor.dialect.error_kind(error) in (ErrorKind.UNEXPLAINED, ErrorKind.BUSY):
                raise
            where = transactor.engine.url.set(query={}).render_as_string(hide_password=True)
            raise ConfigError(
                f"can't use {spec!r} in {where}: {reason(error)}; "
                "check the URL, the user's rights and the Outbox's options"
            ) from None

    def _open(self, deadline: Deadline, held: Callable[[], Held]) -> None:
        run = self.transactor.run
        target = run(functools.partial(Target.look_at, self.spec), deadline)
        if self.transactor.borrowed:
            # Its ledger may be a temporary table, which some servers open only once in a query. A
            # scan with a hint is in several parts.
            target = replace(target, index_hint="")
        if self._read_only:
            target = run(functools.partial(self._as_it_stands, target), deadline)
        else:
            run(target.rows.prepare, deadline)
        sql = Sql(target, self.clock.sql)
        if not self._read_only:
            self._put_in_place(sql, deadline, held)
            with contextlib.suppress(Busy):  # not worth waiting for a write lock
                run(
                    functools.partial(self.check_privileges, sql=sql),
                    replace(deadline, lock_wait=0),
                )
            self._advise(target)
        self.target, self.sql, self.label = target, sql, target.table.label
        self._checked_at = time.monotonic()

    def _as_it_stands(self, target: Target, tx: Transaction) -> Target:
        """The target with whichever ledger has its entries, until a worker has moved them."""
        table, ledger = target.table, target.ledger
        has_table = functools.partial(table.dialect.catalog.has_table, tx.connection, ledger.schema)
        usual = names.usual_name(table.label, table.mark_name)
        self.exists = has_table(ledger.name)
        if self.exists or ledger.name == usual or not has_table(usual):
            return target
        self.exists = True
        return replace(target, ledger=ledger.to_metadata(ledger.metadata, name=usual))

    def intended(self, tx: Transaction) -> Target:
        """The target as a worker would have it, though its entries may be in another ledger yet."""
        return Target.look_at(self.spec, tx)

    def _put_in_place(self, sql: Sql, deadline: Deadline, held: Callable[[], Held]) -> None:
        def restore(tx: Transaction) -> None:
            """Write the entries of rows in hand again, in case the ledger was dropped."""
            for token, keys in held().items():
                params = self.lease(token) | self.window(tx, sql=sql) | {"unreadable": 0}
                sql.ops.insert_entries(tx, keys, params)

        target = sql.target
        usual = names.usual_name(target.table.label, target.table.mark_name)
        if target.ledger.name != usual:
            names.take_unshared_ledger(self.transactor, target.ledger, usual, target.mark.stage)
        _, *others = target.own_tables
        tables.ensure(self.transactor, target.ledger, deadline, then=restore, along_with=others)
        if target.ledger.name != usual:
            names.leave_shared_ledger(self.transactor, target.ledger, usual, target.mark.stage)
        if held():
            self.transactor.run(restore, deadline)  # another worker may have made it again
        self.exists = True

    def _advise(self, target: Target) -> None:
        missing = target.index_ddl(only_missing=True)
        if missing and not (self.transactor.borrowed or missing in _advised):
            _advised.add(missing)
            log.warning("table.unindexed", table=target.table.label, run=missing)

    def run(self, work: Callable[[Transaction], T], deadline: Deadline = ORDINARY) -> T:
        """Run a transaction. If it fails because the table has changed, look again and retry."""
        # Wait for a reopening, or a claim could take the rows in hand before they are restored.
        with contextlib.nullcontext() if deadline.urgent else self._reopening:
            sql = self.sql
        try:
            return self.transactor.run(work, deadline)
        except Outdated:
            pass
        except DBAPIError as error:
            if not self._is_outdated(error, deadline):
                raise
        self._reopen(sql, deadline)
        return self.transactor.run(work, deadline)

    def notice_changes(self, deadline: Deadline) -> None:
        """Every few seconds, look for a change to the table that gives no error."""
        if time.monotonic() - self._checked_at > _DEFINITION_SECONDS:
            sql = self.sql
            if self.run(sql.target.definition_now, deadline) != sql.target.definition:
                self._reopen(sql, deadline)
            self._checked_at = time.monotonic()

    def change_spec(self, spec: Spec[UserRow], deadline: Deadline) -> None:
        """Go on with other options for the same table and mark."""
        with self._reopening:
            before, self.spec = self.spec, spec
            try:
                self._open(deadline, self.held)
            except BaseException:
                self.spec = before
                raise

    def _is_outdated(self, error: DBAPIError, deadline: Deadline) -> bool:
        kind = self.transactor.dialect.error_kind(error)
        if kind is ErrorKind.REFUSED or is_disconnect(error):
            return False
        if kind is ErrorKind.MISSING:
            return True
        with contextlib.suppress(DBAPIError, Busy):
            return (
                self.transactor.run(self.target.definition_now, deadline) != self.target.definition
            )
        return False

    def _reopen(self, outdated: Sql, deadline: Deadline) -> None:
        with self._reopening:
            if self.sql is outdated:
                self._open(replace(deadline, lock_wait=ORDINARY.lock_wait, silence=None), self.held)
                # Criteria that hold the time change all day long.
                same_rows = self.target.where == outdated.where
                (log.warning if same_rows else log.debug)("ledger.reopened", table=self.label)

    def check_privileges(self, tx: Transaction, sql: Sql | None = None) -> None:
        """Run the statements on no rows. What fails here is no row's doing."""
        sql = sql or self.sql
        window = self.window(tx, sql=sql)
        sql.ops.lock(tx, [])
        sql.ops.insert_entries(tx, [], self.lease(0) | window | {"unreadable": 0})
        tx.count(sql.ops.mark_query(), sql.keys.bind([]) | self.mark(tx, sql=sql))
        tx.count(
            f"UPDATE {sql.ledger} SET flagged = 0 WHERE {sql.ops.among_entries}", sql.keys.bind([])
        )
        sql.ops.delete_entries(tx, [])
        if sql.flow_values:
            flow = sql.target.table.dialect.quote(sql.target.flow.schema, sql.target.flow.name)
            tx.count(f"UPDATE {flow} SET note = note WHERE name = ''")
            tx.count(f"DELETE FROM {flow} WHERE name = ''")

    def is_gated(self, tx: Transaction) -> bool:
        """Whether the ledger has what groups and limits need. A report does not upgrade it."""
        found, _ = reflect(tx, self.target.ledger.schema, self.target.ledger.name)
        return "group_id" in found.c

    def window(self, tx: Transaction, now: float | None = None, sql: Sql | None = None) -> Params:
        """The parameters that say which times have passed."""
        schedule = (sql or self.sql).target.schedule
        if schedule is None:
            return {}
        return schedule.window(self.clock.now(tx) if now is None else now, self.example)

    def lease(self, token: int, slots: int = UNCOUNTED, *, in_turn: bool = False) -> Params:
        """The parameters that give an entry to this process."""
        return {
            "token": token,
            "holder": supervision.own_name(),
            "expiry": self.expiry,
            "worker_id": self.worker_id,
            "slots": slots,
            "in_turn": int(in_turn),
        }

    def mark(self, tx: Transaction, sql: Sql | None = None) -> Params:
        return (sql or self.sql).target.mark.params(self.clock.now(tx), self.example)

    def entries(self, tx: Transaction, keys: Collection[Key]) -> dict[Key, Entry]:
        return read_entries(self.sql, tx, keys, self.window(tx))

    def public_key(self, key: Key) -> Value:
        return self.target.rows.public_key(key)
