"""Tell a new row that has taken a deleted row's key from the same row, edited.

No database says which of the two happened, short of a trigger on the user's table. So an entry
keeps the row's position, as `seen`, and a *digest*: the mark's stage, a checksum of the row's
*stamp* (its `version`, or else its creation time), and checksums of four columns of its content.
Its *layout* is a number that says which columns those were.
"""

import re
import zlib
from datetime import UTC

from sqlalchemy import Boolean, Date, DateTime, Enum, Float, Integer, Numeric, Time

from looper.db.times import TimeColumn
from looper.db.types import UserColumn
from looper.table.reflect import ReflectedTable

# The layout of a digest with no content. Those below it are of entries that have none recorded.
BARE = 3
_CONTENT_COLUMNS = 4
_CREATED = re.compile(r"(date_?)?(creat|insert)(ed|ion)?(_?(at|on|date|time))?", re.I)
_REFERENCE = re.compile(r"(?i:_id)$|Id$")
# What handlers and applications write to a row while it is being delivered.
_BOOKKEEPING = re.compile(
    "status|state|err(ors?)?|fail(ed|ures?)?|reason|notes?|attempts?|(re)?tries|result|response"
    "|lock(ed)?|worker|claim(ed)?|progress|log|updated|modified|meta(data)?|at|on|time|date"
)


