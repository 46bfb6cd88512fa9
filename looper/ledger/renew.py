"""Renew the leases of rows that are held."""

from looper.db.transaction import Transaction
from looper.db.types import Key
from looper.ledger.entries import update_entries
from looper.ledger.ledger import Held, Ledger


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
