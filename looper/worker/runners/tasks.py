"""Slots for async handlers: tasks on one event loop, which nothing here may block."""

import asyncio
import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from looper.control import Control
from looper.delivery.attempt import Attempt, current
from looper.delivery.holder import Holder
from looper.threads import ThreadPool
from looper.worker.handler import Handler
from looper.worker.runners.base import Runner, Slot

T = TypeVar("T")

# Handlers that never really wait would otherwise keep the event loop for a whole batch.
_TURN_SECONDS = 0.002


class TaskRunner(Runner):
    """Each slot has an outer task, which only the event loop's owner cancels, and an inner one.

    Handlers run in the inner one, and may do to it what they like.
    """

    def __init__(self, count: int, handler: Handler, holder: Holder, control: Control) -> None:
        super().__init__(count, handler, holder, control)
        self._loop, self._lent = control.aio().loop, control.aio().lent
        # Not the loop's own few threads: handlers that wait for a database lock could fill
        # those, and leave none for the commit that would free it.
        self._threads = ThreadPool("looper-aside", count)
        self._rereading = asyncio.Lock()
        self._idle: list[asyncio.Future[None]] = []
        self._runs = [control.aio().submit(self._serve(slot)) for slot in self.slots]

    def ring(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
            self._loop.call_soon_threadsafe(self._wake, count)

    def _wake(self, count: int) -> None:
        while count and self._idle:
            if not (waiter := self._idle.pop()).done():
                waiter.set_result(None)
                count -= 1

    def join(self) -> None:
        for run in self._runs:
            run.exception()
        self._threads.close()

    async def _serve(self, slot: Slot) -> None:
        outer, slot.thread = _this_task(), threading.get_ident()
        # A task for each row would cost more than the rest of its delivery, so there is a new
        # one only when a handler has cancelled it, or has left context variables set.
        while not self.closing:
            try:
                await self._loop.create_task(self._work(slot, outer), context=self.variables.copy())
            except asyncio.CancelledError:
                if not self._is_shutting_down(outer):
                    outer.uncancel()
            if self._is_shutting_down(outer):
                self.control.stop()
                raise asyncio.CancelledError

    def _is_shutting_down(self, outer: "asyncio.Task[object]") -> bool:
        return self._lent and outer.cancelling() > 0

    async def _work(self, slot: Slot, outer: "asyncio.Task[object]") -> None:
        task, turn, clean = _this_task(), time.monotonic(), True
        while clean and not self.closing:
            attempt = self.next_attempt(slot)
            if attempt is None:
                self._idle.append(waiter := self._loop.create_future())
                await waiter
                turn = time.monotonic()
                continue
            token = current.set(attempt)
            try:
                if (
                    attempt.may_start(slot.started) or await self._prepare(attempt)
                ) and attempt.start():
                    slot.attempt = attempt
                    await self._run(slot, attempt, outer)
            finally:
                if attempt.lease.turns or attempt.lease.share:
                    self.pass_turn(slot, attempt)
                slot.finish()
            current.reset(token)
            clean = not task.cancelling() and _same(contextvars.copy_context(), self.variables)
            if slot.started - turn > _TURN_SECONDS:
                await asyncio.sleep(0)
                turn = time.monotonic()

    async def _prepare(self, attempt: Attempt) -> bool:
        try:
            async with self._rereading:  # one reading serves many slots
                if not (attempt.is_fresh(time.monotonic()) or await self._aside(attempt.refresh)):
                    return False
            return attempt.may_start(time.monotonic()) or await self._aside(attempt.prepare)
        except asyncio.CancelledError:
            attempt.give_back()
            raise

    async def _run(self, slot: Slot, attempt: Attempt, outer: "asyncio.Task[object]") -> None:
        try:
            if attempt.error is None:
                if self.lazy:
                    attempt.open_session()
                await slot.caller.call_async(attempt.row)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self._is_shutting_down(outer):
                attempt.error, attempt.released = None, True  # no fault of the row's
                return await self._aside(lambda: attempt.finish(None))
            return await self._aside(functools.partial(self.finish, attempt, error))
        if attempt.ends_plainly():
            return attempt.finish(None)
        return await self._aside(lambda: self.finish(attempt, None))

    async def _aside(self, function: Callable[[], T]) -> T:
        """Call `function` on a thread. A thread can't be cancelled, so neither can this."""
        call = asyncio.wrap_future(self._threads.submit(function))
        while not call.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(call)
        return call.result()


def _this_task() -> "asyncio.Task[object]":
    task = asyncio.current_task()
    assert task
    return task


def _same(one: contextvars.Context, other: contextvars.Context) -> bool:
    try:
        return one == other
    except Exception:  # some values, such as arrays, refuse to be compared
        return False
