"""The state behind one looper: stop, pause and wake requests, and what it reports of itself."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from looper.aio import EventLoop

# Windows runs no signal handler while a thread waits on a lock. Elsewhere, neither does a signal
# that goes to another thread, or comes just as the wait begins.
LONGEST_BLOCK = 0.05 if sys.platform == "win32" else 0.25

# What a looper tells a host about itself, as JSON. "problems" lists any ill health.
Details = dict[str, Any]


class Control:
    """Requests set a flag and put to a `SimpleQueue`: all that is safe in a signal handler."""

    def __init__(self) -> None:
        self.active = False
        self.stopping = False
        self.paused = False
        self.woken = False
        self.failure: BaseException | None = None
        self.before_pause: Callable[[], None] = lambda: None
        self.working = threading.Lock()
        self.stop_timeout: float | None = None
        self.event_loop: EventLoop | None = None
        self._sleepers: set[queue.SimpleQueue[None]] = set()
        self._lock = threading.Lock()

        # For hosts to read. Times are from `time.time()`.
        self.started = threading.Event()  # set-up passed, and the loop runs
        self.last_poll: float | None = None
        self.last_error: str | None = None
        self.overdue_at: float | None = None  # monotonic; when a sleep in hand should have ended
        self.details: Callable[[], Details] = dict

    def __reduce__(self) -> tuple[type["Control"], tuple[()]]:
        return Control, ()  # a copied or pickled looper starts with fresh state

    def stop(self) -> None:
        self.stopping = True
        self.ring()

    def abort(self, error: BaseException) -> None:
        """Stop, and then raise `error` from the run: for a `sys.exit()` on another thread."""
        self.failure = error
        self.stop()

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self.ring()

    def wake(self) -> None:
        if not self.woken:
            self.woken = True
            self.ring()

    def ring(self) -> None:
        """Have every sleeper look again at what it waits for."""
        for sleeper in self._sleepers.copy():
            sleeper.put(None)

    def wait(self, seconds: float, until: Callable[[], bool] = bool) -> bool:
        """Sleep for `seconds`, or until a request makes `until` true. False on a stop."""
        deadline = time.monotonic() + seconds
        # Looked up now, as gevent may have replaced the class since this module was imported.
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sleepers.add(bell)
        try:
            while not (self.stopping or until()) and (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    bell.get(timeout=min(left, LONGEST_BLOCK))
        finally:
            self._sleepers.discard(bell)
        return not self.stopping

    def rest(self, seconds: float) -> None:
        """The loop's own sleep, which a wake or a pause also ends."""
        self.overdue_at = time.monotonic() + seconds
        self.wait(seconds, lambda: self.woken or self.paused)
        self.woken = False
        self.overdue_at = None

    def aio(self) -> "EventLoop":
        """Return the event loop for this run: the one that was lent, or else the shared one."""
        with self._lock:
            # In a forked child, no thread runs the parent's loop.
            if self.event_loop is None or self.event_loop.pid != os.getpid():
                from looper.aio import EventLoop  # asyncio is slow to import

                self.event_loop = EventLoop()
            return self.event_loop

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a user's function, and await it if it turns out to be async."""
        result = function(*args)
        if isinstance(result, Awaitable):
            return self.aio().submit(result).result()
        return result


def control_of(looper: object) -> Control:
    """Return a looper's state. It is made on first use, as the mixin has no `__init__`."""
    control: Control = vars(looper).get("_looper") or vars(looper).setdefault("_looper", Control())
    return control
