"""Calls on other threads.

The standard library's executors refuse work once the main thread has returned, while a worker on
another thread may go on for days.
"""

import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def start(name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "Future[T]":
    """Make one call on a new thread, with the caller's context variables."""
    future, call = prepared(functools.partial(function, *args, **kwargs))
    try:
        threading.Thread(target=call, name=name, daemon=True).start()
    except RuntimeError:  # no thread starts once Python is exiting
        call()
    return future


@contextlib.contextmanager
def beside(name: str, function: Callable[[], None], over: threading.Event) -> Iterator[None]:
    """Run `function` on a thread during the block. It must return once `over` is set."""
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def join(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(0.05)  # in steps, or Windows would run no signal handler


class ThreadPool:
    """Makes calls in the order given, on up to `size` threads that start as they are needed."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "Future[T]":
        future, call = prepared(functools.partial(function, *args, **kwargs))
        self._calls.put(call)
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._size:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        """Wait for the calls that were submitted."""
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            join(thread)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # it holds its arguments and its result
            self._idle.release()


def prepared(function: Callable[[], T]) -> "tuple[Future[T], Callable[[], None]]":
    """A future, and the call that settles it, with the caller's context variables."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    variables = contextvars.copy_context()

    def call() -> None:
        try:
            future.set_result(variables.run(function))
        except BaseException as error:
            future.set_exception(error)

    return future, call
