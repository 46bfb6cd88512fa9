"""What is being held back, and why."""

import json
from dataclasses import dataclass

from looper.db.transaction import Transaction
from looper.db.types import Value
from looper.ledger.flow import usage
from looper.ledger.flow.holds import has_table, label
from looper.ledger.flow.store import Kind, Store
from looper.ledger.ledger import Ledger
from looper.ledger.schema import PARKED
from looper.ledger.standing import blocks

MOST = 100  # for each reason


@dataclass(frozen=True)
class Held:
    """
    Attributes:
        group: Its values, or None for the whole outbox.
        reason: `hold`, `limit`, `rate`, or the state of the row that it is behind: `parked`,
            `retrying` or `postponed`.
        key: That row's.
        seconds: Until it ends, if that is known.
    """

    group: str | None
    reason: str
    key: Value = None
    seconds: float | None = None


def held(ledger: Ledger, tx: Transaction) -> list[Held]:
    store, spec = Store(ledger.sql), ledger.spec
    found = _by_time(ledger, tx, store) if has_table(ledger, tx) else []
    if ledger.exists and spec.in_order:
        found += _behind_rows(ledger, tx)
    if ledger.exists and spec.counts_running and ledger.is_gated(tx):
        found += _at_limits(ledger, tx)
    return found


def _by_time(ledger: Ledger, tx: Transaction, store: Store) -> list[Held]:
    now, found = ledger.clock.now(tx), []
    for kind in (Kind.HOLD, Kind.GROUP_HOLD, Kind.RATE):
        for row in store.read(tx, [kind], limit=MOST):
            group = json.loads(row.note) if row.note else None
            reason = "rate" if kind is Kind.RATE else "hold"
            found.append(Held(group, reason, seconds=round(row.ends_at - now, 3)))
    rates = {row.item: row.ends_at for row in store.read(tx, [Kind.GROUP_RATE], limit=MOST)}
    if rates and ledger.spec.group_by:
        for group, shown in _labels(ledger, tx, list(rates)).items():
            found.append(Held(shown, "rate", seconds=round(rates[group] - now, 3)))
    return found


def _behind_rows(ledger: Ledger, tx: Transaction) -> list[Held]:
    sql, now = ledger.sql, ledger.clock.now(tx)
    values = [*map(sql.of_row, sql.target.table.grouping.values), "0"]
    query = (
        f"SELECT {sql.entry_keys}, held_until, attempts, {', '.join(values)} "
        f"FROM {sql.ledger} _entry WHERE {blocks(sql, '1 = 1')} "
        f"ORDER BY held_until DESC, {', '.join(sql.entry_columns)} LIMIT {MOST}"
    )
    found = []
    for key, until, attempts, *shown, _ in sql.keys.fold(tx.rows(query, ledger.window(tx))):
        reason = "parked" if until >= PARKED else "retrying" if attempts else "postponed"
        seconds = None if until >= PARKED else round(until - now, 3)
        found.append(Held(label(shown) if shown else None, reason, ledger.public_key(key), seconds))
    return found


def _at_limits(ledger: Ledger, tx: Transaction) -> list[Held]:
    """By this table's own rows. Those of another that shares a limit are in its own status."""
    params = ledger.window(tx) | {"grace": ledger.grace, "patient": 0}
    used = usage.Usage(usage.own_holdings(tx, ledger.sql, params), ledger.worker_id)
    limit, of_group, found = ledger.spec.limit, ledger.spec.group_limit, []
    if limit and limit.running and used.running() >= limit.running:
        found.append(Held(None, "limit"))
    if of_group and of_group.running:
        full = [group for group in used.calls if used.running(group) >= of_group.running]
        found += [Held(shown, "limit") for shown in _labels(ledger, tx, full[:MOST]).values()]
    return found


def _labels(ledger: Ledger, tx: Transaction, ids: list[str]) -> dict[str, str]:
    """For those of the groups that have pending rows."""
    sql, grouping = ledger.sql, ledger.target.table.grouping
    query = (
        f"SELECT DISTINCT {grouping.id}, {', '.join(grouping.values)} FROM {sql.table} "
        f"WHERE {sql.pending} AND {sql.group_ids.among([grouping.id])}"
    )
    rows = tx.rows(query, sql.group_ids.bind(ids)) if ids else []
    return {group: label(values) for group, *values in rows}
