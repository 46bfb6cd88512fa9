"""What a claim says about groups, limits and batches. A plain one leaves all of it as it is."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from looper.db.types import Key
from looper.ledger.ledger import UNCOUNTED


class Capacity(NamedTuple):
    """How the caller will run the rows.

    Attributes:
        slots: The most handler calls that it can have at once.
        busy: How many it has running or queued, if it knows.
        groups: The most groups that it has a use for.
        run: The most rows of one group that it will run one after another, or as a batch.
        rows_in_call: How many rows may be one call, as a rate counts them.
        in_batches: A group's rows are sure to be one call at a time.
    """

    slots: int = UNCOUNTED
    busy: float = math.inf
    groups: float = math.inf
    run: int = 1
    rows_in_call: int = 1
    in_batches: bool = False


class Share(NamedTuple):
    even: int  # while the claim's other groups have rows queued
    most: int  # at any time, as other groups have more to be claimed


@dataclass
class Admission:
    """On what terms a claim has its rows. Times are on the monotonic clock.

    Attributes:
        groups: The id of each row's group, where there is more than one.
        slots: The most calls that its worker will have at once.
        share: How many of those one group may have, unless that needs no watching.
        in_turn: Each of a group's rows starts only with the one before it, or after that.
        starts: Under a rate, the time of each call, by the key of its first row.
        closed: A limit or a hold lets no more of the outbox start for now.
        opens_at: When a hold or a rate next lets something start.
        paced_until: The same, for rates alone.
    """

    groups: dict[Key, str] = field(default_factory=dict)
    slots: int = UNCOUNTED
    share: Share | None = None
    in_turn: bool = False
    starts: dict[Key, float] = field(default_factory=dict)
    closed: bool = False
    opens_at: float = math.inf
    paced_until: float = math.inf

    def expect(self, at: float, *, paced: bool) -> None:
        self.opens_at = min(self.opens_at, at)
        if paced:
            self.paced_until = min(self.paced_until, at)
