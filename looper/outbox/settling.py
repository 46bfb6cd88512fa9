"""Write outcomes. Only the holder of a row's token can, and it never waits for a locked row."""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.errors import LooperError
from looper.outbox import identity
from looper.outbox.dialects.base import Key, Trouble
from looper.outbox.ledger import Entry, Ledger
from looper.outbox.link import Busy, Tx
from looper.outbox.outcomes import DELIVERED, Kind, Outcome
from looper.outbox.schema import PARKED, pack_error

_LEAST_DELAY = 0.1


@dataclass
class Report:
    """The keys whose outcomes were not written as given."""

    busy: set[Key] = field(default_factory=set)  # locked: try again
    lost: set[Key] = field(default_factory=set)  # no longer this holder's
    instead: dict[Key, Outcome] = field(default_factory=dict)  # write these in their place
    errors: dict[Key, Exception] = field(default_factory=dict)  # why, for those that failed
    doubtful: bool = False  # an earlier try may have been committed
    contended: bool = False  # an earlier try met a lock, which the quick way would wait for again


class _Touched(Exception):
    """Some row is locked, edited or no longer held."""


class _Ignored(Exception):
    """A trigger or a policy swallowed the mark."""


def settle(
    ledger: Ledger,
    token: int,
    outcomes: dict[Key, Outcome],
    report: Report,
    horizon: Any = None,
    **options: Any,
) -> None:
    """Write outcomes that carry no session. An outage raises.

    A row that was last written before `horizon` is taken to be as it was claimed.
    """
    if not report.contended and all(outcome is DELIVERED for outcome in outcomes.values()):
        try:
            _run(
                ledger, lambda tx: _mark_all(ledger, tx, token, outcomes, horizon), report, options
            )
            return
        except (_Touched, Busy):
            pass
        except DBAPIError as error:
            if not _is_refusal(ledger, error):
                raise
    _settle_each(ledger, token, outcomes, report, options)


def _is_refusal(ledger: Ledger, error: DBAPIError) -> bool:
    """Whether an error is some row's doing, and not the database's."""
    trouble = ledger.link.dialect.trouble(error)
    if trouble is Trouble.MISTAKE:
        ledger.run(ledger.rehearse)  # a right that is missing altogether fails here too
    return trouble in (Trouble.REFUSED, Trouble.MISTAKE)


def _run(ledger: Ledger, work: Any, report: Report, options: dict[str, Any]) -> Any:
    reached_commit = False

    def tracked(tx: Tx) -> Any:
        nonlocal reached_commit
        report.doubtful |= reached_commit
        result = work(tx)
        reached_commit = True
        return result

    try:
        return ledger.run(tracked, **options)
    except DBAPIError:
        report.doubtful |= reached_commit
        raise


def _mark_all(
    ledger: Ledger, tx: Tx, token: int, outcomes: dict[Key, Outcome], horizon: Any
) -> None:
    """The usual case, in two statements. Any surprise rolls both back."""
    sql = ledger.sql
    params = sql.many(outcomes, token=token, horizon=horizon, **ledger.mark(tx))
    tx.write()
    mark, forget = sql.quick_one if len(outcomes) == 1 else sql.quick
    impatient = sql.dialect.without_waiting(mark)
    if impatient is None and len(ledger.lock(tx, outcomes)) < len(outcomes):
        raise _Touched
    for statement in (impatient or mark, forget):
        if tx.count(statement, params) != len(outcomes):
            raise _Touched


