"""`claim.session`: what is written through it commits with the outcome, or not at all."""

import contextlib
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import ORMExecuteState, Session, SessionTransaction, object_session

from looper import log
from looper.errors import Postpone
from looper.outbox.dialects.base import Key, Trouble
from looper.outbox.ledger import Ledger
from looper.outbox.link import Busy, Tx
from looper.outbox.outcomes import Outcome, outcome_of, spec_for
from looper.outbox.settling import Report, write


class ClaimSession(Session):
    """A Session inside a transaction that Looper ends. Its own transactions are savepoints."""

    _attaching = False

    def __init__(self, ledger: Ledger, key: Key, row: Any) -> None:
        super().__init__(expire_on_commit=False, join_transaction_mode="create_savepoint")
        self._ledger, self._key, self._row = ledger, key, row
        self._held: Connection | None = None
        self._stack = contextlib.ExitStack()  # commits the outer transaction, or rolls it back
        self._connect_error: Exception | None = None
        self.used = False  # for more than loading the row's own attributes
        # A row that the handler has put in a session of its own is that session's to save.
        if ledger.spec.mapper is not None and row is not None and object_session(row) is None:
            # An edit that was made already needs the transaction, for a rollback to undo it.
            self._attaching = not row._sa_instance_state.modified
            self.add(row)
            self._attaching = False

    def _autobegin_t(self, *args: Any, **kwargs: Any) -> Any:
        # Most rows never use their session, and a transaction costs more than their delivery.
        # Without one it is as after a commit, and begins one when it is first used.
        if self._attaching:
            self._attaching = False  # a listener may yet run a query
            return None
        return super()._autobegin_t(*args, **kwargs)

    def get_bind(self, *_: Any, **__: Any) -> Connection:
        if self._held is None:
            try:
                self._held = self._stack.enter_context(self._ledger.link.application_transaction())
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

    def excuse(self, error: BaseException) -> BaseException:
        """Turn this session's database being locked or away into a retry that costs no attempt."""
        ledger, held = self._ledger, self._held
        lost = held is not None and (
            held.invalidated or getattr(error, "connection_invalidated", False)
        )
        if not (
            lost or error is self._connect_error or (held is not None and self._is_busy(error))
        ):
            return error
        key = ledger.rows.public_key(self._key)
        log.warning("row.interrupted", table=ledger.label, key=key, error=log.summary(error))
        return Postpone(1)

    def _is_busy(self, error: BaseException) -> bool:
        trouble = (
            self._ledger.link.dialect.trouble(error) if isinstance(error, DBAPIError) else None
        )
        return trouble is Trouble.BUSY or isinstance(error, Busy)

    def settle(self, token: int, outcome: Outcome, report: Report) -> None:
        """Commit the session's work with the outcome. If the row is locked, stay open."""
        ledger, key = self._ledger, self._key
        try:
            tx = Tx(ledger.link, self.get_bind())
            with ledger.link.watching(tx.connection):
                if not self._lock_row(tx, token):
                    report.busy.add(key)
                    return
                self.commit()
                busy, lost = write(ledger, tx, token, {key: outcome})
                if busy:
                    raise Busy("another transaction has locked the row")
                report.lost |= lost
                if not lost:
                    super().close()
                    self._stack.close()
        except Exception as error:
            # The writes went with the transaction, and only the handler can make them again.
            # If the commit landed after all, the entry is gone and this changes nothing.
            cause = self.excuse(error)
            report.instead[key] = outcome_of(
                cause, outcome.attempts, spec_for(ledger.spec, self._row)
            )
            if cause is error:
                report.errors[key] = error
            else:
                report.doubtful = True
        self.abandon()

    def _lock_row(self, tx: Tx, token: int) -> bool:
        """Before the flush, which would wait for the lock. False if someone else has it."""
        ledger, key = self._ledger, self._key
        try:
            tx.write()
        except DBAPIError as error:
            if self._is_busy(error):
                return False  # SQLite refused to begin, so nothing has been lost yet
            raise
        if ledger.lock(tx, [key]):
            return True
        entry = ledger.entries(tx, [key]).get(key)
        if entry is not None and entry.token == token and entry.row_exists:
            return False
        if ledger.spec.mapper is not None and self._row in self:
            self.expunge(self._row)  # it is gone, or no longer ours: edits to it have no home
        return True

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
