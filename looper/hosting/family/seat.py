"""A place for one worker, which is filled again whenever its process ends."""

import signal
import sys
from dataclasses import dataclass

assert sys.platform != "win32"

from looper.hosting.family.child import Child

_STEADY_SECONDS = 10  # a process that has run for this long ends a run of deaths
_UNHEALTHY_DEATHS = 3
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30


@dataclass
class Seat:
    """Owns the count of its deaths. `child` is None between one process and the next.

    Attributes:
        finished: Its process ended by its own choice, and is not to be replaced.
    """

    number: int
    child: Child | None = None
    starts: int = 0
    finished: bool = False
    fill_at: float = 0
    _deaths: int = 0
    _last_death: str = ""

    def note_time(self, now: float) -> None:
        child = self.child
        if child and child.answer.ready and now - child.born > _STEADY_SECONDS:
            self._deaths = 0

    def note_death(self, cause: str, now: float) -> float:
        """Returns the wait for the next process. One row may well kill two, so they cost none."""
        self._deaths, self._last_death = self._deaths + 1, cause
        doublings = min(self._deaths - _UNHEALTHY_DEATHS, 10)
        wait = min(_FIRST_WAIT * 2.0**doublings, _LONGEST_WAIT) if doublings >= 0 else 0
        self.fill_at = now + wait
        return wait

    @property
    def problem(self) -> str | None:
        if self._deaths < _UNHEALTHY_DEATHS:
            return None
        return f"keeps dying ({self._deaths} times in a row; the last time: {self._last_death})"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return names.get(-status, f"signal {-status}")
