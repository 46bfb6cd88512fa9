"""Refuse the cron expressions that don't mean what they seem to, and say how to write them."""

import re
from dataclasses import dataclass

from looper.errors import ConfigError

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LONGEST = 1000
_TERM = re.compile(r"(?P<first>\*|\w+)(-(?P<last>\w+))?(/(?P<step>\d+))?", re.ASCII)


@dataclass(frozen=True)
class _Field:
    """One of the five. It counts `unit`s from `lowest` to `highest`, and then starts again."""

    name: str
    unit: str
    lowest: int
    highest: int
    words: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.highest - self.lowest + 1

    def number(self, text: str | None) -> int | None:
        """None for what is no value of this field, which is cronsim's to judge."""
        if text in self.words:
            return self.lowest + self.words.index(text)
        if text and text.isdigit() and self.lowest <= int(text) <= self.highest:
            return int(text)
        return 0 if text == "7" and self.name == "day-of-week" else None


_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_FIELDS = (
    _Field("minute", "minutes", 0, 59),
    _Field("hour", "hours", 0, 23),
    _Field("day-of-month", "days", 1, 31),
    _Field("month", "months", 1, 12, _MONTHS),
    _Field("day-of-week", "days", 0, 6, ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")),
)


def five_fields(expression: str) -> str:
    """The expression as cronsim takes it."""
    if not isinstance(expression, str) or len(expression) > _LONGEST:
        raise ConfigError(
            f"@cron takes up to {_LONGEST} characters, as in @cron('0 3 * * *'), "
            f"not {expression!r:.80}"
        )
    parts = _NICKNAMES.get(expression.strip().lower(), expression).upper().split()
    # cronsim would take a sixth for seconds, and then not allow for daylight saving.
    if len(parts) != len(_FIELDS):
        raise ConfigError(
            f"cron expression {expression!r} must have five fields (minute, hour, day, month, "
            f"weekday), or be one of {', '.join(_NICKNAMES)}; for seconds, use @every"
        )
    for field, part in zip(_FIELDS, parts, strict=True):
        for term in part.split(","):
            if problem := _problem(field, term):
                raise ConfigError(f"cron expression {expression!r} is wrong: {problem}")
    return " ".join(parts)


def with_remedy(complaint: str) -> str:
    """cronsim's complaint, such as "Bad hour", with the values that the field takes."""
    for field in _FIELDS:
        if complaint == f"Bad {field.name}":
            words = f" or {field.words[0]} to {field.words[-1]}" if field.words else ""
            dates = " that the months have" if field.name == "day-of-month" else ""
            return (
                f"bad {field.name}; use values from {field.lowest} to {field.highest}{words}"
                f"{dates}, with * , - and /"
            )
    return complaint


def _problem(field: _Field, term: str) -> str | None:
    if term == "?":
        return f"write * in place of ? for any {field.name}"
    if (parsed := _TERM.fullmatch(term)) is None:
        return None
    step = int(parsed["step"] or 1)
    if step > field.size:
        return (
            f"the {field.name} field starts again after {field.size} {field.unit}, so it can't "
            f"step by {step}; {_longer_step(field, step)}"
        )
    first, last = field.number(parsed["first"]), field.number(parsed["last"])
    if first is None or last is None or step == 0 or _is_day_7(field, parsed["last"]):
        return None
    if last < first or _is_day_7(field, parsed["first"]):
        values = _round_the_end(field, first, last, step)
        return f"the {field.name} range {term} runs backwards; write {values} in its place"
    return None


def _is_day_7(field: _Field, text: str) -> bool:
    """Sunday is both 0 and 7."""
    return field.name == "day-of-week" and text == "7"


def _longer_step(field: _Field, step: int) -> str:
    if field.unit == "months":
        return "run the job monthly, and have it return early in the other months"
    return f"write @every(timedelta({field.unit}={step}))"


def _round_the_end(field: _Field, first: int, last: int, step: int) -> str:
    """The values from `first` to the field's end, and on from its start to `last`."""
    if first <= last:
        values = [*range(first, last + 1)]
    else:
        values = [*range(first, field.highest + 1), *range(field.lowest, last + 1)]
    if field.words:
        return ",".join(field.words[value - field.lowest] for value in values[::step])
    if step > 1:
        return ",".join(map(str, values[::step]))
    return f"{_span(first, field.highest)},{_span(field.lowest, last)}"


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
