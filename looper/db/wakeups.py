"""Hints that a table has changed. They only shorten a sleep: polling still finds every row."""

import contextlib
import threading
from collections.abc import Callable

from looper import threads
from looper.db.connection import PooledConnection
from looper.db.pool import LEAST_PATIENCE, OwnPool

_RECHECK_SECONDS = 30


class Wakeups:
    """Calls `wake` when rows may have arrived, from a thread with a connection of its own."""

    def __init__(
        self, pool: OwnPool, schema: str | None, table: str, wake: Callable[[], None]
    ) -> None:
        self._pool, self._schema, self._table, self._wake = pool, schema, table, wake
        self._over = threading.Event()
        if pool.dialect.watcher is not None:
            threads.start("looper-wake", self._run)

    def close(self) -> None:
        self._over.set()

    def _run(self) -> None:
        while not self._over.is_set():
            pause = 1
            with contextlib.suppress(Exception):
                pooled = self._pool.connect(lambda seconds: seconds > LEAST_PATIENCE)
                pooled.put_back()
                try:
                    pause = self._watch(pooled)
                finally:
                    pooled.retire()
            self._over.wait(pause)

    def _watch(self, pooled: PooledConnection) -> int:
        """Returns how long to wait before watching again."""
        assert pooled.dialect.watcher
        watcher = pooled.dialect.watcher(pooled.dialect, pooled.connection)
        if not _using(pooled, lambda: watcher.start(self._schema, self._table)):
            return _RECHECK_SECONDS
        self._wake()
        while not self._over.is_set():
            watcher.wait()
            if _using(pooled, watcher.changed):
                self._wake()
        return 0


def _using(pooled: PooledConnection, call: Callable[[], bool]) -> bool:
    if not pooled.take():
        raise ConnectionError("the connection was closed for a fork")
    try:
        return pooled.bridge.call(call)
    finally:
        pooled.put_back()
