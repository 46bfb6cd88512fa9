"""What the ledger says of groups that are in order."""

from collections.abc import Collection

from looper.db.dialects.base.ops import Candidate
from looper.db.transaction import Transaction
from looper.db.types import Params
from looper.ledger.entries import update_entries
from looper.ledger.sql import Sql
from looper.ledger.standing import blocks
from looper.table.marks import NEVER

_AT_ONCE = 1000


def blocked(tx: Transaction, sql: Sql, ids: Collection[str], window: Params) -> set[str]:
    """The groups that are behind a row which is waiting or parked."""
    # One that has been moved to another group is seen there, among its first rows.
    query = (
        f"SELECT DISTINCT group_id FROM {sql.ledger} _entry WHERE "
        f"{sql.group_ids.among(['group_id'])} AND {blocks(sql, f'{sql.group} = _entry.group_id')}"
    )
    return {group for (group,) in tx.rows(query, window | sql.group_ids.bind(ids))}


def unfinished(
    tx: Transaction, sql: Sql, ids: Collection[str], window: Params
) -> dict[str, Candidate]:
    """For each group, a due row that its handler left at `running`. It is not among the pending."""
    if sql.target.mark.running == NEVER:
        return {}
    ours = f"{sql.running} AND {sql.claimable} AND {sql.group_ids.among([sql.group])}"
    query = (
        f"SELECT {sql.entry_keys}, {sql.of_row(sql.size)}, {sql.of_row(sql.group)} "
        f"FROM {sql.ledger} _entry WHERE token IS NULL AND {sql.group_ids.among(['group_id'])} "
        f"AND {sql.wait_is_over} AND {sql.of_row(ours)} ORDER BY held_until DESC"
    )
    rows = sql.keys.fold(tx.rows(query, window | sql.group_ids.bind(ids)))
    return {group: Candidate(key, 0, size) for key, size, group in rows}


def regroup(tx: Transaction, sql: Sql) -> bool:
    """Correct the group of entries that wait. Returns whether there may be more to correct."""
    group = sql.of_row(sql.group)
    query = (
        f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE token IS NULL "
        f"AND {group} <> coalesce(group_id, '?') LIMIT {_AT_ONCE}"
    )
    if keys := sql.keys.read(tx.rows(query)):
        locked = sql.ops.lock(tx, keys)
        update_entries(sql, tx, locked, f"group_id = {group}", "token IS NULL", {})
        return len(locked) == _AT_ONCE
    return False
