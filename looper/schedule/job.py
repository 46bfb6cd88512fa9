"""One job of a running scheduler: calling it, and what is known of it."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from looper import log
from looper.control import control_of
from looper.loop import Looper, call_hook
from looper.schedule.timing import Timing


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


class Job:
    def __init__(
        self, scheduler: Looper, name: str, timing: Timing, context: Callable[[], Any] | None
    ) -> None:
        self.name, self.timing = name, timing
        self._scheduler, self._context = scheduler, context or contextlib.nullcontext
        self.last_run: datetime | None = None  # when it ended
        self.next_run: datetime | None = None
        self.started: float | None = None  # monotonic, while it runs in this process
        self.error: str | None = None

    def call(self) -> bool:
        """Run the job on this thread. Returns whether it succeeded."""
        scheduler, control = self._scheduler, control_of(self._scheduler)
        self.started = time.monotonic()
        try:
            with self._context():
                if isinstance(result := getattr(scheduler, self.name)(), Awaitable):
                    control.aio().submit(self._within_timeout(result)).result()
            self.error = None
        except BaseException as error:
            self.error = log.summary(error)
            control.last_error = f"{self.name}: {self.error}"
            log.error("job.failed", job=self.name, exception=log.trace(error))
            if isinstance(error, Exception):
                call_hook(scheduler, "on_error", error, around=self._context)
            elif isinstance(error, SystemExit | KeyboardInterrupt):
                control.stop()
        self.started = None
        return self.error is None

    async def _within_timeout(self, result: Awaitable[Any]) -> None:
        import asyncio  # slow to import

        try:
            async with asyncio.timeout(self.timing.timeout) as limit:
                await result
        except TimeoutError as error:
            if limit.expired():
                error.args = (self._lateness(),)
            raise

    def _lateness(self) -> str:
        return f"job {self.name} ran past its timeout of {self.timing.timeout:g} s"

    def problem(self) -> str | None:
        started, timeout = self.started, self.timing.timeout
        late = started is not None and timeout and time.monotonic() - started > timeout
        return self._lateness() if late else None


def details(jobs: list[Job]) -> dict[str, Any]:
    """What `looper status` shows."""

    def describe(job: Job) -> dict[str, Any]:
        upcoming = job.next_run if job.started is None else job.timing.after(now())
        return {
            "name": job.name,
            "last_run": job.last_run and job.last_run.timestamp(),
            "next_run": upcoming and upcoming.timestamp(),
            "error": job.error,
        }

    return {
        "jobs": [describe(job) for job in jobs],
        "running": [job.name for job in jobs if job.started is not None],
        "problems": [problem for job in jobs if (problem := job.problem())],
    }
