"""A claim on one row: the right to deliver it, and the duty to say how that went."""

import os
import time
import weakref
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from looper.errors import ClaimLost, GiveUp, LooperError, Postpone
from looper.outbox import unawaited
from looper.outbox.batch import Batch
from looper.outbox.dialects.base import Key
from looper.outbox.engines import source_of
from looper.outbox.hold import Hold
from looper.outbox.keeper import Keeper
from looper.outbox.outcomes import DELIVERED, RELEASED, Kind, Outcome, outcome_of, spec_for
from looper.outbox.rows import UnreadableRow

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from looper.outbox.session import ClaimSession

R = TypeVar("R")

FRESH_SECONDS = 0.1
# A ticket's arguments. A batch's tickets and rows, made all at once, would set off the garbage
# collector for each batch, and so stall the process with full collections. Tuples are reused.
Stub = tuple[Hold, Key, Any]
current: ContextVar["Ticket | None"] = ContextVar("looper_claim", default=None)


class Ticket:
    """One claimed row on its way through a handler: what a worker and `with claim` share.

    A worker makes one for every row, so it is kept small, and rare state lives in class defaults.
    """

    error: BaseException | None = None  # decides the outcome, whatever the handler then does
    session: "ClaimSession | None" = None
    released = False
    checked_at = 0.0
    public: "Claim[Any] | None" = None

    def __init__(self, hold: Hold, key: Key, row: Any) -> None:
        self.hold, self.key, self.row = hold, key, hold.present(row)

    @property
    def attempt(self) -> int:
        return self.hold.attempts.get(self.key, 1)

    def refresh(self) -> bool:
        """Read the row again if it has waited. False, and it is given back, if it can't run."""
        if time.monotonic() - max(self.hold.claimed_at, self.checked_at) <= FRESH_SECONDS:
            return True
        keeper = self.hold.keeper
        try:
            self.row = keeper.ledger.reread(self.hold.token, self.key)
        except Exception as error:
            keeper.outage.failed("claim", error)
            self.row = None
        if self.row is None or isinstance(self.row, UnreadableRow):
            self.give_back()
            return False
        self.checked_at = time.monotonic()
        return True

    def give_back(self) -> None:
        self.released = True
        self.hold.keeper.dropped = True
        self.hold.keeper.submit((self.hold, self.key, RELEASED))

    def open_session(self) -> "ClaimSession":
        if self.session is None:
            from looper.outbox.session import ClaimSession

            self.session = ClaimSession(self.hold.keeper.ledger, self.key, self.row)
        return self.session

    def ends_plainly(self) -> bool:
        """Whether a handler that returned left nothing to do but mark the row."""
        if self.error is not None or self.released or (self.hold.orm and self._edited):
            return False
        if self.session is not None and self.session.idle:
            session, self.session = weakref.ref(self.session), None
            if (kept := session()) is not None:  # by the handler, so it has to be closed after all
                kept.abandon()
        return self.session is None

    @property
    def _edited(self) -> bool:
        return self.hold.orm and self.row._sa_instance_state.modified

    def decide(self, error: BaseException | None) -> Outcome:
        """Turn the way the handler ended into an outcome, and log a failure."""
        # An exception can leave a coroutine unawaited, and is then the real cause.
        if error is None or not isinstance(self.error, unawaited.Unawaited | None):
            error = self.error
        while isinstance(error, BaseExceptionGroup) and not error.split((Postpone, GiveUp))[1]:
            error = error.exceptions[0]  # raised inside a TaskGroup
        self.error = error
        if error is None and not self.released:
            try:
                if self._edited:
                    self.open_session()
                if self.session is not None and self.session.has_work:
                    return replace(DELIVERED, attempts=self.attempt, session=self.session)
            except Exception as refusal:
                self.error = error = refusal
        if self.session is not None:
            error = None if error is None else self.session.excuse(error)
            self.session.abandon()
        if error is None:
            return RELEASED if self.released else DELIVERED
        keeper = self.hold.keeper
        outcome = outcome_of(error, self.attempt, spec_for(keeper.ledger.spec, self.row))
        keeper.report(self.key, outcome)
        return outcome


