"""Count a table's undelivered rows, exactly."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from looper.db.transaction import Transaction
from looper.db.types import Params, Value
from looper.ledger.ledger import Ledger
from looper.ledger.schema import DISCARDED, PARKED
from looper.ledger.sql import State
from looper.ledger.standing import stands, stranded
from looper.processes import presence
from looper.reports.pauses import is_paused
from looper.table.conditions import EVERY_ROW
from looper.table.marks import NEVER

_LONGEST_LAG = 1e11
STATES = (
    "due", "scheduled", "running", "retrying", "parked", "discarded", "unscheduled", "filtered"
)  # fmt: skip
# The state of a row whose entry applies, and whose wait is not over.
BY_ENTRY = (
    f"CASE WHEN token IS NOT NULL THEN 'running' WHEN held_until >= {DISCARDED} THEN 'discarded' "
    f"WHEN held_until >= {PARKED} THEN 'parked' WHEN attempts > 0 THEN 'retrying' "
    "ELSE 'scheduled' END"
)


@dataclass(frozen=True)
class Status:
    """How the undelivered rows stand. Each is counted once.

    Attributes:
        due: Ready to be claimed.
        scheduled: Waiting for their time, or postponed.
        running: Held by a worker, or in a flag's `running` state.
        retrying: Failed, and waiting for the next attempt.
        parked: Given up on, until someone retries them.
        lag: Seconds that the oldest due row has been waiting, or 0.
        unscheduled: With NULL for their time.
        filtered: Outside `where`, or hidden by the Session's loader criteria.
        discarded: Dismissed, until someone retries them.
        paused: Whether the outbox is, on every host.
    """

    due: int
    scheduled: int
    running: int
    retrying: int
    parked: int
    lag: float
    unscheduled: int = 0
    filtered: int = 0
    discarded: int = 0
    paused: bool = False


def status(ledger: Ledger, tx: Transaction) -> Status:
    now = ledger.clock.now(tx, within=0)
    params = ledger.window(tx, now)
    # Count the rows by themselves, then move those with an entry: looking up each row's entry
    # takes several times as long. One statement, so that all parts see the same moment.
    parts = _count_rows(ledger) + ([_count_entries(ledger)] if ledger.exists else [])
    counts: Counter[str] = Counter()
    untouched, lag = 0, 0.0
    for state, moved_from, count, since in tx.rows(" UNION ALL ".join(parts), params):
        if moved_from is None or not count:
            continue
        counts[state] += int(count)
        counts[moved_from] -= int(count)
        if since is None and state == "due":
            untouched += int(count)
        elif moved_from == "due":
            untouched -= int(count)
        if since is not None and state == "due":
            lag = max(lag, now - since)
    if untouched > 0:
        lag = max(lag, _wait_of_oldest(ledger, tx, params, untouched))
    return status_of(counts, lag, is_paused(ledger, tx))


def status_of(counts: Counter[str], lag: float, paused: bool) -> Status:
    lag = round(min(lag, _LONGEST_LAG), 3)  # a time may be -infinity
    return Status(**{state: counts[state] for state in STATES}, lag=lag, paused=paused)


def _count_rows(ledger: Ledger) -> list[str]:
    """Queries that each give a state, the state that its rows are taken from, and a count."""
    sql, mark = ledger.sql, ledger.target.mark
    ours = f"FROM {sql.table} WHERE {sql.pending} AND {sql.where}"
    untimed = is_unscheduled(ledger)
    timed = f"{ours} AND NOT {untimed}" if untimed != NEVER else ours
    counts = [
        ("scheduled", "filtered" if sql.where != EVERY_ROW else "", "count(*)", ours),
        ("due", "scheduled", f"sum({is_due(ledger)})", timed),
    ]
    if sql.where != EVERY_ROW:
        counts.append(("filtered", "", "count(*)", f"FROM {sql.table} WHERE {sql.pending}"))
        others = f"({mark.running} OR {mark.failed}) AND NOT coalesce({sql.where}, 1 = 0)"
        counts.append(("filtered", "", "count(*)", f"FROM {sql.table} WHERE {others}"))
    if untimed != NEVER:
        counts.append(("unscheduled", "scheduled", "count(*)", f"{ours} AND {untimed}"))
    if mark.running != NEVER:
        running = f"FROM {sql.table} WHERE {mark.running} AND {sql.where}"
        counts.append(("running", "", "count(*)", running))
    if mark.failed != NEVER:
        counts.append(("parked", "", "count(*)", failed_elsewhere(ledger)))
    return [f"SELECT '{to}', '{out_of}', {n}, 0e0 + NULL {rows}" for to, out_of, n, rows in counts]


def _count_entries(ledger: Ledger) -> str:
    sql, untimed = ledger.sql, is_unscheduled(ledger)
    moved_from = (
        f"CASE WHEN NOT coalesce({stands(ledger.sql)}, 1 = 0) THEN NULL "
        f"WHEN {sql.stopped} THEN '' "
        f"WHEN {sql.state} = {State.RUNNING} THEN 'running' WHEN {untimed} THEN NULL "
        f"ELSE {by_time(ledger)} END"
    )
    return (
        f"SELECT CASE WHEN {sql.wait_is_over} THEN {sql.of_row(by_time(ledger))} "
        f"ELSE {BY_ENTRY} END, "
        f"{sql.of_row(moved_from)}, count(*), min(held_until) "
        f"FROM {sql.ledger} _entry GROUP BY 1, 2"
    )


def failed_elsewhere(ledger: Ledger) -> str:
    """The end of a query for rows that are at `failed`, though this outbox did not park them."""
    sql = ledger.sql
    known = f"coalesce({sql.of_entry(stranded(sql))}, 1 = 0)" if ledger.exists else NEVER
    return f"FROM {sql.table} WHERE {ledger.target.mark.failed} AND {sql.where} AND NOT ({known})"


def is_unscheduled(ledger: Ledger) -> str:
    schedule = ledger.target.schedule
    return f"({schedule.sql} IS NULL)" if schedule and not ledger.spec.null_is_due else NEVER


def is_due(ledger: Ledger) -> str:
    """1 if a row is due or its time is unreadable, else 0."""
    quick = ledger.target.schedule.quick_cases if ledger.target.schedule else ""
    return f"CASE {quick} WHEN NOT {ledger.sql.due} THEN 0 ELSE 1 END"


def by_time(ledger: Ledger) -> str:
    """The state that a row's time alone gives it."""
    return (
        f"CASE WHEN {is_unscheduled(ledger)} THEN 'unscheduled' "
        f"WHEN {is_due(ledger)} = 1 THEN 'due' ELSE 'scheduled' END"
    )


