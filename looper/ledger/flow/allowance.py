"""What one claim may take, as the gate has found things. Pure."""

import math
from collections import Counter
from dataclasses import dataclass, field

from looper.db.types import UserRow
from looper.ledger.admission import Capacity
from looper.ledger.flow.sharing import Sharing
from looper.ledger.flow.timetable import Timetable
from looper.ledger.flow.usage import Usage
from looper.table.spec import Spec


@dataclass
class Allowance:
    """Owns the count of what the claim has taken. A group of None is the whole outbox.

    Attributes:
        locked: The gate is. Without that, this only shows whether it is worth locking.
        usage: Of the outbox itself. The next two take in the tables that share each limit.
        sharing: If other tables share its limit on running calls.
        holds: The seconds that each hold has left.
    """

    spec: Spec[UserRow]
    capacity: Capacity
    locked: bool
    usage: Usage
    limit_usage: Usage
    group_usage: Usage
    timetable: Timetable
    sharing: Sharing | None
    holds: dict[str | None, float] = field(default_factory=dict)
    _calls: Counter[str | None] = field(default_factory=Counter)
    _starts: Counter[str | None] = field(default_factory=Counter)

    @property
    def in_turn(self) -> bool:
        """Whether a group's rows are one call as far as `running` goes."""
        return self.spec.in_order or self.capacity.in_batches

    @property
    def slots(self) -> int:
        """The most calls that this worker will have at once."""
        limit, slots = self.spec.limit, self.capacity.slots
        if limit is None or limit.running is None:
            return slots
        return min(slots, limit.running - self.limit_usage.running(with_own=False))

    def groups(self) -> float:
        """How many more groups may get rows."""
        return min(self._free_calls(None), self._free_starts(None), self.capacity.groups)

    def rows(self, group: str | None = None) -> float:
        """How many more rows may be claimed."""
        calls = self._free_calls(group)
        by_running = (calls and calls * self.capacity.run) if self.in_turn else calls
        return min(by_running, self._free_starts(group) * self.capacity.rows_in_call)

    def spend(self, group: str, rows: int) -> None:
        calls, starts = 1 if self.in_turn else rows, math.ceil(rows / self.capacity.rows_in_call)
        for each in (group, None):
            self._calls[each] += calls
            self._starts[each] += starts
        self.usage.calls[group] += calls
        self.capacity = self.capacity._replace(groups=self.capacity.groups - 1)

    def has_room(self, group: str) -> bool:
        """Whether a group could use more slots, had it not had its turn in this claim."""
        limit = self.spec.group_limit
        if limit is None or limit.running is None:
            return True
        return self.group_usage.room(limit.running, self.capacity, group) > self._calls[group]

    def is_paced(self, group: str | None = None) -> bool:
        """Whether its rate keeps it back, and no hold does."""
        return not self._free_starts(group) and group not in self.holds

    def _free_calls(self, group: str | None) -> float:
        if group in self.holds:
            return 0
        most = math.inf
        if group is not None and self.in_turn:
            most = 0 if self.spec.in_order and self.usage.calls[group] else 1
        limit = self.spec.limit if group is None else self.spec.group_limit
        if limit is not None and limit.running is not None:
            usage = self.limit_usage if group is None else self.group_usage
            most = min(most, usage.room(limit.running, self.capacity, group))
        return max(most - self._calls[group], 0)

    def _free_starts(self, group: str | None) -> float:
        return max(self.timetable.starts(group) - self._starts[group], 0)
