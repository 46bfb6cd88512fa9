"""Start each call at a time that is booked for it, under a rate."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Collection, Mapping

from looper.db import scope
from looper.db.outage import Outage
from looper.db.types import Key
from looper.ledger.admission import Admission
from looper.ledger.flow.gate import Gate

_AFTER_TROUBLE, _AFTER_A_MISS = 0.2, 0.001


class Pacer:
    """Owns the times of one claim's calls, and books those that have none or have missed theirs.

    Args:
        lends: It is not known how soon the rows will run, so few are booked at first.
    """

    def __init__(self, gate: Gate, admission: Admission, outage: Outage, *, lends: bool) -> None:
        self._gate, self._outage, self._lends = gate, outage, lends
        self._starts = admission.starts
        self._groups: Mapping[Key, str] = admission.groups
        self._scope, self._booking = scope.current(), threading.Lock()
        gate.note_commit()

    def is_time(self, key: Key, now: float) -> bool:
        return 0 <= now - self._starts.get(key, math.inf) <= self._gate.tolerance

    def is_far_off(self, key: Key) -> bool:
        return key not in self._starts and self._gate.interval > self._gate.ledger.spec.lease

    def wait(self, key: Key, others: Collection[Key]) -> float:
        """Returns 0 at the call's time if that is near, and else how long until it is worth asking.

        `others` are the calls that have yet to start, which may be booked along with it.
        """
        tolerance = self._gate.tolerance
        with self._booking:
            missed = time.monotonic() > self._starts.get(key, -math.inf) + tolerance
            if missed and (wait := self._book(key, list(others))):
                return wait
            at = self._starts[key]
        time.sleep(max(at - time.monotonic(), 0))
        return 0 if time.monotonic() <= at + tolerance else _AFTER_A_MISS

    def _book(self, key: Key, others: list[Key]) -> float:
        gate, starts, count = self._gate, self._starts, len(others)
        if self._lends:
            used = starts.keys() - others - {key}
            count = 2 * len(used)
            for each in used:
                del starts[each]
        late = time.monotonic() - gate.tolerance
        unbooked = (each for each in others if starts.get(each, -math.inf) < late)
        calls = {k: self._groups.get(k, "") for k in [key, *itertools.islice(unbooked, count)]}
        try:
            work = functools.partial(gate.book_more, calls=calls)
            booked, wait = self._scope.run(gate.ledger.run, work)
        except Exception as error:
            self._outage.failed("claim", error)
            return _AFTER_TROUBLE
        starts.update(booked)
        gate.note_commit()
        return 0 if key in booked else max(wait, _AFTER_A_MISS)
