"""Run a worker inside a test: inline, on the test's own connection and clock."""

import asyncio
import contextlib
import contextvars
import os
import time
from collections.abc import Coroutine
from datetime import datetime

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.orm import Session, scoped_session

from looper.aio import EventLoop
from looper.control import Control, control_of
from looper.db import bridge
from looper.db.borrowed import BorrowedConnection
from looper.db.transaction import ORDINARY
from looper.db.types import UserRow
from looper.delivery.claim import Claim, Claims
from looper.delivery.helper import take
from looper.delivery.holder import Counts, Holder
from looper.delivery.outcome import instant_of
from looper.errors import ConfigError, GiveUp, Postpone
from looper.loop import lifecycle
from looper.worker.handler import Handler
from looper.worker.settings import database_of, handler_of, is_async, on_database, outbox_of
from looper.worker.worker import Worker


def drain(
    worker: Worker, *, db: object = None, now: datetime | None = None, raise_errors: bool = True
) -> Counts:
    """Deliver the rows that are due, on this thread, and return the counts. Rates don't apply.

    Args:
        worker: The worker to run. Its `on_start`, `on_stop` and `on_failure` hooks are called.
        db: Use this in place of the worker's. With a Session or Connection, all happens inside
            its transaction, so uncommitted rows are seen and a rollback undoes everything.
        now: The time to take as the present. By default `time.time()`, frozen or not.
        raise_errors: Raise a handler's exception here, after recording the failure.
    """
    with contextlib.ExitStack() as stack:
        bind, scope = database_of(worker, db)
        if bind.dialect.is_async and not bridge.can_await():
            raise ConfigError("on an async engine, write: await looper.asyncio.drain(worker)")
        if isinstance(db, Session | scoped_session):
            db.flush()
            stack.callback(_reload, db, now=bind.dialect.is_async)
            bind = db.connection(bind_arguments={"mapper": outbox_of(worker).mapper})
        run = _Run(worker, bind)
        stack.callback(run.transactor.close)
        holder = scope.run(run.open, now)
        stack.callback(holder.recorder.failures.log_counts, now=True)
        if bridge.running_loop() is None:  # an async test's own loop is busy calling us
            control_of(worker).event_loop = _Inline()
        control = stack.enter_context(lifecycle(worker, signals=False))
        while worker.running and (claims := scope.run(take, holder, run.batch_size or 1)):
            error = run.deliver(claims if run.batch_size else claims[0], control)
            if error and raise_errors and not isinstance(error, GiveUp | Postpone):
                raise error
        return holder.counts()


def _reload(session: "Session | scoped_session[UserRow]", *, now: bool) -> None:
    """Or its objects would still look undelivered. On an async engine, none can load later."""
    if not now:
        return session.expire_all()
    for each in list(session):
        with contextlib.suppress(InvalidRequestError):  # its row has been deleted
            session.refresh(each)


class _Run:
    """One call to `drain`. It is its holder's `Events`."""

    def __init__(self, worker: Worker, bind: Engine | Connection) -> None:
        self._worker = worker
        self._handler: Handler = on_database(worker, handler_of(worker), bind.engine)
        self.batch_size = self._handler.batch_size
        self._now: float | None = None
        self._error: BaseException | None = None
        self.transactor = BorrowedConnection(bind, lambda: self._now or time.time())

    def open(self, now: datetime | None) -> Holder:
        self._worker._prepare(self.transactor, ORDINARY)
        holder = Holder(self.transactor, outbox_of(self._worker), self, paced=False)
        holder.lends_batches = bool(self.batch_size)
        self._now = None if now is None else instant_of(now, holder.ledger)
        return holder

    def deliver(
        self, claim: Claim[UserRow] | Claims[UserRow], control: Control
    ) -> BaseException | None:
        """Returns the exception, if the attempt failed."""
        self._error = None
        with contextlib.suppress(Exception, SystemExit, asyncio.CancelledError), claim as row:
            if is_async(self._handler.deliver):
                control.call(self._handler.call_async, row)
            else:
                self._handler.call(row, control)
        return self._error

    def recorded(self) -> None:
        pass

    def failed(self, row: UserRow, error: BaseException, parked: bool) -> None:
        self._error = error
        self._handler.on_failure(row, error, parked)

    def failed_later(self, error: BaseException, parked: bool) -> None:
        self.failed(None, error, parked)


class _Inline(EventLoop):
    """Runs each coroutine to its end on the calling thread, all on one event loop."""

    def __init__(self) -> None:
        self.pid, self.lent = os.getpid(), False
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def _start(self, coroutine: Coroutine[object, object, None]) -> None:
        self._runner.run(coroutine, context=contextvars.copy_context())

    def close(self) -> None:
        self._runner.close()
