"""Under a supervisor, each call of a handler is shown on the board, with its deadline."""

import math
import os
import sys
import threading
import time
import traceback
import types
from collections.abc import Coroutine, Generator, Iterator

from looper.control import Control
from looper.db.types import UserRow, Value
from looper.delivery.attempt import current
from looper.processes.board import Card, Place
from looper.processes.supervision import Stack
from looper.worker.handler import Handler

# Time for a cancellation to end the call, which would spare its process.
_GRACE = {Place.ON_THREAD: 0.25, Place.ON_LOOP: 0.5}
_DEEPEST = 100


class TimedCaller:
    """One slot's handler. Owns its card."""

    def __init__(self, handler: Handler, card: Card) -> None:
        self._handler, self.card, self._pid = handler, card, os.getpid()
        self._deadline, self._thread = math.inf, 0
        self._awaiting: Coroutine[Value, Value, None] | None = None

    def call(self, row: UserRow, control: Control) -> None:
        self._begin(Place.ON_THREAD, row)
        try:
            self._handler.call(row, control)
        finally:
            self._end()

    async def call_async(self, row: UserRow) -> None:
        self._begin(Place.ON_LOOP, row)
        try:
            await self._step_by_step(self._handler.call_async(row))
        finally:
            self._end()

    def stack_if_late(self) -> Stack | None:
        if time.monotonic() < self._deadline:
            return None
        if self._awaiting:
            frames = [(frame, frame.f_lineno) for frame in _frames_of(self._awaiting)]
        else:
            top = sys._current_frames().get(self._thread)
            frames = list(traceback.walk_stack(top))[::-1] if top else []
        innermost = frames[-_DEEPEST:]
        return [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in innermost]

    def _begin(self, place: Place, row: UserRow) -> None:
        attempt = current.get()
        assert attempt and self._handler.timeout
        timeout = self._handler.timeout(row) or math.inf
        self._deadline = time.monotonic() + timeout + _GRACE[place]
        self._thread = threading.get_ident()
        keys = [each.key for each in attempt.members]
        self.card.begin(place, self._deadline, timeout, attempt.lease.token, keys)

    def _end(self) -> None:
        if os.getpid() == self._pid:  # a child that the handler forked shares the memory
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


def _frames_of(coroutine: object) -> Iterator[types.FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)
