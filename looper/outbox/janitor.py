"""One thread that closes idle connections, and cuts those whose server has gone silent."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

from sqlalchemy import Connection

_IDLE_SECONDS = 5


class Line:
    """A private connection. It lies in `idle` between transactions."""

    def __init__(self, connection: Connection, descriptor: int | None, idle: list["Line"]) -> None:
        self.connection, self.idle = connection, idle
        self.since = time.monotonic()
        self.overdue: Callable[[float], bool] | None = None  # set during a transaction
        # A copy, because the driver may close its own at any time, and the number be reused.
        self._socket = None
        if descriptor is not None:
            self._socket = socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM)

    def cut(self) -> None:
        """Make the driver's wait for an answer fail."""
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def retire(self) -> None:
        """Close the line, unless someone has just taken it."""
        with contextlib.suppress(ValueError):
            self.idle.remove(self)
            self.close()

    def close(self) -> None:
        self.let_go()
        hang_up(self.connection)

    def let_go(self) -> None:
        janitor.forget(self)
        if self._socket:
            self._socket.close()


def hang_up(connection: Connection) -> None:
    with contextlib.suppress(Exception):
        connection.invalidate()
        connection.close()


class _Janitor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: set[Line] = set()
        self._running = False
        self._inherited: list[Line] = []

    def watch(self, line: Line) -> None:
        with self._lock:
            self._lines.add(line)
            if not self._running:
                self._running = True
                threading.Thread(target=self._patrol, name="looper-janitor", daemon=True).start()

    def forget(self, line: Line) -> None:
        with self._lock:
            self._lines.discard(line)

    def _patrol(self) -> None:
        while True:
            time.sleep(0.25)
            with self._lock:
                lines = list(self._lines)
                self._running = bool(lines)
            if not lines:
                return
            for line in lines:
                overdue, seconds = line.overdue, time.monotonic() - line.since
                if overdue and overdue(seconds):
                    line.cut()
                elif seconds > _IDLE_SECONDS:
                    line.retire()

    def after_fork(self) -> None:
        # Kept, not closed: closing would end the parent's sessions too.
        self._inherited += self._lines
        for line in self._lines:
            line.idle.clear()
        self._lock, self._lines, self._running = threading.Lock(), set(), False


janitor = _Janitor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=janitor.after_fork)
