"""When calls may start under a rate. Pure: all times are the database's, and callers pass them.

Each call is booked a time, and the times are a little further apart than the rate needs. That
*margin* covers a call that starts late, and a request that is slow to arrive. A call that is later
than a third of it has missed its time, and needs another.
"""

import math
from typing import NamedTuple

from looper.table.limit import Limit

HORIZON = 0.05  # how far ahead a time may be booked
_MARGIN, _LEAST_MARGIN, _MOST_MARGIN = 0.06, 0.06, 1


class Pace(NamedTuple):
    interval: float = 0
    tolerance: float = math.inf

    @classmethod
    def of(cls, limit: Limit | None) -> "Pace":
        if limit is None or limit.rate is None:
            return cls()
        margin = min(max(_MARGIN * limit.per, _LEAST_MARGIN), _MOST_MARGIN)
        return cls((limit.per + margin) / limit.rate, margin / 3)

    def fitting(self, first: float, last: float) -> float:
        """How many calls may start from `first` to `last`."""
        if not self.interval:
            return math.inf
        return max(math.floor((last - first) / self.interval) + 1, 0)


class Timetable:
    """Owns the next free time of the outbox, and of the groups that have been looked up."""

    def __init__(self, outbox: Pace, group: Pace, earliest: float) -> None:
        self.outbox_pace, self.group_pace, self.earliest = outbox, group, earliest
        self.next = 0.0
        self.next_of: dict[str, float] = {}

    def starts(self, group: str | None = None) -> float:
        """How many calls can be booked now, for one group or for the outbox."""
        pace = self.outbox_pace if group is None else self.group_pace
        return pace.fitting(max(self._next(group), self.earliest), self.earliest + HORIZON)

    def seconds_to_next(self, group: str | None = None) -> float:
        """When it is worth asking again. Not at the horizon's very edge, for one call at a time."""
        return self._next(group) - self.earliest - HORIZON / 2

    def is_near(self, group: str) -> bool:
        return max(self.next, self.next_of.get(group, 0)) <= self.earliest + HORIZON

    def book(self, group: str) -> float:
        at = max(self.earliest, self.next, self.next_of.get(group, 0))
        if self.outbox_pace.interval:
            self.next = at + self.outbox_pace.interval
        if self.group_pace.interval:
            self.next_of[group] = at + self.group_pace.interval
        return at

    def _next(self, group: str | None) -> float:
        return self.next if group is None else self.next_of.get(group, 0)
