"""The thread that watches hosted loopers, and tells the caller and systemd how they stand."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from looper.hosting.health.hosted import Hosted
from looper.hosting.process.streams import Descriptor
from looper.hosting.systemd import Notifier
from looper.threads import beside

# A loop whose first call raises ConfigError ends at once, and should fail its start.
_FIRST_CALL_SECONDS = 0.2


class Monitor:
    """Decides when the loopers are ready. After that it feeds the watchdog and follows the logs."""

    def __init__(
        self, hosted: Sequence[Hosted], logs: Sequence[Descriptor], on_ready: Callable[[], None]
    ) -> None:
        self._hosted, self._logs, self._on_ready = hosted, logs, on_ready
        self._systemd = Notifier()
        self._over = threading.Event()

    def running(self) -> contextlib.AbstractContextManager[None]:
        return beside("looper-health", self._run, self._over)

    def _run(self) -> None:
        if not self._await_loops():
            return
        for each in self._hosted:
            each.ready = True
        self._systemd.send("READY=1")
        self._on_ready()
        self._watch()

    def _await_loops(self) -> bool:
        """False if the run ended first."""
        controls = [each.control for each in self._hosted]
        while not all(control.last_poll or control.started.is_set() for control in controls):
            if self._over.wait(0.005):
                return False
        deadline = time.monotonic() + _FIRST_CALL_SECONDS
        while time.monotonic() < deadline and not all(control.overdue_at for control in controls):
            if self._over.wait(0.005):
                return False
        return True

    def _watch(self) -> None:
        watchdog, stopping = self._systemd.watchdog, False
        while not self._over.wait(min(0.5, self._systemd.interval)):
            for descriptor in self._logs:
                descriptor.follow()
            # An outage is left out: a restart would not cure it.
            stuck = [each.stuck(each.control.details()) for each in self._hosted]
            if watchdog and not any(stuck):
                self._systemd.send("WATCHDOG=1")
            if not stopping and all(each.control.stopping for each in self._hosted):
                stopping = True
                self._systemd.send("STOPPING=1")
