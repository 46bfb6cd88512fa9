"""Times as they are stored, and the instants that they mean. No SQL here."""

import functools
import math
import re
from datetime import UTC, date, datetime, timedelta, tzinfo

# Epoch seconds (1973 to 2286) and milliseconds (2001 to 2286) can be told apart by size. Small
# numbers such as 0 mean "at once". The rest (20270102, Julian days, microseconds) would be
# misread by decades, so they count as unreadable.
SMALL = 10**6
SECONDS = (10**8, 10**10)
MILLISECONDS = (10**12, 10**13)

_EPOCH = datetime(1970, 1, 1)
_SPELLING = re.compile(r"\d{4}-\d\d-\d\d(?:([ T])\d\d:\d\d(?::\d\d(\.\d+)?)?(.*))?")


def parse(value: object) -> datetime:
    """Read ISO text, or epoch seconds or milliseconds. Raises ValueError for anything else."""
    if isinstance(value, str):
        if value[4:5] == "-" or not value[:9].isdigit() or len(value) < 9:
            try:
                return datetime.fromisoformat(value)
            except ValueError:
                return datetime.fromisoformat(value.strip().upper().replace(" UTC", "Z"))
        value = float(value)
    if isinstance(value, int | float):
        if MILLISECONDS[0] <= value < MILLISECONDS[1]:
            return datetime.fromtimestamp(value / 1000, UTC)
        if value < SMALL or SECONDS[0] <= value < SECONDS[1]:
            return datetime.fromtimestamp(max(value, 0), UTC)
    if isinstance(value, datetime):
        return value
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day)
    raise ValueError("not a time")


def instant(moment: datetime, zone: tzinfo) -> float:
    """Seconds since 1970. A naive time that happens twice means its first occurrence."""
    if moment.tzinfo is None and zone is UTC:
        return (moment - _EPOCH).total_seconds()
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()


def seconds_of(value: object, zone: tzinfo | None) -> float | None:
    """Like `instant(parse(value))`. None if it is unreadable, or needs a zone and has none."""
    try:
        moment = parse(value)
        return None if zone is None and moment.tzinfo is None else instant(moment, zone or UTC)
    except (ValueError, OverflowError):
        return None


def from_wall(wall_seconds: float | None, zone: tzinfo) -> float:
    """The instant at which a clock in `zone` shows this. 0 for what no clock shows."""
    try:
        return instant(_EPOCH + timedelta(seconds=wall_seconds or 0), zone)
    except (ValueError, OverflowError):
        return 0


def wall(now: float, zone: tzinfo) -> float:
    """What a clock in `zone` shows, as seconds since it showed 1970."""
    offset = datetime.fromtimestamp(now, zone).utcoffset()
    return now + (offset.total_seconds() if offset else 0)


def passed(now: float, zone: tzinfo) -> tuple[float, float, float]:
    """Which naive times in `zone` have passed: up to the first, less those between the others.

    After the clocks go back, all of the repeated hour has passed once. After they go forward, a
    skipped 02:30 means 03:30, as it does in Python and PostgreSQL, so it comes after 03:10.
    """
    shown = wall(now, zone)
    offset = round(shown - now)
    before = round(wall(now - 3 * 3600, zone) - now + 3 * 3600)
    if before == offset:
        return shown, 0, 0
    change = math.floor(now / 60) * 60
    while round(wall(change - 60, zone) - change + 60) == offset:
        change -= 60
    if before > offset:
        return max(shown, change + before - 1e-6), 0, 0
    return shown, now + before, change + offset


def spell(now: float, like: object, zone: tzinfo) -> str | int | float:
    """Write an instant in the way that `like`, a stored value, is written."""
    if not isinstance(like, str):
        number = now * 1000 if is_milliseconds(like) else now
        return number if isinstance(like, float) else int(number)
    if like.isdigit():
        return str(spell(now, int(like), zone))
    found = _SPELLING.fullmatch(like)
    separator, fraction, suffix = found.groups("") if found else (" ", ".000000", "")
    moment = datetime.fromtimestamp(now, (parse(like).tzinfo if suffix else None) or zone)
    if not separator:
        return moment.date().isoformat()
    width = len("2000-01-01 00:00:00") + len(fraction)
    return moment.isoformat(separator, "microseconds")[:26].ljust(width, "0")[:width] + suffix


def pattern(like: str) -> str:
    """A GLOB pattern for times that are spelt just as `like` is."""
    offset = like[16:].lstrip("0123456789:.")
    return like[0] + re.sub(r"\d", "?", like[1 : len(like) - len(offset)]) + offset


def minute(wall_seconds: float, separator: str) -> str:
    """The start that all ISO spellings of a time within this minute share."""
    return _spell_minute(wall_seconds // 60, separator)


@functools.lru_cache(maxsize=16)
def _spell_minute(minutes: float, separator: str) -> str:
    return (_EPOCH + timedelta(minutes=minutes)).isoformat(separator, "minutes")


def is_milliseconds(value: object) -> bool:
    return isinstance(value, int | float) and value >= MILLISECONDS[0]
