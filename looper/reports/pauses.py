"""A pause is a hold on the outbox that never ends by itself."""

from looper.db import tables
from looper.db.transaction import ORDINARY, Transaction
from looper.ledger.flow.holds import Holds, has_table
from looper.ledger.flow.store import FOR_EVER, PAUSE, FlowRow, Kind, Store
from looper.ledger.ledger import Ledger


def is_paused(ledger: Ledger, tx: Transaction) -> bool:
    rows = Store(ledger.sql).read(tx, [Kind.HOLD]) if has_table(ledger, tx) else []
    return any(row.item == PAUSE for row in rows)


def set_paused(ledger: Ledger, paused: bool) -> bool:
    """Returns whether that changed anything."""

    def write(tx: Transaction) -> bool:
        tx.write()
        store = Store(ledger.sql)
        row = FlowRow(store.own, Kind.HOLD, PAUSE, FOR_EVER)
        if is_paused(ledger, tx) == paused:
            return False
        if paused:
            store.extend(tx, [row])
        else:
            store.delete(tx, row)
        return True

    if paused:
        provide_flow_table(ledger)
    changed = ledger.run(write)
    Holds.forget_all()
    return changed


def provide_flow_table(ledger: Ledger) -> None:
    if not ledger.run(lambda tx: has_table(ledger, tx)):
        tables.ensure(ledger.transactor, ledger.target.flow, ORDINARY)
