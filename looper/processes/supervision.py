"""What the workers of a process share with its supervisor, if it has one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from looper import forks
from looper.processes import presence
from looper.processes.board import Board, checksum

Stack = Sequence[tuple[str, int, str]]  # file, line and function, the outermost first

DEATHS_KEPT = 1000


@dataclass(frozen=True)
class Overrun:
    """A call for which a process was killed."""

    token: int
    keys: frozenset[int]  # their checksums
    reason: str
    stack: Stack


@dataclass(frozen=True)
class Death:
    """A holder that is known to be dead. If it has `overruns`, no other row is to blame.

    Attributes:
        unwritten: Pickles of the outcomes that it had yet to write, by token and key.
    """

    holder: str
    number: int = 0  # a supervisor counts them from 1
    overruns: Sequence[Overrun] = ()
    unwritten: Sequence[bytes] = ()

    def overrun_of(self, token: int, key: object) -> Overrun | None:
        own = checksum(key)
        return next((o for o in self.overruns if o.token == token and own in o.keys), None)


class Standing(NamedTuple):
    """How one worker stands.

    Attributes:
        running: How many rows its slots have.
        unrecorded: Some have finished, and their outcomes are neither written nor in `unwritten`.
        unwritten: Once it is stopping, a pickle of the outcomes that have met a lock or an outage.
        inherited: It has dealt with the rows of the deaths up to this number.
        stacks: Of the calls that are past their deadline, by card.
    """

    running: int
    unrecorded: bool
    unwritten: bytes | None
    inherited: int
    stacks: Mapping[int, Stack]


class Ward(Protocol):
    """A worker that is running under the supervisor. These must not block."""

    def standing(self) -> Standing: ...

    def notify(self) -> None:
        """There has been a death."""


class Supervision:
    """Owns what the supervisor has told this process."""

    def __init__(self, pid: int, board: Board) -> None:
        self.pid, self.board = pid, board
        self.wards: set[Ward] = set()
        self.deaths: dict[str, Death] = {}
        self.last_death = 0

    def hear_of(self, death: Death) -> None:
        self.deaths[death.holder] = death
        if len(self.deaths) > DEATHS_KEPT:
            del self.deaths[next(iter(self.deaths))]
        self.last_death = death.number
        for ward in self.wards.copy():
            ward.notify()


current: Supervision | None = None


def own_name() -> str:
    return presence.own_name(current.pid if current else 0)


def death_of(holder: str) -> Death | None:
    """None unless it is proved."""
    if current and (death := current.deaths.get(holder)):
        return death
    return Death(holder) if presence.has_died(holder) else None


def _forget() -> None:
    global current
    current = None


forks.in_each_child(_forget)
