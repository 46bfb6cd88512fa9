"""Run a worker inside an async test."""

import os
from collections.abc import Coroutine
from datetime import datetime

from looper import testing
from looper.aio import EventLoop
from looper.control import control_of
from looper.db.bridge import require_greenlet, synchronous
from looper.db.internals import await_only, greenlet_spawn
from looper.delivery.holder import Counts
from looper.worker.worker import Worker


async def drain(
    worker: Worker, *, db: object = None, now: datetime | None = None, raise_errors: bool = True
) -> Counts:
    """As `looper.testing.drain`, with the handlers on the test's own event loop.

    With an AsyncSession or AsyncConnection as `db`, all happens inside its transaction.
    """
    require_greenlet("looper.asyncio.drain")
    control = control_of(worker)
    control.event_loop = _CallersLoop()
    try:
        return await greenlet_spawn(
            testing.drain, worker, db=synchronous(db), now=now, raise_errors=raise_errors
        )
    finally:
        control.event_loop = None


class _CallersLoop(EventLoop):
    """Awaits each coroutine in the task that called `drain`."""

    def __init__(self) -> None:
        self.pid, self.lent = os.getpid(), False

    def _start(self, coroutine: Coroutine[object, object, None]) -> None:
        await_only(coroutine)

    def close(self) -> None:
        pass
