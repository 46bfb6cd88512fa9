"""`Scheduler`: a `Looper` whose methods run on schedules."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from looper import options
from looper.errors import ConfigError
from looper.loop import Looper, check_callable, lifecycle
from looper.options import Duration
from looper.schedule import local
from looper.schedule.job import Job, details
from looper.schedule.timing import Timing, check_none_lost, timing_of

if TYPE_CHECKING:
    from looper.db.resolve import Database
    from looper.worker.worker import Worker


class Scheduler(Looper):
    """Runs its `@every` and `@cron` methods. Each option may be a class attribute instead.

    A job's exception is logged and passed to `on_error`, and the job runs again at its next tick.

    Args:
        db: As for `Worker`. With it, each tick runs on only one of the hosts, and survives a
            crash or downtime. Without it, nothing is stored.
        name: What the schedules are stored under. By default the class's name.
        lease: How long after its host's death a running job is given to another.
        context: A function, such as `app.app_context`, whose result is entered around each run.
        stop_timeout: End the process, with status 1, if a stop takes longer than this.
    """

    db: Any = None
    name: str | None = None
    lease: Duration = 30
    context: Any = None
    stop_timeout: Duration | None = None

    def __init__(
        self,
        db: "Database | None" = None,
        *,
        name: str | None = None,
        lease: Duration | None = None,
        context: Callable[[], object] | None = None,
        stop_timeout: Duration | None = None,
    ) -> None:
        given = {
            "db": db,
            "name": name,
            "lease": lease,
            "context": context,
            "stop_timeout": stop_timeout,
        }
        vars(self).update({key: value for key, value in given.items() if value is not None})

    def __init_subclass__(cls, **class_keywords: object) -> None:
        super().__init_subclass__(**class_keywords)  # a mixin may take some
        for base in cls.__mro__:
            check_none_lost(base)
        for name in _timings(cls):
            if hasattr(Scheduler, name):
                raise ConfigError(f"the job {name!r} would hide Scheduler.{name}; rename it")

    def _shares_work(self) -> bool:
        return options.read(self, "db") is not None

    def run(self) -> None:
        """Run the jobs until stopped, and then wait for those in hand."""
        jobs = self._jobs()
        with lifecycle(self, stop_timeout=self.stop_timeout) as control:
            control.details = lambda: details(jobs)
            if (worker := self._worker(jobs)) is None:
                return local.run(self, jobs)
            worker.run()

    def _jobs(self) -> list[Job]:
        if (context := options.read(self, "context")) is not None:
            check_callable("context", context)
        jobs = [Job(self, name, timing, context) for name, timing in _timings(type(self)).items()]
        if not jobs:
            raise ConfigError(
                f"{type(self).__name__} has no jobs; mark a method with @every(15) or @cron(...)"
            )
        return jobs

    def _worker(self, jobs: list[Job] | None = None) -> "Worker | None":
        """The one that delivers its ticks, if it has a database."""
        if (db := options.read(self, "db")) is None:
            return None
        from looper.schedule.shared import Ticks

        name, context = self.name or type(self).__name__, options.read(self, "context")
        return Ticks(self, jobs or self._jobs(), name, db, self.lease, context)


def _timings(cls: type) -> dict[str, Timing]:
    """A method that overrides a job keeps the job's schedule, unless it has one of its own."""
    timings: dict[str, Timing] = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            if timing := timing_of(member):
                timings[name] = timing
            elif name in timings and not callable(member):
                del timings[name]
    return timings
