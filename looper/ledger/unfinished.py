"""Rows that an attempt left at a flag's `running` value, and that may have to run again.

Send code commonly writes `running` only over `pending`, and does nothing if no row changed. Given
such a row as it was left, it would return at once, and the row be marked though it was never sent.
"""

from collections.abc import Sequence

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.errors import ErrorKind, is_disconnect
from looper.db.transaction import Transaction
from looper.db.types import Key
from looper.ledger.ledger import Ledger


def reset_flags(ledger: Ledger, tx: Transaction, keys: Sequence[Key]) -> None:
    """Make locked rows pending again, but for those that the database won't let be.

    A trigger may answer by changing a row's `version` or its times. So the caller notes the rows'
    edits afterwards, or they would start afresh with no wait, for ever.
    """
    if keys and (refused := _reset(ledger, tx, keys)):
        log.warning(
            "flag.unreset",
            table=ledger.label,
            count=len(refused),
            first_key=ledger.public_key(refused[0]),
            fix=f"the database refused to set {ledger.spec.mark} from running back to pending; "
            "allow that, or have the handler send a row that it finds at running",
        )


def _reset(ledger: Ledger, tx: Transaction, keys: Sequence[Key]) -> list[Key]:
    """Returns the refused ones, which it finds by halves. They must not hold up the rest."""
    sql, mark = ledger.sql, ledger.target.mark
    assert mark.reset
    update = f"{sql.ops.update_rows(mark.reset)} AND {mark.running}"
    tx.count("SAVEPOINT looper_reset")
    try:
        tx.count(update, sql.keys.bind(keys))
    except DBAPIError as error:
        if is_disconnect(error) or ledger.transactor.dialect.error_kind(error) is ErrorKind.BUSY:
            raise
    else:
        return []
    tx.count("ROLLBACK TO SAVEPOINT looper_reset")
    tx.count(update, sql.keys.bind([]))  # if this fails too, no row is to blame
    if len(keys) == 1:
        return list(keys)
    middle = len(keys) // 2
    return _reset(ledger, tx, keys[:middle]) + _reset(ledger, tx, keys[middle:])
