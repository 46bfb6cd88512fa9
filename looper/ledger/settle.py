"""Record outcomes. Only the holder of a row's token can, and it never waits for a locked row."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter, countOf
from typing import TypeVar

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.errors import Busy, is_disconnect
from looper.db.transaction import Deadline, Transaction
from looper.db.types import Key
from looper.errors import LooperError
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import DELIVERED, Kind, Outcome
from looper.ledger.renew import renew
from looper.ledger.write import Grant, SettleResult, is_refusal, write_outcomes

T = TypeVar("T")
Outcomes = Mapping[Key, Outcome]

_REFUSALS = 3  # in the same words, with the database working between them, before a row is parked


def settle(
    ledger: Ledger,
    outcomes: Outcomes,
    grants: Mapping[Key, Grant],
    deadline: Deadline,
    *,
    contended: bool = False,
) -> SettleResult:
    """Write outcomes, as far as they can be written now. It never raises for the database.

    `contended` says that an earlier try met a lock, which the quick way would wait for again.
    """
    settling = _Settling(ledger, grants, deadline)
    quick = not contended and countOf(outcomes.values(), DELIVERED) == len(outcomes)
    settling.settle(outcomes, quick=quick)
    return settling.result


class _Touched(Exception):
    """Some row is locked, edited or no longer held."""


class _Settling:
    def __init__(self, ledger: Ledger, grants: Mapping[Key, Grant], deadline: Deadline) -> None:
        self._ledger, self._grants, self._deadline = ledger, grants, deadline
        self.result = SettleResult()

    def settle(self, outcomes: Outcomes, *, quick: bool = False) -> None:
        """Write a set. If the cause of a failure is in the rows, find it by halves."""
        if self.result.outage:
            self.result.busy |= outcomes.keys()
            return
        error = self._try(outcomes, quick=quick)
        if error is None:
            return
        if len(outcomes) == 1:
            return self._settle_alone(outcomes, error)
        if not self._is_working(outcomes, error):
            self.result.busy |= outcomes.keys()
            return
        items, refused = list(outcomes.items()), len(self.result.instead)
        middle = len(items) // 2
        self.settle(dict(items[:middle]))
        self.settle(dict(items[middle:]))
        if not (isinstance(error, Busy) or self.result.busy or len(self.result.instead) > refused):
            # Every row landed, so it was their number, as under a statement timeout.
            self.result.largest = self.result.largest or middle

    def _settle_alone(self, outcomes: Outcomes, error: Exception) -> None:
        ((key, outcome),) = outcomes.items()
        words = log.summary(error)
        for refusals in range(1, _REFUSALS + 1):
            if isinstance(error, Busy) or not self._is_working(outcomes, error):
                break
            if not is_disconnect(error) and self._writes_flag(outcome):
                # A row that the database won't let fail is parked all the same.
                return self.settle({key: replace(outcome, leaves_flag=True)})
            if is_disconnect(error) or outcome.kind is not Kind.DELIVERED:
                self.result.outage = error
                break
            if is_refusal(self._ledger, error) or refusals == _REFUSALS:
                # Running the handler again would only repeat its effects.
                return self.result.refuse_mark(self._ledger, key, error)
            again = self._try(outcomes, quick=False)
            if again is None:
                return None
            if log.summary(again) != words:
                break
            error = again
        self.result.busy.add(key)
        return None

    def _writes_flag(self, outcome: Outcome) -> bool:
        parks = outcome.kind is Kind.PARKED and not outcome.leaves_flag
        return parks and self._ledger.target.mark.fail is not None

    def _try(self, outcomes: Outcomes, *, quick: bool) -> Exception | None:
        """Returns the error, if the set could not be written."""
        try:
            if not (quick and self._mark_unchanged(outcomes)):
                written = self._run(
                    lambda tx: write_outcomes(self._ledger, tx, outcomes, self._grants)
                )
                self.result.add(written)
        except (DBAPIError, LooperError) as error:
            return error
        return None

    def _mark_unchanged(self, outcomes: Outcomes) -> bool:
        """The usual case, in two statements. Any surprise rolls both back."""
        ledger = self._ledger
        tokens = set(map(attrgetter("token"), self._grants.values()))

        def mark(tx: Transaction) -> None:
            params = ledger.sql.tokens.bind(tokens) | ledger.mark(tx)
            if not ledger.sql.ops.settle_unchanged(tx, outcomes, params):
                raise _Touched

        try:
            self._run(mark)
        except (_Touched, Busy):
            return False
        return True

    def _run(self, work: Callable[[Transaction], T]) -> T:
        reached_commit = False

        def tracked(tx: Transaction) -> T:
            nonlocal reached_commit
            self.result.doubtful |= reached_commit
            result = work(tx)
            reached_commit = True
            return result

        try:
            return self._ledger.run(tracked, self._deadline)
        except DBAPIError:
            self.result.doubtful |= reached_commit
            raise

    def _is_working(self, outcomes: Outcomes, error: Exception) -> bool:
        """The experiment: can a new connection run the statements on no rows, and make a write?"""
        if is_refusal(self._ledger, error):
            return True
        if not isinstance(error, DBAPIError | Busy):  # the ledger is in need of someone's DDL
            self.result.outage = error
            return False
        ledger, key = self._ledger, next(iter(outcomes))

        def experiment(tx: Transaction) -> None:
            ledger.check_privileges(tx)
            renew(ledger, {self._grants[key].token: [key]}, tx)

        try:
            ledger.run(experiment, replace(self._deadline, lock_wait=0))
        except (DBAPIError, LooperError) as failure:
            self.result.outage = None if isinstance(failure, Busy) else error
            return False
        return True
