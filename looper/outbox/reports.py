"""Look at a table and its ledger, and retry rows."""

import contextlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from looper.errors import ConfigError
from looper.outbox.dialects.base import Key
from looper.outbox.ledger import Ledger
from looper.outbox.link import Tx
from looper.outbox.schema import PARKED, unpack_error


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
    params = ledger.window(tx, now)
    state = held = "NULL"
    if ledger.exists:
        held = sql.entry("entry.held_until")
        state = sql.entry(
            f"CASE WHEN entry.token IS NULL AND {sql.changed} THEN NULL "
            f"WHEN entry.held_until <= {sql.clock} THEN 'ready' "
            f"WHEN entry.token IS NOT NULL THEN 'running' "
            f"WHEN entry.held_until >= {PARKED} THEN 'parked' "
            "WHEN entry.attempts > 0 THEN 'retrying' ELSE 'scheduled' END"
        )
    timed = f"AND {sql.times.sql} IS NOT NULL" if sql.times else ""
    query = (
        f"SELECT coalesce({state}, CASE WHEN NOT {sql.due} THEN 'scheduled' ELSE 'due' END), "
        f"count(*), min({sql.times.seconds if sql.times else 'NULL'}), min({held}) "
        f"FROM {sql.table.name} WHERE {sql.pending} AND {sql.table.where} {timed} GROUP BY 1"
    )
    counts, lag = dict.fromkeys(("due", "scheduled", "running", "retrying", "parked"), 0), 0.0
    for name, count, oldest, ready_since in tx.rows(query, params):
        counts["due" if name == "ready" else name] += count
        if name == "due" and oldest is not None:
            lag = max(lag, params["reading"] - float(oldest))
        elif name == "ready":
            lag = max(lag, now - ready_since)
    return Status(**counts, lag=round(lag, 3))


def failures(
    ledger: Ledger, tx: Tx, keys: Sequence[Any] = (), limit: int | None = None
) -> list[Failure]:
    """The failed rows, parked ones first. With `keys`, only those."""
    sql = ledger.sql
    if not ledger.exists:
        return []
    chosen = f"AND {sql.among_entries}" if keys else ""
    rows = tx.rows(
        f"SELECT {sql.entry_keys}, attempts, error, held_until FROM {sql.ledger} entry "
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
    query = f"SELECT {sql.entry_keys} FROM {sql.ledger} entry WHERE {_waiting(ledger)} AND {chosen}"
    found = sql.keys_of(tx.rows(query, sql.many([_stored(ledger, key) for key in keys])))
    tx.write()
    delete = f"DELETE FROM {sql.ledger} WHERE {sql.among_entries} AND token IS NULL"
    return sum(
        tx.count(delete, sql.many(found[start : start + 1000]))
        for start in range(0, len(found), 1000)
    )


def _waiting(ledger: Ledger) -> str:
    """A condition on `entry`: no one holds it, and its row is this outbox's and unchanged."""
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
        return ledger.rows.stored_key(tuple(parts) if len(types) > 1 else parts[0])
    except (ValueError, TypeError, AttributeError):
        names = ", ".join(column.name for column in ledger.sql.table.keys)
        raise ConfigError(
            f"{key!r} is not a key of {ledger.label!r}, whose key is ({names})"
        ) from None
