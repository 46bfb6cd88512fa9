"""Slots for async handlers: tasks on one event loop, which nothing here may block."""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from looper.control import Control
from looper.outbox.claim import FRESH_SECONDS, Ticket, current
from looper.outbox.keeper import Keeper
from looper.outbox.outcomes import DELIVERED
from looper.worker.slots import Handler, Slot, Slots

# Handlers that never really wait would otherwise keep the event loop for a whole batch.
_TURN_SECONDS = 0.002


class Tasks(Slots):
    def __init__(self, count: int, handler: Handler, keeper: Keeper, control: Control) -> None:
        super().__init__(count, handler, keeper, control)
        self._loop = control.aio().loop
        # Not the loop's own few threads: handlers that wait for a database lock could fill
        # those, and leave none for the commit that would free it.
        self._threads = ThreadPoolExecutor(count, "looper-aside")
        self._idle: list[asyncio.Future[None]] = []
        self._runs = [control.aio().submit(self._serve(slot)) for slot in self.slots]

    def _ring(self, count: int) -> None:
        self._loop.call_soon_threadsafe(self._wake, count)

    def _wake(self, count: int) -> None:
        for _ in range(min(count, len(self._idle))):
            if not (waiter := self._idle.pop()).done():
                waiter.set_result(None)

    def _join(self) -> None:
        for run in self._runs:
            run.exception()
        self._threads.shutdown()

    def _aside(self, function: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
        run = contextvars.copy_context().run
        return self._loop.run_in_executor(self._threads, run, function, *args)

    async def _serve(self, slot: Slot) -> None:
        ready, control, clock = self.ready, self.control, time.monotonic
        deliver = self.handler.deliver
        if self.handler.context is not None or self.handler.timeout is not None:
            deliver = functools.partial(deliver_wrapped, self.handler)
        turn = clock()
        while not self._closing:
            try:
                ticket = ready.popleft()
            except IndexError:
                control.wake()
                self._idle.append(waiter := self._loop.create_future())
                await waiter
                turn = clock()
                continue
            if len(ready) == self.low_water:
                control.wake()
            slot.started = started = clock()
            if control.stopping or control.paused:
                ticket.give_back()
            elif started - ticket.hold.claimed_at <= FRESH_SECONDS or await self._aside(
                ticket.refresh
            ):
                slot.ticket = ticket
                await self._run(ticket, deliver)
                slot.ticket = None
            ended = clock()
            slot.seconds += ended - started
            slot.finished += 1
            if ended - turn > _TURN_SECONDS:
                await asyncio.sleep(0)
                turn = clock()

    async def _run(self, ticket: Ticket, deliver: Any) -> None:
        current.set(ticket)
        try:
            if self._lazy:
                ticket.open_session()
            result = await deliver(ticket.row)
            if result is not None:
                await finish_await(result)
        except BaseException as error:
            await self._aside(self._conclude, ticket, error)
            if not isinstance(error, Exception | asyncio.CancelledError):
                self.control.stop()  # sys.exit() in a handler
        else:
            if self._is_plain(ticket):
                self.keeper.submit((ticket.hold, ticket.key, DELIVERED))
            else:
                await self._aside(self._conclude, ticket, None)


async def deliver_wrapped(handler: Handler, row: Any) -> None:
    """Run an async handler inside its context and its timeout."""
    async with contextlib.AsyncExitStack() as stack:
        if handler.context is not None:
            context = handler.context()
            if hasattr(context, "__aenter__"):
                await stack.enter_async_context(context)
            else:
                stack.enter_context(context)
        seconds = handler.timeout(row) if handler.timeout else None
        try:
            async with asyncio.timeout(seconds) as limit:
                await finish_await(handler.deliver(row))
        except TimeoutError as error:
            if limit.expired():
                raise TimeoutError(
                    f"the handler ran past its timeout of {seconds:g} s"
                ) from error.__cause__
            raise


async def finish_await(result: Any) -> None:
    while asyncio.iscoroutine(result):  # `return send(row)`, with no await
        result = await result
