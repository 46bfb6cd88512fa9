"""Write any outcomes, for rows in any state, in a fixed number of statements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db import checksums
from looper.db.dialects.base.ops import Wait
from looper.db.errors import ErrorKind
from looper.db.transaction import Transaction
from looper.db.types import Key
from looper.errors import LooperError
from looper.ledger import stranded
from looper.ledger.draft import Witness
from looper.ledger.entries import Entry, note_edits
from looper.ledger.flow.holds import write_holds
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import Hold, Kind, Outcome
from looper.ledger.schema import PARKED, STRANDED, pack_error
from looper.ledger.sequence import Succession
from looper.ledger.sql import STOPPED, State
from looper.ledger.unfinished import reset_flags

_LEAST_DELAY = 0.1
AMBIGUOUS = (
    "its content was overwritten while it ran, and the database may have given its key to a new "
    "row, so Looper can't tell whether this row was sent; mark it or retry it. To avoid this, "
    "declare the key AUTOINCREMENT, store times with fractions of a second, or pass version="
)


@dataclass(frozen=True)
class Grant:
    """What entitles a process to settle a row.

    Attributes:
        witness: As the claim saw it.
        witness_waits: This process holds the witness, and has not started it.
        succession: Where rows are in order, that of the claim's.
        results: For `Spec.store_results`, in the transaction of the rows' outcomes.
    """

    token: int
    witness: Witness | None = None
    witness_waits: bool = False
    succession: Succession | None = None
    results: Mapping[Key, str] = field(default_factory=dict, compare=False)


def successions(ledger: Ledger, grants: Mapping[Key, Grant]) -> dict[Succession, int]:
    """Each, with its claim's token."""
    given = grants.values() if ledger.spec.in_order else ()
    return {grant.succession: grant.token for grant in given if grant.succession}


@dataclass
class SettleResult:
    """The keys whose outcomes were not written as given.

    Attributes:
        busy: Locked, or cut off by `outage`. Try them again.
        lost: No longer this holder's.
        instead: Not written. Write these outcomes in their place.
        unchanged: Those of them that are as they were, but lost a batch's transaction.
        errors: Why, for those of them that the database refused.
        stranded: Written as parked, each with its reason.
        doubtful: A commit may have landed though it failed, so missing entries prove nothing.
        largest: The most rows that the database was found to take at once.
    """

    busy: set[Key] = field(default_factory=set)
    lost: set[Key] = field(default_factory=set)
    instead: dict[Key, Outcome] = field(default_factory=dict)
    unchanged: set[Key] = field(default_factory=set)
    errors: dict[Key, Exception] = field(default_factory=dict)
    stranded: dict[Key, str] = field(default_factory=dict)
    outage: Exception | None = None
    doubtful: bool = False
    largest: int | None = None

    def add(self, other: "SettleResult") -> None:
        self.busy |= other.busy
        self.lost |= other.lost
        self.instead |= other.instead
        self.stranded |= other.stranded

    def refuse_mark(self, ledger: Ledger, key: Key, error: Exception) -> None:
        what = "the mark was refused"
        if ledger.target.mark.deletes:
            what = "the delete was refused, as it is when a foreign key points to the row"
        reason = f"the handler returned, but {what}: {log.summary(error)}"
        # It was sent, so its flag must not say that it failed.
        self.instead[key] = Outcome(Kind.PARKED, 1, error=reason, leaves_flag=True)
        self.errors[key] = LooperError(reason)


class MarkIgnored(LooperError):
    """A trigger or a policy swallowed the mark."""


def is_refusal(ledger: Ledger, error: Exception) -> bool:
    """Whether it is certain that the database would say the same again."""
    if isinstance(error, DBAPIError):
        return ledger.transactor.dialect.error_kind(error) is ErrorKind.REFUSED
    return isinstance(error, MarkIgnored)


