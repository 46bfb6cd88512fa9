"""Retry and discard rows, a thousand to a transaction."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from looper.db.transaction import Transaction
from looper.db.types import Key, Value
from looper.ledger.entries import note_edits, update_entries
from looper.ledger.ledger import Ledger
from looper.ledger.schema import DISCARDED, STRANDED
from looper.ledger.sql import State
from looper.ledger.standing import stands
from looper.reports import failures
from looper.reports.failures import Match
from looper.reports.keys import in_sets, stored_keys


@dataclass(frozen=True)
class Choice:
    """Some rows by their keys or, if that is None, the failed rows or those that match."""

    keys: Sequence[Value] | None = None
    match: Match | None = None
    discarded: bool = False  # the discarded rows, in place of the failed


def retry(ledger: Ledger, choice: Choice) -> int:
    """Make rows start afresh. Returns how many."""
    return _in_sets(ledger, choice, _retry, known_flags=True)


def discard(ledger: Ledger, choice: Choice) -> int:
    """Dismiss rows that no one holds. Returns how many."""
    return _in_sets(ledger, choice, _discard, known_flags=False)


def _in_sets(
    ledger: Ledger,
    choice: Choice,
    repair: Callable[[Ledger, Transaction, list[Key]], int],
    *,
    known_flags: bool,
) -> int:
    def repair_some(keys: list[Key], tx: Transaction) -> int:
        tx.write()
        if choice.keys is None:
            # Read here, as a row may have run, or failed in another way, since it was listed.
            stored, match = failures.errors_of(ledger, tx, keys), choice.match
            keys = [key for key, each in stored.items() if not match or match.fits(each.error)]
        return repair(ledger, tx, keys) if keys else 0

    if choice.keys is None:
        # Not the application's own failures, which may be years old: those have to be named.
        chosen = ledger.run(
            lambda tx: failures.failed_keys(
                ledger, tx, discarded=choice.discarded, known_flags=known_flags
            )
        )
    else:
        chosen = stored_keys(ledger, choice.keys)
    return sum(ledger.run(functools.partial(repair_some, some)) for some in in_sets(chosen))


def _retry(ledger: Ledger, tx: Transaction, keys: list[Key]) -> int:
    sql, mark = ledger.sql, ledger.target.mark
    found = failures.waiting_among(ledger, tx, keys)
    found += failures.keys_failed_elsewhere(ledger, tx, keys)
    params = sql.keys.bind(found)
    if mark.reset is not None:
        unheld = sql.of_entry("_entry.token IS NULL") if ledger.exists else "NULL"
        tx.count(
            f"{sql.ops.update_rows(mark.reset)} AND ({mark.running} OR {sql.stopped}) "
            f"AND coalesce({unheld}, {mark.failed})",
            params,
        )
    if ledger.exists:
        tx.count(
            f"DELETE FROM {sql.ledger} WHERE {sql.ops.among_entries} AND token IS NULL", params
        )
    return len(found)


def _discard(ledger: Ledger, tx: Transaction, keys: list[Key]) -> int:
    sql = ledger.sql
    # With its row locked, no claim can come between the look and the write.
    locked = sql.ops.lock(tx, keys)
    # While the outbox is paused, no claim would come to take a dead worker's row over.
    abandoned = f"token IS NOT NULL AND held_until < {sql.clock} - :grace"
    update_entries(sql, tx, locked, "token = NULL, flagged = 0", abandoned, {"grace": ledger.grace})
    waiting = failures.waiting_among(ledger, tx, locked)
    untouched = set(locked).difference(waiting)
    done = update_entries(
        sql, tx, waiting, f"held_until = {DISCARDED}", f"held_until < {DISCARDED}", {}
    )
    return done + (_add_entries(ledger, tx, list(untouched)) if untouched else 0)


def _add_entries(ledger: Ledger, tx: Transaction, keys: list[Key]) -> int:
    """For rows that have none that applies, and are pending or have a flag at `failed`."""
    sql, identity = ledger.sql, ledger.sql.identity
    unheld = sql.of_entry(f"_entry.token IS NULL AND NOT {sql.of_row(stands(sql))}")
    ours = f"{sql.state} IN ({State.PENDING}, {State.FAILED}) AND {sql.where}"
    query = f"SELECT {sql.ops.select_keys} FROM {sql.ops.rows_by_key} AND {ours}"
    keys = sql.keys.read(tx.rows(f"{query} AND coalesce({unheld}, 1 = 1)", sql.keys.bind(keys)))
    params = sql.keys.bind(keys)
    tx.count(f"DELETE FROM {sql.ledger} WHERE {sql.ops.among_entries}", params)
    tx.count(
        f"INSERT INTO {sql.ledger} ({', '.join(sql.keys.names)}, seen, digest, replaced, "
        f"held_until, attempts, flagged, deaths) SELECT {', '.join(sql.key_columns)}, "
        f"{identity.seen}, {identity.digest}, {identity.layout}, {DISCARDED}, 0, "
        f"CASE WHEN {sql.stopped} THEN {STRANDED} ELSE 0 END, 0 FROM {sql.ops.rows_by_key}",
        params,
    )
    if identity.untimed:
        note_edits(sql, tx, keys)
    return len(keys)
