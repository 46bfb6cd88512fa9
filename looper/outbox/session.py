"""`claim.session`: what is written through it commits with the outcome, or not at all."""

import contextlib
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import ORMExecuteState, Session

from looper import log
from looper.errors import Postpone
from looper.outbox.dialects.base import Key, Trouble
from looper.outbox.ledger import Ledger
from looper.outbox.link import Busy, Tx
from looper.outbox.outcomes import Outcome, outcome_of, spec_for
from looper.outbox.settling import Report, write


class ClaimSession(Session):
    """A Session inside a transaction that Looper ends, so its own `commit()` only flushes."""

    def __init__(self, ledger: Ledger, row: Any) -> None:
        self._ledger, self._spec = ledger, spec_for(ledger.spec, row)
        self._held: Connection | None = None
        self._savepoint: Any = None
        self.used = False  # for more than loading the row's own attributes
        mode: Any = "create_savepoint" if ledger.link.shared else "rollback_only"
        super().__init__(expire_on_commit=False, join_transaction_mode=mode)

    def get_bind(self, *_: Any, **__: Any) -> Connection:
        link = self._ledger.link
        if self._held is None and link.shared:
            self._held, self._savepoint = link.connection, link.atomic()
            link.dialect.before_writing(self._held)
        elif self._held is None:
            # Under a stricter level the renewals would clash with the mark, and under
            # autocommit there would be no transaction to share.
            self._held = link.engine.connect()
            self._held.execution_options(isolation_level=link.dialect.isolation)
            link.dialect.adopt(self._held)
        if not self._held.in_transaction():
            self._held.begin()
        return self._held

    @property
    def has_work(self) -> bool:
        return self.used or bool(self.dirty or self.new or self.deleted)

    def is_outage(self, error: BaseException) -> bool:
        """Whether `error` is the database being locked or away: no fault of the row's."""
        if not isinstance(error, DBAPIError):
            return isinstance(error, Busy)
        return (
            error.connection_invalidated
            or self._ledger.link.dialect.trouble(error) is Trouble.BUSY
            or (self._held is None and error.statement is None)
        )

    def settle(self, token: int, key: Key, outcome: Outcome, report: Report) -> None:
        """Commit the session's work with the outcome. If the row is locked, stay open."""
        ledger = self._ledger
        try:
            tx = Tx(ledger.link, self.get_bind())
            with ledger.link.watching(tx.connection):
                # Before the flush, which would wait for the lock.
                if not ledger.lock(tx, [key]) and self._is_held(tx, token, key):
                    report.busy.add(key)
                    return
                self.commit()
                busy, lost = write(ledger, tx, token, {key: outcome})
                if busy:
                    raise Busy("another transaction has locked the row")
                report.lost |= lost
                self.finish(commit=key not in report.lost)
        except Exception as error:
            outage = self.is_outage(error)
            if outage and self._still_whole(error):
                report.busy.add(key)
                return
            # The writes went with the transaction, and only the handler can make them again.
            # If the commit landed after all, the entry is gone and this changes nothing.
            self.finish(commit=False)
            report.doubtful = outage
            report.instead[key] = outcome_of(
                Postpone(1) if outage else error, outcome.attempts, self._spec
            )
            if outage:
                public = ledger.rows.public_key(key)
                log.warning(
                    "row.interrupted", table=ledger.label, key=public, error=log.summary(error)
                )
            else:
                report.errors[key] = error

    def _is_held(self, tx: Tx, token: int, key: Key) -> bool:
        entry = self._ledger.entries(tx, [key]).get(key)
        return entry is not None and entry.token == token and entry.row_exists

    def _still_whole(self, error: Exception) -> bool:
        # SQLite refused to begin writing, so there is nothing yet that could have been lost.
        return getattr(error, "statement", None) == "BEGIN IMMEDIATE"

    def finish(self, *, commit: bool) -> None:
        held, self._held = self._held, None
        with contextlib.ExitStack() as stack:
            if not commit:
                stack.enter_context(contextlib.suppress(DBAPIError, _RollBack))
            if held is not None:
                stack.push(self._savepoint or held)
            self.close()
            if not commit:
                raise _RollBack
            if held is not None and not self._savepoint:
                held.commit()


class _RollBack(Exception):
    """Unwinds the session's transaction."""


@event.listens_for(ClaimSession, "do_orm_execute")
def _note_statement(state: ORMExecuteState) -> None:
    if not (state.is_select and (state.is_relationship_load or state.is_column_load)):
        vars(state.session)["used"] = True


@event.listens_for(ClaimSession, "after_flush")
def _note_flush(session: ClaimSession, _context: object) -> None:
    session.used = True
