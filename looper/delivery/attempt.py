"""One claimed row on its way through a handler. Every attempt ends in `finish`."""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from looper.db.internals import state_of
from looper.db.types import Key, UserRow
from looper.delivery.holder import Holder
from looper.delivery.leases import FRESH_SECONDS, Lease
from looper.delivery.outcome import outcome_of, steering
from looper.delivery.spans import span_for
from looper.delivery.surprises import late_failures, report_lost
from looper.errors import ClaimLost
from looper.ledger.outcome import DELIVERED, RELEASED, Kind, Outcome
from looper.ledger.write import SettleResult
from looper.table.rows import UnreadableRow
from looper.tracing import ConsumerSpan

if TYPE_CHECKING:
    from looper.delivery.session import ClaimSession

current: ContextVar["Attempt | None"] = ContextVar("looper_claim", default=None)
_SMALL_RESULT = 10_000
_FAILURES = (Kind.FAILED, Kind.PARKED)


class Ending(NamedTuple):
    attempt: "Attempt"
    outcome: Outcome
    error: BaseException | None


class Attempt:
    """Owns the row, its session, and what the handler has said of it.

    A worker makes one for every row, so it is kept small, and rare state lives in class defaults.

    Attributes:
        error: Decides the outcome, whatever the handler then does. If it is set before the
            attempt starts, the row must not run.
        released: The row is to be given back as it is.
        pressing: Its outcome is to be written before its slot takes another row.
        afterwards: Called once a `pressing` outcome is written, with its kind and its error.
        nested: Its block is inside another claim's, or around one.
        claim: The `Claim` whose `with` block this is, if there is one.
    """

    error: BaseException | None = None
    session: "ClaimSession | None" = None
    released = False
    pressing = False
    afterwards: Callable[[Kind, BaseException | None], None] | None = None
    span: ConsumerSpan | None = None
    nested = False
    claim: object = None
    row: UserRow

    def __init__(self, holder: Holder, lease: Lease, key: Key, row: UserRow) -> None:
        self.holder, self.lease, self.key = holder, lease, key
        self.row = row = row if type(row) is UnreadableRow else lease.present(row)
        if type(row) is UnreadableRow:
            self.row, self.error = None, lease.doomed.get(key, row)
        elif lease.doomed:
            self.error = lease.doomed.get(key)

    @property
    def number(self) -> int:
        return self.lease.attempts.get(self.key, 1)

    @property
    def members(self) -> Sequence["Attempt"]:
        """One for each of its rows."""
        return (self,)

    def may_start(self, now: float) -> bool:
        """Whether it can start this moment, with no need to `prepare`."""
        lease = self.lease
        fresh = now - lease.claimed_at <= FRESH_SECONDS or self.is_fresh(now)
        return fresh and (lease.pacer is None or lease.pacer.is_time(self.key, now))

    def prepare(self, patience: float = FRESH_SECONDS) -> bool:
        """Refresh it, and wait for its time under a rate. False if it has been given back."""
        lease = self.lease
        while self.refresh():
            others = lease.waiting if self.members[0] is self else ()
            paced = lease.pacer if self.error is None else None
            if not (paced and (wait := paced.wait(self.key, others))):
                return True
            if wait > patience:
                self.give_back()
                break
            time.sleep(min(wait, self.holder.ledger.spec.lease / 2))
            lease.used_at = time.monotonic()
        return False

    def is_fresh(self, now: float) -> bool:
        """Whether the row was read recently enough to start without asking the database."""
        if now - self.lease.claimed_at <= FRESH_SECONDS or self.error is not None:
            return True
        reading = self.lease.readings.get(self.key)
        if reading is None or reading.row is None or now - reading.at > FRESH_SECONDS:
            return False
        self.row = reading.row
        return True

    def refresh(self) -> bool:
        """Read the row again if it has waited. False, and it is given back, if it can't run."""
        if self.key not in self.lease.waiting:
            return False
        if self.is_fresh(now := time.monotonic()):
            return True
        self.holder.rereader.read(self.lease, self.key, self.holder.search.holds)
        if self.is_fresh(now):
            return True
        self.give_back()
        return False

    def start(self) -> bool:
        """Take the row out of those that wait. False if it has been given back."""
        return self.lease.waiting.pop(self.key, False)

    def give_back(self) -> None:
        self.holder.give_back(self.lease, self.key)

    @contextlib.contextmanager
    def traced(self) -> Iterator[None]:
        """Run the block in a span, which `finish` ends."""
        keys = [each.key for each in self.members]
        self.span = span_for(self.holder.ledger, keys, self.members[0].row, self.number)
        with self.span.as_current():
            yield

    def open_session(self, kind: "type[ClaimSession] | None" = None) -> "ClaimSession":
        if self.session is None:
            rows = {each.key: each.row for each in self.members}
            kind = kind or _session_class(self.holder.ledger.transactor.engine.dialect.is_async)
            self.session = kind(self.holder, self.lease, rows)
        return self.session

    def keep(self, result: str) -> None:
        """Have this stored in the row together with the outcome, whichever that is."""
        self.lease.results[self.key] = result
        self.pressing |= len(result) > _SMALL_RESULT  # or thousands could wait in memory

    def discard_writes(self) -> None:
        if self.session is not None:
            self.session.abandon()
            self.session = None

    def ends_plainly(self) -> bool:
        """Whether a handler that returned left nothing to do but mark the row."""
        if self.error is not None or self.released or self.pressing:
            return False
        if self.holder.orm and self._is_edited():
            return False
        if self.session is not None and self.session.idle:
            session, self.session = weakref.ref(self.session), None
            if (kept := session()) is not None:  # by the handler, so it has to be closed after all
                kept.abandon()
        return self.session is None

    def finish(self, raised: BaseException | None, *, wait: bool = False) -> None:
        """End the attempt, given what the handler raised. Unless it `ends_plainly`, this may block.

        With `wait`, the outcome is written now if it can be, and this raises `ClaimLost`, or what
        the database refused the outcome or the session's work for.
        """
        if raised is None and not wait and self.ends_plainly():
            if self.span:
                self.span.end(Kind.DELIVERED)
            return self.holder.recorder.delivered(self.lease, self.key)
        holder, lease = self.holder, self.lease
        if holder.pid != os.getpid():
            return None  # a forked child is unwinding its copy of the parent's stack
        endings = self._endings(self._decide(raised))
        outcomes = {attempt.key: outcome for attempt, outcome, _ in endings}
        if any(outcome is not DELIVERED for outcome in outcomes.values()):
            self._end_turn()
        for ending in endings:
            lease.has_holds |= ending.outcome.hold is not None
            self._report(ending)
        if self.session is None and not (wait or self.pressing or lease.has_holds):
            holder.recorder.submit(lease, outcomes)
            return self._announce(endings, SettleResult()) if self.span else None
        result = self._record_now(outcomes)
        self._announce(endings, result)
        return self._tell_of_surprises(result, tell_caller=wait)

    def _report(self, ending: Ending) -> None:
        attempt, outcome, error = ending
        if error is not None and outcome.kind in _FAILURES:
            holder, parked = self.holder, outcome.kind is Kind.PARKED
            # Whoever is told of it afterwards logs the error, and a tracker should get only one.
            quiet = parked and self.afterwards is not None
            key = holder.ledger.public_key(attempt.key)
            holder.recorder.failures.report(key, outcome, error, as_warning=quiet)
            # Before the write, or what the hook stores in the row would pass for a repair.
            holder.events.failed(attempt.row, error, parked)

    def _announce(self, endings: list[Ending], result: SettleResult) -> None:
        """Give the span and `afterwards` the outcome: for a batch, its first failure if any."""
        afterwards, self.afterwards = self.afterwards, None
        attempt, outcome, error = max(endings, key=lambda each: each.outcome.kind in _FAILURES)
        if attempt.key in result.instead:
            outcome, error = result.instead[attempt.key], result.errors.get(attempt.key, error)
        if self.span:
            name = "lost" if attempt.key in result.lost else outcome.kind
            self.span.end(name, error if outcome.kind in _FAILURES else None)
        if afterwards and attempt.key not in result.lost:
            afterwards(outcome.kind, error)

    def _decide(self, raised: BaseException | None) -> BaseException | None:
        """The cause of its failure, if any. The session is left only if it has writes to commit."""
        # Taken off the attempt, which the handler's locals in its traceback would refer back to.
        error, self.error = steering(raised if self.error is None else self.error), None
        if error is None and not self.released:
            try:
                if self.holder.orm and self._is_edited():
                    self.open_session()
                if self.session is not None and self.session.has_work:
                    return None
            except Exception as refusal:
                error = refusal
        if self.session is not None and error is not None:
            error = self.session.excuse(error, nested=self.nested)
        self.discard_writes()
        return error

    def _endings(self, error: BaseException | None) -> list[Ending]:
        if error is None:
            return [Ending(self, RELEASED if self.released else DELIVERED, None)]
        return [Ending(self, outcome_of(error, self.number, self.holder.ledger, self.row), error)]

    def _end_turn(self) -> None:
        """It was not delivered, so the rows in turn behind it must not run."""
        if turns := self.lease.turns:
            self.holder.give_back(self.lease, turns.after.get(self.members[-1].key))

    def _record_now(self, outcomes: dict[Key, Outcome]) -> SettleResult:
        lease = self.lease
        if self.key not in lease.keys:  # its lease was let lapse
            self.discard_writes()
            self.afterwards = None
            return SettleResult()
        result = self.holder.recorder.record_now(lease, outcomes, self.session)
        if result.busy or result.lost or result.instead or result.stranded:
            self._end_turn()
        if lease.turns:
            lease.turns.ended.update(outcomes)
        return result

    def _tell_of_surprises(self, result: SettleResult, *, tell_caller: bool) -> None:
        holder = self.holder
        rows = {each.key: each.row for each in self.members}
        for key, error, parked in late_failures(result):
            holder.events.failed(rows[key], error, parked)
        for key in result.lost:
            if tell_caller:
                name = holder.ledger.public_key(key)
                raise ClaimLost(f"row {name!r} went to another worker; nothing was written")
            report_lost(holder.ledger, key)
        if result.errors and tell_caller:
            raise result.errors.popitem()[1]

    def _is_edited(self) -> bool:
        return self.row is not None and bool(state_of(self.row).modified)


@functools.cache
def _session_class(is_async: bool) -> "type[ClaimSession]":
    """Imported late, as the ORM is slow to import."""
    if is_async:
        from looper.delivery.async_session import BridgedSession

        return BridgedSession
    from looper.delivery.session import ClaimSession

    return ClaimSession
