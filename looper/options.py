"""Checks for the values that users pass, so that every option fails in the same words."""

import inspect
import math
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from looper.errors import ConfigError

Duration = float | timedelta


def number(name: str, value: object, *, least: float = 0, most: float = math.inf) -> float:
    """Return `value`, if it is a finite number in the range."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a number, not {value!r}")
    if not least <= value <= most:
        limit = f"at least {least:g}" if value < least else f"at most {most:g}"
        raise ConfigError(f"{name} must be {limit}, not {value!r}")
    return value


def count(name: str, value: object, *, least: int = 1, most: float = math.inf) -> int:
    """Return `value`, if it is a whole number in the range."""
    if not isinstance(value, int):
        raise ConfigError(f"{name} must be a whole number, not {value!r}")
    return int(number(name, value, least=least, most=most))


def seconds(name: str, value: object, *, least: float = 0, most: float = math.inf) -> float:
    """Return a duration, given as seconds or a `timedelta`, in seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, int | float):
        raise ConfigError(f"{name} must be seconds or a timedelta, not {value!r}")
    return float(number(name, value, least=least, most=most))


def timeout(value: object) -> float | None:
    """Return a handler's `timeout` in seconds, if it has one."""
    return None if value is None else seconds("timeout", value, least=0.001)


def zone(timezone: str | tzinfo) -> tzinfo:
    """Return the time zone of this name, or of an offset such as `+05:30`."""
    if isinstance(timezone, tzinfo):
        # A pytz zone gives wrong offsets when it is attached in the standard way.
        name = getattr(timezone, "zone", None)
        return ZoneInfo(name) if name else timezone
    try:
        if timezone[:1] in ("+", "-"):
            return datetime.strptime(timezone, "%z").tzinfo or UTC
        return UTC if timezone == "UTC" else ZoneInfo(timezone)
    except (KeyError, ValueError, TypeError, OSError):
        raise ConfigError(
            f"timezone {timezone!r} is unknown; use an IANA name such as 'Europe/Berlin'"
        ) from None


def read(owner: object, name: str, *, arguments: int = 0) -> Any:
    """Read an option. A function in the class body that takes only `arguments` is not a method."""
    value = getattr(owner, name)
    if inspect.ismethod(value) and value.__self__ is owner:
        parameters = inspect.signature(value.__func__).parameters
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        if len(parameters) == arguments and "self" not in parameters and not variadic:
            return value.__func__
    return value
