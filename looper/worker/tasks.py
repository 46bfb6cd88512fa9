"""Slots for async handlers: tasks on one event loop, which nothing here may block."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from looper.control import Control
from looper.outbox.claim import FRESH_SECONDS, Ticket, current
from looper.outbox.keeper import Keeper
from looper.worker.handler import Handler
from looper.worker.slots import Slot, Slots

# Handlers that never really wait would otherwise keep the event loop for a whole batch.
_TURN_SECONDS = 0.002
_REREADS = 16


class Tasks(Slots):
    def __init__(self, count: int, handler: Handler, keeper: Keeper, control: Control) -> None:
        super().__init__(count, handler, keeper, control)
        self._loop = control.aio().loop
        # Not the loop's own few threads: handlers that wait for a database lock could fill
        # those, and leave none for the commit that would free it.
        self._threads = ThreadPoolExecutor(count, "looper-aside")
        self._rereading = 0
        self._idle: list[asyncio.Future[None]] = []
        self._runs = [control.aio().submit(self._serve(slot)) for slot in self.slots]

    def _ring(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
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
        try:
            # A task for each row would cost more than the rest of its delivery, so there is a new
            # one only when a handler has left context variables set.
            while not self._closing:
                await self._loop.create_task(self._work(slot), context=self._variables.copy())
        except asyncio.CancelledError:
            self.control.stop()  # the event loop is shutting down
            raise

    async def _work(self, slot: Slot) -> None:
        turn, clean = time.monotonic(), True
        while clean and not self._closing:
            if (ticket := self._next(slot)) is None:
                self._idle.append(waiter := self._loop.create_future())
                await waiter
                turn = time.monotonic()
                continue
            token = current.set(ticket)
            try:
                fresh = slot.started - ticket.hold.claimed_at <= FRESH_SECONDS
                if fresh or await self._refresh(ticket):
                    slot.ticket = ticket
                    await self._run(ticket)
            except asyncio.CancelledError:
                if ticket.session is not None:
                    ticket.session.abandon()
                ticket.give_back()
                raise
            finally:
                slot.finish()
            current.reset(token)
            clean = _same(contextvars.copy_context(), self._variables)
            if slot.started - turn > _TURN_SECONDS:
                await asyncio.sleep(0)
                turn = time.monotonic()

    async def _refresh(self, ticket: Ticket) -> bool:
        # A thread for each of thousands would slow the event loop, and make the next batch stale.
        if self._rereading >= _REREADS:
            ticket.give_back()
            return False
        self._rereading += 1
        try:
            return bool(await self._aside(ticket.refresh))
        finally:
            self._rereading -= 1

    async def _run(self, ticket: Ticket) -> None:
        try:
            if self._lazy:
                ticket.open_session()
            await self.handler.call_async(ticket.row)
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the slot itself was cancelled: no fault of the row's
            return await self._conclude_aside(ticket, error)
        if ticket.ends_plainly():
            return ticket.hold.deliver(ticket.key)
        await self._conclude_aside(ticket, None)

    async def _conclude_aside(self, ticket: Ticket, error: BaseException | None) -> None:
        concluded = self._aside(self._conclude, ticket, error)
        try:
            await asyncio.shield(concluded)
        except asyncio.CancelledError:
            self.control.stop()  # it is on its way to be written, so it can't be given back
            await concluded


def _same(one: contextvars.Context, other: contextvars.Context) -> bool:
    try:
        return one == other
    except Exception:  # some values, such as arrays, refuse to be compared
        return False
