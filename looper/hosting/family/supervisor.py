"""The process that owns a family: its signals, its log, its port, and its word to systemd."""

import contextlib
import queue
import sys
from collections.abc import Callable, Sequence

assert sys.platform != "win32"

from looper import log
from looper.control import LONGEST_BLOCK
from looper.errors import LooperError
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.family.family import Family
from looper.hosting.family.reports import FamilyScraper, FamilyTarget
from looper.hosting.family.seat import describe_exit
from looper.hosting.process import logs
from looper.hosting.process.serving import exit_status, ignoring_reloads, prepare
from looper.hosting.process.streams import Descriptor
from looper.hosting.systemd import Notifier
from looper.signals import stop_on_signals


class Supervisor:
    """It never imports the targets. Each child runs `program`, and does that itself."""

    def __init__(self, targets: Sequence[Settings], program: Program) -> None:
        self._settings = targets[0]
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._family = Family(targets, program, on_change=lambda: self._bell.put(None))
        self.targets = [FamilyTarget(each, self._family, n) for n, each in enumerate(targets)]

    def serve(
        self,
        *,
        on_ready: Callable[[], None] = lambda: None,
        on_failure: Callable[[str], None] = lambda text: None,
    ) -> int:
        """As `serving.serve`, for the whole family."""
        status = exit_status(self._settings, lambda: self._host(on_ready), on_failure)
        if child := self._family.failed:  # it has said why, in the log that they share
            if child.answer.failure:
                on_failure(child.answer.failure)
            else:
                cause = describe_exit(child.status or 0)
                log.error("process.died", process=child.number, pid=child.pid, cause=cause)
            return 1
        return status

    def _host(self, on_ready: Callable[[], None]) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(ignoring_reloads())
            stack.enter_context(stop_on_signals(self._stop))
            descriptors = prepare(self._settings)
            logs.configure(self._settings)
            for each in self.targets:
                each.loaded()
            if self._settings.health_port:
                from looper.hosting.health.web import listening

                stack.enter_context(listening(self.targets, FamilyScraper(self._family).scrape))
            systemd = Notifier()  # only the first finds the socket in the environment
            try:
                self._run(descriptors, systemd, on_ready)
            except LooperError:
                self._stop()
                self._run(descriptors, systemd, on_ready)
                raise

    def _stop(self) -> None:
        self._family.stopping = True
        self._bell.put(None)

    def _run(
        self, descriptors: Sequence[Descriptor], systemd: Notifier, on_ready: Callable[[], None]
    ) -> None:
        family, was_ready, was_stopping = self._family, False, False
        while True:
            family.tend()
            if family.ready and not was_ready:
                systemd.send("READY=1")
                on_ready()
            if family.stopping and not was_stopping:
                systemd.send("STOPPING=1")
            was_ready, was_stopping = family.ready, family.stopping
            if family.is_over:
                return
            # Deaths and timeouts are dealt with here, so they are no cause for a restart.
            if systemd.watchdog and not any(child.answer.stalled for child in family.children):
                systemd.send("WATCHDOG=1")
            for descriptor in descriptors:
                descriptor.follow()
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=min(LONGEST_BLOCK, systemd.interval))
