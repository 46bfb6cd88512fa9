"""A claim on one row: the right to deliver it, and the duty to say how that went."""

import contextlib
import enum
import math
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar, cast

from looper import tracing
from looper.db.types import UserRow, Value
from looper.delivery.attempt import Attempt, current
from looper.delivery.batch import Batch
from looper.delivery.outcome import steering
from looper.errors import ClaimLost, GiveUp, LooperError, Postpone

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

R = TypeVar("R")


class _Phase(enum.Enum):
    NEW = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()
    FAILED = enum.auto()
    LOST = enum.auto()


class Claim(Generic[R]):
    """A due row, held for this process. `with claim as row:` is the only way to the row.

    A clean exit marks the row delivered. An exception schedules a retry, and propagates. `Postpone`
    and `GiveUp` apply to every claim whose block they are raised in, and end at the outermost. A
    claim that is never entered is given back when it is dropped.
    """

    _trouble: Exception | None = None  # from settling this claim, or one inside its block
    _in_span: contextlib.ExitStack | None = None

    def __init__(self, attempt: Attempt, *, within: Attempt | None = None) -> None:
        self._attempt = attempt
        self._whole = within or attempt  # what has the session: itself, or its batch
        self._phase = _Phase.RUNNING if within else _Phase.NEW

    @property
    def key(self) -> Value:
        """The row's primary key: a value, or a tuple if it is composite."""
        return self._attempt.holder.ledger.public_key(self._attempt.key)

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._attempt.number

    @property
    def row(self) -> R:
        """The row, or a batch's list of them. It is for a `context`, which is given none."""
        if self._phase is not _Phase.RUNNING:
            raise LooperError("claim.row is only available inside `with claim`")
        row: R = self._attempt.row
        return row

    @property
    def session(self) -> "Session":
        """A Session whose writes commit together with the delivered mark, or not at all."""
        if self._phase is not _Phase.RUNNING:
            raise LooperError("claim.session is only available inside `with claim`")
        session = self._whole.open_session()
        given = session.for_handler()
        session.used = True
        return cast("Session", given)

    def fail(self, error: BaseException | str) -> None:
        """Record a failure as if `error` had been raised, for code that catches its own."""
        if self._phase is _Phase.ENDED:
            raise LooperError("this claim is settled already; call fail() inside `with claim`")
        self._end_early(error if isinstance(error, BaseException) else LooperError(error))

    def release(self) -> None:
        """Give the row back as it is, with the attempt unspent."""
        self._end_early(None)

    def _end_early(self, error: BaseException | None) -> None:
        attempt = self._attempt
        if self._phase in (_Phase.NEW, _Phase.RUNNING):
            attempt.error, attempt.released = error, error is None
        if self._phase is _Phase.NEW:
            if attempt.start():
                self._finish(None)
            else:
                self._phase = _Phase.LOST

    def ready(self) -> bool:
        """Whether the row can still be run. One that has waited over 100 ms is read again."""
        attempt = self._attempt
        if self._phase is _Phase.NEW:
            if attempt.lease.pacer and attempt.lease.pacer.is_far_off(attempt.key):
                attempt.give_back()
            if not attempt.refresh():
                self._phase = _Phase.LOST
        return self._phase is not _Phase.LOST

    def __enter__(self) -> R:
        attempt, holder = self._attempt, self._attempt.holder
        if holder.pid != os.getpid() or self._phase not in (_Phase.NEW, _Phase.LOST):
            raise LooperError("a claim can be entered only once, in the process that made it")
        if holder.source:
            holder.source.before_attempt()
        if attempt.lease.turns and not attempt.lease.turns.is_next(attempt.key):
            attempt.give_back()  # it would overtake a row of its group
        if not (self.ready() and attempt.prepare(math.inf) and attempt.start()):
            raise ClaimLost(f"row {self.key!r} is no longer due, or is no longer held")
        self._phase = _Phase.RUNNING
        if holder.ledger.target.rows.lazy:
            attempt.open_session()
        attempt.claim = self
        self._outer = current.get()
        if self._outer is not None and self._outer.claim is not None:
            attempt.nested = self._outer.nested = True
        current.set(attempt)
        if tracing.is_set_up():
            self._in_span = contextlib.ExitStack()
            self._in_span.enter_context(attempt.traced())
        row: R = attempt.row
        return row

    def _leave_context(self) -> None:
        """Undo what entering did to the context variables. It can be called twice."""
        current.set(self._outer)
        if self._in_span:
            self._in_span.close()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        self._leave_context()
        outer, self._outer = self._outer, None
        self._attempt.claim = None
        enclosing = outer.claim if outer else None
        if not isinstance(enclosing, Claim):
            self._finish(error)
            if self._trouble and error is None:
                raise self._trouble
            return isinstance(steering(error), Postpone | GiveUp)
        try:
            self._finish(error)
        except Exception as trouble:
            # Raised here, it would fail the enclosing claims, whose rows may have been sent.
            self._trouble = trouble
        enclosing._trouble = enclosing._trouble or self._trouble
        return False  # or an enclosing block would end cleanly, and mark an unsent row

    def _finish(self, error: BaseException | None) -> None:
        failed = error is not None or self._attempt.error is not None
        self._phase = _Phase.FAILED if failed else _Phase.ENDED
        try:
            self._attempt.finish(error, wait=True)
        except ClaimLost:
            if isinstance(error, Exception | None):  # never hide a KeyboardInterrupt
                raise

    def __del__(self) -> None:
        if self._phase is _Phase.NEW and not sys.is_finalizing():
            self._attempt.give_back()

    def __repr__(self) -> str:
        return f"<Claim key={self.key!r} attempt={self.attempt}>"


