"""The rows of one batch, from their claim until they are settled."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from looper.outbox.dialects.base import Key
from looper.outbox.outcomes import DELIVERED, Outcome

if TYPE_CHECKING:
    from looper.outbox.keeper import Keeper


@dataclass(eq=False)
class Hold:
    keeper: "Keeper"
    token: int
    keys: set[Key]  # not settled yet
    orm: bool
    horizon: Any  # from before any of them was claimed
    present: Callable[[Any], Any]  # makes a loaded row into what a handler gets
    attempts: dict[Key, int]  # where not the first
    claimed_at: float = field(default_factory=time.monotonic)
    renewed_at: float = field(default_factory=time.monotonic)
    entered: set[Key] = field(default_factory=set)  # by `with claim`
    doubtful: bool = False
    _finished: list[Key] = field(default_factory=list)
    _queued: bool = False

    def deliver(self, key: Key) -> None:
        """Submit the usual outcome. The settler hears of it once, however many rows follow."""
        self._finished.append(key)
        if not self._queued:
            self._queued = True
            self.keeper.submit(self)

    def collect(self) -> dict[Key, Outcome]:
        """Take the outcomes given to `deliver`."""
        self._queued = False  # first, so that a key which comes too late queues it again
        keys = self._finished[:]
        del self._finished[: len(keys)]
        return dict.fromkeys(keys, DELIVERED)
