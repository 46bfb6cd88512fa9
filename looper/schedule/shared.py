"""With a database: each job has one row in `looper_tasks`, which a `Worker` delivers.

The row is the job's next tick. Once that is delivered, any host moves it on to the one after.
There is never a second row, so a job can't overlap itself, and missed ticks can't pile up.
"""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import select

from looper import log
from looper.backoff import Backoff
from looper.control import control_of
from looper.ledger.ledger import Ledger
from looper.loop import Looper
from looper.options import Duration
from looper.outbox import Outbox
from looper.outbox.claim import current
from looper.outbox.link import Link, Tx
from looper.schedule.job import Job, details
from looper.tasks import creation, store
from looper.tasks.schema import JOB_PREFIX, aware, calls, check_name, lock_for, tasks
from looper.worker.settings import bind_of
from looper.worker.worker import Worker

MAX_DEATHS = 5


class Ticks(Worker):
    """Runs as the scheduler itself: they share their state, and so stop and pause as one."""

    def __init__(
        self,
        scheduler: Looper,
        jobs: list[Job],
        name: str,
        db: Any,
        lease: Duration,
        context: Callable[[], Any] | None,
    ) -> None:
        for job in jobs:
            check_name("a scheduler's name, with its job's,", f"{name}.{job.name}", JOB_PREFIX)
        self._jobs = {f"{JOB_PREFIX}{name}.{job.name}": job for job in jobs}
        self._planned = False
        # Never parked, for that would end the schedule.
        outbox: Outbox[Any] = Outbox(
            calls,
            where=calls.c.name.in_(list(self._jobs)),
            lease=lease,
            max_attempts=1_000_000_000,
            backoff=Backoff(cap=60),
        )
        engine = bind_of(Worker(db, outbox, context=context)).engine
        super().__init__(engine, outbox, concurrency=len(jobs))
        vars(self).update(
            _looper=control_of(scheduler), loopme=scheduler.loopme, on_error=scheduler.on_error
        )

    def deliver(self, row: Any, /) -> None:
        job, ticket = self._jobs[row.name], current.get()
        assert ticket
        if ticket.attempt > MAX_DEATHS:
            log.error("job.skipped", job=job.name, reason=f"its process died {MAX_DEATHS} times")
        elif not job.call() and ticket.session is not None:
            # The tick is over all the same, but what it wrote must not commit with the mark.
            ticket.session.abandon()
            ticket.session = None
        ticket.error, ticket.released = None, False  # nothing that a job does may hold its row back

    def _prepare(self, link: Link) -> None:
        creation.prepare(link)

    def _describe(self, of_worker: dict[str, Any]) -> dict[str, Any]:
        return details(list(self._jobs.values())) | {"outage_seconds": of_worker["outage_seconds"]}

    def _chores(self, ledger: Ledger) -> None:
        stopping = lambda seconds: not self.running and seconds > 1  # noqa: E731
        ledger.run(self._plan, wait=0.05, overdue=stopping)
        self._planned = True

    def _plan(self, tx: Tx) -> None:
        """See to it that each job's row stands at its next tick."""
        locks = {name: lock_for(name, "") for name in self._jobs}
        query = select(tasks).where(tasks.c.key_lock.in_(locks.values()))
        rows = {row.name: row for row in tx.connection.execute(query)}
        now = store.now(tx.connection)
        for name, job in self._jobs.items():
            if name in rows:
                self._move(tx, job, rows[name], now)
            else:
                job.next_run = job.timing.after(now)
                new = {"name": name, "arguments": "{}", "key_lock": locks[name]}
                tx.write()
                store.add(tx.connection, new | {"at": job.next_run})

    def _move(self, tx: Tx, job: Job, row: Any, now: datetime) -> None:
        due = stored = aware(row.scheduled_at)
        notes = json.loads(row.arguments)
        finished = row.delivered_at is not None
        if finished:
            notes["last_run"] = aware(row.delivered_at).timestamp()
        last = datetime.fromtimestamp(notes["last_run"], UTC) if "last_run" in notes else None
        if finished:
            due = job.timing.after(max(due, aware(row.delivered_at)))
        elif due > now and not self._planned:
            due = job.timing.after(max(now, last or now))  # a deploy may have changed the schedule
        due = job.timing.corrected(due, now)
        if finished or due != stored:
            tx.write()
            unmoved = (
                tasks.c.id == row.id,
                tasks.c.scheduled_at == row.scheduled_at,
                tasks.c.delivered_at == row.delivered_at,
            )
            values = {"scheduled_at": due, "delivered_at": None, "arguments": json.dumps(notes)}
            tx.connection.execute(tasks.update().where(*unmoved).values(values))
        job.last_run, job.next_run = last, due
