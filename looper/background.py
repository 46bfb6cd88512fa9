"""Run loopers on threads: one beside the application, or several under one set of signals."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from looper import log
from looper.control import LONGEST_BLOCK, control_of
from looper.signals import stop_on_signals


class _Runnable(Protocol):
    def run(self) -> None: ...


L = TypeVar("L", bound=_Runnable)

# A `run()` that never reaches `loopme` must not hold up the block for ever.
_START_WAIT = 5


class Background(Generic[L]):
    """What `Looper.background()` returns. An exception from `run()` is raised in the caller."""

    def __init__(self, looper: L) -> None:
        self._looper = looper
        self._control = control_of(looper)
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, ended: Callable[[], None] = lambda: None) -> None:
        name = type(self._looper).__name__

        def run() -> None:
            try:
                self._looper.run()
            except BaseException as error:
                self.error = error
                log.error("loop.crashed", looper=name, error=log.summary(error), exception=error)
            finally:
                ended()

        self._thread = threading.Thread(target=run, name=f"looper-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._control.stop()

    def join(self) -> None:
        """Wait for the thread to end, asking again in case `run()` goes on to a second loop."""
        while self._thread and self._thread.is_alive():
            self.stop()
            self._thread.join(0.05)
        self._control.stopping = False  # so that the looper can run again
        self._control.event_loop = None

    def __enter__(self) -> L:
        self.start()
        return self._await_start()

    def _await_start(self) -> L:
        assert self._thread
        for _ in range(_START_WAIT * 100):
            if self._control.started.wait(0.01) or not self._thread.is_alive():
                break
        if self.error:
            self.__exit__()
        return self._looper

    def __exit__(self, *_: object) -> None:
        self.join()
        error, self.error = self.error, None
        if error:
            raise error

    async def __aenter__(self) -> L:
        import asyncio

        from looper.aio import EventLoop, on_thread

        self._control.event_loop = EventLoop(asyncio.get_running_loop())
        self.start()
        try:
            return await on_thread(self._await_start)
        except asyncio.CancelledError:
            await on_thread(self.join)
            raise

    async def __aexit__(self, *_: object) -> None:
        from looper.aio import on_thread

        await on_thread(self.__exit__)


def run_together(runs: Sequence[Background[L]]) -> None:
    """Start each run, and return when all have ended, a signal came, or one has raised."""
    events: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True: a run ended. False: a signal.
    with stop_on_signals(lambda: events.put(False)):
        try:
            for run in runs:
                run.start(lambda: events.put(True))
            left = len(runs)
            while left and not any(run.error for run in runs):
                try:
                    if not events.get(timeout=LONGEST_BLOCK):
                        break
                    left -= 1
                except queue.Empty:
                    continue
        finally:
            for run in runs:
                run.stop()
            for run in runs:
                run.join()
    for run in runs:
        if run.error:
            raise run.error
