"""Leave this process's counts in `looper_flow`, if that exists, for the page's chart."""

import contextlib
import time

from sqlalchemy.exc import DBAPIError

from looper.db.transaction import Deadline, Transaction
from looper.delivery.recorder import Recorder
from looper.errors import LooperError
from looper.ledger import outcome
from looper.ledger.flow.store import TALLY_SECONDS, FlowRow, Kind, Store

_SECONDS = 1
_NOTHING = "0 0"
_NO_WAIT = Deadline(lock_wait=0, silence=5)


class Tally:
    """Owns what was last written. It writes at most once a second, and nothing while idle."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._written = _NOTHING
        self._due_at = time.monotonic() + _SECONDS

    def write(self, *, now: bool = False) -> None:
        search, counts = self._recorder.search, self._recorder.counts
        if not search.holds.has_table or not (now or time.monotonic() >= self._due_at):
            return
        failures = counts[outcome.Kind.FAILED] + counts[outcome.Kind.PARKED]
        note = f"{counts[outcome.Kind.DELIVERED]} {failures}"
        self._due_at = time.monotonic() + _SECONDS
        if note == self._written or search.ledger.transactor.borrowed:
            return
        ledger, store = search.ledger, Store(search.ledger.sql)

        def write(tx: Transaction) -> None:
            if self._written == _NOTHING:
                store.purge(tx)
            ends_at = ledger.clock.now(tx) + TALLY_SECONDS
            store.extend(tx, [FlowRow(store.own, Kind.TALLY, str(ledger.worker_id), ends_at, note)])

        with contextlib.suppress(DBAPIError, LooperError):  # no row depends on it
            ledger.transactor.run(write, _NO_WAIT)
            self._written = note