def issue(keeper: Keeper, batch: Batch) -> list[Stub]:
    """Hold a batch, and return the rows to run. Those that can't be are settled here."""
    hold = keeper.hold(batch)
    stubs = list(zip([hold] * len(batch.keys), batch.keys, batch.rows, strict=True))
    if not (batch.doomed or UnreadableRow in set(map(type, batch.rows))):
        return stubs
    runnable = []
    for _, key, row in stubs:
        unreadable = isinstance(row, UnreadableRow)
        if error := batch.doomed.get(key, row if unreadable else None):
            row = None if unreadable else hold.present(row)
            outcome = outcome_of(
                error, hold.attempts.get(key, 1), spec_for(keeper.ledger.spec, row)
            )
            keeper.report(key, outcome)
            keeper.on_failure(row, error, outcome.kind is Kind.PARKED)
            keeper.submit((hold, key, outcome))
        else:
            runnable.append((hold, key, row))
    return runnable


class Claim(Generic[R]):
    """A due row, held for this process. `with claim as row:` is the only way to the row.

    A clean exit marks the row delivered. An exception schedules a retry, and propagates unless it
    is `Postpone` or `GiveUp`. A claim that is never entered is given back when it is dropped.
    """

    def __init__(self, ticket: Ticket, *, running: bool = False) -> None:
        self._ticket = ticket
        self._state = "running" if running else "new"
        self._raised = False  # an exception has left its `with` block

    @property
    def key(self) -> Any:
        """The row's primary key: a value, or a tuple if it is composite."""
        return self._ticket.hold.keeper.ledger.rows.public_key(self._ticket.key)

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._ticket.attempt

    @property
    def session(self) -> "Session":
        """A Session whose writes commit together with the delivered mark, or not at all."""
        if self._state != "running":
            raise LooperError("claim.session is only available inside `with claim`")
        session = self._ticket.open_session()
        session.used = True
        return session

    def fail(self, error: BaseException | str) -> None:
        """Record a failure as if `error` had been raised, for code that catches its own."""
        self._end_early(error if isinstance(error, BaseException) else LooperError(error))

    def release(self) -> None:
        """Give the row back as it is, with the attempt unspent."""
        if self._state != "done":
            self._end_early(None)

    def _end_early(self, error: BaseException | None) -> None:
        if self._state == "done":
            if self._ticket.error is None:
                raise LooperError("this claim is settled already; call fail() inside `with claim`")
            return
        self._ticket.error, self._ticket.released = error, error is None
        if self._state == "new":
            self._settle(None)

    def ready(self) -> bool:
        """Whether the row can still be run. One that has waited over 100 ms is read again."""
        if self._state == "new" and not self._ticket.refresh():
            self._state = "lost"
        return self._state != "lost"

    def __enter__(self) -> R:
        ticket = self._ticket
        if not self.ready():
            raise ClaimLost(f"row {self.key!r} is no longer due, or is no longer held")
        if self._state != "new" or ticket.hold.keeper.pid != os.getpid():
            raise LooperError("a claim can be entered only once, in the process that made it")
        if source := source_of(ticket.hold.keeper.ledger.link.engine):
            source.before_attempt()
        self._state = "running"
        ticket.hold.entered.add(ticket.key)
        if ticket.hold.keeper.ledger.rows.lazy:
            ticket.open_session()
        ticket.public = self
        self._outer = current.get()
        current.set(ticket)
        row: R = ticket.row
        return row

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        current.set(self._outer)
        self._ticket.public = None
        self._raised = True  # unless it gets past the next line
        self._settle(error)
        self._raised = not isinstance(error, Postpone | GiveUp | None)
        return error is not None and not self._raised

    def _settle(self, error: BaseException | None) -> None:
        ticket, self._state = self._ticket, "done"
        try:
            ticket.hold.keeper.settle_now(ticket.hold, ticket.key, ticket.decide(error))
        except ClaimLost:
            if isinstance(error, Exception | None):  # never hide a KeyboardInterrupt
                raise
        finally:
            ticket.hold.entered.discard(ticket.key)
            if ticket.error is not None:
                ticket.error = LooperError()  # the real one holds the handler's locals

    def _drop(self) -> None:
        if self._state == "new":
            self._state = "lost"
            self._ticket.give_back()

    __del__ = _drop

    def __repr__(self) -> str:
        return f"<Claim key={self.key!r} attempt={self.attempt}>"


def current_claim() -> Claim[Any]:
    """Return the claim of the row being delivered, from a handler or inside `with claim`."""
    ticket = current.get()
    if ticket is None:
        raise LooperError("current_claim() only works during a delivery")
    return ticket.public or Claim(ticket, running=True)


@unawaited.watch
def _blame_the_current_row(error: unawaited.Unawaited) -> None:
    ticket = current.get()
    if ticket is not None and ticket.error is None:
        ticket.error = error
