"""Look at a table and its ledger, and retry rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from looper.db.transaction import Transaction
from looper.db.types import Key, Params, Value
from looper.ledger.ledger import Ledger
from looper.ledger.schema import PARKED, unpack_error
from looper.ledger.sql import State
from looper.ledger.standing import stands, stranded
from looper.processes import presence
from looper.table.conditions import EVERY_ROW
from looper.table.marks import NEVER

_FAILED_ELSEWHERE = "its flag was set to failed while Looper did not hold it; retry it by its key"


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
    """

    due: int
    scheduled: int
    running: int
    retrying: int
    parked: int
    lag: float
    unscheduled: int = 0
    filtered: int = 0


@dataclass(frozen=True)
class Failure:
    """A row whose last attempt failed.

    Attributes:
        key: Its primary key.
        attempts: How many attempts it has spent.
        error: The last traceback.
        parked: Whether it has been given up on.
        retry_at: When it runs next, or None if it is parked.
    """

    key: Value
    attempts: int
    error: str
    parked: bool
    retry_at: datetime | None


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
    states = ("due", "scheduled", "running", "retrying", "parked", "unscheduled", "filtered")
    return Status(**{state: counts[state] for state in states}, lag=round(lag, 3))


def _count_rows(ledger: Ledger) -> list[str]:
    """Queries that each give a state, the state that its rows are taken from, and a count."""
    sql, mark = ledger.sql, ledger.target.mark
    ours = f"FROM {sql.table} WHERE {sql.pending} AND {sql.where}"
    untimed = _is_unscheduled(ledger)
    timed = f"{ours} AND NOT {untimed}" if untimed != NEVER else ours
    counts = [
        ("scheduled", "filtered" if sql.where != EVERY_ROW else "", "count(*)", ours),
        ("due", "scheduled", f"sum({_is_due(ledger)})", timed),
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
        counts.append(("parked", "", "count(*)", _failed_elsewhere(ledger)))
    return [f"SELECT '{to}', '{out_of}', {n}, 0e0 + NULL {rows}" for to, out_of, n, rows in counts]


def _count_entries(ledger: Ledger) -> str:
    sql, untimed = ledger.sql, _is_unscheduled(ledger)
    moved_from = (
        f"CASE WHEN NOT coalesce({stands(ledger.sql)}, 1 = 0) THEN NULL "
        f"WHEN {sql.stopped} THEN '' "
        f"WHEN {sql.state} = {State.RUNNING} THEN 'running' WHEN {untimed} THEN NULL "
        f"WHEN {_is_due(ledger)} = 1 THEN 'due' ELSE 'scheduled' END"
    )
    by_time = (
        f"CASE WHEN {untimed} THEN 'unscheduled' "
        f"WHEN {_is_due(ledger)} = 1 THEN 'due' ELSE 'scheduled' END"
    )
    return (
        f"SELECT CASE WHEN {sql.wait_is_over} THEN {sql.of_row(by_time)} "
        f"WHEN token IS NOT NULL THEN 'running' WHEN held_until >= {PARKED} THEN 'parked' "
        "WHEN attempts > 0 THEN 'retrying' ELSE 'scheduled' END, "
        f"{sql.of_row(moved_from)}, count(*), min(held_until) "
        f"FROM {sql.ledger} _entry GROUP BY 1, 2"
    )


def _failed_elsewhere(ledger: Ledger) -> str:
    """The end of a query for rows that are at `failed`, though this outbox did not park them."""
    sql = ledger.sql
    known = f"coalesce({sql.of_entry(stranded(sql))}, 1 = 0)" if ledger.exists else NEVER
    return f"FROM {sql.table} WHERE {ledger.target.mark.failed} AND {sql.where} AND NOT ({known})"


def _is_unscheduled(ledger: Ledger) -> str:
    schedule = ledger.target.schedule
    return f"({schedule.sql} IS NULL)" if schedule and not ledger.spec.null_is_due else NEVER


def _is_due(ledger: Ledger) -> str:
    """1 if a row is due or its time is unreadable, else 0."""
    quick = ledger.target.schedule.quick_cases if ledger.target.schedule else ""
    return f"CASE {quick} WHEN NOT {ledger.sql.due} THEN 0 ELSE 1 END"


def _wait_of_oldest(ledger: Ledger, tx: Transaction, params: Params, most: int) -> float:
    """How long the oldest of the due rows that have no entry has been waiting."""
    sql, schedule = ledger.sql, ledger.target.schedule
    if schedule is None:
        return 0
    free = sql.free if ledger.exists else "1 = 1"
    # More than the first: times that are spelt in several ways don't sort exactly.
    queries = [
        f"(SELECT min(seconds) FROM (SELECT {schedule.seconds} AS seconds FROM {sql.table} "
        f"WHERE {pending} AND {sql.where} AND {schedule.sql} IS NOT NULL "
        f"AND {_is_due(ledger)} = 1 AND {free} "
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


def waiting(ledger: Ledger, tx: Transaction) -> list[Value]:
    """The keys of the rows that `retry` can act on."""
    keys = _waiting_keys(ledger, tx, "1 = 1", {}) + _keys_failed_elsewhere(ledger, tx, ())
    return [ledger.public_key(key) for key in keys]


def failures(
    ledger: Ledger, tx: Transaction, keys: Sequence[Value] = (), limit: int | None = None
) -> list[Failure]:
    """The failed rows, parked ones first. With `keys`, only those."""
    sql = ledger.sql
    chosen, params = _chosen(ledger, keys) if keys else ("1 = 1", {})
    query = (
        f"SELECT {sql.entry_keys}, attempts, error, held_until FROM {sql.ledger} _entry "
        f"WHERE {_is_waiting(ledger)} AND error IS NOT NULL AND {chosen} "
        f"ORDER BY held_until DESC, {', '.join(sql.entry_columns)} "
        + ("" if limit is None else f"LIMIT {limit:d}")
    )
    rows = list(sql.keys.fold(tx.rows(query, params) if ledger.exists else []))
    others = _keys_failed_elsewhere(ledger, tx, keys, None if limit is None else limit - len(rows))
    rows += [(key, 0, _FAILED_ELSEWHERE, PARKED) for key in others]
    return [
        Failure(
            key=ledger.public_key(key),
            attempts=attempts,
            error=unpack_error(error) or "",
            parked=until >= PARKED,
            retry_at=None if until >= PARKED else datetime.fromtimestamp(until, UTC),
        )
        for key, attempts, error, until in sorted(rows, key=lambda row: row[3] < PARKED)
    ]


def retry(ledger: Ledger, tx: Transaction, keys: Sequence[Value] | None) -> int:
    """Make these rows, or with None all failed ones, start afresh. Returns how many."""
    sql, mark = ledger.sql, ledger.target.mark
    # A flag with an unknown value may mean "cancelled", so such a row has to be named.
    failed = f"error IS NOT NULL AND {sql.of_row(sql.state)} <> {State.UNKNOWN}"
    chosen, params = (failed, {}) if keys is None else _chosen(ledger, keys)
    found = _waiting_keys(ledger, tx, chosen, params)
    # Nor are the application's own failures of years ago all sent again.
    found += _keys_failed_elsewhere(ledger, tx, keys) if keys else []
    unheld = sql.of_entry("_entry.token IS NULL") if ledger.exists else "NULL"
    for start in range(0, len(found), 1000):
        some = sql.keys.bind(found[start : start + 1000])
        tx.write()
        if mark.reset is not None:
            tx.count(
                f"{sql.ops.update_rows(mark.reset)} AND ({mark.running} OR {sql.stopped}) "
                f"AND coalesce({unheld}, {mark.failed})",
                some,
            )
        if ledger.exists:
            delete = f"DELETE FROM {sql.ledger} WHERE {sql.ops.among_entries} AND token IS NULL"
            tx.count(delete, some)
    return len(found)


def _keys_failed_elsewhere(
    ledger: Ledger, tx: Transaction, keys: Sequence[Value], limit: int | None = None
) -> list[Key]:
    sql = ledger.sql
    if ledger.target.mark.failed == NEVER:
        return []
    query = (
        f"SELECT {sql.ops.select_keys} {_failed_elsewhere(ledger)} "
        f"AND {sql.ops.among if keys else '1 = 1'} ORDER BY {', '.join(sql.key_columns)} "
        + ("" if limit is None else f"LIMIT {limit:d}")
    )
    return sql.keys.read(tx.rows(query, _chosen(ledger, keys)[1]))


def _chosen(ledger: Ledger, keys: Sequence[Value]) -> tuple[str, Params]:
    stored = [ledger.target.rows.stored_key(key) for key in keys]
    return ledger.sql.ops.among_entries, ledger.sql.keys.bind(stored)


def _is_waiting(ledger: Ledger) -> str:
    return f"token IS NULL AND {ledger.sql.of_row(stands(ledger.sql))}"


def _waiting_keys(ledger: Ledger, tx: Transaction, chosen: str, params: Params) -> list[Key]:
    sql = ledger.sql
    query = f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE {_is_waiting(ledger)}"
    return sql.keys.read(tx.rows(f"{query} AND {chosen}", params)) if ledger.exists else []
