"""Keep the seats filled, and pass each death on to those who will take over its rows."""

import dataclasses
import math
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

assert sys.platform != "win32"

from looper import log
from looper.errors import LooperError
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.family.child import Child, child_settings
from looper.hosting.family.link import Order, Pause
from looper.hosting.family.seat import Seat, describe_exit
from looper.processes.supervision import DEATHS_KEPT, Death

COUNTS = ("delivered", "failed", "postponed", "parked", "handled", "handler_seconds")
_OBEY_SECONDS, _LAST_RITES_SECONDS = 1, 20


class Family:
    """Owns the children. Hold `lock` to read it from another thread.

    Attributes:
        children: Those in the seats, and those that are retiring beside their replacements.
        departed: For each target, the counts of the children that have ended.
        ready: Every seat has had a loop running.
        failed: The child that could not start, before that.
    """

    def __init__(
        self, targets: Sequence[Settings], program: Program, on_change: Callable[[], None]
    ) -> None:
        # Or a replacement would follow a `current` link to another release than its siblings'.
        self._targets = [dataclasses.replace(t, directory=t.directory.resolve()) for t in targets]
        self._program, self._on_change = program, on_change
        self.lock = threading.RLock()
        self.seats = [Seat(number + 1) for number in range(targets[0].processes or 1)]
        self.children: list[Child] = []
        self.departed = [Counter[str]() for _ in targets]
        self.paused = [False for _ in targets]
        self.last_error: str | None = None
        self.ready = self.stopping = False
        self.failed: Child | None = None
        self._deaths: deque[Death] = deque(maxlen=DEATHS_KEPT)
        self._last_overrun = self._inherited = 0
        self._give_up_at = math.inf

    @property
    def is_over(self) -> bool:
        return not self.children and (self.stopping or all(s.finished for s in self.seats))

    def tend(self) -> None:
        """Deal with whatever has happened since the last call."""
        now = time.monotonic()
        with self.lock:
            for child in list(self.children):
                self._inherited = max(self._inherited, child.answer.inherited)
                if child.status is not None:
                    self._bury(child, child.status, now)
            if self.stopping:
                return self._wind_down(now)
            up = [s.finished or bool(s.child and s.child.answer.ready) for s in self.seats]
            self.ready |= all(up)
            # The first starts alone, so that a mistake is reported once, and set-up does not race.
            for seat in self.seats if self.ready or up[0] else self.seats[:1]:
                seat.note_time(now)
                if self._is_vacant(seat) and now >= seat.fill_at:
                    self._fill(seat, now)
        return None

    def pause(self, target: int, paused: bool) -> None:
        """Returns once the children have heard, or have had a while to."""
        with self.lock:
            self.paused[target] = paused
            told = [(child, child.tell(Pause(target, paused))) for child in self.children]
        deadline = time.monotonic() + _OBEY_SECONDS
        for child, answered in told:
            if child.answer.holder:  # any other will hear before its first claim
                answered.wait(max(deadline - time.monotonic(), 0))

    def _is_vacant(self, seat: Seat) -> bool:
        if seat.child is None:
            return not seat.finished
        # Its other rows may take long. One that is too large is not joined by another.
        return seat.child.retiring == "timeout" and len(self.children) < 2 * len(self.seats)

    def _fill(self, seat: Seat, now: float) -> None:
        targets = [child_settings(each, seat.number) for each in self._targets]
        orders: list[Order] = [Pause(n, True) for n, paused in enumerate(self.paused) if paused]
        try:
            child = Child(targets, self._program, [*orders, *self._deaths], self._on_change)
        except OSError as error:
            cause = f"can't start a process: {log.summary(error)}"
            if not self.ready:
                raise LooperError(cause) from None
            return self._note_death(seat, None, cause, now)
        seat.child, seat.starts = child, seat.starts + 1
        self.children.append(child)
        return log.info("process.started", process=seat.number, pid=child.pid)

    def _bury(self, child: Child, status: int, now: float) -> None:
        self.children.remove(child)
        for counts, report in zip(self.departed, child.answer.reports, strict=False):
            counts.update({name: report.details[name] for name in COUNTS if name in report.details})
        self._report_death(child)
        seat = self.seats[(child.number or 0) - 1]
        if seat.child is not child:
            return
        seat.child, answer = None, child.answer
        has_run = answer.ready or any(report.last_poll for report in answer.reports)
        cause = (answer.failure or describe_exit(status)).splitlines()[-1]
        crashed = status < 0 and status != -signal.SIGTERM  # which ends one that is still starting
        if child.retiring == "stop" and crashed and not child.overruns:
            log.error("process.died", process=seat.number, pid=child.pid, cause=cause)
        if child.overruns or child.retiring in ("stop", "timeout"):
            return
        if answer.status == 0 and has_run and not (child.retiring or answer.signalled):
            seat.finished = True
            log.info("process.finished", process=seat.number, pid=child.pid)
        elif not (self.ready or (has_run and answer.failure is None)):
            self.failed, self.stopping = self.failed or child, True
        elif child.retiring != "memory" or answer.status != 0:
            self._note_death(seat, child.pid, cause, now)
        elif not any(report.details.get("handled") for report in answer.reports):
            self._note_death(seat, child.pid, "past max_memory, with no row done", now)

    def _note_death(self, seat: Seat, pid: int | None, cause: str, now: float) -> None:
        wait = seat.note_death(cause, now)
        self.last_error = f"process {seat.number} died: {cause}"
        log.error("process.died", process=seat.number, pid=pid, cause=cause, restart_in=wait)

    def _report_death(self, child: Child) -> None:
        if child.answer.holder:
            number = self._deaths[-1].number + 1 if self._deaths else 1
            unwritten = child.answer.unwritten
            self._deaths.append(Death(child.answer.holder, number, child.overruns, unwritten))
            self._last_overrun = number if child.overruns else self._last_overrun
            for sibling in self.children:
                sibling.tell(self._deaths[-1])

    def _wind_down(self, now: float) -> None:
        """If the last child was killed for a timeout, another is needed to record that failure."""
        is_owed = self._inherited < self._last_overrun and now < self._give_up_at
        if is_owed and not self.children and self._give_up_at == math.inf:
            self._give_up_at, self.paused = now + _LAST_RITES_SECONDS, [True for _ in self.paused]
            self._fill(self.seats[0], now)
        elif not (is_owed and self._give_up_at < math.inf):
            for child in self.children:
                child.retire("stop")
