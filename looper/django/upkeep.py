"""Do between rows what Django does between requests: drop dead connections, and empty the log.

Not by `close_old_connections`: `CONN_MAX_AGE` is 0 by default, so each row would connect anew.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

_TRUSTED_SECONDS = 1


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.wrappers: list[BaseDatabaseWrapper] = []
        self.checked_at = -math.inf
        self.clears_log = False  # on the application's threads, the log may be a request's


_thread = _ThreadState()


def without_pool(settings: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
    return settings | {"OPTIONS": options}


@contextlib.contextmanager
def handler_thread() -> Iterator[None]:
    """Give a thread of Looper's its own connections, and close them when it ends."""
    for alias, settings in connections.settings.items():
        # The thread keeps its connection, so a few such threads would empty Django's pool.
        if settings["OPTIONS"].get("pool"):
            wrapper = connections.create_connection(alias)
            wrapper.settings_dict = without_pool(settings)
            connections[alias] = wrapper
    _thread.clears_log = True
    try:
        yield
    finally:
        for wrapper in connections.all(initialized_only=True):
            _close(wrapper)


def check_thread() -> None:
    """Close this thread's dead connections, so that the next query opens a new one."""
    now = time.monotonic()
    stale = now - _thread.checked_at > _TRUSTED_SECONDS
    if stale:
        _thread.checked_at, _thread.wrappers = now, _wrappers()
    for wrapper in _thread.wrappers:
        if wrapper.connection is None or not wrapper.autocommit:
            continue  # a transaction is its owner's to end
        if _thread.clears_log:
            clear_log(wrapper)
        if stale or wrapper.errors_occurred:
            wrapper.errors_occurred = False
            if not wrapper.is_usable():
                _close(wrapper)


class OrmThread:
    """The thread on which `sync_to_async` runs the queries of async handlers."""

    def __init__(self) -> None:
        self._wrappers: list[BaseDatabaseWrapper] = []
        self._checked_at = -math.inf

    async def check(self) -> None:
        """As `check_thread`, but going there only when there may be something to do."""
        now = time.monotonic()
        if now - self._checked_at > _TRUSTED_SECONDS:
            self._checked_at = now
        elif not any(map(_needs_care, self._wrappers)):
            return
        # Once the main thread has returned it takes no work, which is no fault of the row's.
        with contextlib.suppress(RuntimeError):
            await sync_to_async(self._check_there)()

    def _check_there(self) -> None:
        _thread.clears_log, _thread.checked_at = True, -math.inf
        check_thread()
        self._wrappers = _thread.wrappers


def _needs_care(wrapper: BaseDatabaseWrapper) -> bool:
    logged = bool(wrapper.queries_log) and not wrapper.force_debug_cursor
    return wrapper.connection is not None and (wrapper.errors_occurred or logged)


def _wrappers() -> list[BaseDatabaseWrapper]:
    """This thread's, for every alias. None is opened."""
    found = []
    for alias in connections:
        with contextlib.suppress(ImproperlyConfigured):  # an unused alias may lack its driver
            found.append(connections[alias])
    return found


def clear_log(wrapper: BaseDatabaseWrapper) -> None:
    if not wrapper.force_debug_cursor:  # as under assertNumQueries
        wrapper.queries_log.clear()


def _close(wrapper: BaseDatabaseWrapper) -> None:
    with contextlib.suppress(Error):
        wrapper.close()
