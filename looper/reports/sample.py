"""Count a table of any size in a moment, by reading only so much of it."""

from collections import Counter
from typing import NamedTuple

from looper.db.transaction import Transaction
from looper.db.types import Params
from looper.ledger.ledger import Ledger
from looper.reports import counts
from looper.reports.counts import BY_ENTRY, Status, by_time, is_lagging
from looper.reports.pauses import is_paused
from looper.table.marks import NEVER

MOST_ROWS = 10_000  # beyond as many as have entries
MOST_ENTRIES = 100_000
FEW_ENTRIES = 2000  # more are taken at their word, without a look at their rows


class Sample(NamedTuple):
    """
    Attributes:
        at_least: The states whose counts were capped, and `lag` if it may be longer.
        rough: It may count the entries of rows that have been deleted or rescheduled since.
    """

    status: Status
    at_least: frozenset[str] = frozenset()
    rough: bool = False


def sample(ledger: Ledger, tx: Transaction) -> Sample:
    sql, mark = ledger.sql, ledger.target.mark
    now = ledger.clock.now(tx, within=0)
    params = ledger.window(tx, now)
    entries = _count_entries(ledger, tx)
    most = MOST_ROWS + entries.total()
    found = _count_pending(ledger, tx, params, most)
    flagged = {
        state: count_up_to(tx, f"FROM {sql.table} WHERE {test}", {}, most)
        for state, test in (("running", mark.running), ("parked", mark.failed))
        if test != NEVER
    }
    at_least = {state for state, count in flagged.items() if count == most}
    if found.total() == most:
        at_least |= {"due", "scheduled", "unscheduled", "filtered"}
    if not at_least and entries.total() <= FEW_ENTRIES:
        return Sample(counts.status(ledger, tx))
    if entries.total() > MOST_ENTRIES:
        at_least |= {"running", "retrying", "parked", "discarded"}
    lag = _wait_of_some(ledger, tx, params, entries.total())
    # Rows with an entry are counted by that. Some of them show which states to take them from.
    of_row = sql.of_row(f"CASE WHEN {sql.pending} THEN {_by_row(ledger)} END")
    some = Counter[str]()
    if ledger.exists:
        some = _tally(tx, of_row, f"{sql.ledger} _entry", params, FEW_ENTRIES)
    for state in found:
        found[state] -= round(entries.total() * some[state] / (some.total() or 1))
    found = +found + entries
    found["running"] = max(found["running"], flagged.get("running", 0))
    found["parked"] = max(found["parked"], flagged.get("parked", 0) - found["discarded"])
    status = counts.status_of(found, lag, is_paused(ledger, tx))
    return Sample(status, frozenset(at_least | {"lag"}), rough=True)


def count_up_to(tx: Transaction, rows: str, params: Params, most: int) -> int:
    """`rows` is a query from its FROM on."""
    return int(
        tx.scalar(f"SELECT count(*) FROM (SELECT 1 {rows} LIMIT {most:d}) some_rows", params)
    )


def _count_entries(ledger: Ledger, tx: Transaction) -> Counter[str]:
    sql = ledger.sql
    state = f"CASE WHEN held_until <= {sql.clock} THEN 'due' ELSE {BY_ENTRY} END"
    return _tally(tx, state, sql.ledger, {}, MOST_ENTRIES + 1) if ledger.exists else Counter()


def _count_pending(ledger: Ledger, tx: Transaction, params: Params, most: int) -> Counter[str]:
    return _tally(tx, _by_row(ledger), pending_rows(ledger), params, most)


def _by_row(ledger: Ledger) -> str:
    """The state of a pending row that has no entry."""
    return (
        f"CASE WHEN NOT coalesce({ledger.sql.where}, 1 = 0) THEN 'filtered' "
        f"ELSE {by_time(ledger)} END"
    )


def pending_rows(ledger: Ledger) -> str:
    """What follows FROM, to read them by their index."""
    return f"{ledger.sql.table} {ledger.target.index_hint} WHERE {ledger.sql.pending}"


def _tally(tx: Transaction, state: str, rows: str, params: Params, most: int) -> Counter[str]:
    some = f"SELECT {state} AS looper_state FROM {rows} LIMIT {most:d}"
    found = tx.rows(f"SELECT looper_state, count(*) FROM ({some}) some_rows GROUP BY 1", params)
    return Counter({name: int(count) for name, count in found})


def _wait_of_some(ledger: Ledger, tx: Transaction, params: Params, entries: int) -> float:
    """The longest wait among the first due rows, and the first beyond those with entries."""
    sql, schedule = ledger.sql, ledger.target.schedule
    if schedule is None:
        return 0
    oldest = f"SELECT min({schedule.seconds}) FROM {sql.ops.rows_by_key} AND {is_lagging(ledger)}"
    some = f"SELECT {sql.ops.select_keys} FROM {pending_rows(ledger)} LIMIT 200"
    keys = [key for skip in {0, entries} for key in sql.keys.read(tx.rows(f"{some} OFFSET {skip}"))]
    seconds = tx.scalar(oldest, params | sql.keys.bind(keys))
    return 0 if seconds is None else float(params["reading"]) - float(seconds)
