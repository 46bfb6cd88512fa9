"""When chores that cost the database something may run. Pure: callers pass the time."""

import math
from collections import deque

_CLAIMS_BEFORE_LOOKAHEAD, _LONGEST_GAP = 32, 0.02
_GAP_ROUND_TRIPS, _FLOOR_ROUND_TRIPS = 5, 50
_LOOKAHEAD_ROWS, _LOOKAHEAD_SECONDS = 100, 0.1


class Throttle:
    """Lets a chore run whenever asked while it is cheap, and else after `rest` times its cost."""

    def __init__(self, *, cheap: float, longest: float, samples: int, rest: int = 50) -> None:
        self._cheap, self._longest, self._rest = cheap, longest, rest
        # The least of a few, so that one hiccup doesn't count.
        self._costs: deque[float] = deque([0.0], maxlen=samples)
        self._excess = 0.0  # by how much that is not cheap
        self._began = self._ended = -math.inf
        self._wanted_at = math.inf
        self._written_at = math.inf  # known only where a watcher sees every write

    @property
    def costly(self) -> bool:
        return self._excess > 0

    def next_run(self, floor: float = 0) -> float:
        """When the chore may run again, if its runs are to be `floor` seconds apart at least."""
        excess = self._excess
        gap = min(max(self._rest * excess, floor), self._longest)
        if self._written_at < self._began:
            gap = 1000 * excess  # with no write since, it would find nothing new
        return min(max(self._wanted_at, self._ended + 4 * excess), self._ended + gap)

    def next_needed(self) -> float:
        """When to wake up for the chore, since it is known to have something to find."""
        unseen_write = self._began <= self._written_at < math.inf
        if unseen_write:
            return self.next_run()
        return max(self.next_run(), self._wanted_at)

    def want(self, at: float) -> None:
        """Ask for a run at this time, at the price of up to a fifth of the time."""
        self._wanted_at = min(self._wanted_at, at)

    def note_write(self, at: float) -> None:
        self._written_at = at

    def ran(self, began: float, ended: float, round_trip: float = 0) -> None:
        """Note a run. Time on the network costs the database nothing."""
        self._began, self._ended = began, ended
        cost = ended - began - round_trip
        if min(cost, self._costs[-1]) > 25 * self._cheap:
            self._costs.clear()  # twice this slow is no hiccup
        self._costs.append(cost)
        self._excess = max(0.0, min(self._costs) - self._cheap)
        if self._wanted_at <= began:
            self._wanted_at = math.inf


class Draining:
    """Notices someone who drains a backlog, and needn't start over for each claim."""

    def __init__(self) -> None:
        self._length = 0
        self._filled_at = -math.inf
        self._distance = 0.0

    def claim_begins(self, now: float, distance: float = 0) -> None:
        longest_gap = _LONGEST_GAP + _GAP_ROUND_TRIPS * distance
        self._length = self._length + 1 if now - self._filled_at <= longest_gap else 0
        self._distance = distance

    def claim_ends(self, now: float, *, filled: bool) -> None:
        self._filled_at = now if filled else -math.inf

    def end(self) -> None:
        self._length = 0

    @property
    def begun(self) -> bool:
        return self._length > 0

    @property
    def lookahead(self) -> int:
        """How many candidates to read at once."""
        return _LOOKAHEAD_ROWS if self._length > _CLAIMS_BEFORE_LOOKAHEAD else 0

    @property
    def floor(self) -> float:
        """The least time between two runs of a chore, each of which costs a round trip."""
        for_distance = _FLOOR_ROUND_TRIPS * self._distance if self.begun else 0
        return max(_LOOKAHEAD_SECONDS if self.lookahead else 0, for_distance)
