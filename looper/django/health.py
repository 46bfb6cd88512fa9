"""Django's own health checks, in a `DaemonCommand`, where no request ever asks for one.

Someone else's consume loop doesn't say where a message ends. So once a second each connection is
marked as unchecked, and Django tests it before its next query, as `CONN_HEALTH_CHECKS` would.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from looper.django.upkeep import clear_log
from looper.loop import check_callable
from looper.threads import beside

_TRUSTED_SECONDS = 1


class HealthChecks:
    """Owns the list of the process's connections, for as long as its command runs."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[BaseDatabaseWrapper] = weakref.WeakSet()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        over = threading.Event()
        for wrapper in connections.all(initialized_only=True):
            self._note(wrapper)
        connection_created.connect(self._note)
        try:
            with beside("looper-django", lambda: self._tick(over), over):
                yield
        finally:
            connection_created.disconnect(self._note)
            for wrapper in self._known():
                wrapper.health_check_enabled = wrapper.settings_dict["CONN_HEALTH_CHECKS"]

    def before_each(self, work: Callable[[], object]) -> Callable[[], object]:
        """`work` for a loop, in which a connection that broke in one call is new in the next."""
        check_callable("work", work)

        def call() -> object:
            for wrapper in self._known():
                if wrapper.errors_occurred:
                    _ask_for_check(wrapper)
            for wrapper in connections.all(initialized_only=True):
                clear_log(wrapper)
            return work()

        return call

    def _note(self, connection: BaseDatabaseWrapper, **_signal: object) -> None:
        with self._lock:
            self._wrappers.add(connection)

    def _known(self) -> list[BaseDatabaseWrapper]:
        with self._lock:
            return list(self._wrappers)

    def _tick(self, over: threading.Event) -> None:
        while not over.wait(_TRUSTED_SECONDS):
            for wrapper in self._known():
                _ask_for_check(wrapper)


def _ask_for_check(wrapper: BaseDatabaseWrapper) -> None:
    # Inside a transaction that has failed, a sound connection would fail the check too. On one
    # that is being opened, the check would begin a transaction before autocommit could be set.
    if wrapper.autocommit and wrapper.connection is not None:
        wrapper.health_check_enabled = True
        wrapper.health_check_done = False