def is_lagging(ledger: Ledger) -> str:
    """Whether a pending row could be claimed, and has a time to count its wait from."""
    sql, schedule = ledger.sql, ledger.target.schedule
    assert schedule
    free = sql.free if ledger.exists else "1 = 1"
    return f"{sql.where} AND {schedule.sql} IS NOT NULL AND {is_due(ledger)} = 1 AND {free}"


def _wait_of_oldest(ledger: Ledger, tx: Transaction, params: Params, most: int) -> float:
    """How long the oldest of the due rows that have no entry has been waiting."""
    sql, schedule = ledger.sql, ledger.target.schedule
    if schedule is None:
        return 0
    # More than the first: times that are spelt in several ways don't sort exactly.
    queries = [
        f"(SELECT min(seconds) FROM (SELECT {schedule.seconds} AS seconds FROM {sql.table} "
        f"WHERE {pending} AND {is_lagging(ledger)} "
        f"ORDER BY {schedule.sql} LIMIT {min(most, 1000)}) oldest)"
        for pending in sql.ops.pending_ranges()
    ]
    (oldest,) = tx.rows(f"SELECT {', '.join(queries)}", params)
    return max((params["reading"] - float(each) for each in oldest if each is not None), default=0)


def holders(ledger: Ledger, tx: Transaction) -> dict[str, list[Value]]:
    """The keys that each process (`host:pid`) holds."""
    sql, held = ledger.sql, defaultdict(list)
    query = (
        f"SELECT {sql.entry_keys}, holder FROM {sql.ledger} _entry WHERE token IS NOT NULL "
        f"AND held_until > {sql.clock} AND {sql.of_row(stands(ledger.sql))} "
        f"ORDER BY holder, {', '.join(sql.entry_columns)}"
    )
    for key, holder in sql.keys.fold(tx.rows(query) if ledger.exists else []):
        held[presence.shown(holder)].append(ledger.public_key(key))
    return dict(held)
