"""Searches that ask the gate what they may take."""

import math
import time

from looper.db.transaction import Deadline, Transaction
from looper.db.types import Key
from looper.ledger import idle
from looper.ledger.draft import Demand, Draft
from looper.ledger.flow.allowance import Allowance
from looper.ledger.flow.gate import Gate
from looper.ledger.flow.sharing import POLL_SECONDS
from looper.ledger.flow.upkeep import Upkeep
from looper.ledger.ledger import Ledger
from looper.ledger.line import LineSearch
from looper.ledger.search import Search


class GatedSearch(Search):
    """Owns the gate. Without `paced`, it ignores the rates."""

    def __init__(self, ledger: Ledger, *, paced: bool = True) -> None:
        self._paced, self._upkeep = paced, Upkeep(ledger)
        super().__init__(ledger)

    def _start_over(self) -> None:
        super()._start_over()
        self.gate = Gate(self.ledger, paced=self._paced)

    def prepare(self, deadline: Deadline) -> None:
        super().prepare(deadline)
        self._upkeep.run(deadline)

    def _take_suspect(self, tx: Transaction, draft: Draft, demand: Demand) -> None:
        key, allowance = next(iter(self.suspects)), self._open(tx, draft, demand, lock=True)
        if self._admits(tx, draft, allowance, key):
            super()._take_suspect(tx, draft, demand)
        else:
            del self.suspects[key]  # it will be found again
        self._close(tx, draft, demand, allowance)

    def _admits(self, tx: Transaction, draft: Draft, allowance: Allowance, key: Key) -> bool:
        return allowance.rows() > 0

    def _open(self, tx: Transaction, draft: Draft, demand: Demand, *, lock: bool) -> Allowance:
        """Ask the gate what this claim may take."""
        patient = self.retries.grace.is_patient()
        allowance = self.gate.look(tx, demand.capacity, lock=lock, patient=patient)
        draft.admission.slots, draft.admission.in_turn = allowance.slots, allowance.in_turn
        if lock:
            draft.locked_others = True
            self._begin_locking()
        return allowance

    def _close(self, tx: Transaction, draft: Draft, demand: Demand, allowance: Allowance) -> None:
        """Book the claim's calls, and say when it is worth claiming again."""
        admission, paced = draft.admission, allowance.is_paced()
        admission.closed = not allowance.rows()
        self._upkeep.needed |= bool(draft.keys)
        if draft.keys:
            self.gate.store.stamp_gates(tx)
        if draft.keys and self.gate.tolerance < math.inf:
            calls = {key: admission.groups.get(key, "") for key in draft.keys}
            if demand.capacity.rows_in_call > 1:
                firsts = {group: key for key, group in reversed(calls.items())}
                calls = {key: group for key, group in calls.items() if firsts[group] == key}
            admission.starts = self.gate.book(tx, allowance.timetable, calls)
        if None in allowance.holds:
            admission.expect(time.monotonic() + allowance.holds[None], paced=False)
        elif paced and (draft.keys or not demand.thorough or self._has_due_row(tx, draft)):
            admission.expect(time.monotonic() + allowance.timetable.seconds_to_next(), paced=True)
        if sharing := allowance.sharing:
            kept_out = admission.closed and not (draft.keys or paced or allowance.holds)
            if kept_out and sharing.is_short and self._has_due_row(tx, draft):
                sharing.wait(tx, self.ledger.clock.now(tx))
            else:
                sharing.stop_waiting(tx)
            if admission.closed and sharing.is_short:
                admission.expect(time.monotonic() + POLL_SECONDS, paced=False)

    def _has_due_row(self, tx: Transaction, draft: Draft) -> bool:
        return idle.has_due_row(tx, draft.sql, self.ledger.window(tx))


class LimitedSearch(GatedSearch, LineSearch):
    """For an outbox with a limit and no groups."""

    def _fill(self, tx: Transaction, draft: Draft, demand: Demand) -> None:
        allowance, asked = self._open(tx, draft, demand, lock=True), draft.limit
        if allowed := int(min(asked.rows, allowance.rows(), allowance.rows(""))):
            draft.limit = asked._replace(rows=allowed)
            super()._fill(tx, draft, demand)
            draft.limit = asked
        elif self.retries.throttle.next_run() <= time.monotonic():
            # The limit may be taken up by a worker that has died.
            draft.more = self.retries.scan(tx, draft.sql, self.ledger.window(tx))
        if draft.keys:
            allowance.spend("", len(draft.keys))
        self._close(tx, draft, demand, allowance)
