"""A holder loses its rows only if it had the chance to renew them in its grace."""

import math
import time
from collections import deque

from looper.db.transaction import Transaction
from looper.ledger.ledger import Ledger
from looper.ledger.schema import IN_GRACE

# A holder that waits for the write lock tries it at least this often.
_TURN_SECONDS, _TURNS = 0.01, 10


class TurnsOwed(Exception):
    """The claim must let go of the write lock, and begin again."""


class Grace:
    """Owns the reasons to doubt that: a shared outage, and a write lock that was never free.

    Where there is one write lock, long writes may have kept it for the whole of a grace. So holders
    are first given *turns*: a claim leaves the lock alone for a moment, and then gets it.

    Attributes:
        owes_turns: A takeover is waiting for more of those.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cut_offs, self._back_at = 0, -math.inf  # when it was last back from an outage
        self.owes_turns = self._insists = False
        self._turns = deque([-math.inf] * _TURNS, maxlen=_TURNS)  # when each was given
        self._tries = 0  # at the next one

    @property
    def patient_until(self) -> float:
        """Holders may have shared an outage, so none is evicted for a grace from its end."""
        return self._back_at + self._ledger.grace

    def seconds(self) -> float:
        """The grace for an entry that has just been found expired.

        If an outage made it expire, its holder has used up none of its lease. This is granted only
        once, so connections that keep dropping can't put a takeover off for ever.
        """
        return max(self._ledger.grace, self._back_at + self._ledger.spec.lease - time.monotonic())

    def is_patient(self) -> bool:
        return time.monotonic() < self.patient_until

    def claim_begins(self, *, thorough: bool) -> None:
        """Call it with the connection in hand, so that this process writes nothing meanwhile."""
        if self._cut_offs != (cut_offs := self._ledger.transactor.cut_offs):
            self._cut_offs, self._back_at = cut_offs, time.monotonic()
        self._insists = thorough  # its caller may make no other claim
        if self.owes_turns:
            if not self._tries:  # else the last try has shown that others get the lock
                time.sleep(_TURN_SECONDS)
            self._tries += 1

    def none_expired(self) -> None:
        self.owes_turns = False

    def may_take_over(self, tx: Transaction) -> bool:
        """Whether the holders whose grace has run out count as dead."""
        ledger, sql = self._ledger, self._ledger.sql
        if self.is_patient():
            return False
        if ledger.transactor.borrowed or not ledger.transactor.dialect.in_process:
            return True
        tx.write()
        tries, self._tries = self._tries, 0
        if tries:
            self._turns.append(ledger.clock.now(tx))
        ended = f"flagged = {IN_GRACE} AND token IS NOT NULL AND held_until <= {sql.clock}"
        last_end = tx.scalar(f"SELECT max(held_until) FROM {sql.ledger} WHERE {ended}")
        self.owes_turns = last_end is not None and self._turns[0] < last_end - ledger.grace
        # A lock that was hard to get is not given up unused, or no other row would be claimed.
        if self.owes_turns and (tries <= 1 or self._insists):
            raise TurnsOwed
        return last_end is not None and not self.owes_turns
