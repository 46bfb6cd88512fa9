"""`@every` and `@cron`, and when a job next runs. Times are aware, and compared in UTC."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, TypeVar

from cronsim import CronSim, CronSimError

from looper import options
from looper.errors import ConfigError
from looper.loop import check_callable
from looper.options import Duration

F = TypeVar("F", bound=Callable[..., Any])
After = Callable[[datetime], datetime]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_INTERVAL = 10 * 366 * 86400
_LONGEST_EXPRESSION = 1000
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Timing:
    """All the schedules of one job."""

    schedules: tuple[After, ...] = ()
    timeout: float | None = None

    def after(self, moment: datetime) -> datetime:
        """The first tick that is later than `moment`."""
        return min(after(moment) for after in self.schedules)

    def corrected(self, due: datetime, now: datetime) -> datetime:
        """`due`, unless the clock has gone back so far that waiting for it would be a stall.

        One tick may be sat out, so that a small step back doesn't repeat the one that just ran.
        """
        soonest = self.after(now)
        return soonest if due > soonest and due > self.after(soonest) else due


def every(interval: Duration, *, timeout: Duration | None = None) -> Callable[[F], F]:
    """Run a `Scheduler`'s method at each multiple of `interval`, counted from 1970 in UTC.

    So `@every(15)` runs at :00, :15, :30 and :45, whenever the process started.

    Args:
        interval: Seconds or a `timedelta`, of at least 0.01 s.
        timeout: Past this, an async job is cancelled and fails. A plain one goes on, and makes
            the scheduler unhealthy.
    """
    seconds = options.seconds("@every's interval", interval, least=0.01)
    step = timedelta(seconds=options.number("@every's interval", seconds, most=_LONGEST_INTERVAL))
    return _marker(lambda moment: _EPOCH + ((moment - _EPOCH) // step + 1) * step, timeout)


def cron(
    expression: str, *, timezone: str | tzinfo = "UTC", timeout: Duration | None = None
) -> Callable[[F], F]:
    """Run a `Scheduler`'s method when a cron expression matches.

    Args:
        expression: Five fields, as in a crontab, or `@hourly`, `@daily`, `@midnight`, `@weekly`,
            `@monthly`, `@yearly` or `@annually`.
        timezone: The zone whose clock the expression is read on.
        timeout: As for `every`.
    """
    zone = options.zone(timezone)
    if not isinstance(expression, str) or len(expression) > _LONGEST_EXPRESSION:
        raise ConfigError(
            f"@cron takes up to {_LONGEST_EXPRESSION} characters, as in @cron('0 3 * * *'), "
            f"not {expression!r:.80}"
        )
    fields = _NICKNAMES.get(expression.strip().lower(), expression)

    def after(moment: datetime) -> datetime:
        # Asked in the hour that autumn repeats, cronsim can answer with the first time round.
        ticks = (tick.astimezone(UTC) for tick in CronSim(fields, moment.astimezone(zone)))
        return next(tick for tick in ticks if tick > moment)

    # cronsim would take a sixth for seconds, and then not allow for daylight saving.
    if len(fields.split()) != 5:
        raise ConfigError(
            f"cron expression {expression!r} must have five fields (minute, hour, day, month, "
            f"weekday), or be one of {', '.join(_NICKNAMES)}; for seconds, use @every"
        )
    try:
        after(datetime.now(UTC))
    except (CronSimError, StopIteration) as error:
        problem = str(error).lower() or "no date matches"
        raise ConfigError(f"cron expression {expression!r} is wrong: {problem}") from None
    return _marker(after, timeout)


def _marker(after: After, timeout: Duration | None) -> Callable[[F], F]:
    seconds = None if timeout is None else options.seconds("timeout", timeout, least=0.001)

    def mark(method: F) -> F:
        if not inspect.isfunction(method):
            raise ConfigError(f"a schedule goes on a plain method, not a {type(method).__name__}")
        check_callable(method.__name__, method)
        try:
            inspect.signature(method, follow_wrapped=False).bind(None)
        except TypeError:
            raise ConfigError(
                f"{method.__name__} must be a Scheduler's method that takes only self"
            ) from None
        earlier = timing_of(method) or Timing()
        timing = Timing((*earlier.schedules, after), seconds or earlier.timeout)
        vars(method)["_looper_timing"] = timing
        return method

    return mark


def timing_of(method: object) -> Timing | None:
    timing = getattr(method, "__dict__", {}).get("_looper_timing")
    return timing if isinstance(timing, Timing) else None
