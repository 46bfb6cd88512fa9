"""A holder loses its rows only if it had the chance to renew them in its grace."""

import math
import time
from collections import deque

from looper.db.transaction import Deadline, Transaction
from looper.ledger.ledger import Ledger
from looper.ledger.schema import IN_GRACE

# A holder that waits for the write lock tries it at least this often.
_TURN_SECONDS, _TURNS = 0.01, 10


class TurnsOwed(Exception):
    """End the transaction, call `Grace.give_turns`, and try again."""


class Grace:
    """Owns the reasons to doubt that: a shared outage, and a write lock that was never free."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cut_offs, self._patient_until = 0, -math.inf
        self._turns = deque([-math.inf] * _TURNS, maxlen=_TURNS)  # when each was given
        self._last_start = -math.inf  # of the graces that have been seen to run out

    @property
    def patient_until(self) -> float:
        """Holders may have shared an outage, so they get the whole grace from its end."""
        if self._cut_offs != self._ledger.transactor.cut_offs:
            self._cut_offs = self._ledger.transactor.cut_offs
            self._patient_until = time.monotonic() + self._ledger.grace
        return self._patient_until

    def is_patient(self) -> bool:
        return time.monotonic() < self.patient_until

    def may_take_over(self, tx: Transaction) -> bool:
        """Whether the holders whose grace has run out count as dead."""
        ledger, sql = self._ledger, self._ledger.sql
        if self.is_patient():
            return False
        if ledger.transactor.borrowed or not ledger.transactor.dialect.in_process:
            return True
        # There is one write lock, and long writes may have kept it for the whole of a grace.
        tx.write()
        ended = f"flagged = {IN_GRACE} AND token IS NOT NULL AND held_until <= {sql.clock}"
        last_end = tx.scalar(f"SELECT max(held_until) FROM {sql.ledger} WHERE {ended}")
        if last_end is None:
            return False
        self._last_start = last_end - ledger.grace
        if self._turns[0] < self._last_start:
            raise TurnsOwed
        return True

    def give_turns(self, deadline: Deadline) -> None:
        """Leave the write lock to others, until it has been found free often enough."""

        def give_turn(tx: Transaction) -> float:
            time.sleep(_TURN_SECONDS)  # with the connection, so that this process writes nothing
            tx.write()
            return self._ledger.clock.now(tx)

        for _ in range(_TURNS):
            if self._turns[0] < self._last_start:  # some may be left from a try that met a lock
                self._turns.append(self._ledger.run(give_turn, deadline))
