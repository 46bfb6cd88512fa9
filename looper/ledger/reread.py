"""Read again rows that were claimed, and have waited to start."""

from collections.abc import Sequence

from looper.db.transaction import Transaction
from looper.db.types import Key, UserRow
from looper.ledger.entries import Entry, note_edits, read_entries
from looper.ledger.ledger import Ledger
from looper.ledger.renew import renew
from looper.ledger.sql import State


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
