"""Conditions on whether an entry still says anything about its row."""

from looper.ledger.schema import DISCARDED, STRANDED
from looper.ledger.sql import Sql, State


def blocks(sql: Sql, condition: str) -> str:
    """A condition on an entry: in order, its row keeps the rest of its group waiting."""
    row = f"{stands(sql, sql.in_line)} AND coalesce({sql.due}, 1 = 1) AND {condition}"
    waits = f"held_until > {sql.clock} AND held_until < {DISCARDED}"
    return f"token IS NULL AND {waits} AND {sql.of_row(row)}"


def keeps_its_place(sql: Sql) -> str:
    """A condition on a pending row: in order, no row of its group may overtake it."""
    discarded = f"CASE WHEN _entry.held_until >= {DISCARDED} THEN NOT {sql.afresh} ELSE 1 = 0 END"
    return f"{sql.in_line} AND NOT coalesce({sql.of_entry(discarded)}, 1 = 0)"


def stands(sql: Sql, where: str | None = None) -> str:
    """A condition on a row and its entry: the row is this outbox's, and the entry applies."""
    where = where or sql.where
    applies = f"(_entry.token IS NOT NULL OR NOT {sql.afresh})"
    return (
        f"CASE {sql.state} WHEN {State.PENDING} THEN {where} AND {applies} "
        f"WHEN {State.RUNNING} THEN {where} AND {sql.running} "
        f"WHEN {State.FAILED} THEN {where} AND {stranded(sql)} "
        f"WHEN {State.UNKNOWN} THEN {stranded(sql)} ELSE 1 = 0 END"
    )


def stranded(sql: Sql) -> str:
    """A condition on the entry of a stopped row: that happened while this outbox held it."""
    own_stage = sql.identity.own_stage
    return f"{own_stage} AND (_entry.token IS NOT NULL OR _entry.flagged = {STRANDED})"
