"""One run of a worker: connect, dispatch, wait out outages, and wind down."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from looper import log, options
from looper.control import Control, control_of
from looper.errors import ConfigError
from looper.loop import AGAIN, Next, call_hook, lifecycle
from looper.outbox import wakeups
from looper.outbox.engines import single_connection, source_of
from looper.outbox.keeper import Keeper
from looper.outbox.ledger import Ledger
from looper.outbox.link import Busy
from looper.outbox.outage import Outage
from looper.outbox.private import PrivateLink
from looper.worker.dispatcher import Dispatcher
from looper.worker.settings import bind_of, handler_of, is_async, outbox_of
from looper.worker.slots import Slots, Threads

if TYPE_CHECKING:
    from looper.worker.worker import Worker


@dataclass(frozen=True)
class Counts:
    """How many outcomes of each kind a run recorded. `failed` leaves out rows that it parked."""

    delivered: int = 0
    failed: int = 0
    postponed: int = 0
    parked: int = 0

    @classmethod
    def of(cls, keeper: Keeper | None) -> "Counts":
        return cls(**{name: keeper.counts[name] for name in vars(cls())}) if keeper else cls()


class Run:
    """One `run()` or `drain()` of a worker."""

    def __init__(self, worker: "Worker", *, drain: bool) -> None:
        self._worker, self._drain = worker, drain
        self._control: Control = control_of(worker)
        self._stack = contextlib.ExitStack()
        self._keeper: Keeper | None = None
        self._slots: Slots | None = None
        self._dispatcher: Dispatcher | None = None
        self._failures = 0

    def work(self) -> Counts:
        if not self._control.working.acquire(blocking=False):
            raise ConfigError("this worker is running already; make another, or raise concurrency")
        try:
            return self._work()
        finally:
            self._control.working.release()

    def _work(self) -> Counts:
        worker = self._worker
        self._handler, self._outbox = handler_of(worker), outbox_of(worker)
        self._engine: Engine = bind_of(worker).engine
        self._handler = replace(self._handler, source=source_of(self._engine))
        if single_connection(self._engine.url):
            raise ConfigError(
                "a Worker's threads can't share an in-memory SQLite database; "
                "use a file or, in a test, looper.testing.drain(worker)"
            )
        self._sleep = options.seconds("sleep", worker.sleep)
        self._outage = Outage(str(getattr(self._outbox.table, "__name__", self._outbox.table)))
        self._control.details = lambda: worker._describe(self._details())
        with (
            lifecycle(worker, stop_timeout=worker.stop_timeout, pass_signal_on=self._drain),
            self._stack,
        ):
            # Before the loop counts as started, so that a mistake fails the start.
            self._guarded(self._connect)
            worker.loopme(self._turn, sleep=self._sleep)
        return Counts.of(self._keeper)

    def _connect(self) -> float:
        worker, control, stack = self._worker, self._control, self._stack
        link = PrivateLink(self._engine, self._outbox.lease)
        with link.hurried(lambda seconds: control.stopping and seconds > 1):
            worker._prepare(link)
            ledger = Ledger(link, self._outbox)
        stack.callback(link.close)
        self._keeper = keeper = Keeper(ledger, self._outage)
        stack.callback(keeper.shut_down)
        kind: Callable[..., Slots] = Threads
        if is_async(self._handler.deliver):
            from looper.worker.tasks import Tasks  # asyncio is slow to import

            kind = Tasks
        self._slots = kind(worker.concurrency, self._handler, keeper, control)
        stack.callback(self._slots.close)
        keeper.on_settled = control.wake
        keeper.on_failure = self._handler.on_failure
        if not self._drain:
            stack.callback(wakeups.watch(keeper, control.wake))
        self._dispatcher = Dispatcher(keeper, self._slots, control, worker.rate)
        stack.callback(self._dispatcher.close)
        control.before_pause = self._dispatcher.take_back
        return 0

    def _step(self) -> float:
        assert self._keeper and self._dispatcher
        self._worker._chores(self._keeper.ledger)
        return self._dispatcher.step(self._sleep, thorough=self._drain)

    def _turn(self) -> object:
        self._control.woken = False
        delay = self._guarded(self._step if self._dispatcher else self._connect)
        if self._dispatcher and self._dispatcher.exhausted:
            return Next.DONE
        if self._failures:
            self._control.wait(delay)
        elif delay:
            self._control.rest(delay)
        return AGAIN

    def _guarded(self, step: Callable[[], float]) -> float:
        """Wait out whatever is wrong with the database, and say so once."""
        try:
            delay = step()
        except (DBAPIError, Busy, OSError, ConfigError) as error:
            if isinstance(error, ConfigError) and self._keeper is None:
                raise
            if self._outage.failed("claim", error):
                self._control.last_error = log.summary(error)
                call_hook(self._worker, "on_error", error)
            self._failures += 1
            step_up = 0.005 if isinstance(error, Busy) else 0.05
            return min(step_up * self._failures, self._sleep, 1)
        self._failures = 0
        self._outage.passed("claim")
        return delay

    def _details(self) -> dict[str, Any]:
        slots = self._slots.slots if self._slots else []
        running = [ticket for slot in slots if (ticket := slot.ticket)]
        keys = [str(t.hold.keeper.ledger.rows.public_key(t.key)) for t in running]
        since = self._outage.since
        return vars(Counts.of(self._keeper)) | {
            "running": keys,
            "handled": sum(slot.finished for slot in slots),
            "handler_seconds": sum(slot.seconds for slot in slots),
            "overdue": len(self._slots.overdue()) if self._slots else 0,
            "outage_seconds": None if since is None else time.monotonic() - since,
        }
