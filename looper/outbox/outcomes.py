"""How a delivery ended: the one place where an exception becomes a decision."""

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from looper import log
from looper.errors import GiveUp, Postpone
from looper.outbox import instants
from looper.outbox.spec import Spec

if TYPE_CHECKING:
    from looper.outbox.session import ClaimSession


class Kind(enum.StrEnum):
    DELIVERED = "delivered"
    FAILED = "failed"
    POSTPONED = "postponed"
    PARKED = "parked"
    RELEASED = "released"


@dataclass(frozen=True, slots=True)
class Outcome:
    """Holds text, never the exception, whose traceback would keep the handler's locals alive."""

    kind: Kind
    attempts: int = 0  # spent, this one included
    delay: float = 0
    until: float | None = None
    error: str | None = None
    session: "ClaimSession | None" = None  # holds writes to commit with the outcome


DELIVERED = Outcome(Kind.DELIVERED)
RELEASED = Outcome(Kind.RELEASED)


class PerRow(Spec[Any]):
    """A table whose rows differ in how they are retried."""

    def for_row(self, row: Any) -> Spec[Any]:
        raise NotImplementedError


def spec_for(spec: Spec[Any], row: Any) -> Spec[Any]:
    """The spec whose `max_attempts` and `backoff` apply to `row`, which may be unreadable."""
    readable = not isinstance(row, Exception | None)
    return spec.for_row(row) if readable and isinstance(spec, PerRow) else spec


def outcome_of(error: BaseException, attempt: int, spec: Spec[Any]) -> Outcome:
    last = attempt >= spec.max_attempts
    if isinstance(error, Postpone) and not (error.count and last):
        attempts = attempt if error.count else attempt - 1
        if isinstance(error.when, datetime):
            return Outcome(Kind.POSTPONED, attempts, until=instants.instant(error.when, spec.zone))
        return Outcome(Kind.POSTPONED, attempts, delay=error.when)
    if last or isinstance(error, GiveUp):
        return Outcome(Kind.PARKED, attempt, error=log.trace(error))
    return Outcome(Kind.FAILED, attempt, delay=spec.backoff.delay(attempt), error=log.trace(error))
