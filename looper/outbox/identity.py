"""Tell a new row that reuses a deleted row's key from the same row, edited.

No database says which of the two happened, short of a trigger on the user's table. So each ledger
entry keeps a digest: checksums of the row's creation time and of a few columns of its content.
"""

import re
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Boolean, Column, Date, DateTime, Enum, Float, Integer, Numeric, Time

from looper.outbox.dialects.sqlite import AnyTime

CONTENT_COLUMNS = 4

TIMES = (Date, DateTime, Time, AnyTime)
_CREATED = re.compile(r"(date_?)?(creat|insert)(ed|ion)?(_?(at|on|date|time))?", re.I)
_REFERENCE = re.compile(r"(?i:_id)$|Id$")
# What handlers and applications write to a row while it is being delivered.
_BOOKKEEPING = re.compile(
    "status|state|err(ors?)?|fail(ed|ures?)?|reason|notes?|attempts?|(re)?tries|result|response"
    "|lock(ed)?|worker|claim(ed)?|progress|log|updated|modified|meta(data)?|at|on|time|date"
)
# A row that has been taken for a new one this often is being edited by its own delivery.
MOST_REPLACEMENTS = 3


def creation_time(columns: Iterable[Column[Any]]) -> Column[Any] | None:
    return next((column for column in columns if _CREATED.fullmatch(column.name)), None)


def content(columns: Iterable[Column[Any]]) -> list[Column[Any]]:
    """The first columns that say what the row is, as opposed to how its delivery is going."""
    return [column for column in columns if _is_content(column)][:CONTENT_COLUMNS]


def _is_content(column: Column[Any]) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", column.name)
    if any(_BOOKKEEPING.fullmatch(word.lower()) for word in words):
        return False
    if _CREATED.fullmatch(column.name) or column.computed:
        return False
    if isinstance(column.type, Integer | Numeric | Float):
        return bool(column.foreign_keys or _REFERENCE.search(column.name))
    return not isinstance(column.type, (Boolean, Enum, *TIMES))


def replaced(then: str, now: str, *, suspicious: bool) -> bool:
    """Whether two digests are of different rows.

    Filling in or emptying a column is an edit. So is changing only some of the content, unless
    there is other cause to be `suspicious`.
    """
    stage, created, *columns = zip(then.split(","), now.split(","), strict=True)
    if stage[0] != stage[1] or ("0" not in created and created[0] != created[1]):
        return True
    changes = [old != new for old, new in columns if "0" not in (old, new)]
    return any(changes) and (suspicious or all(changes))
