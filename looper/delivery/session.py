"""`claim.session`: what is written through it commits with the outcome, or not at all."""

import contextlib
import functools
from collections.abc import Mapping

from sqlalchemy import Connection, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import ORMExecuteState, SessionTransaction

from looper import log
from looper.db.bridge import off_loop
from looper.db.errors import Busy, ErrorKind, is_disconnect
from looper.db.transaction import Transaction
from looper.db.types import Key, UserRow
from looper.delivery.backlog import Finished
from looper.delivery.dormant import DormantSession
from looper.delivery.holder import Holder
from looper.delivery.leases import Lease
from looper.delivery.outcome import outcome_of
from looper.errors import LooperError, Postpone
from looper.ledger.outcome import DELIVERED, Outcome, Outcomes
from looper.ledger.sql import State
from looper.ledger.write import Grant, MarkIgnored, SettleResult, is_refusal, write_outcomes


class ClaimSession(DormantSession):
    """A Session inside a transaction that Looper ends. Its own transactions are savepoints."""

    def __init__(self, holder: Holder, lease: Lease, rows: Mapping[Key, UserRow]) -> None:
        super().__init__(rows.values() if holder.orm else ())
        self._holder, self._ledger, self._lease, self._rows = holder, holder.ledger, lease, rows
        self._key = next(iter(rows))  # the only one, or a batch's first
        self._held: Connection | None = None
        self._connect_error: Exception | None = None
        self.used = False  # for more than loading the row's own attributes
        lease.scope.lend_to(self)

    @functools.cached_property
    def _stack(self) -> contextlib.ExitStack:
        """Commits the outer transaction, or rolls it back."""
        return contextlib.ExitStack()

    def for_handler(self) -> object:
        """What `claim.session` gives."""
        return self

    def get_bind(self, *_: object, **__: object) -> Connection:
        if self._held is None:
            self._wait_for_earlier()
            try:
                self._held = self._connect()
            except Exception as error:
                self._connect_error = error
                raise
        return self._held

    def _connect(self) -> Connection:
        """Begin the outer transaction."""
        scope = self._lease.scope
        transaction = self._ledger.transactor.application_transaction(scope)
        return scope.run(self._stack.enter_context, transaction)

    def _wait_for_earlier(self) -> None:
        """In order, the row before must be recorded first, and this session could lock that out."""
        lease = self._lease
        earlier = lease.turns.before.get(self._key) if lease.turns else None
        if self._ledger.spec.in_order and earlier in lease.keys:
            off_loop(self._holder.sync)
            if earlier in lease.keys:
                raise Postpone(0)

    def begin(self, nested: bool = False) -> SessionTransaction:
        if not nested:
            self.commit()  # loading or editing the row may have begun one already
        return super().begin(nested)

    def close(self) -> None:
        """Left to Looper: closing would drop writes that the handler expects to be kept."""

    def __exit__(self, kind: object, *_: object, **__: object) -> None:
        if kind is not None:
            self.rollback()

    @property
    def has_work(self) -> bool:
        return self.used or bool(self.dirty or self.new or self.deleted)

    @property
    def idle(self) -> bool:
        """Whether it has done nothing at all, so that dropping it is as good as closing it."""
        return not (self.used or self._held is not None) and self.dormant

    def excuse(self, error: BaseException, *, nested: bool = False) -> BaseException:
        """Turn this session's database being locked or away into a retry that costs no attempt.

        Among `nested` claims, the lock may be another one's, which no retry would change.
        """
        if nested and self._is_busy(error):
            return error
        if error is not self._connect_error and not self._is_databases_fault(error):
            return error
        ledger = self._ledger
        key = ledger.public_key(self._key)
        log.warning("row.interrupted", table=ledger.label, key=key, error=log.summary(error))
        return Postpone(1)

    def _is_databases_fault(self, error: BaseException) -> bool:
        held, transactor = self._held, self._ledger.transactor
        if held is None:
            return False
        if self._is_cut_off(error) or is_disconnect(error) or self._is_busy(error):
            return True
        if transactor.borrowed or not isinstance(error, DBAPIError):
            return False
        return transactor.dialect.error_kind(error) is not ErrorKind.REFUSED and not self._works()

    def _is_cut_off(self, error: BaseException) -> bool:
        return self._held is not None and self._held.invalidated

    def _works(self) -> bool:
        """The experiment: with its work undone, can the connection run statements on no rows?"""
        held, transactor = self._held, self._ledger.transactor
        assert held
        try:
            super().close()
            transactor.dialect.undo_work(held)
            with transactor.watching(tx := transactor.over(held)):
                self._ledger.check_privileges(tx)
        except DBAPIError as error:
            if not self._is_busy(error):
                held.invalidate()  # or it would go back to the pool, and fail the next row
                return False
        return True

    def _is_busy(self, error: BaseException) -> bool:
        if isinstance(error, DBAPIError):
            return self._ledger.transactor.dialect.error_kind(error) is ErrorKind.BUSY
        return isinstance(error, Busy)

    def settle(self, outcomes: Outcomes, grant: Grant) -> SettleResult:
        """Commit the session's work with the outcomes. If a row is locked, stay open."""
        try:
            with self._lease.scope.entered():  # the flush may need it, as the handler did
                result = self._commit_with(outcomes, grant)
        except Exception as error:
            # The writes went with the transaction, and only the handler can make them again.
            # If the commit landed after all, the entries are gone and this changes nothing.
            cause = self.excuse(error)
            result = SettleResult(
                instead=self._undone(outcomes, cause),
                errors=dict.fromkeys(outcomes, error) if cause is error else {},
                doubtful=cause is not error,
            )
        if not result.busy:
            self.abandon()
        return result

    def put_off(self, lease: Lease, outcomes: dict[Key, Outcome]) -> Finished:
        return Finished(lease, outcomes, self)

    def _undone(self, outcomes: Outcomes, cause: BaseException) -> dict[Key, Outcome]:
        """The outcomes, now that the writes are lost. A row that had failed has failed still."""
        attempts, ledger = self._lease.attempts, self._ledger
        return {
            key: outcome_of(cause, attempts.get(key, 1), ledger, self._rows[key])
            if outcome is DELIVERED
            else outcome
            for key, outcome in outcomes.items()
        }

    def _commit_with(self, outcomes: Outcomes, grant: Grant) -> SettleResult:
        ledger, grants = self._ledger, dict.fromkeys(outcomes, grant)
        tx = ledger.transactor.over(self.get_bind())
        with ledger.transactor.watching(tx):
            if not self._lock_rows(tx, grant):
                return SettleResult(busy=set(outcomes))
            self.commit()
            result = SettleResult()
            try:
                result = write_outcomes(ledger, tx, outcomes, grants, own_edits=True)
            except (DBAPIError, MarkIgnored) as error:
                self._refuse_mark(result, error)
            if result.busy:
                raise Busy("another transaction has locked the row")
            if not (result.lost or result.instead):
                self._commit_all(result)
            elif len(outcomes) > 1:  # the rest of the batch goes back with the writes
                rest = {key: each for key, each in outcomes.items() if key not in result.lost}
                result.instead = self._undone(rest, Postpone(0)) | result.instead
                result.stranded.clear()
        return result

    def _commit_all(self, result: SettleResult) -> None:
        super().close()
        try:
            self._stack.close()
        except DBAPIError as error:
            if not self._ledger.target.mark.deletes:
                raise
            self._refuse_mark(result, error)  # a deferred foreign key refuses a delete only now

    def _refuse_mark(self, result: SettleResult, error: Exception) -> None:
        # In a batch, it is not known whose it was. All fail, until that row runs alone.
        if len(self._rows) > 1 or not is_refusal(self._ledger, error):
            raise error
        result.refuse_mark(self._ledger, self._key, error)

    def _lock_rows(self, tx: Transaction, grant: Grant) -> bool:
        """Before the flush, which would wait for a lock. False if someone else has one."""
        ledger = self._ledger
        try:
            tx.write()
        except DBAPIError as error:
            if self._is_busy(error):
                return False  # the transaction could not begin, so nothing has been lost yet
            raise
        if not (missing := self._rows.keys() - ledger.sql.ops.lock(tx, self._rows)):
            return True
        entries = ledger.entries(tx, missing).values()
        if any(entry.token == grant.token and entry.state != State.GONE for entry in entries):
            return False
        if self._is_only_hidden(missing):
            raise LooperError("a row-level security policy hides the row from claim.session")
        for row in map(self._rows.get, missing) if self._holder.orm else ():
            if row in self:
                self.expunge(row)  # it is gone, or no longer ours: edits to it have no home
        return True

    def _is_only_hidden(self, keys: set[Key]) -> bool:
        """Taken for deleted, such a row would never be marked, and be sent again for ever."""
        ledger = self._ledger
        if ledger.transactor.borrowed or not ledger.target.table.facts.hides_rows:
            return False
        # One that this session has deleted is locked by it.
        return bool(ledger.run(lambda tx: ledger.sql.ops.lock(tx, keys)))

    def abandon(self) -> None:
        """Roll back whatever is not committed, and give the connection back."""
        self._connect_error = None  # its traceback leads back here, through the handler's frames
        with contextlib.suppress(Exception), self._stack:
            super().close()
            raise _RollBack


class _RollBack(Exception):
    """Unwinds the outer transaction."""


@event.listens_for(ClaimSession, "do_orm_execute")
def _note_statement(state: ORMExecuteState) -> None:
    if not (state.is_select and (state.is_relationship_load or state.is_column_load)):
        vars(state.session)["used"] = True


@event.listens_for(ClaimSession, "after_flush")
def _note_flush(session: ClaimSession, _context: object) -> None:
    session.used = True
