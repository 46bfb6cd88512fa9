"""`@every` and `@cron`, and when a job next runs. Times are aware, and compared in UTC."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import TypeVar

from cronsim import CronSim, CronSimError

from looper import options
from looper.errors import ConfigError
from looper.loop import check_callable
from looper.options import Duration
from looper.schedule import expressions

F = TypeVar("F", bound=Callable[..., object])
After = Callable[[datetime], datetime]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_INTERVAL = 10 * 366 * 86400
_DECLARED = "_looper_schedules"  # in a class's namespace: each schedule, with its method's name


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
    seconds = options.seconds("@every's interval", interval, least=0.01, most=_LONGEST_INTERVAL)
    step = timedelta(seconds=seconds)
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
    fields = expressions.five_fields(expression)

    def after(moment: datetime) -> datetime:
        # Asked in the hour that autumn repeats, cronsim can answer with the first time round.
        ticks = (tick.astimezone(UTC) for tick in CronSim(fields, moment.astimezone(zone)))
        return next(tick for tick in ticks if tick > moment)

    try:
        after(datetime.now(UTC))
    except (CronSimError, StopIteration) as error:
        problem = expressions.with_remedy(str(error)) or "no date matches"
        raise ConfigError(f"cron expression {expression!r} is wrong: {problem}") from None
    return _marker(after, timeout)


def _marker(after: After, timeout: Duration | None) -> Callable[[F], F]:
    seconds = options.timeout(timeout)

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
        _declare(method.__name__, after)
        return method

    return mark


def _declare(name: str, after: After) -> None:
    """Note a schedule in the class body that is running, where no later decorator can hide it."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function's frame
        frame = frame.f_back
    if frame and "__qualname__" in frame.f_locals:
        frame.f_locals.setdefault(_DECLARED, {})[after] = name


def check_none_lost(cls: type) -> None:
    """Refuse a class whose body has a schedule that is on none of its methods."""
    timings = filter(None, map(timing_of, vars(cls).values()))
    kept = {after for timing in timings for after in timing.schedules}
    for after, name in vars(cls).get(_DECLARED, {}).items():
        if after not in kept:
            raise ConfigError(
                f"the job {cls.__name__}.{name} would never run, as another decorator or a later "
                "method of that name hides its schedule; put @every or @cron above its other "
                "decorators, and give each job its own name"
            )


def timing_of(method: object) -> Timing | None:
    timing = inspect.getattr_static(method, "_looper_timing", None)  # wakes no lazy proxy
    return timing if isinstance(timing, Timing) else None
