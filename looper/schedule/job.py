"""One job of a running scheduler: calling it, and what is known of it."""

import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime

from looper import log
from looper.control import control_of
from looper.errors import LooperError
from looper.loop import Looper, call_hook
from looper.schedule.timing import Timing

Context = Callable[[], AbstractContextManager[object]]


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


class Job:
    """Calls one of a scheduler's methods, and owns the record of its runs."""

    def __init__(
        self, scheduler: Looper, name: str, timing: Timing, context: Context | None
    ) -> None:
        self.name, self.timing = name, timing
        self._scheduler = scheduler
        self._context: Context = context or contextlib.nullcontext
        self.last_run: datetime | None = None  # when it ended
        self.next_run: datetime | None = None
        self.started: float | None = None  # monotonic, while it runs in this process
        self.error: str | None = None

    def call(self) -> bool:
        """Run the job on this thread. Returns whether it succeeded."""
        self.started = time.monotonic()
        try:
            with self._context():
                self._finish(getattr(self._scheduler, self.name)())
            self.error = None
        except BaseException as error:  # sys.exit() and cancellation too end only this run
            self._report(error)
        self.started = None
        return self.error is None

    def _finish(self, result: object) -> None:
        if isinstance(result, Awaitable):
            result = control_of(self._scheduler).aio().submit(self._within_timeout(result)).result()
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise LooperError(f"job {self.name} returned a generator, so its body never ran")

    def _report(self, error: BaseException) -> None:
        control = control_of(self._scheduler)
        self.error = log.summary(error)
        control.last_error = f"{self.name}: {self.error}"
        log.error("job.failed", job=self.name, exception=error)
        if not isinstance(error, Exception):  # which is all that `on_error` expects
            cause, error = error, LooperError(f"job {self.name} ended with {self.error}")
            error.__cause__ = cause
        try:
            call_hook(self._scheduler, "on_error", error, around=self._context)
        except (SystemExit, KeyboardInterrupt) as leaving:
            control.abort(leaving)  # the hook's own decision, unlike a job's
        except BaseException as failure:  # cancelled, say
            name = type(self._scheduler).__name__
            log.error("hook.failed", looper=name, hook="on_error", exception=failure)

    async def _within_timeout(self, result: object) -> object:
        import asyncio  # slow to import

        try:
            async with asyncio.timeout(self.timing.timeout) as limit:
                while isinstance(result, Awaitable):  # as after `return send()`, with no await
                    result = await result
        except TimeoutError as error:
            if limit.expired():
                error.args = (self._lateness(),)
            raise
        return result

    def _lateness(self) -> str:
        return f"job {self.name} ran past its timeout of {self.timing.timeout:g} s"

    def problem(self) -> str | None:
        started, timeout = self.started, self.timing.timeout
        late = started is not None and timeout and time.monotonic() - started > timeout
        return self._lateness() if late else None


def details(jobs: list[Job]) -> dict[str, object]:
    """What `looper status` shows."""

    def describe(job: Job) -> dict[str, object]:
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
