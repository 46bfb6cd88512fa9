"""What is being held back, and why."""

import json
from dataclasses import dataclass

from looper import log
from looper.db.transaction import Transaction
from looper.db.types import Value
from looper.ledger.flow import usage
from looper.ledger.flow.holds import has_table, label
from looper.ledger.flow.store import PAUSE, Kind, Store
from looper.ledger.ledger import Ledger
from looper.ledger.schema import DISCARDED, PARKED
from looper.ledger.standing import blocks
from looper.reports.keys import key_text
from looper.reports.sample import FEW_ENTRIES, MOST_ROWS, pending_rows
from looper.wording import one_line, span

MOST = 100  # for each reason
_REASONS = {
    "hold": "postponed by a handler",
    "rate": "at its rate",
    "limit": "at its running limit",
}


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

    def __str__(self) -> str:
        what = "all rows" if self.group is None else f"group {one_line(log.clean(self.group))}"
        why = _REASONS.get(self.reason) or f"behind {self.reason} row {key_text(self.key)}"
        return f"{what}: {why}" + ("" if self.seconds is None else f", for {span(self.seconds)}")


def held(ledger: Ledger, tx: Transaction, *, quick: bool = False) -> list[Held]:
    """With `quick`, it reads only so many rows, and may miss some groups."""
    store, spec = Store(ledger.sql), ledger.spec
    found = _by_time(ledger, tx, store, quick) if has_table(ledger, tx) else []
    if ledger.exists and spec.in_order:
        found += _behind_rows(ledger, tx, quick)
    if ledger.exists and spec.counts_running and ledger.is_gated(tx):
        found += _at_limits(ledger, tx, quick)
    return found


def _by_time(ledger: Ledger, tx: Transaction, store: Store, quick: bool) -> list[Held]:
    now, found = ledger.clock.now(tx), []
    for kind in (Kind.HOLD, Kind.GROUP_HOLD, Kind.RATE):
        for row in store.read(tx, [kind], limit=MOST):
            if kind is Kind.HOLD and row.item == PAUSE:
                continue  # the status has that
            group = json.loads(row.note) if row.note else None
            reason = "rate" if kind is Kind.RATE else "hold"
            found.append(Held(group, reason, seconds=round(row.ends_at - now, 3)))
    rates = {row.item: row.ends_at for row in store.read(tx, [Kind.GROUP_RATE], limit=MOST)}
    if rates and ledger.spec.group_by:
        for group, shown in _labels(ledger, tx, list(rates), quick).items():
            found.append(Held(shown, "rate", seconds=round(rates[group] - now, 3)))
    return found


def _behind_rows(ledger: Ledger, tx: Transaction, quick: bool) -> list[Held]:
    sql, now = ledger.sql, ledger.clock.now(tx)
    waiting = f"token IS NULL AND held_until < {DISCARDED}"
    entries = (
        f"(SELECT * FROM {sql.ledger} WHERE {waiting} LIMIT {FEW_ENTRIES})" if quick else sql.ledger
    )
    values = [*map(sql.of_row, sql.target.table.grouping.values), "0"]
    query = (
        f"SELECT {sql.entry_keys}, held_until, attempts, {', '.join(values)} "
        f"FROM {entries} _entry WHERE {blocks(sql, '1 = 1')} "
        f"ORDER BY held_until DESC, {', '.join(sql.entry_columns)} LIMIT {MOST}"
    )
    found = []
    for key, until, attempts, *shown, _ in sql.keys.fold(tx.rows(query, ledger.window(tx))):
        reason = "parked" if until >= PARKED else "retrying" if attempts else "postponed"
        seconds = None if until >= PARKED else round(until - now, 3)
        found.append(Held(label(shown) if shown else None, reason, ledger.public_key(key), seconds))
    return found


def _at_limits(ledger: Ledger, tx: Transaction, quick: bool) -> list[Held]:
    """By this table's own rows. Those of another that shares a limit are in its own status."""
    used = usage.Usage(usage.own_holdings(tx, ledger.sql, ledger), ledger.worker_id)
    limit, of_group, found = ledger.spec.limit, ledger.spec.group_limit, []
    if limit and limit.running and used.running() >= limit.running:
        found.append(Held(None, "limit"))
    if of_group and of_group.running:
        full = [group for group in used.calls if used.running(group) >= of_group.running]
        found += [
            Held(shown, "limit") for shown in _labels(ledger, tx, full[:MOST], quick).values()
        ]
    return found


def _labels(ledger: Ledger, tx: Transaction, ids: list[str], quick: bool) -> dict[str, str]:
    """For those of the groups that have pending rows."""
    sql, grouping = ledger.sql, ledger.target.table.grouping
    values = ", ".join(f"{each} AS value_{n}" for n, each in enumerate(grouping.values))
    pending = f"SELECT {grouping.id} AS looper_group, {values} FROM {pending_rows(ledger)}"
    query = (
        f"SELECT DISTINCT * FROM ({pending} {f'LIMIT {MOST_ROWS}' if quick else ''}) pending "
        f"WHERE {sql.group_ids.among(['looper_group'])}"
    )
    rows = tx.rows(query, sql.group_ids.bind(ids)) if ids else []
    return {group: label(values) for group, *values in rows}
