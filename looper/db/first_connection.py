"""SQLAlchemy learns about the server on an engine's first connection, and lets others pass it."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator

from sqlalchemy import Dialect, Engine

from looper import forks

_PATIENCE = 5  # the first may be waiting on a server that says nothing
_turns: "weakref.WeakKeyDictionary[Dialect, threading.Lock]" = weakref.WeakKeyDictionary()
_ready: weakref.WeakSet[Dialect] = weakref.WeakSet()


@contextlib.contextmanager
def one_first_connection(engine: Engine) -> Iterator[None]:
    """Enter it to connect. When it ends, the engine's dialect is ready for use."""
    dialect = engine.dialect
    if dialect in _ready:
        yield
        return
    turn = _turns.setdefault(dialect, threading.Lock())
    has_turn = turn.acquire(timeout=_PATIENCE)
    try:
        yield
        # The first may have been one of the application's, on another thread.
        deadline = time.monotonic() + _PATIENCE
        while not getattr(dialect, "default_isolation_level", None) and time.monotonic() < deadline:
            time.sleep(0.02)
        _ready.add(dialect)
    finally:
        if has_turn:
            turn.release()


forks.in_each_child(_turns.clear)
