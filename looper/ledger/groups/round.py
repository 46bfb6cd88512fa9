"""One pass of a claim through the rota: whose turn it is, and how many rows each may have."""

import heapq
import math
import time
from dataclasses import dataclass, field

from looper.db.transaction import Transaction
from looper.db.types import Key, Params
from looper.ledger.admission import Share
from looper.ledger.draft import Draft
from looper.ledger.flow.allowance import Allowance
from looper.ledger.flow.gate import Gate
from looper.ledger.groups import order
from looper.ledger.groups.rota import Group, Rota

FULL_SPEED = 200  # rows in a claim
_CHOICE = 24  # more groups are looked at than get a turn, to find those that run least
_GROUPS = 50  # at a step, unless there are more slots, or groups turn out small
_MOST_SCREENED = 500


@dataclass
class Round:
    """Owns what the pass has learnt of groups and rows.

    Attributes:
        done: The groups that have nothing more for this claim.
        locked_out: Rows that could not be had, as when someone else has locked them.
    """

    tx: Transaction
    draft: Draft
    window: Params
    gate: Gate
    allowance: Allowance
    rota: Rota
    done: set[str] = field(default_factory=set)
    locked_out: set[Key] = field(default_factory=set)
    _screened: set[str] = field(default_factory=set)

    @property
    def room(self) -> int:
        return int(min(self.draft.room.rows, self.allowance.rows()))

    def next_groups(self) -> list[Group]:
        """Of those that are next and may start, the ones that run least."""
        allowance, now = self.allowance, time.monotonic()
        slots, most = allowance.capacity.slots, min(self.room, allowance.groups())
        usual = min(most, max(_GROUPS, slots))
        if allowance.spec.in_order and most >= FULL_SPEED * slots:
            usual = min(usual, math.ceil(len(self.rota) / 2))  # to claim while the others run
        count = int(min(max(usual, self.rota.reach), self.draft.sql.flow_ops.groups_at_once))

        def may_start(group: Group) -> bool:
            waits = group.id in self.done or group.not_before > now
            return not waits and allowance.rows(group.id) > 0

        choice = count + _CHOICE
        while groups := self.rota.first(choice, may_start):
            self.screen([group for group in groups if group.id not in self._screened])
            if groups := list(filter(may_start, groups)):
                return heapq.nsmallest(count, groups, lambda each: allowance.usage.calls[each.id])
            choice = min(2 * choice, _MOST_SCREENED)
        return []

    def screen(self, groups: list[Group]) -> None:
        """Set aside the groups that are held, are ahead of their rate, or are behind a row."""
        ids, allowance = [group.id for group in groups], self.allowance
        self._screened.update(ids)
        if ids and allowance.spec.group_by:
            self.gate.look_at_groups(self.tx, allowance, ids)
        in_order = ids and allowance.spec.in_order
        blocked = order.blocked(self.tx, self.draft.sql, ids, self.window) if in_order else ()
        for group in groups:
            if group.id in blocked:
                self.leave(group)
            elif group.id in allowance.holds or allowance.is_paced(group.id):
                group.paced = group.id not in allowance.holds
                wait = allowance.holds.get(group.id, allowance.timetable.seconds_to_next(group.id))
                # A hold is looked at again now and then, as someone may have lifted it.
                group.not_before = time.monotonic() + (wait if group.paced else min(wait, 1))
                self.done.add(group.id)

    def share_of_rows(self, groups: int) -> int:
        """The most rows for each of so many groups."""
        allowance, capacity = self.allowance, self.allowance.capacity
        if capacity.in_batches or capacity.groups == 1:
            return min(self.room, capacity.run)
        share = math.ceil(self.room / min(groups, allowance.groups()))
        return min(share, capacity.run) if allowance.in_turn else share

    def share_of_slots(self) -> Share:
        admission, now = self.draft.admission, time.monotonic()
        rivals = self.rota.first(
            admission.slots,
            lambda each: each.not_before <= now and self.allowance.has_room(each.id),
        )
        everyone = {group.id for group in rivals}.union(admission.groups.values())
        even, most = admission.slots / len(everyone), admission.slots / max(len(rivals), 1)
        return Share(math.ceil(even), math.ceil(most))

    def served(self, group: Group, rows: int) -> None:
        if rows:
            self.allowance.spend(group.id, rows)
            self.rota.served(group)

    def leave(self, group: Group) -> None:
        """It has no row that could start, until it is found again."""
        self.done.add(group.id)
        self.rota.drop(group)

    def expect_groups(self) -> None:
        """Once the claim's calls are booked, say when a group that waits may next start."""
        admission, timetable, now = self.draft.admission, self.allowance.timetable, time.monotonic()
        served = set(admission.groups.values()) if timetable.group_pace.interval else ()
        for group in self.rota:
            if group.id in served:
                group.not_before, group.paced = now + timetable.seconds_to_next(group.id), True
            if group.not_before > now:
                admission.expect(group.not_before, paced=group.paced)
