"""Read again rows that were claimed, and have waited to start."""

from collections.abc import Mapping, Sequence

from looper.db.transaction import Transaction
from looper.db.types import Key, Params, UserRow
from looper.ledger.entries import Entry, note_edits, read_entries, read_entries_and_values
from looper.ledger.ledger import Ledger
from looper.ledger.renew import renew
from looper.ledger.sql import Sql, State


def reread(ledger: Ledger, token: int, keys: Sequence[Key], tx: Transaction) -> dict[Key, UserRow]:
    """Return those of a claim's rows that are still held and due, as they are now."""
    sql, window = ledger.sql, ledger.window(tx)

    def runnable(entries: Mapping[Key, Entry]) -> dict[Key, Entry]:
        return {
            key: entry
            for key, entry in entries.items()
            if entry.token == token and entry.claimable and entry.due and entry.state != State.GONE
        }

    found, rows = _read(sql, tx, keys, window)
    entries = runnable(found)
    if edited := [key for key, entry in entries.items() if _is_edited(entry)]:
        # Or the version that is about to run would pass for a new row.
        locked = runnable(read_entries(sql, tx, sql.ops.lock(tx, edited), window))
        note_edits(sql, tx, locked)
        for key in set(edited) - locked.keys():
            del entries[key]
    # After a freeze or an outage, a row could be taken over as it starts.
    if lapsed := [key for key, entry in entries.items() if entry.flagged or entry.expired]:
        for key in set(lapsed).difference(renew(ledger, {token: lapsed}, tx)):
            del entries[key]
    if unread := list(entries.keys() - (rows.keys() - edited)):
        rows |= zip(unread, sql.target.rows.load(tx, unread), strict=True)
    return {key: rows[key] for key in entries}


def _read(
    sql: Sql, tx: Transaction, keys: Sequence[Key], window: Params
) -> tuple[dict[Key, Entry], dict[Key, UserRow]]:
    """The entries and, where one statement can give both, their rows."""
    rows = sql.target.rows
    if rows.plain_columns:
        try:
            entries, values = read_entries_and_values(sql, tx, keys, window)
            return entries, dict(zip(values, rows.decode(list(values.values())), strict=True))
        except Exception as error:
            if not rows.is_undecodable(error):  # if it is, the load will find the row at fault
                raise
    return read_entries(sql, tx, keys, window), {}


def _is_edited(entry: Entry) -> bool:
    return entry.moved or entry.restamped or entry.digest_now not in (None, entry.digest)
