"""A holder loses its rows only if it had the chance to renew them in its grace."""

import math
import time
from collections import deque

from looper.db.transaction import Deadline, Transaction
from looper.ledger.ledger import Ledger
from looper.ledger.schema import IN_GRACE

# A holder that waits for the write lock tries it at least this often.
_TURN_SECONDS, _TURNS = 0.01, 10


class Grace:
    """Owns the reasons to doubt that: a shared outage, and a write lock that was never free."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cut_offs, self._patient_until = 0, -math.inf
        self._turns = deque([-math.inf] * _TURNS, maxlen=_TURNS)  # when each was given
        self._last_end = -math.inf  # of the graces that have been seen to run out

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
        self._last_end = -math.inf if last_end is None else last_end
        return last_end is not None and not self.owes_turns

    @property
    def owes_turns(self) -> bool:
        """Whether a takeover waits for `give_turns`."""
        return self._turns[0] < self._last_end

    def give_turns(self, deadline: Deadline) -> None:
        """Leave the write lock to others, until it has been found free often enough."""

        def give_turn(tx: Transaction) -> float:
            time.sleep(_TURN_SECONDS)  # with the connection, so that this process writes nothing
            tx.write()
            return self._ledger.clock.now(tx)

        for _ in range(_TURNS):
            if self.owes_turns:
                self._turns.append(self._ledger.run(give_turn, deadline))
        self._last_end = -math.inf  # in case the clock was set back, and the turns seem too early
