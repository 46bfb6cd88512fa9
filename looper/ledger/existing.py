"""The long way to claim, for rows that may have an entry already: retries, edits and rivals."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from looper.db.transaction import Transaction
from looper.db.types import Key
from looper.errors import GiveUp
from looper.ledger.draft import Draft
from looper.ledger.entries import Entry, note_edits, read_entries, update_entries
from looper.ledger.ledger import Ledger
from looper.ledger.recover import DIED, SUSPECT
from looper.ledger.sql import State
from looper.ledger.unfinished import reset_flags
from looper.table.identity import BARE

Suspects = dict[Key, bool]  # and whether the next attempt would be its last


class Taken(NamedTuple):
    """How some rows stood after a try to claim them. Those that were locked are left out."""

    won: list[Key]
    outrun: bool = False  # a rival holds some
    unentered: Set[Key] = frozenset()  # those that have no entry


def claim_contested(
    ledger: Ledger, tx: Transaction, draft: Draft, keys: Sequence[Key], suspects: Suspects | None
) -> Taken:
    """The same as `claim_existing`, for rows most of which this claim or a rival has just taken.

    Their tokens settle that, at a small part of the cost, and with no lock on a rival's rows.
    """
    sql = draft.sql
    query = (
        f"SELECT {sql.entry_keys}, token FROM {sql.ledger} _entry "
        f"WHERE {sql.keys.among(sql.entry_columns)} AND token IS NOT NULL"
    )
    tokens: dict[Key, int] = dict(sql.keys.fold(tx.rows(query, sql.keys.bind(keys))))
    unheld = [key for key in keys if key not in tokens]
    rest = claim_existing(ledger, tx, draft, unheld, suspects) if unheld else Taken([])
    mine = {key for key, token in tokens.items() if token == draft.token}
    won = mine.union(rest.won).difference(draft.keys)
    in_order = [key for key in dict.fromkeys(keys) if key in won]
    return Taken(in_order, rest.outrun or draft.has_rival(tokens.values()), rest.unentered)


def claim_existing(
    ledger: Ledger, tx: Transaction, draft: Draft, keys: Sequence[Key], suspects: Suspects | None
) -> Taken:
    """Claim these rows if they are free.

    A suspect is only noted in `suspects`. With None there, it is claimed too.
    """
    sql, window, lease = draft.sql, ledger.window(tx), draft.lease(ledger)
    locked = sql.ops.lock(tx, keys)
    if not locked:
        return Taken([])
    entries = read_entries(sql, tx, locked, window)
    free = [entry for entry in entries.values() if entry.token is None and entry.claimable]
    # A row that bumps its own version and then kills its process must be parked in the end.
    versioned = sql.target.table.version is not None
    free = [entry._replace(afresh=False) if versioned and entry.deaths else entry for entry in free]
    afresh = [entry.key for entry in free if entry.afresh]
    again = [
        entry.key
        for entry in free
        if entry.expired and not entry.afresh and _may_retake(ledger, tx, draft, entry, suspects)
    ]
    if new := [key for key in locked if key not in entries]:
        sql.ops.insert_entries(tx, new, lease | window | {"unreadable": 1})
    # A stale holder may have written `running` since the row was put back. But one with no attempt
    # spent may have been left so on purpose, for its new version.
    running = [key for key in afresh + again if entries[key].state == State.RUNNING]
    reset_flags(ledger, tx, [key for key in running if entries[key].attempts or not versioned])
    flow = [f"{name} = {value}" for name, value in sql.entry_flow_values.items()]
    take = ", ".join([sql.take, *flow])
    restart = f"{take}, attempts = 1, deaths = 0, error = NULL, replaced = {sql.identity.layout}"
    update_entries(sql, tx, afresh, restart, "token IS NULL", lease)
    update_entries(sql, tx, again, f"{take}, attempts = attempts + 1", "token IS NULL", lease)
    note_edits(sql, tx, afresh + again)
    if new or afresh or again:
        # A sweep or a retry takes no row lock, so only the entries can say who won.
        entries = read_entries(sql, tx, locked, window)
    outrun = any(entry.token not in (None, draft.token) for entry in entries.values())
    return Taken(_won(ledger, draft, keys, entries), outrun, set(locked) - entries.keys())


def _may_retake(
    ledger: Ledger, tx: Transaction, draft: Draft, entry: Entry, suspects: Suspects | None
) -> bool:
    if entry.deaths < SUSPECT:
        return True
    most = _max_attempts(ledger, tx, entry)
    if entry.deaths > SUSPECT and entry.attempts >= most:
        draft.doomed[entry.key] = GiveUp(f"{DIED}, {entry.deaths} times in a row")
    elif suspects is not None:
        suspects[entry.key] = entry.attempts + 1 >= most
        return False
    return True


def _max_attempts(ledger: Ledger, tx: Transaction, entry: Entry) -> int:
    if entry.layout == BARE:
        return 0  # it was too large to load with others, so its size is the likely cause
    if ledger.spec.retries_vary:
        (loaded,) = ledger.target.rows.load(tx, [entry.key])
        if (row := ledger.target.rows.usable(loaded)) is not None:
            return ledger.spec.retries_for(row).max_attempts
    return ledger.spec.max_attempts


def _won(ledger: Ledger, draft: Draft, keys: Sequence[Key], entries: dict[Key, Entry]) -> list[Key]:
    won, earlier = [], set(draft.keys)
    for key in dict.fromkeys(keys):
        entry = entries.get(key)
        if entry is None or entry.token != draft.token or key in earlier:
            continue
        won.append(key)
        # A doomed row won't run, so its claim is no attempt.
        draft.attempts[key] = entry.attempts - (key in draft.doomed)
        if entry.due is None:
            name = ledger.spec.scheduled_at
            draft.doomed[key] = GiveUp(f"its {name} can't be read as a time; correct it")
    return won
