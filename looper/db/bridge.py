"""Run Looper's blocking code on an async engine, through SQLAlchemy's greenlets.

A connection of an async driver works only on the event loop that opened it. Each of Looper's own
has a loop to itself, so leases are renewed whatever the application's loop is doing.
"""

import asyncio
import contextlib
import importlib.util
import selectors
import sys
from collections.abc import Callable
from concurrent import futures
from contextvars import ContextVar
from typing import TypeVar

from sqlalchemy import Engine

from looper import aio, threads
from looper.db.internals import await_only, greenlet_spawn, in_greenlet
from looper.errors import ConfigError, LooperError

T = TypeVar("T")

# The loop on which the engine's own pool is used, for a thread that works on a handler's behalf.
home: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("looper_home", default=None)


def require_greenlet(what: str) -> None:
    if importlib.util.find_spec("greenlet") is None:
        raise ConfigError(f"{what} needs greenlet; run: pip install 'looper-worker[asyncio]'")


class Bridge:
    """Makes the calls that use one connection. For a blocking driver there is nothing to do."""

    def call(self, function: Callable[[], T]) -> T:
        return function()

    def close(self) -> None:
        pass


class PrivateLoop(Bridge):
    """Owns an event loop that runs only during a call, on the caller's thread."""

    def __init__(self) -> None:
        # Not epoll, whose state a forked child would share, and change as it exits.
        selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
        self._loop = asyncio.SelectorEventLoop(selector())
        aio.outlive_main_thread(self._loop)

    def call(self, function: Callable[[], T]) -> T:
        return off_loop(lambda: self._run(function))

    def _run(self, function: Callable[[], T]) -> T:
        task = self._loop.create_task(greenlet_spawn(function))
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # after Ctrl-C, or it would go on during the next call
                self._loop.run_until_complete(asyncio.wait([task]))
            del task  # its exception leads back to this frame

    def close(self) -> None:
        with contextlib.closing(self._loop):
            self.call(lambda: await_only(asyncio.sleep(0)))  # a transport closes in a callback


def bridge_for(engine: Engine) -> Bridge:
    return PrivateLoop() if engine.dialect.is_async else Bridge()


def synchronous(db: object) -> object:
    """What an AsyncEngine, AsyncConnection or AsyncSession wraps. Anything else, as it is."""
    if (module := sys.modules.get("sqlalchemy.ext.asyncio")) is None:
        return db
    if isinstance(db, module.async_scoped_session):
        db = db() if running_loop() else db.session_factory()
    if isinstance(db, module.AsyncSession):
        return db.sync_session
    if isinstance(db, module.AsyncConnection):
        return db.sync_connection or db.sync_engine
    return db.sync_engine if isinstance(db, module.AsyncEngine) else db


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def can_await() -> bool:
    """Whether this is blocking code that a coroutine has called through a greenlet."""
    return running_loop() is not None and "greenlet" in sys.modules and in_greenlet()


def off_loop(function: Callable[[], T]) -> T:
    """Call a function that blocks, where no event loop runs. This thread's goes on if it can."""
    if running_loop() is None:
        return function()
    if can_await():
        return await_only(aio.on_thread(function))
    return threads.start("looper-call", function).result()


def on_loop(loop: asyncio.AbstractEventLoop, function: Callable[[], T]) -> T:
    """Call a function that uses a connection of this loop's, from any thread."""
    if running_loop() is loop:
        return function()
    if loop.is_running():
        future = asyncio.run_coroutine_threadsafe(greenlet_spawn(function), loop)
        while loop.is_running() and not future.done():
            futures.wait([future], 0.05)
        if future.done() and not future.cancelled():
            return future.result()
        with contextlib.suppress(RuntimeError):  # it is closed
            future.cancel()
    raise LooperError("the event loop ended before the writes of claim.session were committed")
