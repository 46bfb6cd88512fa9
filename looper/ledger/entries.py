"""Read and change entries, for the steps that have to look at each row by itself."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Key, Params, Value
from looper.ledger.sql import Sql
from looper.table.conditions import EVERY_ROW
from looper.table.identity import BARE, Identity


class Entry(NamedTuple):
    """A ledger entry, and how its row stands now. `Identity` explains the comparisons."""

    key: Key
    token: int | None
    expired: bool
    attempts: int
    flagged: int
    deaths: int
    layout: int
    digest: str
    digest_now: str | None  # None if the two can't be compared
    moved: bool
    restamped: bool
    timeless: bool
    afresh: bool
    state: int
    claimable: bool
    due: bool | None  # None if its time can't be read
    in_future: bool
    position: Value
    flag: Value  # if the state is one of STOPPED


def read_entries(
    sql: Sql, tx: Transaction, keys: Collection[Key], window: Params
) -> dict[Key, Entry]:
    return {entry.key: entry for entry in map(Entry._make, _read(sql, tx, keys, window, []))}


def read_entries_and_values(
    sql: Sql, tx: Transaction, keys: Collection[Key], window: Params
) -> tuple[dict[Key, Entry], dict[Key, DriverRow]]:
    """The same, and in the same statement each row's `plain_columns`."""
    found = _read(sql, tx, keys, window, sql.target.rows.plain_columns)
    width = len(Entry._fields)
    entries = [Entry._make(row[:width]) for row in found]
    return (
        {entry.key: entry for entry in entries},
        {entry.key: row[width:] for entry, row in zip(entries, found, strict=True)},
    )


def _read(
    sql: Sql, tx: Transaction, keys: Collection[Key], window: Params, extra: Sequence[str]
) -> Sequence[DriverRow]:
    identity, mark = sql.identity, sql.target.mark
    values = [
        "_entry.token",
        f"_entry.held_until <= {sql.clock}",
        "_entry.attempts, _entry.flagged, _entry.deaths, _entry.replaced, _entry.digest",
        f"CASE WHEN {identity.comparable} THEN {identity.digest} END",
        identity.moved,
        identity.restamped,
        identity.timeless,
        sql.afresh,
        sql.state,
        # In the join, a name in the application's `where` could also be one of the ledger's.
        sql.claimable if sql.where == EVERY_ROW else sql.of_row(sql.claimable),
        sql.due,
        f"{sql.position} IS NOT NULL AND NOT {sql.due}",
        sql.position,
        f"CASE WHEN {sql.stopped} THEN {mark.sql} END",
        *extra,
    ]
    rows = tx.rows(
        f"SELECT {sql.entry_keys}, {', '.join(values)} FROM {sql.ledger} _entry "
        f"LEFT JOIN {sql.table} {sql.ops.by_key} ON {sql.same} "
        f"WHERE {sql.keys.among(sql.entry_columns)}",
        window | sql.keys.bind(keys),
    )
    return sql.keys.fold(rows)


def update_entries(
    sql: Sql, tx: Transaction, keys: Collection[Key], values: str, condition: str, params: Params
) -> int:
    """Set `values` in those of the entries that meet `condition`."""
    if not keys:
        return 0
    return tx.count(
        f"UPDATE {sql.ledger} AS _entry {sql.ops.entry_by_key} SET {values} "
        f"WHERE {sql.keys.among(sql.entry_columns)} AND {condition}",
        params | sql.keys.bind(keys),
    )


def note_edits(sql: Sql, tx: Transaction, keys: Collection[Key]) -> None:
    """Bring the entries of locked rows up to date with them."""
    identity = sql.identity
    values = f"seen = {sql.of_row(identity.seen)}"
    is_bare = f"_entry.replaced = {BARE}"  # and stays so: its content is not to be read
    bare = Identity(sql.target.table, None, sql.target.mark.stage, bare=True)
    digest = f"CASE WHEN {is_bare} THEN {bare.digest} ELSE {identity.digest} END"
    values += f", digest = {sql.of_row(digest)}"
    if identity.untimed:
        witness = f"({identity.stored_witness} ORDER BY {sql.key_columns[0]} DESC LIMIT 1)"
        values += f", holder = CASE WHEN token IS NULL THEN {witness} ELSE holder END"
    values += f", replaced = CASE WHEN {is_bare} THEN {BARE} ELSE {identity.layout} END"
    update_entries(sql, tx, keys, values, "1 = 1", {})
