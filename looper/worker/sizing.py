"""How many rows to claim. Pure: callers pass what they have measured, and the time."""

import math
from dataclasses import dataclass, replace

BATCH = 2000  # the most rows that are claimed ahead at once
MAX_BYTES = 3_000_000
# Rows are claimed ahead only if the slots will get to them within about this long.
_AHEAD_SECONDS = 0.03
_SLOW_SECONDS = 0.05


@dataclass(frozen=True)
class Load:
    """How a worker's rows stand.

    Attributes:
        busy: The slots that its rows would fill. A batch, or a group in order, fills one.
        queued: Rows that no slot has started.
        unrecorded: Finished rows whose outcome is not written yet.
        put_off: Those of them that wait for a lock or for the end of an outage.
        set_size: How many outcomes can be written at once.
    """

    slots: int
    busy: int
    queued: int
    unrecorded: int
    put_off: int
    set_size: int = BATCH

    @property
    def free(self) -> int:
        return max(self.slots - self.busy, 0)

    @property
    def behind(self) -> bool:
        """Whether too many finished rows would run again after a crash.

        Those that someone has locked get more room, so that they don't hold up the rest.
        """
        most = min(BATCH, 2 * self.set_size) + self.slots
        return self.unrecorded - self.put_off > most or self.unrecorded > 4 * BATCH


@dataclass(frozen=True)
class Ahead:
    """How far to claim beyond the free slots.

    Attributes:
        rows: How many more to claim.
        most: The limit on that.
        by_time: How many the slots will get to soon.
        by_size: How many of the size last seen fit in a batch.
    """

    rows: int = 0
    most: int = BATCH
    by_time: float = 0
    by_size: float = math.inf

    @property
    def low_water(self) -> int:
        """Claim again when only this many are queued."""
        return int(min(self.rows, self.by_time / 2))

    def run(self, slots: int) -> int:
        """How many rows one slot will get to soon."""
        return 1 + int(min(self.rows, self.by_time / slots))

    def after_handlers(self, slots: int, seconds_each: float) -> "Ahead":
        """Go up to twice as far while handlers are quick."""
        quick = seconds_each < _SLOW_SECONDS
        by_time = slots * _AHEAD_SECONDS / max(seconds_each, 1e-9) if quick else 0
        rows = min(by_time, self.by_size, self.most, max(2 * self.rows, slots))
        return replace(self, rows=int(rows), by_time=by_time)

    def after_claim(self, rows: int, size: float) -> "Ahead":
        # With some to spare, as a claim that finds too much has to start over.
        by_size = max(0.8 * MAX_BYTES * rows / max(size, 1) - 1, 0)
        return replace(self, rows=int(min(self.rows, by_size)), by_size=by_size)


def demand(load: Load, ahead: Ahead) -> int:
    """How many rows to claim now."""
    # Free slots count for little while a whole batch has yet to be started.
    if load.behind or load.queued > (BATCH if load.free else ahead.low_water):
        return 0
    return min(load.free + ahead.rows, 2 * BATCH)
