"""When a scan goes back to where it began. Pure: callers pass the time."""

from dataclasses import dataclass, field

from looper.ledger.lanes import Lane, Shape
from looper.ledger.throttle import Throttle

_CHEAP = 0.002
_SEQUENCE = 200


@dataclass
class Pass:
    """What one pass of a claim has cost the database, in seconds.

    Attributes:
        at_top: On scans from the top of a lane.
        in_vain: On looking for lanes, and on other scans that found nothing.
        from_spans: How many rows it took from spans.
        slow: The lanes whose top was costly.
    """

    began: float
    at_top: float = 0
    in_vain: float = 0
    from_spans: int = 0
    slow: list[Lane] = field(default_factory=list)

    def add_scan(self, lane: Lane, cost: float, *, from_top: bool, found: bool) -> None:
        if from_top and (found or lane.shape is not Shape.SPAN):
            self.at_top += cost
            if cost > _CHEAP and not lane.sorts:
                self.slow.append(lane)
        elif not found:
            self.in_vain += cost

    @property
    def followed_a_sequence(self) -> bool:
        return self.from_spans >= _SEQUENCE


class Returns:
    """Owns the pace of the returns, which is set by what the last ones cost.

    Attributes:
        top: Those to the top of every lane.
        first_lane: Those to the first lane.
    """

    def __init__(self, longest: float) -> None:
        self.top = Throttle(cheap=_CHEAP, longest=longest, samples=3)
        self.first_lane = Throttle(cheap=_CHEAP, longest=longest, samples=3, rest=2)
        self.went_to_top = self.went_to_first_lane = False  # since the last pass ended

    def charge(self, spent: Pass, now: float) -> None:
        """Note the cost of a pass that has just ended."""
        elapsed = now - spent.began
        if self.went_to_top:
            self.top.ran(spent.began, now, elapsed - spent.at_top - spent.in_vain)
        if self.went_to_first_lane:
            self.first_lane.ran(spent.began, now, elapsed - spent.in_vain)
        self.went_to_top = self.went_to_first_lane = False