def write_outcomes(
    ledger: Ledger,
    tx: Transaction,
    outcomes: Mapping[Key, Outcome],
    grants: Mapping[Key, Grant],
    *,
    own_edits: bool = False,
) -> SettleResult:
    """With `own_edits`, the transaction has the handler's writes, which never make a new row."""
    locked = set(ledger.sql.ops.lock(tx, outcomes))
    # Read after the lock, which everyone who changes a token takes first.
    orders = successions(ledger, grants)
    entries = ledger.entries(tx, set(outcomes).union(*(o.left_out(outcomes) for o in orders)))
    early: set[Key] = set()
    for order, token in orders.items():
        ours = (e.key for e in entries.values() if e.token == token and e.state != State.GONE)
        early |= order.behind(key for key in ours if key not in locked)
    # Unless the handler may have deleted its row, and added the next job under the same key.
    plan = _Plan(ledger, tx, own_edits and not ledger.target.table.reuses_keys_often)
    for key, outcome in outcomes.items():
        entry = entries.get(key)
        if entry is None or entry.token != grants[key].token:
            plan.result.lost.add(key)
        elif entry.state == State.GONE:
            plan.orphans.append(key)
        elif key not in locked or (key in early and outcome.kind is not Kind.RELEASED):
            plan.result.busy.add(key)
        else:
            plan.decide(entry, outcome, grants[key])
        if outcome.hold and key not in plan.result.busy:
            plan.holds[key] = outcome.hold
    plan.carry_out()
    return plan.result


