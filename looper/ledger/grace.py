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
        patient_until: Holders may have shared an outage, so none is evicted before then.
        owes_turns: A takeover is waiting for more of those.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cut_offs, self._failed = 0, False  # as of the last claim
        self._in_touch_at = time.monotonic()
        self._back_at = self.patient_until = -math.inf
        self.owes_turns = self._insists = False
        self._turns = deque([-math.inf] * _TURNS, maxlen=_TURNS)  # when each was given
        self._tries = 0  # at the next one

    def seconds(self) -> float:
        """The grace for an entry that has just been found expired, perhaps through an outage."""
        return max(self._ledger.grace, self._back_at + self._ledger.spec.lease - time.monotonic())

    def is_patient(self) -> bool:
        return time.monotonic() < self.patient_until

    def claim_begins(self, *, thorough: bool) -> None:
        """Call it with the connection in hand, so that this process writes nothing meanwhile."""
        self._notice_outage()
        self._insists = thorough  # its caller may make no other claim
        if self.owes_turns:
            if not self._tries:  # else the last try has shown that others get the lock
                time.sleep(_TURN_SECONDS)
            self._tries += 1

    def claim_ends(self, *, failed: bool) -> None:
        self._failed = failed
        if not failed:
            self._in_touch_at = time.monotonic()

    def _notice_outage(self) -> None:
        """A connection that was soon replaced is none, or frequent drops would stop takeovers."""
        ledger, now = self._ledger, time.monotonic()
        before, self._cut_offs = self._cut_offs, ledger.transactor.cut_offs
        away = now - self._in_touch_at
        if self._failed or (self._cut_offs != before and away > ledger.grace / 2):
            wait = min(max(away, ledger.grace), ledger.spec.lease)
            self._back_at, self.patient_until = now, max(self.patient_until, now + wait)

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
