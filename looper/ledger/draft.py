"""A claim as it is asked for, while it is being made, and once it has been committed."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from looper.db import scope
from looper.db.dialects.base.ops import Room
from looper.db.errors import Outdated
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.db.types import DriverRow, Key, Params, UserRow, Value
from looper.ledger.admission import Admission, Capacity
from looper.ledger.ledger import Ledger
from looper.ledger.sql import Sql
from looper.ledger.tokens import new_token
from looper.table.rows import UnreadableRow


@dataclass(frozen=True)
class Demand:
    """What a caller wants of one claim.

    Attributes:
        thorough: An empty claim must mean that no row is free anywhere.
        suspect: Claim the first of the suspects, by itself, in place of searching.
        wait_for_turn: Called once its transaction has begun, before it looks for rows.
        on_chosen: Called once the rows are chosen, before they are loaded and committed.
    """

    rows: int
    bytes: float = math.inf
    thorough: bool = False
    suspect: bool = False
    capacity: Capacity = field(default_factory=Capacity)
    deadline: Deadline = ORDINARY
    wait_for_turn: Callable[[], object] | None = None
    on_chosen: Callable[[], object] = bool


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
        gave_way: It ended because rivals were taking the rows that it found.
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
    gave_way: bool
    alone: bool
    admission: Admission

    def items(self) -> Iterator[tuple[Key, UserRow]]:
        return zip(self.keys, self.rows, strict=False)  # it has no rows if its load failed


@dataclass
class Draft:
    """What one transaction has claimed so far."""

    sql: Sql
    limit: Room
    token: int = field(default_factory=new_token)
    earlier_tokens: Collection[int] = ()  # of the same search's claims, which it may overlap
    keys: list[Key] = field(default_factory=list)
    rows: list[UserRow] = field(default_factory=list)  # of the first keys, if they came with them
    attempts: dict[Key, int] = field(default_factory=dict)
    doomed: dict[Key, Exception] = field(default_factory=dict)
    witness: Witness | None = None
    size: float = 0
    alone: bool = False
    admission: Admission = field(default_factory=Admission)
    locked_others: bool = False  # it has locked rows that it did not win
    wasted: float = 0  # seconds of work on pages that it mostly lost
    gave_way: bool = False
    cut_short: bool = False  # it ended before it had looked everywhere
    more: bool = False  # another claim would find rows that this one could not take
    complete: bool = False  # only the commit is left

    @property
    def room(self) -> Room:
        left = self.limit.bytes - self.size
        return Room(self.limit.rows - len(self.keys) if left > 0 else 0, left)

    @property
    def holds_locks(self) -> bool:
        return bool(self.keys or self.locked_others)

    def has_rival(self, tokens: Iterable[int]) -> bool:
        return not {self.token, *self.earlier_tokens}.issuperset(tokens)

    def lease(self, ledger: Ledger) -> Params:
        return ledger.lease(self.token, self.admission.slots, in_turn=self.admission.in_turn)

    def add_rows(self, rows: Sequence[DriverRow]) -> None:
        """Keep the rows that came with the keys which are about to be added."""
        if len(self.rows) == len(self.keys):
            with contextlib.suppress(Exception):  # the load will find the row that is at fault
                self.rows += self.sql.target.rows.decode(rows)

    def load(self, tx: Transaction) -> None:
        """Read the rows that did not come with their keys."""
        if unread := self.keys[len(self.rows) :]:
            target = self.sql.target
            rows = target.rows.load(tx, unread)
            hidden = scope.current().filters_queries and UnreadableRow in map(type, rows)
            if hidden and target.definition_now(tx) != target.definition:
                raise Outdated("the Session's criteria have changed")
            self.rows += rows

    def freeze(self) -> ClaimedBatch:
        return ClaimedBatch(
            token=self.token,
            keys=self.keys,
            rows=self.rows,
            present=self.sql.target.rows.presenter(),
            attempts=self.attempts,
            doomed=self.doomed,
            witness=self.witness,
            size=self.size,
            filled=self.cut_short or self.more or not self.room.rows,
            gave_way=self.gave_way,
            alone=self.alone,
            admission=self.admission,
        )
