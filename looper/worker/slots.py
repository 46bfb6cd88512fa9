"""The slots that run handlers: threads, or tasks on one event loop."""

import abc
import contextlib
import contextvars
import functools
import math
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from looper import log
from looper.control import Control
from looper.errors import ClaimLost, GiveUp
from looper.outbox.claim import FRESH_SECONDS, Ticket, current
from looper.outbox.keeper import Keeper
from looper.outbox.outcomes import DELIVERED, Kind, spec_for

_SUPERVISE_SECONDS = 0.1


@dataclass(frozen=True)
class Handler:
    """The user's side of a delivery."""

    deliver: Callable[[Any], Any]
    on_failure: Callable[[Any, Any, bool], None]
    context: Callable[[], Any] | None
    timeout: Callable[[Any], float | None] | None  # for a row; None if no row has one


class Slot:
    """Written only by the slot itself, so that no lock is needed."""

    def __init__(self) -> None:
        self.ticket: Ticket | None = None
        self.started = 0.0
        self.finished = 0  # tickets, however they ended
        self.seconds = 0.0  # spent on them
        self.thread: int | None = None


class Slots(abc.ABC):
    def __init__(self, count: int, handler: Handler, keeper: Keeper, control: Control) -> None:
        self.handler, self.keeper, self.control = handler, keeper, control
        self.slots = [Slot() for _ in range(count)]
        self.ready: deque[Ticket] = deque()
        self.low_water = 0  # ask for more when this many are left
        self._given = 0
        self._closing = False
        self._lazy = keeper.ledger.rows.lazy
        self._orm = keeper.ledger.spec.mapper is not None

    @property
    def open(self) -> int:
        """Tickets that are waiting or running."""
        return self._given - sum(slot.finished for slot in self.slots)

    def give(self, tickets: list[Ticket]) -> None:
        self._given += len(tickets)
        self.ready.extend(tickets)
        self._ring(len(tickets))

    def take_back(self) -> None:
        """Give back every row that has not started."""
        with contextlib.suppress(IndexError):
            while True:
                self.ready.pop().give_back()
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

    def _is_plain(self, ticket: Ticket) -> bool:
        """Whether a handler that returned left nothing to do but mark the row."""
        return (
            ticket.error is None
            and ticket.session is None
            and not ticket.released
            and not (self._orm and ticket.row._sa_instance_state.modified)
        )

    def _conclude(self, ticket: Ticket, error: BaseException | None) -> None:
        """Everything but the plain case. It may block."""
        keeper = self.keeper
        outcome = ticket.decide(error)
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
            # In a copy of the caller's context, so that its log fields reach the handlers.
            threading.Thread(
                target=contextvars.copy_context().run,
                args=(self._serve, slot),
                name=f"looper-slot-{n}",
                daemon=True,
            )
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
        slot.thread = threading.get_ident()
        ready, control, submit, clock = self.ready, self.control, self.keeper.submit, time.monotonic
        deliver = self.handler.deliver
        if self.handler.context is not None:
            deliver = functools.partial(deliver_in_context, self.handler, control)
        while not self._closing:
            try:
                ticket = ready.popleft()
            except IndexError:
                control.wake()
                self._bell.get()
                continue
            if len(ready) == self.low_water:
                control.wake()
            slot.started = started = clock()
            if control.stopping or control.paused:
                ticket.give_back()
            elif started - ticket.hold.claimed_at <= FRESH_SECONDS or ticket.refresh():
                slot.ticket = ticket
                current.set(ticket)
                try:
                    if self._lazy:
                        ticket.open_session()
                    if (result := deliver(ticket.row)) is not None:
                        finish_call(result, control)
                except BaseException as error:
                    self._conclude(ticket, error)
                    if not isinstance(error, Exception):
                        control.stop()  # sys.exit() in a handler
                else:
                    if self._is_plain(ticket):
                        submit((ticket.hold, ticket.key, DELIVERED))
                    else:
                        self._conclude(ticket, None)
                slot.ticket = result = None
            slot.seconds += clock() - started
            slot.finished += 1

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


def deliver_in_context(handler: Handler, control: Control, row: Any) -> None:
    with handler.context() if handler.context else contextlib.nullcontext():
        finish_call(handler.deliver(row), control)


def finish_call(result: Any, control: Control) -> None:
    """See to it that a handler which returned a coroutine or a generator is not taken as done."""
    if hasattr(result, "__await__"):
        control.aio().submit(result).result()
    elif hasattr(result, "gi_frame") or hasattr(result, "ag_frame"):
        raise GiveUp("the handler returned a generator, so its body never ran")