class Identity:
    """SQL that compares a row with its entry, `_entry`. A `bare` one never reads content.

    Attributes:
        moved: Its `scheduled_at` is not the one that was seen.
        restamped: Its stamp says that it is a new row.
        comparable: The entry's digest has this layout, so that its content can be compared.
        timeless: The database may have reused its key, and its times can't tell.
        unchanged: It is certainly the same row, at the same time.
        afresh: If it is waiting or parked, it starts again from its first attempt.
        witness: The highest row, whose being there later shows that no lower key was reused.
    """

    def __init__(
        self, table: ReflectedTable, schedule: TimeColumn | None, stage: int, *, bare: bool
    ) -> None:
        self._table, self._stage = table, stage
        own = (*table.key_columns, table.delivered, table.delivered_at, table.scheduled)
        others = [column for column in table.real.c if not any(column is each for each in own)]
        created = next((column for column in others if _CREATED.fullmatch(column.name)), None)
        if created is not None and table.is_rewritten(created):
            created = None
        content = [column for column in others if _is_content(column)][:_CONTENT_COLUMNS]
        if table.reuses_keys_often:
            content = [column for column in others if not _is_bookkeeping(column)]
        if bare or table.version is not None:
            content = []
        moves = schedule if schedule and not table.is_rewritten(schedule.column) else None

        self.seen = f"coalesce({schedule.seen}, -1)" if schedule else "0"
        self.moved = moves.differs_from("_entry.seen") if moves else "1 = 0"
        self.layout = self._layout(content, bare)
        self.comparable = f"_entry.replaced = {self.layout}" if content else "1 = 0"
        self.stamp = stamp = self._checksum(created if table.version is None else table.version)
        checksums = [self._checksum(column) for column in content]
        if len(content) > _CONTENT_COLUMNS:
            rest = table.dialect.join(checksums[_CONTENT_COLUMNS - 1 :])
            checksums[_CONTENT_COLUMNS - 1 :] = [table.dialect.checksum(rest)]
        # Padded, so that adding a column to the table leaves the digests as they are.
        padding = ["0"] * (_CONTENT_COLUMNS - len(content))
        self.digest = table.dialect.join([str(stage), stamp, *checksums, *padding])
        self.own_stage = f"_entry.digest LIKE '{stage},%'"
        self.restamped = self._restamped(stamp)

        recycles = table.facts.recycles_keys and bool(content)
        times = [each for each in (moves, self._time(created)) if each is not None]
        whole = [each.is_whole_seconds for each in times]
        self.timeless = f"({' AND '.join(['1 = 1', *whole])})" if recycles else "1 = 0"
        always_timed = self._time(created) or (moves and not table.spec.null_is_due)
        self.recycles, self.untimed = recycles, recycles and not always_timed
        key = table.column(table.key_columns[0])
        self.witness = f"{key}, {self.seen}, {self.digest}"
        self.stored_witness = f"SELECT {table.dialect.join([key, self.digest])} FROM {table.name}"

        edited = f"({self.timeless} AND _entry.digest <> {self.digest})" if recycles else "1 = 0"
        rewritten = f"_entry.seen <> {self.seen}" if moves else "1 = 0"  # even if to the same time
        self.unchanged = f"NOT {_any([rewritten, self.restamped, edited])}"
        changes = [self.moved, self.restamped, *self._maybe_replaced(key)]
        self.afresh = _any([f"NOT {self.own_stage}", *changes])

    def _layout(self, content: list[UserColumn], bare: bool) -> int:
        if self._table.version is not None:
            return -1 - zlib.crc32(self._table.version.name.encode()) % 32000
        names = " ".join(column.name for column in content)
        return BARE if bare else BARE + 1 + zlib.crc32(names.encode()) % 32000

    def _restamped(self, stamp: str) -> str:
        same = self._table.dialect.join([str(self._stage), stamp, "'%'"])
        if self._table.version is not None:
            return f"(_entry.replaced = {self.layout} AND _entry.digest NOT LIKE {same})"
        if stamp == "0":
            return "1 = 0"
        # Filling in or emptying a creation time is an edit.
        return (
            f"(_entry.digest NOT LIKE {same} AND _entry.replaced >= 0 "
            f"AND _entry.digest NOT LIKE '{self._stage},0,%' AND {stamp} <> 0)"
        )

    def _maybe_replaced(self, key: str) -> list[str]:
        """With no time at all, overwritten content is the only sign that a key was reused."""
        if not self.untimed:
            return []
        witness = f"{self.stored_witness} WHERE {key} = CAST(_entry.holder AS INTEGER)"
        vouched = f"coalesce(_entry.holder = ({witness} AND {key} > _entry.key_1), 1 = 0)"
        overwritten = self._table.dialect.overwritten("_entry.digest", self.digest)
        timed = self._table.scheduled is not None and self._table.spec.null_is_due
        no_time = "_entry.seen = -1" if timed else "1 = 1"
        return [f"({no_time} AND {self.comparable} AND {overwritten} AND NOT {vouched})"]

    def _time(self, column: UserColumn | None) -> TimeColumn | None:
        if column is None or not (self._table.dialect.loosely_typed or is_time(column)):
            return None
        return self._table.dialect.time_column(self._table.column(column), column, UTC)

    def _checksum(self, column: UserColumn | None) -> str:
        if column is None:
            return "0"
        # As text, a time would depend on the connection's zone.
        times = self._time(column) if isinstance(column.type, Date | DateTime) else None
        return self._table.dialect.checksum(times.position if times else self._table.column(column))


def _any(conditions: list[str]) -> str:
    # Outside a CASE or a WHERE, some databases work out both sides of every AND and OR.
    return f"(CASE WHEN {' OR '.join(conditions)} THEN 1 = 1 ELSE 1 = 0 END)"


def is_time(column: UserColumn) -> bool:
    return isinstance(column.type, Date | DateTime) or hasattr(column.type, "holds_times")


def _is_bookkeeping(column: UserColumn) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", column.name)
    if any(_BOOKKEEPING.fullmatch(word.lower()) for word in words):
        return True
    return bool(_CREATED.fullmatch(column.name) or column.computed)


def _is_content(column: UserColumn) -> bool:
    """Whether it says what the row is, as opposed to how its delivery is going."""
    if _is_bookkeeping(column):
        return False
    if isinstance(column.type, Integer | Numeric | Float):
        return bool(column.foreign_keys or _REFERENCE.search(column.name))
    return not (isinstance(column.type, Boolean | Enum | Time) or is_time(column))
