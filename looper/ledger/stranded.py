"""Rows whose flag left `pending`, while Looper held them, for `failed` or for an unknown value.

The second may mean "being sent", "failed" or "cancelled". So the row is neither counted as
delivered nor run again: it is parked, where someone will see it.
"""

from looper import log
from looper.db.dialects.base.ops import Wait
from looper.ledger.entries import Entry
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import Outcome
from looper.ledger.schema import PARKED, STRANDED, pack_error
from looper.ledger.sql import State

_MOST_LOGGED = 1000
_logged: set[tuple[str, str, str]] = set()


def explain(ledger: Ledger, entry: Entry) -> str:
    value = repr(entry.flag)[:60]
    if entry.state == State.FAILED:
        return f"its {ledger.spec.mark} was set to {value} while it ran"
    return (
        f"its {ledger.spec.mark} became {value}, which is neither pending nor done; "
        f"if your own code writes that while it sends the row, declare Flag(running={value}); "
        "if it means cancelled, discard the row"
    )


def strand(ledger: Ledger, entry: Entry, outcome: Outcome, cause: str | None = None) -> Wait:
    """What its entry should say. Each unknown value is logged once."""
    message = explain(ledger, entry)
    seen = (str(ledger.transactor.engine.url), ledger.sql.ledger, message)
    if entry.state == State.UNKNOWN and seen not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(seen)
        log.warning(
            "flag.unknown", table=ledger.label, key=ledger.public_key(entry.key), fix=message
        )
    error = "\n".join(filter(None, [outcome.error or cause, message]))
    return Wait(entry.key, PARKED, entry.attempts, 0, STRANDED, pack_error(error))
