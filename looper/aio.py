"""The one event loop on which a looper's coroutines run."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class EventLoop:
    """The caller's event loop if one is lent, else one on a thread of its own."""

    def __init__(self, lent: asyncio.AbstractEventLoop | None = None) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = lent or self._runner.get_loop()
        self._thread = threading.Thread(target=self._serve, name="looper-async", daemon=True)
        self._tasks: set[Future[None]] = set()
        if not lent:
            self._thread.start()

    def _serve(self) -> None:
        with self._runner:
            self.loop.run_forever()

    def submit(self, awaitable: Awaitable[T]) -> "Future[T]":
        """Start `awaitable` from another thread."""
        future: Future[T] = Future()

        async def relay() -> None:
            try:
                future.set_result(await awaitable)
            except BaseException as error:  # SystemExit would otherwise end the event loop
                future.set_exception(error)

        self._start(relay())
        return future

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        self._tasks.add(task)  # asyncio holds tasks only weakly
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
