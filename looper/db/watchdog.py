"""One thread that closes idle connections, and cuts those whose server has gone silent.

It knows every connection of Looper's own, so it also keeps them out of forked children.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Protocol

_PATROL_SECONDS = 0.25


class Watched(Protocol):
    def patrol(self) -> None: ...

    def before_fork(self) -> None: ...

    def in_child(self) -> None: ...


class Socket:
    """A way to end the driver's wait for an answer, from another thread."""

    def __init__(self, descriptor: int | None) -> None:
        self.was_cut = False
        self.overdue: Callable[[], bool] = bool  # replaced during a transaction
        self._descriptor = descriptor
        # A copy, because the driver may close its own at any time, and the number be reused. It
        # stays a number: a socket object would change the blocking mode that the two share.
        self._copy = None if descriptor is None else socket.dup(descriptor)
        self._lock = threading.Lock()

    def patrol(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._copy is not None and self.overdue():
                self.was_cut = True
                with socket.socket(fileno=socket.dup(self._copy)) as wrapped:
                    wrapped.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            copy, self._copy = self._copy, None
        if copy is not None:
            socket.close(copy)

    def before_fork(self) -> None:
        """Nothing: the parent goes on using it."""

    def in_child(self) -> None:
        """Point the driver at nothing, or it would end the parent's session, or keep it alive."""
        if self._copy is None or self._descriptor is None:
            return
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            if os.path.sameopenfile(self._copy, self._descriptor):
                os.dup2(nothing.fileno(), self._descriptor, inheritable=False)
        os.close(self._copy)
        self._copy = None


class Watchdog:
    """Owns the set of open connections. Its thread runs only while there are any."""

    def __init__(self) -> None:
        self.no_fork = threading.Lock()  # held during a fork
        self._lock = threading.Lock()
        self._watched: set[Watched] = set()
        self._running = False
        self._inherited: list[Watched] = []
        self._forking = threading.local()

    def watch(self, watched: Watched) -> None:
        with self._lock:
            self._watched.add(watched)
            if not self._running:
                with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting
                    threading.Thread(target=self._run, name="looper-watchdog", daemon=True).start()
                    self._running = True

    def forget(self, watched: Watched) -> None:
        with self._lock:
            self._watched.discard(watched)

    def _run(self) -> None:
        while self._patrol():
            time.sleep(_PATROL_SECONDS)

    def _patrol(self) -> bool:
        with self._lock:
            watched = list(self._watched)
            self._running = bool(watched)
        for each in watched:
            each.patrol()
        return bool(watched)

    def before_fork(self) -> None:
        self._forking.locked = self.no_fork.acquire(timeout=1)
        for each in self._watched.copy():
            each.before_fork()

    def after_fork_in_parent(self) -> None:
        if self._forking.locked:
            self.no_fork.release()

    def after_fork_in_child(self) -> None:
        # Kept, so that no finalizer closes them.
        self._inherited += self._watched
        for each in self._watched:
            each.in_child()
        self.no_fork, self._lock = threading.Lock(), threading.Lock()
        self._watched, self._running = set(), False


watchdog = Watchdog()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=watchdog.before_fork,
        after_in_parent=watchdog.after_fork_in_parent,
        after_in_child=watchdog.after_fork_in_child,
    )
