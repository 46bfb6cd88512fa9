"""Do for a long-lived process what Django does between requests.

The check is made when a piece of work first uses a connection. So it runs on whichever thread the
ORM does, also under an async handler, and costs nothing where the ORM is not used.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created

from looper.control import Control
from looper.outbox.claim import current

_TRUSTED_SECONDS = 1
_daemons: list[Control] = []
_thread = threading.local()


@contextlib.contextmanager
def in_daemon(control: Control) -> Iterator[None]:
    """Look after connections outside deliveries too, as this process serves no requests."""
    _daemons.append(control)
    try:
        yield
    finally:
        _daemons.remove(control)


def without_pool(settings: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
    return settings | {"OPTIONS": options}


def _work_in_hand() -> object:
    """Something that differs from one piece of work to the next. None outside Looper."""
    if (ticket := current.get()) is not None:
        return ticket.hold.token, ticket.key
    if _daemons:
        # Someone else's consume loop doesn't say where a message ends.
        return _daemons[-1].last_poll or time.monotonic() // _TRUSTED_SECONDS
    return None


class _Upkeep:
    """Stands in for the health check that Django calls before each query and transaction."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._djangos_check = wrapper, wrapper.close_if_health_check_failed
        self._work, self._checked = _work_in_hand(), time.monotonic()

    def __call__(self) -> None:
        wrapper, work = self._wrapper, _work_in_hand()
        if work is not None and wrapper.connection is not None and not wrapper.in_atomic_block:
            fresh, self._work = work != self._work, work
            if fresh and not wrapper.force_debug_cursor:
                wrapper.queries_log.clear()
            stale = fresh and time.monotonic() - self._checked > _TRUSTED_SECONDS
            # Not CONN_MAX_AGE: its default of 0 would mean a new connection for every row.
            if (stale or wrapper.errors_occurred) and wrapper.autocommit:
                self._checked, wrapper.errors_occurred = time.monotonic(), False
                if not wrapper.is_usable():
                    wrapper.close()
        self._djangos_check()


class _CloseWithThread:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._pid = wrapper, os.getpid()

    def __del__(self) -> None:
        # A fork drops the other threads' state too, and closing would end the parent's session.
        if self._wrapper.connection is not None and self._pid == os.getpid():
            with contextlib.suppress(Exception):
                self._wrapper.connection.close()


def _adopt(connection: Any, **_: object) -> None:
    if not isinstance(connection.close_if_health_check_failed, _Upkeep):
        connection.close_if_health_check_failed = _Upkeep(connection)
    ticket = current.get()
    if ticket is None or ticket.public or connection is not connections[connection.alias]:
        return  # only the connection of a worker's own thread needs more
    if connection.alias not in vars(_thread):
        vars(_thread)[connection.alias] = _CloseWithThread(connection)
    if connection.settings_dict["OPTIONS"].get("pool"):
        # A worker's thread keeps its connection, so a few of them would empty Django's pool.
        connection.close()
        connection.settings_dict = without_pool(connection.settings_dict)
        connection.connect()


connection_created.connect(_adopt)
for _open in connections.all(initialized_only=True):
    _adopt(_open)
