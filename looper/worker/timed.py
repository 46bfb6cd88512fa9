"""Under a supervisor, each call of a handler is shown on the board, with its deadline."""

import asyncio
import math
import os
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Coroutine, Generator, Iterator

from looper import aio
from looper.control import Control
from looper.db.types import UserRow, Value
from looper.delivery.attempt import current
from looper.processes.board import Card, Place
from looper.processes.supervision import Stack
from looper.worker.handler import Handler

# Time for a cancellation to end the call, which would spare its process.
_GRACE = {Place.ON_THREAD: 0.25, Place.ON_LOOP: 0.5}
_DEEPEST, _LOOK_SECONDS = 100, 0.02


class TimedCaller:
    """One slot's handler. Owns its card."""

    def __init__(self, handler: Handler, card: Card) -> None:
        self._handler, self.card, self._pid = handler, card, os.getpid()
        self._deadline, self._thread = math.inf, 0
        self._awaiting: Coroutine[Value, Value, None] | None = None
        self._helpers: _Helpers | None = None

    def call(self, row: UserRow, control: Control) -> None:
        helpers = self._begin(Place.ON_THREAD, row)
        try:
            self._handler.call(row, control)
        except TimeoutError:
            while helpers.outlast_the_call():
                time.sleep(_LOOK_SECONDS)
            raise
        finally:
            self._end()

    async def call_async(self, row: UserRow) -> None:
        helpers = self._begin(Place.ON_LOOP, row)
        try:
            await self._step_by_step(self._call_async(row, helpers))
        finally:
            self._end()

    async def _call_async(self, row: UserRow, helpers: "_Helpers") -> None:
        try:
            await self._handler.call_async(row)
        except TimeoutError:
            while helpers.outlast_the_call():
                await asyncio.sleep(_LOOK_SECONDS)
            raise

    def stack_if_late(self) -> Stack | None:
        if time.monotonic() < self._deadline:
            return None
        helper = self._helpers.first() if self._helpers else None
        if self._awaiting and not helper:
            frames = [(frame, frame.f_lineno) for frame in _frames_of(self._awaiting)]
        else:
            top = sys._current_frames().get(helper or self._thread)
            frames = list(traceback.walk_stack(top))[::-1] if top else []
        innermost = frames[-_DEEPEST:]
        return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in innermost]

    def _begin(self, place: Place, row: UserRow) -> "_Helpers":
        attempt = current.get()
        assert attempt and self._handler.timeout
        timeout = self._handler.timeout(row) or math.inf
        self._deadline = time.monotonic() + timeout + _GRACE[place]
        self._thread = threading.get_ident()
        keys = [each.key for each in attempt.members]
        self.card.begin(place, self._deadline, timeout, attempt.lease.token, keys)
        self._helpers = _Helpers(self.card)
        self._around = aio.around_thread_calls.set(self._helpers.wrap)
        return self._helpers

    def _end(self) -> None:
        aio.around_thread_calls.reset(self._around)
        if os.getpid() == self._pid:  # a child that the handler forked shares the memory
            assert self._helpers
            self._helpers.let_go()
            self._deadline, self._awaiting = math.inf, None
            self.card.move(Place.NOWHERE)

    @types.coroutine
    def _step_by_step(
        self, coroutine: Coroutine[Value, Value, None]
    ) -> Generator[Value, Value, None]:
        """Await it, and show when it has the event loop: one that blocks makes all others late."""
        step, value = coroutine.send, None
        while True:
            try:
                awaited = step(value)
            except StopIteration:
                return
            finally:
                value = None  # an exception would refer to this frame, and be kept alive by it
            self._awaiting = coroutine
            self.card.move(Place.AWAITING)
            try:
                step, value = coroutine.send, (yield awaited)
            except BaseException as error:
                step, value = coroutine.throw, error
            self._awaiting = None
            self.card.move(Place.ON_LOOP)


class _Helpers:
    """Owns the threads on which one call's `asyncio.to_thread` is running.

    No cancellation stops them. So after a timeout the call lasts as long as they do, and its row
    can't run again beside them. The card shows one, as it may be what holds the GIL.
    """

    def __init__(self, card: Card) -> None:
        self._card: Card | None = card
        self._own = _this_thread()
        self._running: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def wrap(self, function: Callable[[], Value]) -> Callable[[], Value]:
        def call() -> Value:
            self._note(self._running.append)
            try:
                return function()
            finally:
                self._note(self._running.remove)

        return call

    def first(self) -> int | None:
        return next((thread for _, thread in self._running.copy()), None)

    def outlast_the_call(self) -> bool:
        return bool(self._running)

    def let_go(self) -> None:
        """The card is for another call from now on."""
        with self._lock:
            self._card = None

    def _note(self, change: Callable[[tuple[int, int]], None]) -> None:
        with self._lock:
            change(_this_thread())
            if self._card:
                self._card.run_on(*(self._running[0] if self._running else self._own))


def _this_thread() -> tuple[int, int]:
    return threading.get_native_id(), threading.get_ident()


def _frames_of(coroutine: object) -> Iterator[types.FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)
