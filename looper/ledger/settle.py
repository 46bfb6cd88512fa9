"""Record outcomes. Only the holder of a row's token can, and it never waits for a locked row."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter, countOf
from typing import TypeVar

from sqlalchemy.exc import DBAPIError

from looper.db.errors import Busy, is_disconnect
from looper.db.transaction import Deadline, Transaction
from looper.db.types import Key
from looper.errors import LooperError
from looper.ledger.blame import Blame
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import DELIVERED, Outcomes
from looper.ledger.write import Grant, SettleResult, successions, write_outcomes

T = TypeVar("T")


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
    writer = _Writer(ledger, grants, deadline)
    quick = not contended and countOf(outcomes.values(), DELIVERED) == len(outcomes)
    quick = quick and not any(order.left_out(outcomes) for order in successions(ledger, grants))
    if (error := writer.write(outcomes, quick=quick)) is not None:
        Blame(ledger, grants, deadline, writer.write, writer.result).trace(outcomes, error)
    return writer.result


class _Touched(Exception):
    """Some row is locked, edited or no longer held."""


class _Writer:
    def __init__(self, ledger: Ledger, grants: Mapping[Key, Grant], deadline: Deadline) -> None:
        self._ledger, self._grants, self._deadline = ledger, grants, deadline
        self.result = SettleResult()

    def write(self, outcomes: Outcomes, *, quick: bool = False) -> Exception | None:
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
        """The usual case, in one or two statements. After any surprise, nothing is written."""
        ledger = self._ledger
        tokens = set(map(attrgetter("token"), self._grants.values()))

        def mark(tx: Transaction) -> None:
            params = ledger.sql.tokens.bind(tokens) | ledger.mark(tx)
            results = self._results_for(outcomes) if ledger.spec.keeps_results else {}
            at_once = len(outcomes) == 1 and ledger.sql.ops.settles_one_at_once and not results
            with self._autocommit(tx) if at_once else contextlib.nullcontext():
                if not ledger.sql.ops.settle_unchanged(tx, outcomes, params):
                    raise _Touched
            if results:
                ledger.spec.store_results(tx, results)

        try:
            self._run(mark)
        except (_Touched, Busy):
            return False
        return True

    @contextlib.contextmanager
    def _autocommit(self, tx: Transaction) -> Iterator[None]:
        """`with claim` waits for each mark, and this spares it two round trips in three."""
        transactor = self._ledger.transactor
        try:
            with (
                contextlib.nullcontext()
                if transactor.borrowed
                else transactor.dialect.autocommit(tx)
            ):
                yield
        except DBAPIError as error:
            self.result.doubtful |= is_disconnect(error)
            raise

    def _results_for(self, outcomes: Outcomes) -> dict[Key, str]:
        grants = self._grants
        return {key: grants[key].results[key] for key in outcomes if key in grants[key].results}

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
