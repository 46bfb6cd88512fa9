"""`claim.session`: what is written through it commits with the outcome, or not at all."""

import contextlib

from sqlalchemy import Connection, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import ORMExecuteState, Session, SessionTransaction, object_session

from looper import log
from looper.db.errors import Busy, ErrorKind, is_disconnect
from looper.db.internals import state_of
from looper.db.transaction import Transaction
from looper.db.types import Key, UserRow
from looper.delivery.leases import Lease
from looper.delivery.outcome import outcome_of
from looper.errors import LooperError, Postpone
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import Outcome
from looper.ledger.sql import State
from looper.ledger.write import Grant, MarkIgnored, SettleResult, is_refusal, write_outcomes


class ClaimSession(Session):
    """A Session inside a transaction that Looper ends. Its own transactions are savepoints."""

    _attaching = False

    def __init__(self, ledger: Ledger, lease: Lease, key: Key, row: UserRow) -> None:
        super().__init__(expire_on_commit=False, join_transaction_mode="create_savepoint")
        self._ledger, self._lease, self._key, self._row = ledger, lease, key, row
        self._held: Connection | None = None
        self._stack = contextlib.ExitStack()  # commits the outer transaction, or rolls it back
        self._connect_error: Exception | None = None
        self.used = False  # for more than loading the row's own attributes
        lease.scope.lend_to(self)
        # A row that the handler has put in a session of its own is that session's to save.
        if ledger.spec.mapper is not None and row is not None and object_session(row) is None:
            # An edit that was made already needs the transaction, for a rollback to undo it.
            self._attaching = not state_of(row).modified
            self.add(row)
            self._attaching = False

    def _autobegin_t(self, begin: bool = False) -> SessionTransaction:
        # Most rows never use their session, and a transaction costs more than their delivery.
        # Without one it is as after a commit, and begins one when it is first used. This method
        # is private to SQLAlchemy: `tests/db/test_internals.py` has its canary.
        if self._attaching:
            self._attaching = False  # a listener may yet run a query
            return None  # type: ignore[return-value]
        return super()._autobegin_t(begin)

    def get_bind(self, *_: object, **__: object) -> Connection:
        if self._held is None:
            scope = self._lease.scope
            try:
                transaction = self._ledger.transactor.application_transaction(scope)
                self._held = scope.run(self._stack.enter_context, transaction)
            except Exception as error:
                self._connect_error = error
                raise
        return self._held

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
        return not (self.used or self._held is not None or self.in_transaction())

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
        if held.invalidated or is_disconnect(error) or self._is_busy(error):
            return True
        if transactor.borrowed or not isinstance(error, DBAPIError):
            return False
        return transactor.dialect.error_kind(error) is not ErrorKind.REFUSED and not self._works()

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

    def settle(self, outcome: Outcome, grant: Grant) -> SettleResult:
        """Commit the session's work with the outcome. If the row is locked, stay open."""
        key = self._key
        try:
            with self._lease.scope.entered():  # the flush may need it, as the handler did
                result = self._commit_with(outcome, grant)
        except Exception as error:
            # The writes went with the transaction, and only the handler can make them again.
            # If the commit landed after all, the entry is gone and this changes nothing.
            cause = self.excuse(error)
            attempt = self._lease.attempts.get(key, 1)
            result = SettleResult(
                instead={key: outcome_of(cause, attempt, self._ledger, self._row)},
                errors={key: error} if cause is error else {},
                doubtful=cause is not error,
            )
        if not result.busy:
            self.abandon()
        return result

    def _commit_with(self, outcome: Outcome, grant: Grant) -> SettleResult:
        ledger, key = self._ledger, self._key
        tx = ledger.transactor.over(self.get_bind())
        with ledger.transactor.watching(tx):
            if not self._lock_row(tx, grant):
                return SettleResult(busy={key})
            self.commit()
            result = SettleResult()
            try:
                result = write_outcomes(ledger, tx, {key: outcome}, {key: grant}, own_edits=True)
            except (DBAPIError, MarkIgnored) as error:
                if not is_refusal(ledger, error):
                    raise
                result.refuse_mark(ledger, key, error)
            if result.busy:
                raise Busy("another transaction has locked the row")
            if not (result.lost or result.instead):
                self._commit_all(result)
        return result

    def _commit_all(self, result: SettleResult) -> None:
        super().close()
        try:
            self._stack.close()
        except DBAPIError as error:
            # A deferred foreign key refuses a delete only now.
            if not (self._ledger.target.mark.deletes and is_refusal(self._ledger, error)):
                raise
            result.refuse_mark(self._ledger, self._key, error)

    def _lock_row(self, tx: Transaction, grant: Grant) -> bool:
        """Before the flush, which would wait for the lock. False if someone else has it."""
        ledger, key = self._ledger, self._key
        try:
            tx.write()
        except DBAPIError as error:
            if self._is_busy(error):
                return False  # the transaction could not begin, so nothing has been lost yet
            raise
        if ledger.sql.ops.lock(tx, [key]):
            return True
        entry = ledger.entries(tx, [key]).get(key)
        if entry is not None and entry.token == grant.token and entry.state != State.GONE:
            return False
        if self._is_only_hidden():
            raise LooperError("a row-level security policy hides the row from claim.session")
        if ledger.spec.mapper is not None and self._row in self:
            self.expunge(self._row)  # it is gone, or no longer ours: edits to it have no home
        return True

    def _is_only_hidden(self) -> bool:
        """Taken for deleted, such a row would never be marked, and be sent again for ever."""
        ledger, key = self._ledger, self._key
        if ledger.transactor.borrowed or not ledger.target.table.facts.hides_rows:
            return False
        # One that this session has deleted is locked by it.
        return bool(ledger.run(lambda tx: ledger.sql.ops.lock(tx, [key])))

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
