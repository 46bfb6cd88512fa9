"""What threads and tasks have in common: a queue of rows, and slots that take from it."""

import abc
import contextlib
import contextvars
import math
import time
from collections import deque
from collections.abc import Iterable

from looper.control import Control
from looper.db.types import Key, UserRow
from looper.delivery.attempt import Attempt
from looper.delivery.batch import batch_from
from looper.delivery.holder import Holder
from looper.delivery.leases import FRESH_SECONDS, Lease
from looper.errors import Postpone
from looper.worker.handler import Caller, Handler
from looper.worker.runners.shares import Shares


class Slot:
    """Written only by the slot itself, so that no lock is needed."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.attempt: Attempt | None = None
        self.started = 0.0
        self.finished = 0  # what it took from the queue, however that ended
        self.queued = 0  # rows that it put there when their turn came, less those it deferred
        self.batched = 0  # rows that ran along with the first of a batch
        self.seconds = 0.0  # spent on them
        self.thread: int | None = None

    def finish(self) -> None:
        self.attempt = None
        self.seconds += time.monotonic() - self.started
        self.finished += 1


class Runner(abc.ABC):
    """Owns the rows from when they are handed out until their attempts end."""

    def __init__(self, count: int, handler: Handler, holder: Holder, control: Control) -> None:
        self.handler, self.holder, self.control = handler, holder, control
        self.slots = [Slot(handler) for _ in range(count)]
        # A lease is here once for each row in its `queued`. An object for each row that led to
        # its lease would set off the garbage collector's slowest round, and stall the process.
        self.queue: deque[Lease] = deque()
        self.shares = Shares()
        self.closing = False
        self.lazy = holder.ledger.target.rows.lazy
        # Each row starts from this, so that it sees the caller's log fields and no other row's.
        self.variables = contextvars.copy_context()
        self.low_water = 0  # ask for more rows when only this many are queued
        self._given = 0

    @property
    def busy(self) -> int:
        """Rows that are queued or running, less those in a batch or in turn behind another."""
        return self._given - sum(slot.finished - slot.queued for slot in self.slots)

    def totals(self) -> tuple[int, float]:
        """How many rows have ended, and the seconds that they took."""
        rows = sum(slot.finished + slot.batched for slot in self.slots)
        return rows, sum(slot.seconds for slot in self.slots)

    def give(self, lease: Lease, rows: Iterable[tuple[Key, UserRow]]) -> None:
        if turns := lease.turns:
            rows, turns.handed_out = [row for row in rows if row[0] not in turns.before], True
        lease.queued.extend(rows)
        count = len(lease.queued)
        self._given += count
        self.queue.extend([lease] * count)
        self.ring(count)

    def is_stuck(self) -> bool:
        """Whether rows are going stale while every slot is taken."""
        try:
            lease = self.queue[0]
        except IndexError:
            return False
        stale = time.monotonic() - lease.claimed_at > FRESH_SECONDS
        return stale and self.busy - len(self.queue) >= len(self.slots)

    def take_back(self) -> None:
        """Give back every row that has not started."""
        with contextlib.suppress(IndexError):
            while True:
                lease = self.queue.pop()
                key, _ = lease.queued.pop()
                self.holder.give_back(lease, key)
                self._given -= 1
        self.take_back_deferred(math.inf)

    def take_back_deferred(self, claimed_before: float) -> None:
        for lease, key, _ in self.shares.take(claimed_before) if self.shares.deferred else ():
            self.holder.give_back(lease, key)

    def close(self) -> None:
        """Give back the rows not started, and wait for the others."""
        self.take_back()
        self.closing = True
        self.ring(len(self.slots))
        self.join()
        self.take_back()  # any whose turn came meanwhile

    @abc.abstractmethod
    def ring(self, count: int) -> None:
        """Wake up to `count` idle slots."""

    @abc.abstractmethod
    def join(self) -> None: ...

    def next_attempt(self, slot: Slot) -> Attempt | None:
        """The next row for a slot, or None if there is none for now."""
        control = self.control
        while self.queue:
            try:
                lease = self.queue.popleft()
            except IndexError:
                break
            key, row = lease.queued.popleft()
            if len(self.queue) == self.low_water:
                control.wake()
            if control.stopping or control.paused:
                self.holder.give_back(lease, key)
                slot.finished += 1
            elif lease.share and not self.shares.admit((lease, key, row)):
                slot.queued -= 1
            else:
                slot.started = time.monotonic()
                attempt = Attempt(self.holder, lease, key, row)
                return batch_from(attempt, size) if (size := self.handler.batch_size) else attempt
        control.wake()
        is_working = not (control.stopping or control.paused)
        if is_working and self.shares.deferred and (spare := self.shares.spare()):
            slot.queued, slot.started = slot.queued + 1, time.monotonic()
            return batch_from(Attempt(self.holder, *spare), self.handler.batch_size)
        return None

    def pass_turn(self, slot: Slot, attempt: Attempt) -> None:
        """Queue the rows that were waiting for an attempt to end, unless they were given back."""
        lease, members = attempt.lease, attempt.members
        slot.batched += len(members) - 1
        if lease.share and (deferred := self.shares.leave(lease.groups[attempt.key])):
            slot.queued += 1
            its_lease, its_key, row = deferred
            its_lease.queued.appendleft((its_key, row))
            self.queue.appendleft(its_lease)
        if not lease.turns or (key := lease.turns.after.get(members[-1].key)) not in lease.waiting:
            return
        if time.monotonic() - lease.claimed_at > FRESH_SECONDS:
            self.holder.give_back(lease, key)  # by now another group, or a late row, may be next
        else:
            slot.queued += 1
            lease.queued.append((key, lease.turns.rows[key]))
            self.queue.append(lease)

    def finish(self, attempt: Attempt, error: BaseException | None) -> None:
        if attempt.released and error is None:
            attempt.error = Postpone(0)  # given back as it is, it would be claimed again at once
        attempt.finish(error)
        if isinstance(error, KeyboardInterrupt):
            self.control.abort(error)
