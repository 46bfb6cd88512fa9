"""Run a worker inside a test: inline, on the test's own connection and clock."""

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import Coroutine
from datetime import datetime
from typing import Any

from sqlalchemy.orm import Session, scoped_session

from looper.aio import EventLoop
from looper.control import Control, control_of
from looper.errors import GiveUp, Postpone
from looper.loop import lifecycle
from looper.outbox import instants
from looper.outbox.claim import Claim, current
from looper.outbox.helper import take
from looper.outbox.keeper import Keeper
from looper.outbox.ledger import Ledger
from looper.outbox.link import Link
from looper.worker.handler import Handler
from looper.worker.run import Counts
from looper.worker.settings import bind_of, handler_of, is_async, outbox_of
from looper.worker.worker import Worker


def drain(
    worker: Worker, *, db: Any = None, now: datetime | None = None, raise_errors: bool = True
) -> Counts:
    """Deliver the rows that are due, on this thread, and return the counts.

    Args:
        worker: The worker to run. Its `on_start`, `on_stop` and `on_failure` hooks are called.
        db: Use this in place of the worker's. With a Session or Connection, all happens inside
            its transaction, so uncommitted rows are seen and a rollback undoes everything.
        now: The time to take as the present. By default `time.time()`, frozen or not.
        raise_errors: Raise a handler's exception here, after recording the failure.
    """
    outbox, handler = outbox_of(worker), handler_of(worker)
    with contextlib.ExitStack() as stack:
        if isinstance(db, Session | scoped_session):
            db.flush()
            stack.callback(db.expire_all)  # or its objects would still look undelivered
            db = db.connection(bind_arguments={"mapper": outbox.mapper})
        clock = None if now is None else lambda: instants.instant(now, outbox.zone)
        link = stack.enter_context(contextlib.closing(Link(bind_of(worker, db), clock)))
        worker._prepare(link)
        keeper = Keeper(Ledger(link, outbox))
        keeper.on_failure = handler.on_failure
        if asyncio._get_running_loop() is None:  # an async test's own loop is busy calling us
            control_of(worker).event_loop = _Inline()
        control = stack.enter_context(lifecycle(worker, signals=False))
        while worker.running and (claims := take(keeper, 1)):
            error = _deliver(claims[0], handler, keeper, control)
            if error and raise_errors and not isinstance(error, GiveUp | Postpone):
                raise error
        return Counts.of(keeper)


def _deliver(claim: Claim[Any], handler: Handler, keeper: Keeper, control: Control) -> Any:
    """Returns the exception, if the attempt failed."""
    before, error, row = Counts.of(keeper), None, None
    try:
        with claim as row:
            try:
                if is_async(handler.deliver):
                    control.call(handler.call_async, row)
                else:
                    handler.call(row, control)
            finally:
                ticket = current.get()
                error = sys.exception() or (ticket and ticket.error)
    except Exception as raised:
        error = raised
    after = Counts.of(keeper)
    if (after.failed, after.parked) == (before.failed, before.parked):
        return None
    handler.on_failure(row, error, after.parked > before.parked)
    return error


class _Inline(EventLoop):
    """Runs each coroutine to its end on the calling thread, all on one event loop."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._runner.run(coroutine, context=contextvars.copy_context())

    def close(self) -> None:
        self._runner.close()
