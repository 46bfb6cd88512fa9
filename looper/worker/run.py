"""One run of a worker: connect, dispatch, wait out outages, and wind down."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from sqlalchemy.exc import DBAPIError

from looper import forks, log, options, tracing
from looper.aio import EventLoop
from looper.control import Details, control_of
from looper.db import bridge
from looper.db.checkout import Checkout
from looper.db.errors import Busy
from looper.db.outage import Outage
from looper.db.pool import OwnPool
from looper.db.resolve import single_connection
from looper.db.transaction import ORDINARY, Deadline
from looper.db.wakeups import Wakeups
from looper.delivery.holder import Counts, Holder
from looper.errors import ConfigError, LooperError
from looper.loop import AGAIN, Next, call_hook, lifecycle
from looper.processes import supervision
from looper.worker import settings
from looper.worker.dispatcher import Dispatcher
from looper.worker.events import WorkerEvents
from looper.worker.overdue import logging_overdue, overdue
from looper.worker.runners.base import Runner
from looper.worker.runners.threads import ThreadRunner
from looper.worker.settings import WorkerBase
from looper.worker.ward import Ward

_DRAIN_REFUSAL_SECONDS = 10
_UNENFORCED = (
    "a thread can't be killed, so a handler past its timeout is only logged; "
    "to have it killed, use `looper run` or `looper start` with --processes"
)


class Run:
    """One `run()` or `drain()` of a worker. It owns the parts, and closes them in order."""

    def __init__(self, worker: WorkerBase, *, drain: bool) -> None:
        self._worker, self._drain = worker, drain
        self._control = control = control_of(worker)
        self._deadline = Deadline(lock_wait=0.05, cancelled=lambda: control.stopping)
        self._parts = contextlib.ExitStack()
        self._holder: Holder | None = None
        self._runner: Runner | None = None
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
        handler, self._outbox = settings.handler_of(worker), settings.outbox_of(worker)
        bind, self._scope = settings.database_of(worker)
        if single_connection(bind.engine.url):
            raise ConfigError(
                "a Worker's threads can't share an in-memory SQLite database; "
                "use a file or, in a test, looper.testing.drain(worker)"
            )
        self._handler = settings.on_database(worker, handler, bind.engine)
        self._pool = OwnPool(bind.engine, self._outbox.lease, settings.finder_of(worker))
        self._sleep = options.seconds("sleep", worker.sleep)
        self._label = str(getattr(self._outbox.table, "__name__", self._outbox.table))
        self._outage = Outage(self._label)
        self._say_if_timeout_is_soft()
        self._control.details = lambda: worker._describe(self._details())
        with lifecycle(worker, stop_timeout=worker.stop_timeout, pass_signal_on=self._drain):
            close = forks.skipped_in_children(self._parts.close)
            try:
                # Before the loop counts as started, so that a mistake fails the start.
                self._guarded(self._connect)
                worker.loopme(self._turn, sleep=self._sleep)
            finally:
                close()
        return self._counts()

    def _connect(self) -> float:
        worker, control, parts = self._worker, self._control, self._parts
        opening = replace(self._deadline, lock_wait=5)
        worker._prepare(self._pool, opening)
        self._handler = replace(self._handler, traced=tracing.is_set_up())  # perhaps by `on_start`
        events = WorkerEvents(self._handler, control)
        self._outbox = settings.outbox_of(worker)  # what it has found may bear on the options
        holder = Holder(self._pool, self._outbox, events, outage=self._outage, deadline=opening)
        self._holder = holder
        parts.callback(self._pool.close)
        if self._pool.engine.dialect.is_async:
            self._settle_on(control.aio())
        parts.callback(events.close)
        parts.callback(holder.leases.let_lapse)
        parts.callback(holder.flush)
        self._runner = self._runner_class()(worker.concurrency, self._handler, holder, control)
        self._watch_timeouts(self._runner)
        parts.callback(self._runner.close)
        if not self._drain:
            parts.callback(self._watch(holder).close)
        self._dispatcher = Dispatcher(
            holder,
            self._runner,
            self._deadline,
            rate=worker.rate,
            sleep=self._sleep,
            drain=self._drain,
        )
        parts.callback(self._dispatcher.close)
        control.before_pause = self._dispatcher.take_back
        return 0

    def _settle_on(self, event_loop: EventLoop) -> None:
        """Keep `claim.session` to connections that work on the handlers' event loop."""
        bridge.home.set(event_loop.loop)  # the runner keeps this for each row
        if not event_loop.lent:
            self._pool.checkout = Checkout(event_loop.loop)
            self._parts.callback(self._pool.checkout.close)

    def _watch_timeouts(self, runner: Runner) -> None:
        if supervision.current:
            self._parts.enter_context(Ward(supervision.current, runner, self._scope).attached())
        if self._handler.timeout:
            self._parts.enter_context(logging_overdue(runner))

    def _say_if_timeout_is_soft(self) -> None:
        handler = self._handler
        if handler.timeout and not (supervision.current or settings.is_async(handler.deliver)):
            log.warning("timeout.unenforced", table=self._label, fix=_UNENFORCED)

    def _runner_class(self) -> type[Runner]:
        if not settings.is_async(self._handler.deliver):
            return ThreadRunner
        from looper.worker.runners.tasks import TaskRunner  # asyncio is slow to import

        return TaskRunner

    def _watch(self, holder: Holder) -> Wakeups:
        table, watcher = holder.ledger.target.table, self._pool.dialect.watcher

        def wake() -> None:
            if watcher and watcher.sees_every_write:
                holder.search.note_write()
            self._control.wake()

        return Wakeups(self._pool, table.facts.schema, table.label, wake)

    def _step(self) -> float:
        assert self._holder and self._dispatcher
        self._worker._chores(self._holder.ledger)
        if outbox := self._worker._new_table(self._holder.ledger):
            self._dispatcher.take_back()
            self._holder.change_spec(outbox, ORDINARY)
        return self._dispatcher.step()

    def _turn(self) -> object:
        self._control.woken = False
        delay = self._guarded(self._step if self._dispatcher else self._connect)
        if self._dispatcher and self._dispatcher.exhausted:
            return Next.DONE
        if self._drain and self._outage.refused_seconds > _DRAIN_REFUSAL_SECONDS:
            message = (
                f"the database goes on refusing to work on {self._label}: {self._outage.error}"
            )
            self._control.abort(LooperError(message))
        elif self._failures:
            self._control.wait(delay)
        elif delay:
            self._control.rest(delay)
        return AGAIN

    def _guarded(self, step: Callable[[], float]) -> float:
        """Wait out whatever is wrong with the database, and say so once."""
        try:
            delay = self._scope.run(step)
        except (DBAPIError, LooperError, OSError) as error:
            if isinstance(error, ConfigError) and self._holder is None:
                raise
            if self._outage.failed("claim", error):
                self._control.last_error = log.summary(error)
                call_hook(self._worker, "on_error", error)
            self._failures += 1
            step_up = 0.005 if isinstance(error, Busy) else 0.05
            if isinstance(error, Busy) and self._pool.dialect.in_process:
                return step_up  # there is no queue for that lock, and it may be free only briefly
            return min(step_up * self._failures, self._sleep, 1)
        self._failures = 0
        self._outage.passed("claim")
        return delay

    def _counts(self) -> Counts:
        return self._holder.counts() if self._holder else Counts()

    def _details(self) -> Details:
        runner, since = self._runner, self._outage.since
        attempts = [each for slot in runner.slots if (each := slot.attempt)] if runner else []
        running = [member for attempt in attempts for member in attempt.members]
        handled, seconds = runner.totals() if runner else (0, 0)
        return vars(self._counts()) | {
            "running": [str(each.holder.ledger.public_key(each.key)) for each in running],
            "table_paused": bool(self._holder and self._holder.paused),
            "handled": handled,
            "handler_seconds": seconds,
            "overdue": len(overdue(runner)) if runner else 0,
            "outage_seconds": None if since is None else time.monotonic() - since,
        }