class _Plan:
    """Sorts locked rows by what is to be written for each, and then writes each sort at once."""

    def __init__(self, ledger: Ledger, tx: Transaction, own_edits: bool) -> None:
        self._ledger, self._tx, self._own_edits = ledger, tx, own_edits
        self.result = SettleResult()
        self.orphans: list[Key] = []
        self.holds: dict[Key, Hold] = {}
        self._marks: list[Key] = []
        self._failed: list[Key] = []
        self._unfinished: list[Key] = []
        self._forgotten: list[Key] = []
        self._waits: list[Wait] = []
        self._noted: list[Key] = []
        self._results: dict[Key, str] = {}
        self._intact: dict[Grant, bool] = {}

    def decide(self, entry: Entry, outcome: Outcome, grant: Grant) -> None:
        kind = outcome.kind
        if entry.state != State.DONE and entry.key in grant.results:
            self._results[entry.key] = grant.results[entry.key]
        if entry.state == State.DONE or (kind is Kind.RELEASED and entry.state in STOPPED):
            self._forgotten.append(entry.key)
        elif entry.state in STOPPED:
            self._waits.append(stranded.strand(self._ledger, entry, outcome))
            self.result.stranded[entry.key] = stranded.explain(self._ledger, entry)
        elif kind is Kind.RELEASED:
            self._release(entry)
        elif self._is_new(entry, kind):
            log.info(
                "row.replaced", table=self._ledger.label, key=self._ledger.public_key(entry.key)
            )
            self._start_afresh(entry, new_version=self._ledger.target.table.version is not None)
        elif kind is Kind.DELIVERED:
            self._deliver(entry, grant)
        else:
            self._put_back(entry, outcome)

    def _deliver(self, entry: Entry, grant: Grant) -> None:
        if entry.moved and entry.in_future and self._ledger.target.table.version is None:
            self._start_afresh(entry)
        elif self._holds_outside(entry, _is_ambiguous) and not self._is_vouched_for(entry, grant):
            self.result.instead[entry.key] = Outcome(Kind.PARKED, entry.attempts, error=AMBIGUOUS)
        else:
            self._forgotten.append(entry.key)
            self._marks.append(entry.key)

    def _release(self, entry: Entry) -> None:
        if entry.attempts == 1:
            self._start_afresh(entry)
        else:
            now = self._ledger.clock.now(self._tx)
            self._waits.append(Wait(entry.key, now, entry.attempts - 1, entry.deaths, 0, None))
            self._reset_flag(entry)

    def _start_afresh(self, entry: Entry, *, new_version: bool = False) -> None:
        if entry.state == State.PENDING:
            self._forgotten.append(entry.key)
            return
        # Without an entry, a running row would be someone else's.
        schedule, until = self._ledger.target.schedule, self._ledger.clock.now(self._tx)
        if schedule and entry.in_future:
            until = max(until, schedule.instant(entry.position))
        self._waits.append(Wait(entry.key, until, 0, 0, 0, None))
        self._noted.append(entry.key)
        # Its own write of `running` may have made the new version, and would then do so for ever.
        if not new_version:
            self._unfinished.append(entry.key)

    def _reset_flag(self, entry: Entry) -> None:
        if entry.state == State.RUNNING:
            self._unfinished.append(entry.key)
            if not entry.afresh:  # an edit that has been made already must still count
                self._noted.append(entry.key)

    def _put_back(self, entry: Entry, outcome: Outcome) -> None:
        now = self._ledger.clock.now(self._tx)
        until = now + outcome.delay if outcome.until is None else outcome.until
        if outcome.kind is Kind.PARKED:
            until = PARKED
        elif outcome.attempts < entry.attempts:
            # It costs no attempt, so nothing else ends a spin.
            until = max(until, now + _LEAST_DELAY)
        fails = until == PARKED and not outcome.leaves_flag and self._ledger.target.mark.fail
        self._failed += [entry.key] if fails else []
        if not (fails or outcome.leaves_flag):
            self._reset_flag(entry)
        error = outcome.error and pack_error(outcome.error)
        self._waits.append(
            Wait(entry.key, until, outcome.attempts, 0, STRANDED if fails else 0, error)
        )
        # What the attempt itself wrote to the row must not make it start afresh.
        if entry.afresh or self._ledger.sql.identity.untimed or _is_overwritten(entry):
            self._noted.append(entry.key)

    def _is_new(self, entry: Entry, kind: Kind) -> bool:
        versioned = self._ledger.target.table.version is not None
        if kind is Kind.DELIVERED:
            return entry.restamped if versioned else self._holds_outside(entry, _looks_new)
        # A handler that notes its failure in the row must not cancel the wait, or it would spin.
        # Only a new creation time is no such note.
        return not versioned and self._holds_outside(entry, lambda each: each.restamped)

    def _holds_outside(self, entry: Entry, test: Callable[[Entry], bool]) -> bool:
        """Whether `test` holds, leaving out what the handler wrote in this transaction."""
        if not (test(entry) and self._own_edits):
            return test(entry)
        ledger = self._ledger
        if ledger.transactor.borrowed:
            return False
        return test(ledger.run(lambda tx: ledger.entries(tx, [entry.key])).get(entry.key, entry))

    def _is_vouched_for(self, entry: Entry, grant: Grant) -> bool:
        """Whether a higher key has been there all along, so that this one was not reused."""
        if grant.witness is None or grant.witness.key <= entry.key:
            return False
        if grant not in self._intact:
            self._intact[grant] = _is_intact(self._ledger, self._tx, grant)
        return self._intact[grant]

    def carry_out(self) -> None:
        ledger, tx, sql = self._ledger, self._tx, self._ledger.sql
        if self.holds:
            write_holds(ledger, tx, self.holds)
        if self._results:
            ledger.spec.store_results(tx, self._results)
        if self.orphans:
            delete = f"DELETE FROM {sql.ledger} WHERE {sql.ops.among_entries}"
            tx.count(delete, sql.keys.bind(self.orphans))
        # Entries come last, as they can't be renewed while a slow trigger keeps them locked. But
        # they are found through their rows, so those must still be there.
        deletes = ledger.target.mark.deletes
        if deletes and self._forgotten:
            sql.ops.delete_entries(tx, self._forgotten)
        self._write_rows(sql.ops.mark_query(), self._marks)
        if ledger.target.mark.fail:
            self._write_rows(sql.ops.update_rows(ledger.target.mark.fail), self._failed)
        reset_flags(ledger, tx, self._unfinished)
        if self._forgotten and not deletes:
            sql.ops.delete_entries(tx, self._forgotten)
        if self._waits:
            sql.ops.put_back(tx, self._waits)
        note_edits(sql, tx, set(self._noted))

    def _write_rows(self, statement: str, keys: list[Key]) -> None:
        if keys:
            params = self._ledger.sql.keys.bind(keys) | self._ledger.mark(self._tx)
            if self._tx.count(statement, params) != len(keys):
                raise MarkIgnored("the statement changed no row")


def _is_overwritten(entry: Entry) -> bool:
    return entry.digest_now is not None and checksums.overwritten(entry.digest, entry.digest_now)


def _looks_new(entry: Entry) -> bool:
    to_another_time = entry.moved and entry.position is not None and entry.due is not None
    return bool(entry.restamped or (to_another_time and _is_overwritten(entry)))


def _is_ambiguous(entry: Entry) -> bool:
    return bool(entry.timeless) and _is_overwritten(entry)


def _is_intact(ledger: Ledger, tx: Transaction, grant: Grant) -> bool:
    """Whether the witness is as it was, or differs only as its own delivery could explain."""
    sql, then = ledger.sql, grant.witness
    assert then
    has_run = f"({sql.state} <> {State.PENDING} OR {sql.of_entry('1')} IS NOT NULL)"
    rows = tx.rows(
        f"SELECT {sql.identity.witness}, {has_run} FROM {sql.ops.rows_by_key}",
        sql.keys.bind([then.key]),
    )
    return any(
        seen == then.seen
        and (not checksums.overwritten(then.digest, digest) or (ran and not grant.witness_waits))
        for _key, seen, digest, ran in rows
    )
