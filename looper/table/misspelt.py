"""Notice a misspelt `pending` value, which a column of text takes without complaint."""

import difflib
import functools

from looper import log
from looper.db.transaction import Transaction
from looper.db.types import UserColumn
from looper.table.reflect import ReflectedTable

_ALIKE = 0.8


def warn_of_near_misses(
    table: ReflectedTable, tx: Transaction, column: UserColumn, pending: dict[str, str], known: str
) -> None:
    """Only a warning, since a value that is alike may be another step's.

    Args:
        pending: Each word, and SQL for it. The database compares, as only it knows its collation.
        known: A condition on `v`: it is one of the flag's values.
    """
    others = [v for v in table.some_values(tx, column, f"NOT {known}") if isinstance(v, str)]
    for word, literal in pending.items():
        alike = next((other for other in others if _is_alike(word, other)), None)
        if alike and table.sampler(tx, column)(f"v = {literal}") is None:
            _warn_once(table.label, column.name, word, alike)


def _is_alike(one: str, other: str) -> bool:
    one, other = one.casefold(), other.casefold()
    return (
        sorted(one) == sorted(other) or difflib.SequenceMatcher(None, one, other).ratio() >= _ALIKE
    )


@functools.cache
def _warn_once(table: str, column: str, word: str, alike: str) -> None:
    log.warning(
        "flag.unmatched",
        table=table,
        fix=f"no sampled row's {column} is {word!r}, but some are {alike!r}; "
        "check the spelling of Flag's pending",
    )