def _settle_each(
    ledger: Ledger,
    token: int,
    outcomes: dict[Key, Outcome],
    report: Report,
    options: dict[str, Any],
) -> None:
    try:
        busy, lost = _run(ledger, lambda tx: write(ledger, tx, token, outcomes), report, options)
        report.busy |= busy
        report.lost |= lost
        return
    except Busy:
        if len(outcomes) == 1 or ledger.link.engine.name == "sqlite":
            report.busy |= outcomes.keys()
            return
    except (DBAPIError, _Ignored) as error:
        marks = any(outcome is DELIVERED for outcome in outcomes.values())
        if isinstance(error, DBAPIError) and not (marks and _is_refusal(ledger, error)):
            raise
        if len(outcomes) == 1:
            # Running the handler again would only repeat its effects.
            reason = f"the handler returned, but the mark was refused: {log.summary(error)}"
            (key,) = outcomes
            report.instead[key] = Outcome(Kind.PARKED, 1, error=reason)
            report.errors[key] = LooperError(reason)
            return
    # One row's trigger or constraint must not hold up the rest: find it by halves.
    items = list(outcomes.items())
    for half in (items[: len(items) // 2], items[len(items) // 2 :]):
        _settle_each(ledger, token, dict(half), report, options)


def write(
    ledger: Ledger, tx: Tx, token: int, outcomes: dict[Key, Outcome]
) -> tuple[set[Key], set[Key]]:
    """Write any outcomes in `tx`. Returns the keys that were locked, and those that were lost."""
    sql = ledger.sql
    locked = ledger.lock(tx, outcomes)
    # Read after the lock, which everyone who changes a token takes first.
    entries = ledger.entries(tx, outcomes)
    busy, lost, mark, forget = set(), set(), [], []
    for key, outcome in outcomes.items():
        entry = entries.get(key)
        if entry is None or entry.token != token:
            lost.add(key)
        elif not entry.row_exists:
            tx.count(sql.forget_one, sql.one(key))
        elif key not in locked:
            busy.add(key)
        elif not entry.pending or (outcome.kind is Kind.RELEASED and entry.attempts == 1):
            forget.append(key)
        elif _is_replaced(ledger, key, entry, outcome):
            log.info("row.replaced", table=ledger.label, key=ledger.rows.public_key(key))
            # Once is all: a second time in flight, it is the handler that rewrites the row.
            afresh = entry._replace(attempts=0, replaced=identity.MOST_REPLACEMENTS)
            _put_back(ledger, tx, key, afresh, Outcome(Kind.POSTPONED))
        elif outcome.kind is Kind.DELIVERED:
            forget.append(key)
            if not (entry.moved and entry.in_future):
                mark.append(key)
        else:
            _put_back(ledger, tx, key, entry, outcome)
    if forget:
        tx.count(sql.forget, sql.many(forget))
    if mark and tx.count(sql.mark, sql.many(mark, **ledger.mark(tx))) != len(mark):
        raise _Ignored("the update changed no row")
    return busy, lost


def _is_replaced(ledger: Ledger, key: Key, entry: Entry, outcome: Outcome) -> bool:
    if entry.replaced >= identity.MOST_REPLACEMENTS or entry.digest == entry.digest_now:
        return False
    if outcome.session is not None:
        if ledger.link.shared:
            return False
        # The claim's own uncommitted edits don't count, so look from outside its transaction.
        entry = ledger.run(lambda tx: ledger.entries(tx, [key])).get(key, entry)
    suspicious = entry.moved or ledger.sql.table.recycles_keys
    return identity.replaced(entry.digest, entry.digest_now, suspicious=suspicious)


def _put_back(ledger: Ledger, tx: Tx, key: Key, entry: Entry, outcome: Outcome) -> None:
    released, now = outcome.kind is Kind.RELEASED, ledger.now(tx)
    until = now + outcome.delay if outcome.until is None else outcome.until
    if outcome.kind is Kind.POSTPONED and outcome.attempts < entry.attempts:
        until = max(until, now + _LEAST_DELAY)  # it costs no attempt, so nothing else ends a spin
    state = {
        "until": PARKED if outcome.kind is Kind.PARKED else until,
        "attempts": entry.attempts - 1 if released else outcome.attempts,
        "deaths": entry.deaths if released else 0,
        "replaced": entry.replaced,
        "error": outcome.error and pack_error(outcome.error),
    }
    tx.count(ledger.sql.put_back, ledger.sql.one(key) | state)
    # What the attempt itself wrote to the row must not make it start afresh.
    if not released and (entry.moved or entry.digest != entry.digest_now):
        ledger.note_edit(tx, key)
