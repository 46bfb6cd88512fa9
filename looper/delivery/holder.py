"""One process's hold on one outbox: claiming, and the threads that keep what it has claimed."""

import math
import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import TypeAlias

from looper import log
from looper.db.errors import Busy
from looper.db.outage import Outage
from looper.db.resolve import source_of
from looper.db.transaction import ORDINARY, Deadline
from looper.db.transactor import Transactor
from looper.db.types import Key, UserRow
from looper.delivery import exits
from looper.delivery.leases import Lease, Leases
from looper.delivery.pacer import Pacer
from looper.delivery.recorder import Events, Recorder
from looper.delivery.rereading import Rereader
from looper.delivery.tally import Tally
from looper.ledger.claim import claim_batch
from looper.ledger.draft import ClaimedBatch, Demand
from looper.ledger.flow.holds import is_pause
from looper.ledger.gated import GatedSearch, LimitedSearch
from looper.ledger.groups.search import GroupSearch
from looper.ledger.ledger import Ledger
from looper.ledger.line import LineSearch
from looper.ledger.outcome import RELEASED, Kind
from looper.ledger.search import Search
from looper.table.spec import Spec

_LINGER_SECONDS = 2

Claimed: TypeAlias = tuple[ClaimedBatch, Lease]


@dataclass(frozen=True)
class Counts:
    """How many outcomes of each kind a run recorded. `failed` leaves out rows that it parked."""

    delivered: int = 0
    failed: int = 0
    postponed: int = 0
    parked: int = 0


class Holder:
    """Ties the parts together, and owns their two threads, which run only while rows are held.

    Args:
        lends: The rows go to the application, which may never get round to them.
        paced: Keep to the rates.
    """

    def __init__(
        self,
        transactor: Transactor,
        spec: Spec[UserRow],
        events: Events,
        *,
        outage: Outage | None = None,
        lends: bool = False,
        paced: bool = True,
        deadline: Deadline = ORDINARY,
    ) -> None:
        self.events, self._lends, self._paced = events, lends, paced
        self.leases = Leases()
        self.ledger = Ledger(transactor, spec, held=self.leases.held, deadline=deadline)
        self.search = self._new_search()
        self.outage = outage or Outage(self.ledger.label)
        self.recorder = Recorder(self.search, self.leases, self.outage, events)
        self._tally = Tally(self.recorder)
        self.rereader = Rereader(self.ledger, self.outage)
        self.source = source_of(transactor.engine)
        self.orm = spec.mapper is not None
        self.gave_back = False  # a row was given back since the last `sync`
        self.lends_batches = False  # the application has taken a whole list as one
        self.paused = False  # the table was, at the last claim
        self.pid = os.getpid()
        self._durations: deque[float] = deque(maxlen=4)
        self._lock = threading.Lock()
        self._running = False

    def _new_search(self) -> Search:
        if not self.ledger.spec.gated:
            return LineSearch(self.ledger)
        kind = GroupSearch if self.ledger.spec.grouped else LimitedSearch
        return kind(self.ledger, paced=self._paced)

    def change_spec(self, spec: Spec[UserRow], deadline: Deadline) -> None:
        """Go on with other options. No claim may be under way, and no row may be waiting."""
        self.ledger.change_spec(spec, deadline)
        self.search = self.recorder.search = self._new_search()

    def counts(self) -> Counts:
        return Counts(**{name: self.recorder.counts[Kind(name)] for name in vars(Counts())})

    @property
    def claim_seconds(self) -> float:
        """How long a claim has taken lately, when nothing held it up."""
        return min(self._durations.copy(), default=0)

    def claim(self, demand: Demand) -> Claimed:
        self._tally.write()
        began = time.monotonic()
        batch = claim_batch(self.search, demand, self._abandon)
        self._durations.append(time.monotonic() - began)
        self.paused = is_pause(batch.admission.opens_at)
        lease = self.hold(batch)
        if began < self.leases.distrusted_at:
            lease.claimed_at = -math.inf
        if batch.admission.starts and isinstance(self.search, GatedSearch):
            lease.pacer = Pacer(self.search.gate, batch.admission, self.outage, lends=self._lends)
        return batch, lease

    def give_back(self, lease: Lease, key: Key) -> None:
        """Release a row and those in turn behind it, unless it has started. Safe in a finalizer."""
        while lease.waiting.pop(key, False):
            self.gave_back = True
            self.recorder.submit(lease, {key: RELEASED})
            key = lease.turns and lease.turns.after.get(key)

    def _abandon(self, batch: ClaimedBatch) -> None:
        self.give_back_waiting(self.hold(batch))

    def give_back_waiting(self, lease: Lease) -> None:
        for key in list(lease.waiting):
            self.give_back(lease, key)

    def sync(self) -> bool:
        """Give the outcomes submitted so far one try. False if that is taking long."""
        self.gave_back = False
        done = self.recorder.ask_for_a_pass()
        if not self._keep_running():
            self.recorder.work(wait=0)
        return done.wait(1)

    def flush(self) -> None:
        """Wait for the outcomes to land, for as long as some do within each lease."""
        left, deadline = -1, 0.0
        while not self.sync() or self.recorder.put_off:
            if (held := self.leases.count()) != left:
                left, deadline = held, time.monotonic() + self.ledger.spec.lease
            elif time.monotonic() > deadline:
                log.error("rows.unrecorded", table=self.ledger.label, count=held)
                break
            time.sleep(0.01)
        self.recorder.failures.log_counts(now=True)
        if self.outage.since is None:
            self._tally.write(now=True)

    def close(self) -> None:
        """Give back what never started, and wait for the outcomes. Running rows stay held."""
        for lease in self.leases.all():
            self.give_back_waiting(lease)
        self.flush()

    def hold(self, batch: ClaimedBatch) -> Lease:
        """Renew these rows until they are settled."""
        lease = self.leases.add(batch)
        if batch.keys:
            self._keep_running()
        return lease

    def _keep_running(self) -> bool:
        """Start the threads if rows are held. Returns whether they run."""
        with self._lock:
            # A borrowed connection is not ours to use from another thread.
            if not self._running and self.leases and not self.ledger.transactor.borrowed:
                over = threading.Event()
                for name, work in (("looper-record", self._record), ("looper-renew", self._renew)):
                    threading.Thread(target=work, args=(over,), name=name, daemon=True).start()
                self._running = True
                exits.watch(self)
            return self._running

    def _record(self, over: threading.Event) -> None:
        while not over.is_set():
            if self.recorder.work(wait=_LINGER_SECONDS):
                continue
            with self._lock:
                if not self.leases:
                    self.recorder.work(wait=0)  # for anyone who has just asked for a pass
                    self.recorder.failures.log_counts(now=True)
                    self._running = False
                    exits.active.discard(self)
                    over.set()

    def _renew(self, over: threading.Event) -> None:
        period, locked_out = self.ledger.spec.lease, False
        # Often enough that a renewal which failed is tried several times within the grace. A lock
        # may be free only for a moment, so the wait for one has no breaks.
        while not over.wait(0 if locked_out else min(period / 20, 1)):
            locked_out = isinstance(self.leases.renew(self.ledger, self.outage), Busy)
            for lease in self.leases.all() if self._lends else ():
                if len(lease.keys) > len(lease.waiting):
                    lease.used_at = time.monotonic()
                elif time.monotonic() - lease.used_at > period:
                    # A reference cycle or a kept traceback may hold claims that no one will enter.
                    self.give_back_waiting(lease)
        self.outage.passed("renew")
