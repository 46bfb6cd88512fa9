"""How an attempt ended, as the ledger is told of it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from looper.db.types import Key


class Kind(enum.StrEnum):
    DELIVERED = "delivered"
    FAILED = "failed"
    POSTPONED = "postponed"
    PARKED = "parked"
    RELEASED = "released"


@dataclass(frozen=True, slots=True)
class Hold:
    """Nothing more of the outbox, or of the row's group, is to start for a while."""

    of_group: bool
    delay: float = 0
    until: float | None = None


class Outcome(NamedTuple):
    """Holds text, never the exception, whose traceback would keep the handler's locals alive."""

    kind: Kind
    attempts: int = 0  # spent, this one included
    delay: float = 0
    until: float | None = None
    error: str | None = None
    leaves_flag: bool = False  # the row is parked without `Flag(failed=)` being written
    hold: Hold | None = None


Outcomes = Mapping[Key, Outcome]

DELIVERED = Outcome(Kind.DELIVERED)
RELEASED = Outcome(Kind.RELEASED)
