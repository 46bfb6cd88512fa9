"""The one event loop on which the coroutines of a process's loopers run."""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from looper import threads
from looper.forks import in_each_child

T = TypeVar("T")

# Wraps each function that this context gives to an executor, on a loop of Looper's.
around_thread_calls: contextvars.ContextVar[
    Callable[[Callable[[], Any]], Callable[[], Any]] | None
] = contextvars.ContextVar("looper_around_thread_calls", default=None)


class EventLoop:
    """One run's use of an event loop: the application's if it is lent, else the shared one."""

    def __init__(self, lent: asyncio.AbstractEventLoop | None = None) -> None:
        self.lent = lent is not None
        self.pid = os.getpid()
        self._tasks: set[Future[None]] = set()
        self._thread: _LoopThread | None = None
        if lent is None:
            self._thread = _shared.acquire()
            lent = self._thread.loop
        self.loop = lent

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

    def _start(self, coroutine: Coroutine[object, object, None]) -> None:
        task = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        self._tasks.add(task)  # asyncio holds tasks only weakly
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            thread.release()


class _LoopThread:
    """An event loop on a thread, and the count of the runs that use it.

    It outlives them, as an async engine or client stays bound to the loop that first used it.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        outlive_main_thread(self.loop)
        self.thread = threading.Thread(target=self._serve, name="looper-async", daemon=True)
        self.nested = _Shared()
        self._users = 0
        self._lock = threading.Lock()
        self.thread.start()

    def _serve(self) -> None:
        while True:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                continue  # it stays in the task that raised it, and other loopers need the loop

    def acquire(self) -> None:
        with self._lock:
            self._users += 1

    def release(self) -> None:
        """The last run to end cancels the tasks that were left behind, as `asyncio.run` would."""
        with self._lock:
            self._users -= 1
            if self._users or not self.thread.is_alive():
                return
            # Scheduled under the lock, so that it sees no task of a later run.
            done: Future[None] = Future()
            self.loop.call_soon_threadsafe(self._cancel_tasks, done)
        done.result()

    def _cancel_tasks(self, done: "Future[None]") -> None:
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks:
            task.cancel()
        ended = asyncio.gather(asyncio.sleep(0), *tasks, return_exceptions=True)
        ended.add_done_callback(lambda _: done.set_result(None))


class _Shared:
    """A `_LoopThread` that starts on first use."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._running: _LoopThread | None = None

    def acquire(self) -> _LoopThread:
        with self._lock:
            running = self._running = self._running or _LoopThread()
        if running.thread is threading.current_thread():
            return running.nested.acquire()  # a coroutine that runs a looper blocks its own loop
        running.acquire()
        return running


_shared = _Shared()
in_each_child(_shared.forget)


def on_thread(function: Callable[[], T]) -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, whose pool refuses work once the main thread has returned."""
    # Not `threads.start`, which may make the call here, and so block the event loop.
    future, call = threads.prepared(function)
    threading.Thread(target=call, name="looper-call", daemon=True).start()
    return asyncio.wrap_future(future)


async def to_the_end(call: "asyncio.Future[T]") -> T:
    """Await what can't be cancelled. A cancellation that came meanwhile is raised after it."""
    cancellation = None
    while not call.done():
        try:
            await asyncio.wait([call])
        except asyncio.CancelledError as error:
            cancellation = error
    try:
        return call.result()
    finally:
        if cancellation:
            raise cancellation


def outlive_main_thread(loop: asyncio.AbstractEventLoop) -> None:
    """Keep `asyncio.to_thread` and name look-ups working once the main thread has returned."""
    in_pool = loop.run_in_executor

    def run_in_executor(
        executor: Executor | None, func: Callable[..., T], *args: object
    ) -> "asyncio.Future[T]":
        wrap = around_thread_calls.get()
        # The class can't be imported once the main thread has returned.
        if wrap and (executor is None or isinstance(executor, futures.ThreadPoolExecutor)):
            func, args = wrap(functools.partial(func, *args)), ()
        try:
            return in_pool(executor, func, *args)
        except RuntimeError as error:
            if executor is not None or "shutdown" not in str(error):
                raise
        return on_thread(functools.partial(func, *args))

    loop.run_in_executor = run_in_executor  # type: ignore[method-assign]
