"""The rows whose last attempt failed, one by one or grouped by their error."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from looper.db.transaction import Transaction
from looper.db.types import Key, Value
from looper.ledger.ledger import Ledger
from looper.ledger.schema import DISCARDED, PARKED, unpack_error
from looper.ledger.sql import State
from looper.ledger.standing import stands
from looper.reports.counts import failed_elsewhere
from looper.reports.keys import in_sets, stored_keys
from looper.table.marks import NEVER

FAILED_ELSEWHERE = "its flag was set to failed while Looper did not hold it; retry it by its key"
_LONGEST_HEADLINE, _EXAMPLES = 200, 5
_FAILED = f"error IS NOT NULL AND held_until < {DISCARDED}"
_HAS_ERROR = f"(error IS NOT NULL OR held_until >= {DISCARDED})"
# What differs from row to row in one error: quoted text, addresses, URLs, ids and numbers. One of
# three digits is kept, as it is usually a status code.
_PARTICULARS = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*")|\w+://\S+|[\w.+-]+@[\w.-]+|\b(?![1-5]\d\d\b)[\w-]*\d[\w.-]*"""
)


@dataclass(frozen=True)
class Failure:
    """A row whose last attempt failed.

    Attributes:
        key: Its primary key.
        attempts: How many attempts it has spent.
        error: The last traceback.
        parked: Whether it has been given up on.
        retry_at: When it runs next, or None if it is parked.
        discarded: Whether someone has dismissed it.
    """

    key: Value
    attempts: int
    error: str
    parked: bool
    retry_at: datetime | None
    discarded: bool = False


@dataclass(frozen=True)
class ErrorGroup:
    """The failed rows that have one error.

    Attributes:
        error: The exception's type and message, with `*` for what differs from row to row.
        parked: How many of them have been given up on.
        retrying: How many wait for their next attempt.
        keys: Those of the first five.
    """

    error: str
    parked: int
    retrying: int
    keys: list[Value]


class _Stored(NamedTuple):
    attempts: int
    error: str
    until: float


class Match(NamedTuple):
    """Text to look for in an error's type and message. With `whole`, it is an `ErrorGroup`'s."""

    text: str
    whole: bool = False

    def fits(self, trace: str) -> bool:
        if self.whole:
            return self.text == pattern_of(trace)
        return self.text in headline(trace) or self.text in pattern_of(trace)


def headline(trace: str) -> str:
    """The last exception's type and message. Of a group, that is its last member's."""
    trace = trace.rpartition("\nIn that group:\n")[2].rpartition("\nThat led to:\n")[2]
    lines = trace.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    return next((line for line in lines if line.strip() and not line.startswith(" ")), "")


@functools.lru_cache(maxsize=256)
def pattern_of(trace: str) -> str:
    kind, colon, message = headline(trace)[:_LONGEST_HEADLINE].partition(": ")
    return f"{kind}{colon}{_PARTICULARS.sub('*', message)}".strip()


def failures(
    ledger: Ledger,
    tx: Transaction,
    keys: Sequence[Value] = (),
    limit: int | None = None,
    match: Match | None = None,
    *,
    discarded: bool = False,
) -> list[Failure]:
    """Parked ones first. With `keys`, only those, and also if they are discarded."""
    stored = stored_keys(ledger, keys)
    if keys and not stored:
        return []
    if stored:
        found = [key for some in in_sets(stored) for key in _waiting(ledger, tx, _HAS_ERROR, some)]
    else:
        found = failed_keys(ledger, tx, None if match else limit, discarded=discarded)
    listed: list[Failure] = []
    for some in in_sets(found):
        listed += [each for each in read(ledger, tx, some) if not match or match.fits(each.error)]
        if limit is not None and len(listed) >= limit:
            return listed[:limit]
    if not discarded and (not match or match.fits(FAILED_ELSEWHERE)):
        room = None if limit is None else limit - len(listed)
        for key in keys_failed_elsewhere(ledger, tx, stored, room):
            listed.append(_flagged_elsewhere(ledger, key))
    return sorted(listed, key=lambda each: not each.parked)


def _flagged_elsewhere(ledger: Ledger, key: Value) -> Failure:
    return Failure(ledger.public_key(key), 0, FAILED_ELSEWHERE, True, None)


