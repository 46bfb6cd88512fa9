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
from looper.control import Details, control_of
from looper.db.dialects.base.tasks import NewTask
from looper.db.transaction import Deadline, Transaction
from looper.db.transactor import Transactor
from looper.delivery.attempt import current
from looper.ledger.ledger import Ledger
from looper.loop import Looper
from looper.options import Duration
from looper.outbox import Outbox
from looper.reports.rows import standings
from looper.schedule.job import Job, details
from looper.tasks import creation, store
from looper.tasks.schema import IF_MISSING, JOB_PREFIX, aware, calls, check_name, lock_for, tasks
from looper.wording import relative, span
from looper.worker.settings import Listing
from looper.worker.worker import Worker

MAX_DEATHS = 5
# Not the later columns, which the table may lack.
_PLANNED = tasks.c["id", "name", "arguments", "scheduled_at", "delivered_at"]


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
        self._planned, self._shown_name = False, name
        # Never parked, for that would end the schedule.
        outbox: Outbox[Any] = Outbox(
            calls,
            where=calls.c.name.in_(list(self._jobs)),
            timezone="UTC",
            lease=lease,
            max_attempts=1_000_000_000,
            backoff=Backoff(cap=60),
        )
        outbox.if_missing = IF_MISSING
        super().__init__(db, outbox, concurrency=len(jobs), context=context)
        vars(self).update(
            _looper=control_of(scheduler), loopme=scheduler.loopme, on_error=scheduler.on_error
        )

    def deliver(self, row: Any, /) -> None:
        job, attempt = self._jobs[row.name], current.get()
        assert attempt
        if attempt.number > MAX_DEATHS:
            log.error("job.skipped", job=job.name, reason=f"its process died {MAX_DEATHS} times")
        elif not job.call():
            # The tick is over all the same, but what it wrote must not commit with the mark.
            attempt.discard_writes()
        # Nothing that a job does may hold its row back.
        attempt.error, attempt.released = None, False

    def _handler_context(self) -> None:
        """A job enters the context itself, so that the context sees the job's exception."""

    def _prepare(self, transactor: Transactor, deadline: Deadline) -> None:
        creation.prepare(transactor, deadline)

    def _describe(self, of_worker: Details) -> Details:
        shared = {name: of_worker[name] for name in ("outage_seconds", "table_paused")}
        return details(list(self._jobs.values())) | shared

    def _rows(self, tx: Transaction) -> dict[str, Any]:
        """Each job's, by its name, if it has one yet."""
        locks = [lock_for(name, "") for name in self._jobs]
        query = select(*_PLANNED).where(tasks.c.key_lock.in_(locks))
        return {row.name: row for row in tx.connection.execute(query)}

    def _listing(self, ledger: Ledger, tx: Transaction) -> Listing:
        rows, now, lines = self._rows(tx), store.now(tx.connection), []
        found_rows = standings(ledger, tx, [row.id for row in rows.values()])
        for name, job in self._jobs.items():
            if (row := rows.get(name)) is None:
                lines.append([job.name, "", "never", "once a scheduler has started"])
                continue
            last = json.loads(row.arguments).get("last_run")
            since = f"{span(now.timestamp() - last)} ago" if last else "never"
            next_run = relative((aware(row.scheduled_at) - now).total_seconds())
            if (state := found_rows[row.id].state(now.timestamp())) in ("running", "discarded"):
                next_run = state
            lines.append([job.name, str(row.id), since, next_run])
        return Listing("Schedules", ["Job", "Row", "Last run", "Next run"], lines)

    def _chores(self, ledger: Ledger) -> None:
        ledger.run(self._plan, Deadline(lock_wait=0.05, cancelled=lambda: not self.running))
        self._planned = True

    def _plan(self, tx: Transaction) -> None:
        """See to it that each job's row stands at its next tick."""
        rows, now = self._rows(tx), store.now(tx.connection)
        for name, job in self._jobs.items():
            if name in rows:
                self._move(tx, job, rows[name], now)
            else:
                job.next_run = job.timing.after(now)
                tx.write()
                store.insert(tx, NewTask(name, "{}", lock_for(name, ""), at=job.next_run))

    def _move(self, tx: Transaction, job: Job, row: Any, now: datetime) -> None:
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
