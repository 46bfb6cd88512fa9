"""A set of outcomes could not be written. Find out by experiment whether some row is to blame."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.errors import Busy, is_disconnect
from looper.db.transaction import Deadline, Transaction
from looper.db.types import Key
from looper.errors import LooperError
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import Kind, Outcome, Outcomes
from looper.ledger.renew import renew
from looper.ledger.write import Grant, SettleResult, is_refusal

_REFUSALS = 3  # in the same words, with the database working between them, before a row is parked


@dataclass(frozen=True)
class Blame:
    """`write` tries one set, and adds to `result` or returns the error."""

    ledger: Ledger
    grants: Mapping[Key, Grant]
    deadline: Deadline
    write: Callable[[Outcomes], Exception | None]
    result: SettleResult

    def trace(self, outcomes: Outcomes, error: Exception) -> None:
        """If the cause is in the rows, find it by halves, and write the rest."""
        result = self.result
        if len(outcomes) == 1:
            return self._settle_alone(outcomes, error)
        if not self._is_working(outcomes, error):
            return result.busy.update(outcomes)
        items, refused = list(outcomes.items()), len(result.instead)
        middle = len(items) // 2
        self._settle(dict(items[:middle]))
        self._settle(dict(items[middle:]))
        if not (isinstance(error, Busy) or result.busy or len(result.instead) > refused):
            # Every row landed, so it was their number, as under a statement timeout.
            result.largest = result.largest or middle

    def _settle(self, outcomes: Outcomes) -> None:
        if self.result.outage:
            self.result.busy.update(outcomes)
        elif (error := self.write(outcomes)) is not None:
            self.trace(outcomes, error)

    def _settle_alone(self, outcomes: Outcomes, error: Exception) -> None:
        ((key, outcome),) = outcomes.items()
        words = log.summary(error)
        for refusals in range(1, _REFUSALS + 1):
            if isinstance(error, Busy) or not self._is_working(outcomes, error):
                break
            if not is_disconnect(error) and self._writes_flag(outcome):
                # A row that the database won't let fail is parked all the same.
                return self._settle({key: outcome._replace(leaves_flag=True)})
            if is_disconnect(error) or outcome.kind is not Kind.DELIVERED:
                self.result.outage = error
                break
            if is_refusal(self.ledger, error) or refusals == _REFUSALS:
                # Running the handler again would only repeat its effects.
                return self.result.refuse_mark(self.ledger, key, error)
            again = self.write(outcomes)
            if again is None:
                return None
            if log.summary(again) != words:
                break
            error = again
        self.result.busy.add(key)
        return None

    def _writes_flag(self, outcome: Outcome) -> bool:
        parks = outcome.kind is Kind.PARKED and not outcome.leaves_flag
        return parks and self.ledger.target.mark.fail is not None

    def _is_working(self, outcomes: Outcomes, error: Exception) -> bool:
        """The experiment: can a new connection run the statements on no rows, and make a write?"""
        if is_refusal(self.ledger, error):
            return True
        if not isinstance(error, DBAPIError | Busy):  # the ledger is in need of someone's DDL
            self.result.outage = error
            return False
        ledger, key = self.ledger, next(iter(outcomes))

        def experiment(tx: Transaction) -> None:
            ledger.check_privileges(tx)
            renew(ledger, {self.grants[key].token: [key]}, tx)

        try:
            ledger.run(experiment, replace(self.deadline, lock_wait=0))
        except (DBAPIError, LooperError) as failure:
            self.result.outage = None if isinstance(failure, Busy) else error
            return False
        return True
