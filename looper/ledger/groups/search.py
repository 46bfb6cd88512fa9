"""Fill a claim from groups that take turns."""

import math
import time

from looper.db.transaction import Deadline, Transaction
from looper.db.types import Key, Params
from looper.ledger import idle
from looper.ledger.draft import Demand, Draft
from looper.ledger.flow.allowance import Allowance
from looper.ledger.gated import GatedSearch
from looper.ledger.groups import order
from looper.ledger.groups.finder import Finder
from looper.ledger.groups.rota import Group, Rota
from looper.ledger.groups.round import FULL_SPEED, Round
from looper.ledger.groups.sources import GroupRetries, Sources
from looper.ledger.groups.take import Step
from looper.ledger.lanes import Lane, Shape
from looper.ledger.ledger import UNCOUNTED
from looper.ledger.throttle import Throttle

_STEPS_A_CLAIM = 3  # of the walk, while there is work without it
_FLOOR = 0.1  # at full speed, a new group can wait this long to be found


class GroupSearch(GatedSearch):
    """Owns the rota, and what fills it."""

    retries: GroupRetries

    def _start_over(self) -> None:
        super()._start_over()
        self.retries = GroupRetries(self.ledger)
        self._rota, self._finder = Rota(), Finder(self.ledger)
        self._sources = Sources(self.ledger, self.retries)
        self._regrouping = Throttle(cheap=0.001, longest=3600, samples=1, rest=500)
        self._fruitful = False  # the last claim won rows, or found groups that will soon be free
        self._look_at = self._looked_at = -math.inf

    def prepare(self, deadline: Deadline) -> None:
        super().prepare(deadline)
        ledger, began = self.ledger, time.monotonic()
        if ledger.spec.in_order and self._regrouping.next_run(5) <= began:
            while ledger.run(lambda tx: order.regroup(tx, ledger.sql), deadline):
                pass
            self._regrouping.ran(began, time.monotonic(), 2 * ledger.clock.round_trip)

    def _fill(self, tx: Transaction, draft: Draft, demand: Demand) -> None:
        round_ = self._pass(tx, draft, demand, exact=False)
        if demand.thorough and round_.room and not (draft.keys or draft.cut_short):
            round_ = self._pass(tx, draft, demand, exact=True)
        self._fruitful = bool(draft.keys or (round_.allowance.usage.calls and self._rota))
        if len(draft.keys) >= FULL_SPEED:
            self._look_at = self._looked_at + _FLOOR
        self._close(tx, draft, demand, round_.allowance)
        round_.expect_groups()
        admission = draft.admission
        if draft.keys and 1 < admission.slots < UNCOUNTED and not self.ledger.spec.in_order:
            admission.share = round_.share_of_slots()
        waits = demand.thorough and not draft.keys and admission.paced_until < math.inf
        if waits and not self._has_due_row(tx, draft):
            admission.paced_until = math.inf

    def _pass(self, tx: Transaction, draft: Draft, demand: Demand, *, exact: bool) -> Round:
        window = self._look_for_groups(tx, draft, exact=exact)

        def new_round(*, lock: bool) -> Round:
            allowance = self._open(tx, draft, demand, lock=lock)
            return Round(tx, draft, window, self.gate, allowance, self._rota)

        # An idle worker only looks, and leaves the gate alone until it has found something.
        round_ = new_round(lock=self._fruitful)
        while round_.room and round_.allowance.groups() and not self._must_commit(draft):
            if len(draft.keys) >= max(FULL_SPEED, 10 * draft.room.rows) and not demand.thorough:
                draft.more = True  # the little room that is left is not worth a step
                break
            step = Step(self.ledger, self._sources, self.suspects, round_, round_.next_groups())
            if not step.groups:
                if not self._finder.walking:
                    break
                if self._rota.full:  # of groups that can't start
                    self._rota.clear()
                self._walk(tx, draft, window)
                draft.cut_short |= not demand.thorough and time.monotonic() > self._commit_by
            elif not step.take_at_once() and (runs := step.find()):
                if round_.allowance.locked:
                    step.take(runs)
                else:
                    round_ = new_round(lock=True)
        return round_

    def _look_for_groups(self, tx: Transaction, draft: Draft, *, exact: bool) -> Params:
        ledger, rota, now = self.ledger, self._rota, math.inf if exact else time.monotonic()
        if now < self._look_at and rota:
            self._now = ledger.clock.now(tx, within=_FLOOR)
            return ledger.window(tx, self._now)
        self._looked_at = time.monotonic()
        self.spelling.check(tx, now, 0)
        self._sources.exact, self._sources.mixed = exact, (mixed := self.spelling.mixed)
        self._now = ledger.clock.now(tx, within=0)
        window = ledger.window(tx, self._now)
        if self.retries.throttle.next_run() <= now:
            draft.locked_others |= self.retries.scan(tx, draft.sql, window)
        groups, self.retries.groups = self.retries.groups, []
        eager = self._fruitful and not rota
        groups += self._finder.begin(tx, draft.sql, window, eager=eager, exact=exact, mixed=mixed)
        rota.make_room(time.monotonic())
        # Asked first: what a glance finds again must not keep the walk from the other groups.
        had_room = not rota.full
        if had_room or exact:
            rota.add(groups)
        for step in range(_STEPS_A_CLAIM):
            if self._finder.walking and (had_room if step == 0 else not rota.full):
                self._walk(tx, draft, window)
        return window

    def _walk(self, tx: Transaction, draft: Draft, window: Params) -> None:
        began = time.monotonic()
        new = self._rota.add(self._finder.step(tx, draft.sql, window))
        cost = time.monotonic() - began - self.ledger.clock.round_trip
        self._finder.note_step(0 if new > 1 else cost)

    def _admits(self, tx: Transaction, draft: Draft, allowance: Allowance, key: Key) -> bool:
        sql, window = draft.sql, self.ledger.window(tx)
        round_ = Round(tx, draft, window, self.gate, allowance, self._rota)
        values = ", ".join([sql.group, *sql.target.table.grouping.values])
        query = f"SELECT {values} FROM {sql.ops.rows_by_key} {sql.ops.lock_rows}"
        for group_id, *rest in tx.rows(query, sql.keys.bind([key])):
            group = Group(group_id, tuple(rest))
            round_.screen([group])
            if round_.done or not (allowance.rows() and allowance.rows(group_id)):
                return False
            draft.admission.groups[key] = group_id
            if self.ledger.spec.in_order:
                run = self._sources.next_rows(tx, sql, [group], 1, window)[group]
                return [each.key for each in run] == [key]
            return True
        return False

    def _seconds_to_next(self, tx: Transaction, horizon: float) -> float:
        target = self.ledger.target
        if target.time_indexes is None and target.table.ranks:  # no index has them by time
            return horizon
        lanes, mixed = [Lane(Shape.TIMED)], self.spelling.mixed
        return idle.seconds_to_next(self.ledger, tx, lanes, self._now, horizon, mixed)

    @property
    def top(self) -> Throttle:
        return self._finder.walks

    @property
    def starts_from_top(self) -> bool:
        return False  # the gate keeps one claim from racing with another

    def rewind(self) -> None:
        with self.lock:
            super().rewind()
            self._sources.rewind()
            self._finder.glances.want(time.monotonic())

    def _throttles(self) -> list[Throttle]:
        return [*super()._throttles(), self._finder.glances]

    def _next_look(self) -> float:
        return max(super()._next_look(), self._look_at if self._rota else -math.inf)
