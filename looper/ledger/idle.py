"""What a process asks of the table once a claim has found nothing more."""

from collections.abc import Iterable

from looper.db.transaction import Transaction
from looper.db.types import Params
from looper.ledger.lanes import Lane, Shape, condition_of, scan_of
from looper.ledger.ledger import Ledger
from looper.ledger.sql import Sql


def has_free_row(tx: Transaction, sql: Sql, lanes: Iterable[Lane], window: Params) -> bool:
    return any(
        sql.ops.find(tx, scan_of(sql, lane, "top"), window | lane.params | {"limit": 1})
        for lane in lanes
    )


def has_due_row(tx: Transaction, sql: Sql, window: Params) -> bool:
    """Whether a row is due, be it a new one or a retry."""
    free = f"_entry.token IS NULL AND ({sql.afresh} OR _entry.held_until <= {sql.clock})"
    schedule = sql.target.schedule
    # The index can't be relied on for times whose spelling has not been looked at.
    by_index = schedule and schedule.spelling is None and not sql.target.table.spec.null_is_due
    due = sql.reached if by_index else sql.due
    pending = (
        f"SELECT 1 FROM {sql.table} WHERE {sql.pending} AND {sql.where} AND {due} "
        f"AND coalesce({sql.of_entry(free)}, 1 = 1) LIMIT 1"
    )
    # A row that its handler left at `running` is not among the pending.
    retries = (
        f"SELECT 1 FROM {sql.ledger} _entry WHERE token IS NULL AND {sql.wait_is_over} "
        f"AND {sql.of_row(sql.claimable)} LIMIT 1"
    )
    return any(tx.rows(query, window) for query in (pending, retries))


def seconds_to_next(
    ledger: Ledger, tx: Transaction, lanes: Iterable[Lane], now: float, horizon: float, mixed: bool
) -> float:
    """How long after `now` the next row is scheduled, if that is within `horizon`."""
    sql, schedule = ledger.sql, ledger.target.schedule
    if schedule is None:
        return horizon
    params = ledger.window(tx, now)
    params["high"] = ledger.window(tx, now + min(horizon, 86400))["high"]
    near = f"{schedule.sql} BETWEEN {schedule.stored(':low')} AND {schedule.stored(':high')}"
    waits = [horizon]
    for lane in [each for each in lanes if each.shape is not Shape.UNTIMED]:
        queries = [
            f"(SELECT {schedule.seconds} FROM {sql.table} WHERE {pending} AND {sql.where} "
            f"AND {condition_of(sql, lane)} AND {'1 = 1' if mixed else near} "
            f"AND {schedule.seconds} > :reading "
            f"ORDER BY {'1' if mixed else schedule.sql} LIMIT 1)"
            for pending in sql.ops.pending_ranges()
        ]
        (soonest,) = tx.rows(f"SELECT {', '.join(queries)}", params | lane.params)
        waits += [float(each) - params["reading"] for each in soonest if each is not None]
    return min(waits)
