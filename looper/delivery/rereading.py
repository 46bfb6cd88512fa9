"""A row that has waited since its claim may have been edited, so it is read again as it starts."""

import functools
import itertools
import threading
import time

from looper.db.outage import Outage
from looper.db.transaction import Transaction
from looper.db.types import Key, UserRow
from looper.delivery.leases import FRESH_SECONDS, Lease, Reading
from looper.ledger.flow.holds import Holds
from looper.ledger.ledger import Ledger
from looper.ledger.reread import reread

_LEAST_ROWS = 16


class Rereader:
    """Owns the turn to read, so that one reading serves all the slots that need it."""

    def __init__(self, ledger: Ledger, outage: Outage) -> None:
        self._ledger, self._outage = ledger, outage
        self._lock = threading.Lock()

    def read(self, lease: Lease, key: Key, holds: Holds) -> None:
        """Put a fresh reading of a row in `lease.readings`, and of those likely to start next."""
        with self._lock:
            if _is_fresh(lease, key):
                return
            readings = lease.readings
            used = sum(each not in lease.waiting for each in list(readings))
            stale = (k for k in list(lease.waiting) if k != key and not _is_fresh(lease, k))
            keys = [key, *itertools.islice(stale, max(_LEAST_ROWS, 2 * used))]
            try:
                work = functools.partial(self._still_runnable, lease, keys, holds)
                rows = lease.scope.run(self._ledger.run, work)
            except Exception as error:
                self._outage.failed("claim", error)
                rows = {}
            now, usable = time.monotonic(), self._ledger.target.rows.usable
            fresh = {k: each for k, each in readings.copy().items() if k in lease.waiting}
            for each in keys:
                row = lease.scope.run(usable, rows[each]) if each in rows else None
                fresh[each] = Reading(now, row)
            lease.readings = fresh

    def _still_runnable(
        self, lease: Lease, keys: list[Key], holds: Holds, tx: Transaction
    ) -> dict[Key, UserRow]:
        rows = reread(self._ledger, lease.token, keys, tx)
        for key in list(holds.barred(tx, rows.keys(), lease.groups)):
            del rows[key]
        return rows


def _is_fresh(lease: Lease, key: Key) -> bool:
    reading = lease.readings.get(key)
    return reading is not None and time.monotonic() - reading.at <= FRESH_SECONDS
