"""What only a column's values can show: how its times are written."""

from looper.db.transaction import Transaction
from looper.ledger.ledger import Ledger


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
