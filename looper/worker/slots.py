"""The slots that run handlers: threads, or tasks on one event loop."""

import abc
import contextlib
import contextvars
import math
import sys
import threading
import time
import traceback
from collections import deque
from queue import SimpleQueue

from looper import log
from looper.control import Control
from looper.errors import ClaimLost, Postpone
from looper.outbox.claim import FRESH_SECONDS, Stub, Ticket, current
from looper.outbox.keeper import Keeper
from looper.outbox.outcomes import Kind, spec_for
from looper.worker.handler import Handler

_SUPERVISE_SECONDS = 0.1


class Slot:
    """Written only by the slot itself, so that no lock is needed."""

    def __init__(self) -> None:
        self.ticket: Ticket | None = None
        self.started = 0.0
        self.finished = 0  # tickets, however they ended
        self.seconds = 0.0  # spent on them
        self.thread: int | None = None

    def finish(self) -> None:
        self.ticket = None
        self.seconds += time.monotonic() - self.started
        self.finished += 1


class Slots(abc.ABC):
    def __init__(self, count: int, handler: Handler, keeper: Keeper, control: Control) -> None:
        self.handler, self.keeper, self.control = handler, keeper, control
        self.slots = [Slot() for _ in range(count)]
        self.ready: deque[Stub] = deque()
        self.low_water = 0  # ask for more when this many are left
        self._given = 0
        self._closing = False
        self._lazy = keeper.ledger.rows.lazy
        # Each row starts from this, so that it sees the caller's log fields and no other row's.
        self._variables = contextvars.copy_context()

    @property
    def open(self) -> int:
        """Tickets that are waiting or running."""
        return self._given - sum(slot.finished for slot in self.slots)

    def give(self, stubs: list[Stub]) -> None:
        self._given += len(stubs)
        self.ready.extend(stubs)
        self._ring(len(stubs))

    def take_back(self) -> None:
        """Give back every row that has not started."""
        with contextlib.suppress(IndexError):
            while True:
                Ticket(*self.ready.pop()).give_back()
                self._given -= 1

    def close(self) -> None:
        """Give back the rows not started, and wait for the others."""
        self.take_back()
        self._closing = True
        self._ring(len(self.slots))
        self._join()

    def overdue(self) -> list[tuple[Slot, Ticket]]:
        limit, now = self.handler.timeout, time.monotonic()
        if limit is None:
            return []
        running = ((slot, ticket) for slot in self.slots if (ticket := slot.ticket))
        return [(s, t) for s, t in running if now - s.started > (limit(t.row) or math.inf)]

    @abc.abstractmethod
    def _ring(self, count: int) -> None: ...

    @abc.abstractmethod
    def _join(self) -> None: ...

    def _next(self, slot: Slot) -> Ticket | None:
        """The next ticket for a slot to start, or None if there is none for now."""
        control = self.control
        while self.ready:
            try:
                hold, key, row = self.ready.popleft()
            except IndexError:
                break
            ticket = Ticket(hold, key, row)
            if len(self.ready) == self.low_water:
                control.wake()
            if not (control.stopping or control.paused):
                slot.started = time.monotonic()
                return ticket
            ticket.give_back()
            slot.finished += 1
        control.wake()
        return None

    def _conclude(self, ticket: Ticket, error: BaseException | None) -> None:
        """Everything but the plain case. It may block."""
        keeper = self.keeper
        if ticket.released and error is None:
            ticket.error = Postpone(0)  # given back as it is, it would be claimed again at once
        outcome = ticket.decide(error)
        if isinstance(error, SystemExit | KeyboardInterrupt):
            self.control.abort(error)
        # Taken off the ticket, which the handler's locals in its traceback would refer back to.
        error, ticket.error = ticket.error, None
        if outcome.kind in (Kind.FAILED, Kind.PARKED):
            # Before the write, so that what the hook stores in the row isn't taken for a repair.
            keeper.on_failure(ticket.row, error, outcome.kind is Kind.PARKED)
        if outcome.session is None:
            return keeper.submit((ticket.hold, ticket.key, outcome))
        try:
            keeper.settle_now(ticket.hold, ticket.key, outcome)
        except ClaimLost:
            keeper.report_lost(ticket.key)
        except Exception as refusal:
            most = spec_for(keeper.ledger.spec, ticket.row).max_attempts
            keeper.on_failure(ticket.row, refusal, ticket.attempt >= most)


class Threads(Slots):
    def __init__(self, count: int, handler: Handler, keeper: Keeper, control: Control) -> None:
        super().__init__(count, handler, keeper, control)
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._over = threading.Event()
        self._threads = [
            threading.Thread(target=self._serve, args=(slot,), name=f"looper-slot-{n}", daemon=True)
            for n, slot in enumerate(self.slots, 1)
        ]
        for thread in self._threads:
            thread.start()
        if handler.timeout is not None:
            threading.Thread(target=self._supervise, name="looper-timeout", daemon=True).start()

    def _ring(self, count: int) -> None:
        for _ in range(min(count, len(self.slots) - self._bell.qsize())):
            self._bell.put(None)

    def _join(self) -> None:
        for thread in self._threads:
            while thread.is_alive():
                self._ring(len(self.slots))
                thread.join(0.05)
        self._over.set()

    def _serve(self, slot: Slot) -> None:
        source = self.handler.source
        with source.handler_thread() if source else contextlib.nullcontext():
            self._work(slot)

    def _work(self, slot: Slot) -> None:
        slot.thread = threading.get_ident()
        while not self._closing:
            if (ticket := self._next(slot)) is None:
                self._bell.get()
                continue
            if slot.started - ticket.hold.claimed_at <= FRESH_SECONDS or ticket.refresh():
                slot.ticket = ticket
                self._variables.copy().run(self._run, ticket)
            slot.finish()

    def _run(self, ticket: Ticket) -> None:
        current.set(ticket)
        try:
            if self._lazy:
                ticket.open_session()
            self.handler.call(ticket.row, self.control)
        except BaseException as error:
            return self._conclude(ticket, error)
        if ticket.ends_plainly():
            return ticket.hold.deliver(ticket.key)
        self._conclude(ticket, None)

    def _supervise(self) -> None:
        """A thread can't be killed, so say where it is stuck. It keeps its row."""
        assert self.handler.timeout
        reported: dict[Slot, float] = {}
        while not self._over.wait(_SUPERVISE_SECONDS):
            for slot, ticket in self.overdue():
                frame = sys._current_frames().get(slot.thread or 0)
                if frame is not None and reported.get(slot) != slot.started:
                    reported[slot] = slot.started
                    log.error(
                        "handler.overdue",
                        table=self.keeper.ledger.label,
                        key=self.keeper.ledger.rows.public_key(ticket.key),
                        timeout=self.handler.timeout(ticket.row),
                        exception=log.clean("".join(traceback.format_stack(frame))).rstrip(),
                    )
