"""What only a column's values can show: how its times are written."""

import time

from looper.db.transaction import Transaction
from looper.ledger.ledger import Ledger
from looper.ledger.throttle import Throttle


class Spelling:
    """Owns what is known of how the times are spelt, in a column that allows several ways.

    Attributes:
        mixed: They are spelt in ways that no index has in order.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.throttle = Throttle(cheap=0.0003, longest=600, samples=1)
        self.mixed = False

    @property
    def varies(self) -> bool:
        schedule = self._ledger.target.schedule
        return schedule is not None and schedule.spelling is not None

    def check(self, tx: Transaction, by: float, floor: float) -> bool:
        """Look again, if that is due `by` this time. Returns whether `mixed` is up to date."""
        if not self.varies:
            return True
        if self.throttle.next_run(floor) > by:
            return False
        began = time.monotonic()
        self.mixed = detect_time_format(self._ledger, tx)
        self.throttle.ran(began, time.monotonic(), 2 * self._ledger.clock.round_trip)
        return True


def detect_time_format(ledger: Ledger, tx: Transaction) -> bool:
    """Give the ledger an example of a pending time. Returns whether others sort differently."""
    sql, schedule = ledger.sql, ledger.target.schedule
    assert schedule
    rows = f"FROM {sql.table} WHERE {sql.pending} AND {schedule.sql} IS NOT NULL"
    sample = tx.rows(
        f"SELECT {schedule.position}, {schedule.spelling} {rows} "
        f"AND {schedule.seconds} IS NOT NULL LIMIT 1",
        ledger.window(tx),
    )
    example, spelling = sample[0] if sample else (None, "none")
    if example is not None:
        ledger.example = example
    # The first test is the second at a quarter of the cost. The ledger is asked about the rest.
    alike, params = schedule.spelt_like(None if spelling is None else example)
    odd = f"CASE WHEN {alike} OR {schedule.spelling} = :spelling THEN 1 = 0 ELSE {sql.free} END"
    return bool(tx.rows(f"SELECT 1 {rows} AND {odd} LIMIT 1", params | {"spelling": spelling}))