class Claims(list[Claim[R]]):
    """A list of claims. Iterating skips those whose row has stopped being due.

    `with claims as rows:` runs them as one batch. It has the rows of one group, and fewer if they
    have failed before. The others are given back.
    """

    claim_class: ClassVar[type[Claim[UserRow]]] = Claim
    limit = 1
    _batch: Claim[list[R]] | None = None

    def __iter__(self) -> Iterator[Claim[R]]:
        return filter(Claim.ready, super().__iter__())

    def __enter__(self) -> list[R]:
        return self._enter(self._as_one())

    def _new(self) -> list[Claim[R]]:
        return [claim for claim in self[:] if claim._phase is _Phase.NEW]

    def _as_one(self) -> Claim[list[R]] | None:
        """A claim on the first rows that belong together. The others are given back."""
        if not (attempts := [claim._attempt for claim in self._new()]):
            return None
        groups, attempts[0].holder.lends_batches = attempts[0].lease.groups, True
        group = groups.get(attempts[0].key)
        batch = Batch.first_of((a for a in attempts if groups.get(a.key) == group), self.limit)
        for attempt in set(attempts).difference(batch.members):
            attempt.give_back()
        return Claim(batch)

    def _enter(self, whole: Claim[list[R]] | None) -> list[R]:
        if whole is None:
            return []
        try:
            rows = whole.__enter__()
        except ClaimLost:
            return []
        self._batch, members = whole, set(whole._attempt.members)
        for claim in self._new():
            claim._phase = _Phase.RUNNING if claim._attempt in members else _Phase.LOST
            claim._whole = whole._attempt
        return rows

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        whole, self._batch = self._batch, None
        if whole is None:
            return isinstance(steering(error), Postpone | GiveUp)
        for claim in self[:]:
            if claim._phase is _Phase.RUNNING:
                claim._phase = _Phase.ENDED
        return whole.__exit__(kind, error, traceback)


def current_claim(row: UserRow = None) -> Claim[UserRow]:
    """Return the claim of the row being delivered, from a handler or inside `with claim`.

    Args:
        row: In a batch, the row whose own claim is wanted. Without it, the claim is the batch's.
    """
    attempt = current.get()
    if attempt is None:
        raise LooperError("current_claim() only works during a delivery")
    if row is not None and isinstance(attempt, Batch):
        return Claim(attempt.member_for(row), within=attempt)
    return attempt.claim if isinstance(attempt.claim, Claim) else Claim(attempt, within=attempt)
