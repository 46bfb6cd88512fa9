"""Decide when a child must stop claiming, when it must be killed, and which calls are to blame.

Pure: the caller passes the time and what it sees.
"""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

assert sys.platform != "win32"

from looper.hosting.family.link import Answer
from looper.hosting.family.threads import Activity
from looper.processes.board import Call, Place

FROZEN_SECONDS = 0.5
# Others can take a row once it has gone unrenewed for a lease, less the time between renewals.
_SHARE_OF_LEASE = 2 / 3


class Sight(NamedTuple):
    """A child at one moment.

    Attributes:
        lease: The shortest that its workers have.
        silence: For how long it has not answered.
    """

    now: float
    calls: Sequence[Call]
    lease: float
    silence: float
    answer: Answer


class Verdict(NamedTuple):
    """With culprits and no `kill`, it is to stop claiming.

    Attributes:
        frozen: It can't run Python.
        lapsing: It is killed because its leases are about to run out.
    """

    culprits: Sequence[Call] = ()
    kill: bool = False
    frozen: bool = False
    lapsing: bool = False


class Timekeeper:
    """Owns the time for which a child has had nothing left to do but record its outcomes."""

    def __init__(self, watch: Callable[[Collection[int]], Activity]) -> None:
        self._watch = watch
        self._idle_since = math.inf

    def judge(self, sight: Sight) -> Verdict:
        late = _late(sight.calls, sight.now)
        lapsing = sight.silence > _SHARE_OF_LEASE * sight.lease
        if lapsing or (late and sight.silence > FROZEN_SECONDS):
            return self._of_frozen(sight, lapsing)
        # Until the child has said that they are late, they may be waiting for the GIL.
        late = [call for call in late if call.card in sight.answer.stacks]
        return Verdict(late, kill=self._is_done(sight, late))

    def _of_frozen(self, sight: Sight, lapsing: bool) -> Verdict:
        activity = self._watch({call.native_thread for call in sight.calls})
        calls = [call for call in sight.calls if call.native_thread not in activity.waiting]
        if late := _late(calls, sight.now):
            return Verdict(late, kill=True, frozen=True)
        if not lapsing:
            return Verdict()
        suspects = [call for call in calls if call.place != Place.AWAITING]
        suspects = [c for c in suspects if c.native_thread in activity.spinning] or suspects
        return Verdict(suspects if len(suspects) == 1 else (), kill=True, frozen=True, lapsing=True)

    def _is_done(self, sight: Sight, late: Sequence[Call]) -> bool:
        """Whether every other row that can finish has, and has been recorded."""
        stuck = list(late)
        if any(call.place == Place.ON_LOOP for call in late):
            stuck += [call for call in sight.calls if call.place == Place.AWAITING]
        answer, rows = sight.answer, sum(call.rows for call in stuck)
        if not (late and answer.has_stopped_claiming and answer.running <= rows):
            self._idle_since = math.inf
            return False
        # An outage must not make finished rows run again. A stop waits just as long for one.
        self._idle_since = min(self._idle_since, sight.now)
        return not answer.unrecorded or sight.now - self._idle_since > sight.lease


def _late(calls: Sequence[Call], now: float) -> list[Call]:
    """While one coroutine has the event loop, the others can't even be cancelled."""
    is_taken = any(call.place == Place.ON_LOOP for call in calls)
    return [c for c in calls if c.deadline < now and not (is_taken and c.place == Place.AWAITING)]
