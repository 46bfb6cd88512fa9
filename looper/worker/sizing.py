"""How many rows to claim. Pure: callers pass what they have measured, and the time."""

import math
from dataclasses import dataclass, replace

# The most that is claimed ahead at once, from a database nearby.
BATCH, MAX_BYTES = 2000, 3_000_000
# Each such step of a round trip's time adds as much again, up to this many times in all.
_DISTANCE_STEP, MOST_SCALE, _MOST_BYTES_SCALE = 0.003, 8, 4
# Renewing a large batch would lock its marks out, so it must be through before its first renewal.
_LEASE_FOR_EACH_STEP = 3
# A batch is work for about this long, and should arrive when half as much is left.
_SPAN_SECONDS = 0.03
_LONGEST_SPAN = 0.075  # or its last rows would have to be read again
_SLOW_SECONDS, _INSTANT_SECONDS = 0.05, 0.001


@dataclass(frozen=True)
class Load:
    """How a worker's rows stand.

    Attributes:
        busy: The slots that its rows would fill. A batch, or a group in order, fills one.
        queued: Rows that no slot has started.
        unrecorded: Finished rows whose outcome is not written yet.
        put_off: Those of them that wait for a lock or for the end of an outage.
        set_size: How many outcomes can be written at once.
        coming: Rows that the claims under way have asked for.
    """

    slots: int
    busy: int
    queued: int
    unrecorded: int
    put_off: int
    set_size: int = BATCH
    coming: int = 0

    @property
    def free(self) -> int:
        return max(self.slots - self.busy, 0)

    def is_behind(self, ahead: "Ahead") -> bool:
        """Whether too many finished rows would run again after a crash.

        What counts is how many it may come to, so they can have the place of rows that are not
        queued. Those that someone has locked get more room, so that they don't hold up the rest.
        """
        backlog = ahead.backlog + max(2 * ahead.rows - self.queued - self.coming, 0)
        most = min(backlog, 2 * self.set_size) + self.slots
        return self.unrecorded - self.put_off > most or self.unrecorded > ahead.backlog + 3 * BATCH


@dataclass(frozen=True)
class Ahead:
    """How far to claim beyond the free slots.

    Attributes:
        rows: How many more to claim.
        most: The limit on that, if the database is nearby.
        pace: How many rows a second the slots can take, or 0 if handlers are slow.
        row_bytes: The size of the rows last seen.
        distance: How long a round trip to the database takes.
        claim_seconds: How long a claim takes.
        lease: The outbox's.
    """

    rows: int = 0
    most: int = BATCH
    pace: float = 0
    row_bytes: float = 0
    distance: float = 0
    claim_seconds: float = 0
    lease: float = math.inf

    @property
    def scale(self) -> int:
        """Far from the database, only larger batches can make up for the time on the way."""
        most = min(max(self.lease / _LEASE_FOR_EACH_STEP, 1), MOST_SCALE)
        return min(1 + round(self.distance / _DISTANCE_STEP), int(most))

    @property
    def bytes(self) -> int:
        return MAX_BYTES * min(self.scale, _MOST_BYTES_SCALE)

    @property
    def backlog(self) -> int:
        """How many finished rows may wait. From afar, one batch ends while the last is written."""
        return max(min(self.scale, 2) * self.rows, BATCH)

    @property
    def limit(self) -> int:
        """What `rows` may grow to."""
        by_time = self.pace * min(_SPAN_SECONDS + 2 * self.distance, _LONGEST_SPAN)
        # With some to spare, as a claim that finds too much has to start over.
        by_size = max(0.8 * self.bytes / max(self.row_bytes, 1) - 1, 0)
        return int(min(by_time, by_size, self.most * self.scale))

    @property
    def low_water(self) -> int:
        """Claim again when only this many are queued or on their way."""
        lead = _SPAN_SECONDS / 2 + self.claim_seconds
        return int(min(self.pace * lead, (2 if self.is_grown else 1) * self.rows))

    @property
    def is_grown(self) -> bool:
        return 0 < self.limit < 2 * self.rows

    @property
    def overlaps(self) -> bool:
        """Whether a claim has to start before the one ahead of it has ended."""
        return self.is_grown and self.low_water >= self.rows

    def is_instant(self, slots: int) -> bool:
        """Whether handlers are so quick that it is the database which sets the pace."""
        return self.pace > slots / _INSTANT_SECONDS

    def run(self, slots: int) -> int:
        """How many rows one slot will get to soon."""
        return 1 + int(min(self.rows, self.pace * _SPAN_SECONDS / slots))

    def after_handlers(self, slots: int, seconds_each: float) -> "Ahead":
        """Go further, step by step, while handlers are quick."""
        quick = seconds_each < _SLOW_SECONDS
        paced = replace(self, pace=slots / max(seconds_each, 1e-9) if quick else 0)
        stride = self.scale if self.scale > 2 else 1  # a busy machine can pass for a short distance
        return replace(paced, rows=min(paced.limit, stride * max(2 * self.rows, slots)))

    def after_claim(
        self, rows: int, size: float, seconds: float = 0, distance: float = 0
    ) -> "Ahead":
        measured = replace(self, row_bytes=size / rows, claim_seconds=seconds, distance=distance)
        return replace(measured, rows=min(self.rows, measured.limit))


def demand(load: Load, ahead: Ahead) -> int:
    """How many rows to claim now."""
    free = max(load.free - load.coming, 0)
    # Free slots count for little while a whole batch has yet to be started.
    enough = max(ahead.low_water, BATCH if free else 0)
    if load.is_behind(ahead) or load.queued + load.coming > enough:
        return 0
    return min(free + ahead.rows, max(ahead.rows, 2 * BATCH))
