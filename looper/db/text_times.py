"""ISO 8601 times in a text column, on a server whose casts fail on what they can't read."""

import abc
from datetime import UTC, tzinfo

from looper.db import instants
from looper.db.times import Sampler, TimeColumn
from looper.db.transaction import escape
from looper.db.types import Params, UserColumn, UserType, Value

# Exact, down to leap years, so that a cast of what matches can't fail.
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[12][0-9](0[48]|[2468][048]|[13579][26])|2000"
_DATE = f"([12][0-9][0-9][0-9]-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "[ T]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{1,9})?)?"
_OFFSET = "(Z| UTC| ?[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?)"
_NAIVE = escape(f"^{_DATE}({_CLOCK})? *$")
_AWARE = escape(f"^{_DATE}{_CLOCK}{_OFFSET} *$")
_USUAL = "2000-01-01 00:00:00"


class TextTimes(TimeColumn):
    """Its positions are the text itself."""

    naive = True
    blank = "v IN ('', 'NULL', 'null', 'None')"

    def __init__(self, sql: str, column: UserColumn, zone: tzinfo | None) -> None:
        super().__init__(sql, column, zone)
        self._known_zone = zone
        self.position = sql
        wall = self.wall_seconds(sql)
        if zone is None:
            self.seconds = self._read("NULL")
        elif zone is UTC:
            self.seconds = self._read(wall)
        else:
            # A server may not know the zone. Its present offset is exact for what is due now.
            skipped = f"{wall} > :skipped_from AND {wall} < :skipped_to"
            self.seconds = self._read(f"{wall} - CASE WHEN {skipped} THEN :before ELSE :offset END")
        # The separator and the offset decide how a spelling sorts.
        offset = f"regexp_replace(substr({sql}, 17), '^[0-9.\\:]+', '')"
        self.spelling = (
            f"CASE WHEN {self._is_time(sql)} THEN concat(substr({sql}, 11, 1), {offset}) END"
        )

    @abc.abstractmethod
    def matches(self, text: str, pattern: str) -> str:
        """SQL for whether a regular expression matches."""

    @abc.abstractmethod
    def wall_seconds(self, text: str) -> str:
        """SQL for a well-formed time's seconds since 1970, as if it were in UTC."""

    @abc.abstractmethod
    def instant_seconds(self, text: str) -> str:
        """SQL for the seconds since 1970 of a well-formed time that has an offset."""

    @abc.abstractmethod
    def checksum(self, text: str) -> str:
        """SQL for a number that depends on the text, and is not negative."""

    def _read(self, if_naive: str) -> str:
        return (
            f"(CASE WHEN {self.matches(self.sql, _NAIVE)} THEN {if_naive} "
            f"WHEN {self.matches(self.sql, _AWARE)} THEN {self.instant_seconds(self.sql)} END)"
        )

    def _is_time(self, text: str) -> str:
        return f"({self.matches(text, _NAIVE)} OR {self.matches(text, _AWARE)})"

    @property
    def seen(self) -> str:
        return self.checksum(self.sql)  # far quicker than reading it

    @property
    def passed(self) -> str:
        # Most rows are plainly past, and the exact test would take a third of their time.
        parts = [(6, "01", "12"), (9, "01", "28"), (12, "00", "23"), (15, "00", "59")]
        sound = [f"substr({self.sql}, {at}, 2) BETWEEN '{a}' AND '{b}'" for at, a, b in parts]
        plain = " AND ".join([f"{self.sql} < :low", f"{self.sql} LIKE :pattern", *sound])
        return f"(CASE WHEN {plain} THEN 1 = 1 ELSE {super().passed} END)"

    def needs_zone(self, sample: Sampler) -> bool:
        return bool(sample(self.matches("v", _NAIVE)) or not sample(self.matches("v", _AWARE)))

    def holds_no_times(self, sample: Sampler) -> bool:
        return bool(sample(f"NOT {self.blank}") and not sample(self._is_time("v")))

    def spelt_like(self, example: Value) -> tuple[str, Params]:
        return f"{self.sql} LIKE :pattern", {"pattern": _like(example)}

    def mark_example(self, own: Value, declared: UserType, scheduled: Value) -> Value:
        """The column's own values decide; failing those the schedule's, if they fit."""
        room = getattr(self.column.type, "length", None) or 100
        if instants.seconds_of(own, UTC):
            return own.rstrip()
        if isinstance(scheduled, str) and len(_USUAL) <= len(scheduled.rstrip()) <= room:
            return scheduled.rstrip()
        return _USUAL if room >= len(_USUAL) else _USUAL[:10]

    def instant(self, position: Value) -> float:
        return instants.seconds_of(position, self.zone) or 0

    def window(self, now: float, example: Value) -> Params:
        pattern, example = _like(example), example or _USUAL
        zone, separator = instants.parse(example).tzinfo or self.zone, example[10:11] or " "
        reading, skipped_from, skipped_to = instants.passed(now, self.zone)
        # Not past a time that was skipped, which has yet to come.
        low = instants.wall(now, zone) if zone is not self.zone else skipped_from or reading
        return {
            "reading": now,
            "pattern": pattern,
            "offset": reading - now,
            "before": skipped_from - now,
            "skipped_from": skipped_from,
            "skipped_to": skipped_to,
            # Whole minutes, which every collation has in order.
            "low": instants.minute(low, separator),
            "high": instants.minute(instants.passed(now, zone)[0] + 60, separator),
        }

    def mark(self, now: float, example: Value) -> Value:
        return instants.spell(now, example, self.zone)


def _like(example: str | None) -> str | None:
    """A LIKE pattern for times that are spelt just as the example is."""
    return example and instants.pattern(example).replace("?", "_")
