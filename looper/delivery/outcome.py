"""The one place where an exception becomes a decision."""

from datetime import UTC, datetime

from looper import log
from looper.db import instants
from looper.db.types import UserRow
from looper.errors import ConfigError, GiveUp, Postpone
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import Hold, Kind, Outcome
from looper.table.zones import local_zone


def outcome_of(error: BaseException, attempt: int, ledger: Ledger, row: UserRow) -> Outcome:
    """`row` is None if it could not be read."""
    spec = ledger.spec if row is None else ledger.spec.retries_for(row)
    last = attempt >= spec.max_attempts
    hold = None
    if isinstance(error, Postpone):
        try:
            delay, until = _wait_of(error, ledger)
        except ConfigError as ambiguous:
            error = ambiguous
        else:
            hold = None if error.scope == "row" else Hold(error.scope == "group", delay, until)
            if not (error.count and last):
                attempts = attempt if error.count else attempt - 1
                return Outcome(Kind.POSTPONED, attempts, delay, until, hold=hold)
    if last or isinstance(error, GiveUp):
        return Outcome(Kind.PARKED, attempt, error=log.trace(error), hold=hold)
    return Outcome(Kind.FAILED, attempt, delay=spec.backoff.delay(attempt), error=log.trace(error))


def _wait_of(postpone: Postpone, ledger: Ledger) -> tuple[float, float | None]:
    when = postpone.when
    return (0, instant_of(when, ledger)) if isinstance(when, datetime) else (when, None)


def instant_of(moment: datetime, ledger: Ledger) -> float:
    """Seconds since 1970. A naive time is in the table's zone."""
    zone = ledger.target.zone
    if moment.tzinfo is None and zone is None and local_zone() is not UTC:
        raise ConfigError(
            f"{moment} has no time zone, and {ledger.label!r} shows none; "
            "give it one, or pass Outbox(timezone=...)"
        )
    return instants.instant(moment, zone or UTC)


def steering(error: BaseException | None) -> BaseException | None:
    """A `Postpone` or `GiveUp`, out of the groups that a TaskGroup wraps it in."""
    while isinstance(error, BaseExceptionGroup) and not error.split((Postpone, GiveUp))[1]:
        error = error.exceptions[0]
    return error
