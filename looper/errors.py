"""The exceptions that Looper raises, and the two that handlers raise to steer it."""

from datetime import datetime, timedelta
from typing import Literal

Scope = Literal["row", "group", "all"]


class LooperError(Exception):
    """The base of every error that Looper raises."""


class ConfigError(LooperError, ValueError):
    """A mistake in the set-up, which no retry would cure. The message names the remedy."""


class ClaimLost(LooperError):
    """The row is no longer due, or no longer this claim's. Nothing was written."""


class Postpone(Exception):
    """Raise in a handler to run the row again later.

    Args:
        when: Seconds or a `timedelta` from now, or a `datetime`. A naive one is read in the
            outbox's time zone. Unless it is counted, the wait is at least 0.1 s.
        count: Spend an attempt, so that a row which is always postponed is parked in the end.
        scope: `"group"` also holds the row's group until then, and `"all"` the whole outbox, on
            every host.
    """

    def __init__(
        self, when: float | timedelta | datetime, *, count: bool = False, scope: Scope = "row"
    ) -> None:
        if scope not in ("row", "group", "all"):
            raise ConfigError(f"scope must be 'row', 'group' or 'all', not {scope!r}")
        if isinstance(when, timedelta):
            when = when.total_seconds()
        if not isinstance(when, datetime | int | float) or (
            isinstance(when, int | float) and not abs(when) < 1e10
        ):
            raise ConfigError(f"Postpone takes seconds, a timedelta or a datetime, not {when!r}")
        super().__init__(when)
        self.when: float | datetime = when
        self.count, self.scope = count, scope


class GiveUp(Exception):
    """Raise in a handler to park the row now. The message is kept as its error."""
