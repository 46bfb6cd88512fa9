"""A claim while it is being made, and once it has been committed."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from looper.db.dialects.base.ops import Room
from looper.db.types import Key, UserRow, Value
from looper.ledger.sql import Sql


class Witness(NamedTuple):
    """The table's highest row at a claim. While it is there, no lower key has been reused."""

    key: Key
    seen: Value
    digest: str


@dataclass(frozen=True)
class ClaimedBatch:
    """The rows that one claim won, under one token.

    Attributes:
        rows: In the order of `keys`, for `present` to make into what a handler gets.
        attempts: Which attempt this is, where it is not the first.
        doomed: Rows that must not run, each with the error that ends its attempt.
        size: About how many bytes the rows take.
        filled: There may be more rows free at once.
        alone: It is a suspect's last attempt, so nothing may run beside it.
    """

    token: int
    keys: Sequence[Key]
    rows: Sequence[UserRow]
    present: Callable[[UserRow], UserRow]
    attempts: Mapping[Key, int]
    doomed: Mapping[Key, Exception]
    witness: Witness | None
    size: float
    filled: bool
    alone: bool


@dataclass
class Draft:
    """What one transaction has claimed so far."""

    sql: Sql
    limit: Room
    token: int = field(default_factory=lambda: secrets.randbits(63))
    keys: list[Key] = field(default_factory=list)
    rows: list[UserRow] = field(default_factory=list)  # of the first keys, if they came with them
    attempts: dict[Key, int] = field(default_factory=dict)
    doomed: dict[Key, Exception] = field(default_factory=dict)
    witness: Witness | None = None
    size: float = 0
    alone: bool = False
    outrun: bool = False  # it has locked rows that a rival got to first
    unentered: set[Key] = field(default_factory=set)  # rows that it locked, and left with no entry
    recovering: bool = False  # it has written to the entries of a holder that may be dead
    cut_short: bool = False  # it ended before it had looked everywhere
    complete: bool = False  # only the commit is left

    @property
    def room(self) -> Room:
        left = self.limit.bytes - self.size
        return Room(self.limit.rows - len(self.keys) if left > 0 else 0, left)

    @property
    def holds_locks(self) -> bool:
        return bool(self.keys or self.outrun or self.recovering)

    def freeze(self) -> ClaimedBatch:
        return ClaimedBatch(
            token=self.token,
            keys=self.keys,
            rows=self.rows,
            present=self.sql.target.rows.present,
            attempts=self.attempts,
            doomed=self.doomed,
            witness=self.witness,
            size=self.size,
            filled=self.cut_short or not self.room.rows,
            alone=self.alone,
        )
