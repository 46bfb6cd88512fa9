"""Without a database: this process's clock, and a thread for each run."""

import contextvars
import threading

from looper import threads
from looper.control import control_of
from looper.loop import AGAIN, Looper
from looper.schedule.job import Job, now

# Sleeps are timed by a clock that neither jumps nor runs during a suspend, so look up often.
_LONGEST_SLEEP = 1.0


def run(scheduler: Looper, jobs: list[Job]) -> None:
    control = control_of(scheduler)
    running: dict[Job, threading.Thread] = {}
    for job in jobs:
        job.next_run = job.timing.after(now())

    def call(job: Job) -> None:
        assert job.next_run
        job.call()
        job.last_run = now()
        job.next_run = job.timing.after(max(job.last_run, job.next_run))
        del running[job]
        control.wake()

    def turn() -> object:
        control.woken, pause = False, _LONGEST_SLEEP
        for job in jobs:
            if job in running:
                continue
            assert job.next_run
            job.next_run = job.timing.corrected(job.next_run, now())
            if (left := (job.next_run - now()).total_seconds()) > 0:
                pause = min(pause, left)
            else:
                start(job)
        control.rest(pause)
        return AGAIN

    def start(job: Job) -> None:
        in_context = contextvars.copy_context().run
        name = f"looper-job-{job.name}"
        running[job] = threading.Thread(target=in_context, args=(call, job), name=name, daemon=True)
        try:
            running[job].start()
        except RuntimeError:  # out of threads: the loop reports it, and tries again
            del running[job]
            raise

    try:
        scheduler.loopme(turn, sleep=_LONGEST_SLEEP)
    finally:
        for thread in list(running.values()):
            threads.join(thread)
