"""A looper inside its process: how it stands, and whether that is healthy."""

import abc
import contextlib
import dataclasses
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from looper.control import Control, Details, control_of
from looper.hosting.config.settings import Settings
from looper.hosting.health.report import Report, State
from looper.loop import Looper

_WORKER_STALL_SECONDS = 60


class Target(abc.ABC):
    """One daemon, as `status`, `pause` and the health port see it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.listeners: list[Callable[[Target], None]] = []  # each is called once it is loaded
        self._born = time.monotonic()

    def loaded(self) -> None:
        """Say that the application has been imported, so that threads may start."""
        for listener in self.listeners:
            listener(self)

    @abc.abstractmethod
    def pause(self, paused: bool) -> None: ...

    @abc.abstractmethod
    def report(self) -> Report: ...

    def _bare_report(self, state: State) -> Report:
        """What the process and the settings alone tell."""
        settings = self.settings
        return Report(
            settings.name,
            state,
            pid=os.getpid(),
            uptime=round(time.monotonic() - self._born, 3),
            log_file=str(settings.log_file) if settings.log_file else None,
            pid_file=str(settings.pid_path),
            directory=str(settings.directory),
        )


class Hosted(Target):
    """A target that runs in this process. `looper` is None until it has been imported."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.looper: Looper | None = None
        self.ready = False
        self._moved = self._born
        self._poll: float | None = None

    @property
    def control(self) -> Control:
        return Control() if self.looper is None else control_of(self.looper)

    def pause(self, paused: bool) -> None:
        if self.looper is not None and paused:
            self.looper.pause()
        elif self.looper is not None:
            self.looper.resume()

    def report(self) -> Report:
        control, settings = self.control, self.settings
        details = control.details()
        problems = self.stuck(details) + list(details.get("problems", ()))
        if (outage := details.get("outage_seconds") or 0) > settings.outage_timeout:
            problems.append(f"the database has been out of reach for {outage:.0f} s")
        if self.ready and not control.active:
            # Python waits for these before it exits.
            main = threading.main_thread()
            left = [t.name for t in threading.enumerate() if not t.daemon and t is not main]
            details = details | {"threads": left}
        return dataclasses.replace(
            self._bare_report(self._state()),
            memory=resident_memory(),
            last_poll=control.last_poll,
            last_error=control.last_error,
            problems=problems,
            details=details,
        )

    def stuck(self, details: Details) -> list[str]:
        """The problems that a new process would cure. Call it often: it times the polls."""
        control, now = self.control, time.monotonic()
        asleep = now < (control.overdue_at or 0)
        waiting = control.paused or control.stopping or not control.started.is_set()
        # Timed here, not from `last_poll`, which a change of the clock would upset.
        if asleep or waiting or control.last_poll != self._poll:
            self._poll, self._moved = control.last_poll, now
        # A Worker's jobs run beside its loop. In any other loop, a long call may be a long job.
        limit = self.settings.stall_timeout or (is_worker(details) and _WORKER_STALL_SECONDS)
        problems = []
        if limit and now - self._moved > limit:
            problems.append(f"the loop has been stalled for {now - self._moved:.0f} s")
        if (overdue := details.get("overdue")) and not self.settings.child:  # it will be killed
            problems.append(f"{overdue} handler(s) past the timeout")
        return problems

    def _state(self) -> State:
        control = self.control
        if control.stopping or (self.ready and not control.active):
            return "stopping"
        if not self.ready:
            return "starting"
        return "paused" if control.paused else "running"


def is_worker(details: Details) -> bool:
    """Whether these are the details of a looper that delivers rows from a table."""
    return "handled" in details


def resident_memory() -> int | None:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak
    return None
