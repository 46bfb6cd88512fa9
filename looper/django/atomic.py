"""`atomic = True`: the handler's ORM writes and the mark share one transaction of Django's."""

import inspect
import time
from collections.abc import Callable

from django import db as django_db
from django.db import transaction
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.errors import Busy
from looper.db.transaction import Transaction
from looper.db.types import Key, UserRow
from looper.delivery.attempt import current
from looper.delivery.backlog import Finished
from looper.delivery.leases import Lease
from looper.delivery.session import ClaimSession
from looper.django.backends import Wrapper, backend_of
from looper.django.connections import alias_of, borrow, wrapper_for
from looper.errors import GiveUp, Postpone
from looper.ledger.outcome import Outcome, Outcomes
from looper.ledger.write import Grant, SettleResult

_LOCK_SECONDS = 5


def atomically(deliver: Callable[[UserRow], object], engine: Engine) -> Callable[[UserRow], object]:
    backend_of(wrapper_for(alias_of(engine))).require_read_committed()

    def call(row: UserRow) -> object:
        attempt = current.get()
        assert attempt
        session = attempt.open_session(AtomicSession)
        session.used = True
        session.get_bind()
        if inspect.iscoroutine(result := deliver(row)):
            result.close()
            raise GiveUp("Django has no async transactions; with atomic, use a plain function")
        return result

    return call


class AtomicSession(ClaimSession):
    """Its outer transaction is an `atomic()` block, so it must end on the handler's thread."""

    _wrapper: Wrapper
    _committed = False

    def _connect(self) -> Connection:
        transactor = self._ledger.transactor
        self._wrapper = wrapper_for(alias_of(transactor.engine))
        self._stack.enter_context(transaction.atomic(self._wrapper.alias))
        self._wrapper.on_commit(self._note_commit)
        connection = self._stack.enter_context(borrow(self._wrapper).connect())
        self._stack.enter_context(connection.begin())
        transactor.dialect.adopt(connection)
        transactor.dialect.catch_up(connection)
        if transactor.dialect.in_process:
            # A transaction that has read does not wait for the write lock, so take that first.
            touch = f"UPDATE {self._ledger.sql.ledger} SET flagged = 0 WHERE 1 = 0"
            transactor.over(connection).count(touch)
        return connection

    def _note_commit(self) -> None:
        self._committed = True

    def _commit_with(self, outcomes: Outcomes, grant: Grant) -> SettleResult:
        # After an error that the handler caught, Django would roll back and say nothing.
        self._wrapper.validate_no_broken_transaction()
        return super()._commit_with(outcomes, grant)

    def _commit_all(self, result: SettleResult) -> None:
        try:
            super()._commit_all(result)
        except Exception as error:
            if not self._committed:
                raise
            log.error("hook.failed", table=self._ledger.label, hook="on_commit", exception=error)

    def _lock_rows(self, tx: Transaction, grant: Grant) -> bool:
        # Not for ever: whoever has the lock may be waiting for one of this transaction's.
        give_up_at = time.monotonic() + _LOCK_SECONDS
        while not super()._lock_rows(tx, grant):
            if time.monotonic() > give_up_at:
                raise Busy("another transaction has locked the row")
            time.sleep(0.02)
        return True

    def put_off(self, lease: Lease, outcomes: dict[Key, Outcome]) -> Finished:
        self.abandon()
        return Finished(lease, self._undone(outcomes, Postpone(1)))

    def _is_databases_fault(self, error: BaseException) -> bool:
        if isinstance(error, django_db.Error) and isinstance(error.__cause__, Exception):
            error = DBAPIError(None, None, error.__cause__)
        if self._is_busy(error):
            return True
        if not isinstance(error, DBAPIError):
            return False
        driver = self._wrapper.connection
        self.abandon()  # if it can't roll back, Django drops the connection
        return driver is None or self._wrapper.connection is not driver
