"""Keep rows that are held: renew their leases, and read again those that have waited."""

from collections.abc import Sequence

from looper.db.transaction import Transaction
from looper.db.types import Key, UserRow
from looper.ledger.entries import Entry, note_edits, read_entries, update_entries
from looper.ledger.ledger import Held, Ledger
from looper.ledger.sql import State


def renew(ledger: Ledger, held: Held, tx: Transaction) -> list[Key]:
    """Renew any number of leases, in two statements. Returns the keys that were renewed."""
    sql, tokens = ledger.sql, ledger.sql.tokens.bind(held.keys())
    keys = [key for each in held.values() for key in each]
    tx.write()
    # One entry that a cut-off transaction still has locked must not cost the rest.
    query = (
        f"SELECT {sql.keys.select(sql.keys.names)} FROM {sql.ledger} {sql.ops.entry_by_key} "
        f"WHERE {sql.ops.among_entries} AND {sql.ops.terms.held} {sql.ops.lock_rows}"
    )
    free = sql.keys.read(tx.rows(query, tokens | sql.keys.bind(keys)))
    values = f"flagged = 0, held_until = {sql.clock} + :expiry"
    update_entries(sql, tx, free, values, sql.ops.terms.held, tokens | {"expiry": ledger.expiry})
    return free


def reread(ledger: Ledger, token: int, keys: Sequence[Key], tx: Transaction) -> dict[Key, UserRow]:
    """Return those of a claim's rows that are still held and due, as they are now."""
    sql = ledger.sql
    window = ledger.window(tx, ledger.clock.now(tx, within=0))

    def runnable(keys: Sequence[Key]) -> dict[Key, Entry]:
        entries = read_entries(sql, tx, keys, window).values()
        return {
            entry.key: entry
            for entry in entries
            if entry.token == token and entry.claimable and entry.due and entry.state != State.GONE
        }

    entries = runnable(keys)
    if edited := [key for key, entry in entries.items() if _is_edited(entry)]:
        # Or the version that is about to run would pass for a new row.
        locked = runnable(sql.ops.lock(tx, edited))
        note_edits(sql, tx, locked)
        for key in set(edited) - locked.keys():
            del entries[key]
    # After a freeze or an outage, a row could be taken over as it starts.
    if lapsed := [key for key, entry in entries.items() if entry.flagged or entry.expired]:
        for key in set(lapsed).difference(renew(ledger, {token: lapsed}, tx)):
            del entries[key]
    kept = list(entries)
    return dict(zip(kept, ledger.target.rows.load(tx, kept), strict=True)) if kept else {}


def _is_edited(entry: Entry) -> bool:
    return entry.moved or entry.restamped or entry.digest_now not in (None, entry.digest)
