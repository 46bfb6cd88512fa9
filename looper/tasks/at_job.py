"""What atd runs: drain the tasks, and queue another job if this one's task is not over."""

import importlib
import logging
import os
import time
from dataclasses import replace
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.exc import IntegrityError

from looper.backoff import Backoff
from looper.db.dialects import dialect_for
from looper.db.resolve import resolve
from looper.errors import LooperError
from looper.ledger.ledger import Ledger
from looper.outbox import Outbox
from looper.tasks import at, creation, store
from looper.tasks.registry import registered
from looper.tasks.schema import calls, tasks
from looper.tasks.status import TaskStatus, look_up
from looper.tasks.worker import TaskWorker
from looper.worker.worker import Worker

# The first is longer than the minute that a job may sleep for, since `at` drops seconds.
_SPARE_AFTER = Backoff(first=180, jitter=0)
_MAX_CRASHES = 25
_MINUTE = 62
_OVER = ("done", "cancelled", "parked", "discarded")


class _JobWorker(TaskWorker):
    """Knows only one module's tasks, so it is no news that others wait."""

    def _report_unknown(self, ledger: Ledger) -> None:
        pass


def main(fields: dict[str, Any]) -> None:
    job = at.Job(**fields)
    logging.getLogger("looper").setLevel(logging.WARNING)  # atd mails whatever a job prints
    # Queued first, to take over should this process be killed, or find the database away.
    spare, spare_at = None, (time.time() + _SPARE_AFTER.delay(job.crashes + 1)) // 60 * 60
    if job.crashes < _MAX_CRASHES:
        spare = at.submit(replace(job, crashes=job.crashes + 1), spare_at)
    engine = resolve(job.url).engine
    status, wait = _look(engine, job)
    if status is None and _was_committed(engine, job):
        status, wait = _look(engine, job)
    if status and status.run_at and wait < _MINUTE:
        time.sleep(max(wait, 0))
        _drain(job)
        attempts = status.attempts
        status, wait = _look(engine, job)
        if status and status.state == "due" and status.attempts == attempts:
            return  # its row is locked, say: leave it to the spare, rather than spin
    if spare and time.time() >= spare_at:
        return  # the spare has taken over
    if status and status.state not in _OVER:
        at.submit(replace(job, crashes=0), time.time() + (wait if status.run_at else _MINUTE))
    if spare:
        at.cancel(spare)


def _look(engine: Engine, job: at.Job) -> tuple[TaskStatus | None, float]:
    with engine.connect() as connection:
        status = look_up(connection, job.task_id)
        return status, at.seconds_until(connection, status.run_at if status else None)


def _was_committed(engine: Engine, job: at.Job) -> bool:
    """Wait for the transaction that offloaded the task: an insert of the same id has to."""
    with engine.connect() as connection:  # never committed
        # Where there is one write lock, the table itself may be part of that transaction.
        dialect_for(engine).begin_writing(connection)
        if creation.missing(connection):
            return False
        now = store.now(connection)
        probe = {"id": job.task_id, "name": "", "arguments": ""}
        try:
            connection.execute(tasks.insert(), probe | {"created_at": now, "scheduled_at": now})
        except IntegrityError:
            return True
        return False


def _drain(job: at.Job) -> None:
    try:
        _load(job)
    except (Exception, SystemExit) as error:
        cause = error

        def fail(_row: object) -> None:
            raise LooperError(f"the at job could not load {job.name}") from cause

        # As the task's own failure, it is retried, and shows where someone will look for it.
        own: Outbox[Any] = Outbox(calls, where=calls.c.id == job.task_id, timezone="UTC")
        Worker(job.url, own, deliver=fail).drain()
    else:
        _JobWorker(job.url).drain()


def _load(job: at.Job) -> None:
    os.chdir(job.directory)
    at.importing = job.module
    try:
        importlib.import_module(job.module)
    finally:
        at.importing = None
    if job.name not in registered:
        raise LookupError(f"importing {job.module} does not define that @task")
