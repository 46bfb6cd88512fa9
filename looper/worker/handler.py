"""Call the user's handler, and see to it that its work is really done when the call ends."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from looper.control import Control
from looper.db.resolve import Source
from looper.db.types import UserRow, Value
from looper.delivery.attempt import current
from looper.errors import GiveUp


class Caller(Protocol):
    """A handler, or something around one."""

    def call(self, row: UserRow, control: Control) -> None: ...

    async def call_async(self, row: UserRow) -> None: ...


@dataclass(frozen=True)
class Handler:
    """The user's side of a delivery."""

    deliver: Callable[[UserRow], Value]
    on_failure: Callable[[UserRow, BaseException, bool], None]
    context: Callable[[], Value] | None
    timeout: Callable[[UserRow], float | None] | None  # for a row; None if no row has one
    batch_size: int = 0  # if `deliver` takes a list of rows
    source: Source | None = None
    traced: bool = False

    def call(self, row: UserRow, control: Control) -> None:
        """Deliver on this thread. What the handler leaves to await goes to the event loop."""
        if self.source:
            self.source.before_attempt()
        if self.context is None and not self.traced:
            if (result := self.deliver(row)) is not None:
                self._wait_for(result, row, control)
        else:
            with self.context() if self.context else contextlib.nullcontext(), self._span():
                self._wait_for(self.deliver(row), row, control)

    def _span(self) -> contextlib.AbstractContextManager[None]:
        """Inside the `context`, which may have chosen its parent."""
        attempt = current.get()
        return attempt.traced() if self.traced and attempt else contextlib.nullcontext()

    def _wait_for(self, result: Value, row: UserRow, control: Control) -> None:
        if _unfinished(result):
            control.call(self._finish_in_time, result, row)

    async def call_async(self, row: UserRow) -> None:
        if self.context is None and self.timeout is None and not self.traced:
            if self.source:
                await self.source.before_async_attempt()
            if (result := await self.deliver(row)) is not None:
                await _finish(result)
            return
        async with contextlib.AsyncExitStack() as stack:
            context: Value = self.context() if self.context else contextlib.nullcontext()
            if hasattr(context, "__aenter__"):
                await stack.enter_async_context(context)
            else:
                stack.enter_context(context)
            stack.enter_context(self._span())
            await self._finish_in_time(self.deliver(row), row)

    async def _finish_in_time(self, result: Value, row: UserRow) -> None:
        import asyncio  # slow to import, and a threaded worker may never need it

        if self.source:
            await self.source.before_async_attempt()
        seconds = self.timeout(row) if self.timeout else None
        try:
            async with asyncio.timeout(seconds) as limit:
                await _finish(result)
        except TimeoutError as error:
            if not limit.expired():
                raise
            message = f"the handler ran past its timeout of {seconds:g} s"
            raise TimeoutError(message) from error.__cause__


async def _finish(result: Value) -> None:
    while _unfinished(result):  # as after `return send(row)`, with no await
        result = await result


def _unfinished(result: Value) -> bool:
    if inspect.isawaitable(result):
        return True
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise GiveUp("the handler returned a generator, so its body never ran")
    return False
