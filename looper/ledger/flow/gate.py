"""Decide what may start, one claim at a time on all hosts."""

import itertools
import math
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence

from looper.db.transaction import Transaction
from looper.db.types import Key
from looper.ledger.admission import Capacity
from looper.ledger.flow import usage
from looper.ledger.flow.allowance import Allowance
from looper.ledger.flow.sharing import Sharing
from looper.ledger.flow.store import FOR_EVER, FlowRow, Kind, Store
from looper.ledger.flow.timetable import Pace, Timetable
from looper.ledger.flow.usage import Holding, Usage
from looper.ledger.ledger import Ledger


class Gate:
    """Owns what is known of the database's clock, and of how long a booking takes to commit.

    Args:
        paced: Keep to the rates. A test's clock stands still, so it can't.

    Attributes:
        tolerance: By how much a call may be late for its time. Infinite if there is no rate.
    """

    def __init__(self, ledger: Ledger, *, paced: bool) -> None:
        self.ledger, self._sql, spec = ledger, ledger.sql, ledger.spec
        self.store = Store(self._sql)
        limits = (spec.limit, spec.group_limit) if paced else (None, None)
        self._outbox_pace, self._group_pace = paces = tuple(map(Pace.of, limits))
        self.tolerance = min(pace.tolerance for pace in paces)
        self.interval = max(pace.interval for pace in paces)
        self._readings: deque[tuple[float, float]] = deque(maxlen=5)  # a duration and an offset
        self._lead = 0.0
        self._booked_at: float | None = None
        self._ledgers: dict[str, bool] = {}  # whether each of the other tables' exists

    def look(self, tx: Transaction, capacity: Capacity, *, lock: bool, patient: bool) -> Allowance:
        """With `patient`, holders may have shared an outage, so none is taken for dead."""
        ledger, spec, store = self.ledger, self.ledger.spec, self.store
        rows = self._read(tx, lock=lock)
        own: list[Holding] = []
        if spec.counts_running:
            own = usage.own_holdings(tx, self._sql, ledger, patient=patient)
        own_usage = of_limit = of_groups = Usage(own, ledger.worker_id)
        sharing, limit, of_group = None, spec.limit, spec.group_limit
        if limit and limit.running and (others := self._shared(tx, store.of_limit, rows, patient)):
            running = {name: Usage(each, 0).running() for name, each in others.items()}
            sharing = Sharing(
                store, limit.running, running | {store.own: own_usage.running()}, rows
            )
            of_limit = Usage(
                itertools.chain(own, *others.values(), sharing.kept_free()), ledger.worker_id
            )
        if of_group and of_group.running and of_group.name:
            others = self._shared(tx, store.of_group_limit, rows, patient)
            of_groups = Usage(itertools.chain(own, *others.values()), ledger.worker_id)
        timetable = self._timetable(tx, rows)
        allowance = Allowance(
            spec, capacity, lock, own_usage, of_limit, of_groups, timetable, sharing
        )
        self._note_holds(tx, allowance, rows)
        return allowance

    def look_at_groups(self, tx: Transaction, allowance: Allowance, ids: Collection[str]) -> None:
        """Add the holds and rates of these groups."""
        rows = self.store.read(tx, [Kind.GROUP_HOLD, Kind.GROUP_RATE], ids)
        self._note_holds(tx, allowance, rows)
        self._note_group_rates(allowance.timetable, rows)

    def book(
        self, tx: Transaction, timetable: Timetable, calls: Mapping[Key, str], *, all_: bool = True
    ) -> dict[Key, float]:
        """Give each call, whose group is known, a time on this process's monotonic clock.

        Without `all_`, those that would be beyond the horizon are left out.
        """
        offset, store = self._offset, self.store
        self._booked_at = now = time.monotonic()
        timetable.earliest = now + offset + self._lead
        starts = {
            key: timetable.book(group) - offset
            for key, group in calls.items()
            if all_ or timetable.is_near(group)
        }
        rows = []
        if self._outbox_pace.interval:
            rows.append(FlowRow(store.of_limit, Kind.RATE, "", timetable.next))
        for group in {calls[key] for key in starts} if self._group_pace.interval else ():
            ends_at = timetable.next_of[group]
            rows.append(FlowRow(store.of_group_limit, Kind.GROUP_RATE, group, ends_at))
        store.extend(tx, rows)
        return starts

    def book_more(
        self, tx: Transaction, calls: Mapping[Key, str]
    ) -> tuple[dict[Key, float], float]:
        """Book the first of some calls and those that fit after it, or say how long to wait."""
        timetable = self._timetable(tx, self._read(tx, lock=True))
        group = next(iter(calls.values()))
        if self._group_pace.interval:
            rates = self.store.read(tx, [Kind.GROUP_RATE], set(calls.values()))
            self._note_group_rates(timetable, rates)
        if timetable.is_near(group):
            self.store.stamp_gates(tx)
            return self.book(tx, timetable, calls, all_=False), 0
        return {}, max(timetable.seconds_to_next(), timetable.seconds_to_next(group))

    def note_commit(self) -> None:
        """The last booking is ready for use. Later ones allow for how long that took."""
        if self._booked_at is not None:
            needed = 1.25 * (time.monotonic() - self._booked_at) - self.tolerance / 2
            self._lead = max(0.0, min(needed, 2 * self._lead + 0.05), 0.8 * self._lead)
            self._booked_at = None

    def _read(self, tx: Transaction, *, lock: bool) -> list[FlowRow]:
        store = self.store
        if lock:
            store.lock(tx)
        rows = store.read(tx, [Kind.RATE, Kind.HOLD, Kind.MEMBER, Kind.WAITS])
        if lock:
            grace, shared = str(self.ledger.grace), set(store.names) - {store.own}
            own = {FlowRow(name, Kind.MEMBER, store.own, FOR_EVER, grace) for name in shared}
            store.extend(tx, own.difference(rows))
        return rows

    def _shared(
        self, tx: Transaction, name: str, rows: Sequence[FlowRow], patient: bool
    ) -> dict[str, list[Holding]]:
        """What the other ledgers that share a limit hold."""
        sql, dialect, found = self._sql, self._sql.target.table.dialect, {}
        schema = sql.target.ledger.schema
        for row in rows:
            if (row.name, row.kind) != (name, Kind.MEMBER) or row.item == self.store.own:
                continue
            if not self._ledgers.get(row.item):
                self._ledgers[row.item] = dialect.catalog.has_table(tx.connection, schema, row.item)
            if self._ledgers[row.item]:
                found[row.item] = usage.others_holdings(tx, sql, row, patient=patient)
        return found

    def _timetable(self, tx: Transaction, rows: Sequence[FlowRow]) -> Timetable:
        earliest = 0.0
        if self.tolerance < math.inf:
            before = time.monotonic()
            now, after = self.ledger.clock.now(tx, within=0), time.monotonic()
            self._readings.append((after - before, now - (before + after) / 2))
            if abs(self._readings[-1][1] - self._offset) > after - before + 0.001:
                self._readings = deque([self._readings[-1]], maxlen=5)  # a clock has been set
            earliest = after + self._offset + self._lead
        timetable = Timetable(self._outbox_pace, self._group_pace, earliest)
        for row in rows:
            if (row.name, row.kind) == (self.store.of_limit, Kind.RATE):
                timetable.next = row.ends_at if self._outbox_pace.interval else 0
        return timetable

    @property
    def _offset(self) -> float:
        """The database's time less this process's, from the quickest of the last readings."""
        return min(self._readings)[1]

    def _note_group_rates(self, timetable: Timetable, rows: Sequence[FlowRow]) -> None:
        for row in rows if self._group_pace.interval else ():
            if (row.name, row.kind) == (self.store.of_group_limit, Kind.GROUP_RATE):
                timetable.next_of[row.item] = row.ends_at

    def _note_holds(self, tx: Transaction, allowance: Allowance, rows: Sequence[FlowRow]) -> None:
        for row in rows:
            if row.kind in (Kind.HOLD, Kind.GROUP_HOLD):
                group = None if row.kind == Kind.HOLD else row.item
                seconds = row.ends_at - self.ledger.clock.now(tx)
                allowance.holds[group] = max(seconds, allowance.holds.get(group, seconds))
