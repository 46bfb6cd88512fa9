"""Look at a table and its ledger, and retry rows."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from looper.errors import ConfigError
from looper.outbox.dialects.base import Key
from looper.outbox.ledger import Ledger
from looper.outbox.link import Tx
from looper.outbox.schema import PARKED, unpack_error
from looper.outbox.times import Epochs, SQLiteTimes, Typed

_JULIAN_1970 = 2440587.5


@dataclass(frozen=True)
class Status:
    """How the undelivered rows stand. Each is counted once.

    Attributes:
        due: Ready to be claimed.
        scheduled: Waiting for their time, or postponed.
        running: Held by a worker.
        retrying: Failed, and waiting for the next attempt.
        parked: Given up on, until someone retries them.
        lag: Seconds that the oldest due row has been waiting, or 0.
    """

    due: int
    scheduled: int
    running: int
    retrying: int
    parked: int
    lag: float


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

    key: Any
    attempts: int
    error: str
    parked: bool
    retry_at: datetime | None


def status(ledger: Ledger, tx: Tx) -> Status:
    sql, now = ledger.sql, ledger.now(tx, within=0)
    params = ledger.window(tx, now) | {"day": now / 86400 + _JULIAN_1970}
    due = _due(ledger)
    ours = sql.table.where + (f" AND {sql.times.sql} IS NOT NULL" if sql.times else "")
    # Count the rows by their time alone, then move those with an entry. Looking up each row's
    # entry takes several times as long. One statement, so that both see the same moment.
    query = f"SELECT 'all', sum({due}), count(*), NULL FROM {sql.table.name} "
    query += f"WHERE {sql.pending} AND {ours}"
    stands = f"NOT (_entry.token IS NULL AND {sql.changed})"
    if ledger.exists:
        query += (
            f" UNION ALL SELECT CASE WHEN held_until <= {sql.clock} THEN 'due' "
            f"WHEN token IS NOT NULL THEN 'running' WHEN held_until >= {PARKED} THEN 'parked' "
            "WHEN attempts > 0 THEN 'retrying' ELSE 'scheduled' END, "
            f"(SELECT {due} FROM {sql.table.name} WHERE {sql.same} AND {sql.still_pending} "
            f"AND {ours} AND {stands}), count(*), min(held_until) "
            f"FROM {sql.ledger} _entry GROUP BY 1, 2"
        )
    counts, lag = dict.fromkeys(("due", "scheduled", "running", "retrying", "parked"), 0), 0.0
    untouched = 0  # due, and with no entry
    for state, are_due, count, ready_since in tx.rows(query, params):
        if state == "all":
            untouched += int(are_due or 0)
            counts["scheduled"] += count - int(are_due or 0)
        elif are_due is not None:
            counts[state] += count
            if are_due:
                untouched -= count
            else:
                counts["scheduled"] -= count
            if state == "due":
                lag = max(lag, now - ready_since)
    counts["due"] += untouched
    if untouched and sql.times:
        # More than the first: times that are spelt in several ways don't sort exactly.
        oldest = tx.scalar(
            f"SELECT min(seconds) FROM (SELECT {sql.times.seconds} AS seconds "
            f"FROM {sql.table.name} WHERE {sql.pending} AND {ours} AND {due} = 1 "
            + (f"AND NOT coalesce({sql.entry(stands)}, 1 = 0) " if ledger.exists else "")
            + f"ORDER BY {sql.times.sql} LIMIT {min(untouched, 1000)}) oldest",
            params,
        )
        lag = lag if oldest is None else max(lag, params["reading"] - float(oldest))
    return Status(**counts, lag=round(lag, 3))


def _due(ledger: Ledger) -> str:
    """1 if a row is due or its time is unreadable, else 0. Quick for times far from now."""
    times, quick = ledger.sql.times, ""
    if isinstance(times, Typed):
        quick = (
            f"WHEN {times.sql} < {times.stored(':low')} THEN 1 "
            f"WHEN {times.sql} > {times.stored(':high')} THEN 0"
        )
    elif isinstance(times, SQLiteTimes):
        # The exact test calls Python. SQLite's own reading takes a naive time for UTC.
        days = 1e-5 if times.zone is UTC else 1
        number = Epochs(times.sql, times.column, times.zone).passed
        quick = (
            f"WHEN {times.sql} < '' THEN coalesce({number}, 1) "  # numbers sort before any text
            f"WHEN julianday({times.sql}) < :day - {days} THEN 1 "
            f"WHEN julianday({times.sql}) > :day + {days} THEN 0"
        )
    return f"CASE {quick} WHEN NOT {ledger.sql.due} THEN 0 ELSE 1 END"


def holders(ledger: Ledger, tx: Tx) -> dict[str, list[Any]]:
    """The keys that each process (`host:pid`) holds."""
    sql, held = ledger.sql, defaultdict(list)
    if ledger.exists:
        rows = tx.rows(
            f"SELECT {sql.entry_keys}, holder FROM {sql.ledger} _entry WHERE token IS NOT NULL "
            f"AND held_until > {sql.clock} AND (SELECT {sql.still_pending} AND {sql.table.where} "
            f"FROM {sql.table.name} WHERE {sql.same}) ORDER BY holder, {sql.entry_keys}"
        )
        for key, row in zip(sql.keys_of(rows), rows, strict=True):
            held[row[-1]].append(ledger.rows.public_key(key))
    return dict(held)


def waiting(ledger: Ledger, tx: Tx) -> list[Any]:
    """The keys of the rows that `retry` can act on."""
    sql = ledger.sql
    query = f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE {_waiting(ledger)}"
    return [*map(ledger.rows.public_key, sql.keys_of(tx.rows(query)))] if ledger.exists else []


def failures(
    ledger: Ledger, tx: Tx, keys: Sequence[Any] = (), limit: int | None = None
) -> list[Failure]:
    """The failed rows, parked ones first. With `keys`, only those."""
    sql = ledger.sql
    if not ledger.exists:
        return []
    chosen = f"AND {sql.among_entries}" if keys else ""
    rows = tx.rows(
        f"SELECT {sql.entry_keys}, attempts, error, held_until FROM {sql.ledger} _entry "
        f"WHERE {_waiting(ledger)} AND error IS NOT NULL {chosen} "
        f"ORDER BY held_until DESC, {sql.entry_keys} {'' if limit is None else f'LIMIT {limit:d}'}",
        sql.many([_stored(ledger, key) for key in keys]),
    )
    return [
        Failure(
            key=ledger.rows.public_key(key),
            attempts=row[-3],
            error=unpack_error(row[-2]) or "",
            parked=row[-1] >= PARKED,
            retry_at=None if row[-1] >= PARKED else datetime.fromtimestamp(row[-1], UTC),
        )
        for key, row in zip(sql.keys_of(rows), rows, strict=True)
    ]


def retry(ledger: Ledger, tx: Tx, keys: Sequence[Any]) -> int:
    sql = ledger.sql
    if not ledger.exists:
        return 0
    chosen = sql.among_entries if keys else "error IS NOT NULL"
    query = f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE {_waiting(ledger)}"
    query += f" AND {chosen}"
    found = sql.keys_of(tx.rows(query, sql.many([_stored(ledger, key) for key in keys])))
    tx.write()
    delete = f"DELETE FROM {sql.ledger} WHERE {sql.among_entries} AND token IS NULL"
    return sum(
        tx.count(delete, sql.many(found[start : start + 1000]))
        for start in range(0, len(found), 1000)
    )


def _waiting(ledger: Ledger) -> str:
    """A condition on `_entry`: no one holds it, and its row is this outbox's and unchanged."""
    sql = ledger.sql
    return (
        f"token IS NULL AND (SELECT {sql.still_pending} AND {sql.table.where} "
        f"AND NOT {sql.changed} FROM {sql.table.name} WHERE {sql.same})"
    )


def _stored(ledger: Ledger, key: Any) -> Key:
    """A key that the user gave, perhaps as text, as the database holds it."""
    types = ledger.rows.key_types
    parts = list(key) if len(types) > 1 and isinstance(key, tuple | list) else [key]
    try:
        for n, (kind, part) in enumerate(zip(types, parts, strict=True)):
            with contextlib.suppress(NotImplementedError):
                if kind.python_type in (int, uuid.UUID) and not isinstance(part, kind.python_type):
                    parts[n] = kind.python_type(str(part))
        stored = ledger.rows.stored_key(tuple(parts) if len(types) > 1 else parts[0])
        return tuple(map(_unviewed, stored)) if len(types) > 1 else _unviewed(stored)
    except (ValueError, TypeError, AttributeError):
        names = ", ".join(column.name for column in ledger.sql.table.keys)
        raise ConfigError(
            f"{key!r} is not a key of {ledger.label!r}, whose key is ({names})"
        ) from None


def _unviewed(value: Any) -> Any:
    return bytes(value) if isinstance(value, memoryview) else value  # as sqlite3 wraps bytes
