"""The rows that this process holds, from their claim until they are settled."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from looper.db import scope
from looper.db.outage import Outage
from looper.db.transaction import Deadline
from looper.db.types import Key, UserRow
from looper.delivery.pacer import Pacer
from looper.delivery.turns import Turns
from looper.ledger.draft import ClaimedBatch
from looper.ledger.ledger import Held, Ledger
from looper.ledger.renew import renew
from looper.ledger.write import Grant

FRESH_SECONDS = 0.1  # a row that has waited longer is read again before it starts


class Reading(NamedTuple):
    at: float
    row: UserRow  # None if it is no longer due, or no longer held


class Lease:
    """The rows of one claim.

    Attributes:
        keys: Those that are not settled yet.
        waiting: Those that have not started, in order. Whoever pops one decides its fate.
        queued: Those that a worker has put in line for its slots, with their rows.
        readings: Of those that have been read again.
        delivered: The recorder's inbox for the usual outcome.
        results: What handlers have left to be stored with their rows' outcomes.
    """

    def __init__(self, batch: ClaimedBatch) -> None:
        self.token, self.witness, self.present = batch.token, batch.witness, batch.present
        self.attempts, self.doomed = batch.attempts, batch.doomed
        self.scope = scope.current()
        self.waiting = dict.fromkeys(batch.keys, True)
        self.keys = set(self.waiting)
        self.queued: deque[tuple[Key, UserRow]] = deque()
        self.readings: dict[Key, Reading] = {}
        self.delivered: list[Key] = []
        self.results: dict[Key, str] = {}
        self.announced = False  # the recorder has been told of its inbox
        self.doubtful = False  # an outcome may have been committed though its commit failed
        self.groups, self.share = batch.admission.groups, batch.admission.share
        self.pacer: Pacer | None = None  # under a rate
        self.turns = Turns.of(batch, self.keys)
        self.has_holds = False  # some outcome holds a group, or the outbox
        self.claimed_at = self.renewed_at = self.used_at = time.monotonic()


class Leases:
    """Owns the held keys, and renews them."""

    def __init__(self) -> None:
        self._leases: dict[int, Lease] = {}
        self._lock = threading.Lock()
        self.distrusted_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self._leases)

    def add(self, batch: ClaimedBatch) -> Lease:
        lease = Lease(batch)
        if lease.keys:
            with self._lock:
                self._leases[lease.token] = lease
        return lease

    def settled(self, lease: Lease, keys: Collection[Key]) -> None:
        with self._lock:
            lease.keys.difference_update(keys)
            for key in keys if lease.results else ():
                lease.results.pop(key, None)
            lease.used_at = time.monotonic()
            if not lease.keys:
                self._leases.pop(lease.token, None)

    def all(self) -> list[Lease]:
        with self._lock:
            return list(self._leases.values())

    def held(self) -> Held:
        with self._lock:
            return {token: list(lease.keys) for token, lease in self._leases.items()}

    def count(self) -> int:
        """How many rows are claimed and not yet settled."""
        return sum(len(lease.keys) for lease in self.all())

    def grant(self, lease: Lease) -> Grant:
        witness = lease.witness
        waits = witness is not None and any(witness.key in each.waiting for each in self.all())
        return Grant(lease.token, witness, waits, lease.turns, lease.results)

    def waiting_in_turn(self) -> int:
        """How many rows that go in turn have been handed to slots, and have not started."""
        return sum(
            len(lease.waiting) for lease in self.all() if lease.turns and lease.turns.handed_out
        )

    def distrust(self) -> None:
        """Have every row that has not started be read again first."""
        self.distrusted_at = time.monotonic()
        for lease in self.all():
            lease.claimed_at, lease.readings = -math.inf, {}

    def let_lapse(self) -> None:
        """Stop renewing, and forget every row. Other workers will recover them."""
        leases, self._leases, self._lock = self._leases, {}, threading.Lock()
        for lease in list(leases.values()):
            lease.keys.clear()
            lease.waiting.clear()

    def renew(self, ledger: Ledger, outage: Outage) -> Exception | None:
        """Once any lease is a sixth of the way through, renew all but the youngest together.

        Returns the error, if that failed.
        """
        now, period = time.monotonic(), ledger.spec.lease / 6
        with self._lock:
            due = [each for each in self._leases.values() if now - each.renewed_at > period / 2]
            held = {lease.token: list(lease.keys) for lease in due}
        if not any(now - lease.renewed_at > period for lease in due):
            outage.passed("renew")
            return None
        deadline = Deadline(ledger.grace, silence=max(ledger.grace / 2, 1), urgent=True)
        try:
            work = functools.partial(renew, ledger, held)
            renewed = set(due[-1].scope.run(ledger.run, work, deadline))
        except Exception as error:
            outage.failed("renew", error)
            return error
        outage.passed("renew")
        with self._lock:
            for lease in due:
                if lease.keys <= renewed:  # an entry that was locked is tried at the next tick
                    lease.renewed_at = now
        return None
