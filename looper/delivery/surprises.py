"""Account for outcomes that did not land as they were given."""

from collections.abc import Iterator

from looper import log
from looper.db.types import Key
from looper.delivery.failures import FailureLog
from looper.delivery.leases import Lease
from looper.errors import LooperError
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import RELEASED, Kind, Outcome, Outcomes
from looper.ledger.write import SettleResult


def as_written(
    ledger: Ledger, failures: FailureLog, lease: Lease, outcomes: Outcomes, result: SettleResult
) -> dict[Key, Outcome]:
    """What landed. It leaves in `result` only what someone has yet to be told of."""
    written = {}
    for key, outcome in outcomes.items():
        # After a lost reply, a missing entry most likely means that the commit landed.
        if key in result.lost and (lease.doubtful or outcome is RELEASED):
            result.lost.remove(key)
        if key in result.instead:
            if result.instead[key] is outcome:
                result.unchanged.add(key)
            else:
                failures.report(ledger.public_key(key), result.instead[key])
        elif key in result.stranded:
            written[key] = Outcome(Kind.PARKED)
            if outcome.kind is Kind.PARKED:  # that has been told of
                del result.stranded[key]
            else:
                attempt = lease.attempts.get(key, 1)
                parked = Outcome(Kind.PARKED, attempt, error=result.stranded[key])
                failures.report(ledger.public_key(key), parked)
        elif key not in result.busy and key not in result.lost:
            written[key] = outcome
    return written


def report_lost(ledger: Ledger, key: Key) -> None:
    log.warning("claim.lost", table=ledger.label, key=ledger.public_key(key))


def late_failures(result: SettleResult) -> Iterator[tuple[Key, BaseException, bool]]:
    """The rows that failed only as they were recorded, each with why, and whether it parked."""
    for key, outcome in result.instead.items():
        if outcome.error is not None and key not in result.unchanged:
            error = result.errors.get(key) or LooperError(outcome.error)
            yield key, error, outcome.kind is Kind.PARKED
    for key, reason in result.stranded.items():
        yield key, LooperError(reason), True