def error_groups(ledger: Ledger, tx: Transaction, most: int | None = None) -> list[ErrorGroup]:
    """The largest first. With `most`, it reads only that many entries."""
    counts: Counter[tuple[str, bool]] = Counter()
    examples: dict[str, list[Value]] = {}
    for each in _all_failed(ledger, tx, most):
        pattern = pattern_of(each.error)
        counts[pattern, each.parked] += 1
        if len(own := examples.setdefault(pattern, [])) < _EXAMPLES:
            own.append(each.key)
    groups = [ErrorGroup(p, counts[p, True], counts[p, False], own) for p, own in examples.items()]
    return sorted(groups, key=lambda group: (-group.parked - group.retrying, group.error))


def _all_failed(ledger: Ledger, tx: Transaction, most: int | None) -> Iterator[Failure]:
    sql = ledger.sql
    if most is None:
        keys = failed_keys(ledger, tx)
    elif ledger.exists:
        query = (
            f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE token IS NULL AND {_FAILED}"
        )
        keys = _waiting(ledger, tx, _FAILED, sql.keys.read(tx.rows(f"{query} LIMIT {most:d}")))
    else:
        keys = []
    for some in in_sets(keys):
        yield from read(ledger, tx, some)
    for key in keys_failed_elsewhere(ledger, tx, (), None if most is None else most - len(keys)):
        yield _flagged_elsewhere(ledger, key)


def failed_keys(
    ledger: Ledger,
    tx: Transaction,
    limit: int | None = None,
    *,
    discarded: bool = False,
    known_flags: bool = False,
) -> list[Key]:
    """With `known_flags`, not those whose flag has a value that may mean "cancelled"."""
    condition = f"held_until >= {DISCARDED}" if discarded else _FAILED
    if known_flags:
        condition += f" AND {ledger.sql.of_row(ledger.sql.state)} <> {State.UNKNOWN}"
    return _waiting(ledger, tx, condition, None, limit)


def waiting_among(ledger: Ledger, tx: Transaction, keys: Sequence[Key]) -> list[Key]:
    """Those of some rows that have an entry which applies, and no holder."""
    return _waiting(ledger, tx, "1 = 1", keys)


def _waiting(
    ledger: Ledger,
    tx: Transaction,
    condition: str,
    keys: Sequence[Key] | None,
    limit: int | None = None,
) -> list[Key]:
    sql = ledger.sql
    query = (
        f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE token IS NULL AND {condition} "
        f"AND {'1 = 1' if keys is None else sql.ops.among_entries} AND {sql.of_row(stands(sql))} "
        f"ORDER BY held_until DESC, {', '.join(sql.entry_columns)} {_limit(limit)}"
    )
    return sql.keys.read(tx.rows(query, sql.keys.bind(keys or []))) if ledger.exists else []


def errors_of(ledger: Ledger, tx: Transaction, keys: Sequence[Key]) -> dict[Key, _Stored]:
    sql = ledger.sql
    query = (
        f"SELECT {sql.entry_keys}, attempts, error, held_until FROM {sql.ledger} _entry "
        f"WHERE {sql.ops.among_entries} AND token IS NULL"
    )
    rows = sql.keys.fold(tx.rows(query, sql.keys.bind(keys)))
    return {key: _Stored(n, _unpack(error), until) for key, n, error, until in rows}


@functools.lru_cache(maxsize=256)
def _unpack(packed: str | None) -> str:
    return unpack_error(packed) or ""


def read(ledger: Ledger, tx: Transaction, keys: Sequence[Key]) -> Iterator[Failure]:
    found = errors_of(ledger, tx, keys)
    for key in filter(found.__contains__, keys):
        attempts, error, until = found[key]
        retry_at = None if until >= PARKED else datetime.fromtimestamp(until, UTC)
        public = ledger.public_key(key)
        yield Failure(public, attempts, error, until >= PARKED, retry_at, until >= DISCARDED)


def keys_failed_elsewhere(
    ledger: Ledger, tx: Transaction, keys: Sequence[Key], limit: int | None = None
) -> list[Key]:
    """Among `keys`, if any are given."""
    sql = ledger.sql
    if ledger.target.mark.failed == NEVER:
        return []
    query = (
        f"SELECT {sql.ops.select_keys} {failed_elsewhere(ledger)} "
        f"AND {sql.ops.among if keys else '1 = 1'} "
        f"ORDER BY {', '.join(sql.key_columns)} {_limit(limit)}"
    )
    return sql.keys.read(tx.rows(query, sql.keys.bind(keys)))


def _limit(limit: int | None) -> str:
    return "" if limit is None else f"LIMIT {limit:d}"
