"""What every worker on `looper_tasks` does: create it, follow its priorities, and prune it."""

import math
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Table
from sqlalchemy.exc import DBAPIError

from looper import log, options
from looper.control import control_of
from looper.db.errors import Busy
from looper.db.reflection import reflect
from looper.db.transaction import ORDINARY, Deadline, Transaction, escape
from looper.db.transactor import Transactor
from looper.db.types import Key
from looper.ledger.ledger import Ledger
from looper.options import Duration
from looper.outbox import Outbox
from looper.reports.sample import MOST_ROWS, pending_rows
from looper.table.limit import Limit
from looper.tasks import creation, flow, store
from looper.tasks.schema import IF_MISSING, JOB_PREFIX, NAME, tasks
from looper.tasks.status import look_up
from looper.worker.settings import Listing
from looper.worker.worker import Worker

_PRUNE_SECONDS = 60
_LOOK_SECONDS = 0.25
_MAX_KEEP = 50 * 365 * 86400


class TaskOutbox(Outbox[Any]):
    """The rows of some tasks. Those of others are never claimed, and so spend no attempt."""

    keeps_results = True
    if_missing = IF_MISSING
    # No task overtakes one of another name. The names with a colon are not `offload`'s.
    in_line: str | None = escape(f"{NAME}.name NOT LIKE '%:%'")

    def __init__(self, worker: "BaseTaskWorker", loaded: Table, where: ColumnElement[bool]) -> None:
        super().__init__(
            loaded,
            where=where,
            timezone="UTC",
            order_by="priority desc" if worker._uses.priorities else None,
            group_by="group_name" if worker._uses.groups or worker._needs_groups else None,
            in_order=worker.in_order,
            limit=worker.limit,
            group_limit=worker.group_limit,
            lease=worker.lease,
        )

    def explain_row(self, tx: Transaction, key: Key, state: str) -> tuple[str, str] | None:
        if state not in ("filtered", "delivered") or not (task := look_up(tx.connection, key)):
            return None
        if task.state == "cancelled":
            return f"was cancelled at {task.finished_at:%Y-%m-%d %H:%M:%S} UTC.", ""
        if state == "delivered":
            return None
        return (
            f"is a task named {log.clean(task.name)}, which this worker does not know.",
            "Unless another worker runs it, import its module here, or give a function that name.",
        )

    def store_results(self, tx: Transaction, results: Mapping[Key, str]) -> None:
        store.write_results(tx, results)


class BaseTaskWorker(Worker):
    keep: Duration = timedelta(days=7)
    lease: Duration = 30
    in_order: bool = False
    limit: Limit | None = None
    group_limit: Limit | None = None
    _uses = flow.Uses()
    _look_at = -math.inf
    _prune_at = -math.inf

    def _outbox(self) -> TaskOutbox:
        raise NotImplementedError

    def _keeps_results(self) -> bool:
        raise NotImplementedError

    @property
    def table(self) -> Outbox[Any]:  # type: ignore[override]
        return self._outbox()

    def _kept(self) -> timedelta:
        return timedelta(seconds=min(options.seconds("keep", self.keep), _MAX_KEEP))

    @property
    def _needs_groups(self) -> bool:
        return bool(self.in_order or self.group_limit)

    def _prepare(self, transactor: Transactor, deadline: Deadline) -> None:
        creation.prepare(transactor, deadline, full=self._needs_groups or self._keeps_results())
        self._uses = transactor.run(self._uses_at_start, deadline)
        if self._uses.priorities or self._uses.groups or self._needs_groups:
            flow.add_indexes(transactor, self.table, deadline)
        self._prune_at = -math.inf

    def _uses_at_start(self, tx: Transaction) -> flow.Uses:
        found, _ = reflect(tx, tx.connection.schema_for_object(tasks), NAME)
        return flow.in_use(tx, flow.Uses()) if "group_name" in found.c else flow.Uses()

    def _before_report(self, report: Callable[[Callable[[Ledger, Transaction], Any]], Any]) -> None:
        self._uses = report(lambda ledger, tx: self._uses_at_start(tx))

    def _new_table(self, ledger: Ledger) -> Outbox[Any] | None:
        spec, uses = ledger.spec, self._uses
        if time.monotonic() >= self._look_at and "group_name" in ledger.target.table.real.c:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            uses = self._uses = ledger.run(lambda tx: flow.in_use(tx, self._uses), self._at_once())
        if (spec.order_by or not uses.priorities) and (spec.group_by or not uses.groups):
            return None
        flow.add_indexes(ledger.transactor, self.table, ORDINARY)
        return self.table

    def _listing(self, ledger: Ledger, tx: Transaction) -> Listing:
        known = f"CASE WHEN {ledger.sql.where} THEN 'yes' ELSE 'no' END"
        some = f"SELECT name, {known} AS known FROM {pending_rows(ledger)} LIMIT {MOST_ROWS}"
        rows = tx.rows(
            f"SELECT name, count(*), known FROM ({some}) some_rows GROUP BY name, known "
            "ORDER BY 2 DESC, 1"
        )
        capped = sum(count for _, count, _ in rows) == MOST_ROWS
        return Listing(
            f"Unfinished tasks, among the first {MOST_ROWS:,}" if capped else "Unfinished tasks",
            ["Name", "Tasks", "Known to this worker"],
            [[n, f"{count:,}", known] for n, count, known in rows if not n.startswith(JOB_PREFIX)],
        )

    def _chores(self, ledger: Ledger) -> None:
        self._prune(ledger)

    def _at_once(self) -> Deadline:
        return Deadline(lock_wait=0, cancelled=lambda: not self.running)

    def _prune(self, ledger: Ledger) -> None:
        if time.monotonic() < self._prune_at:
            return
        keep = self._kept()
        self._prune_at = time.monotonic() + min(max(keep.total_seconds(), 1), _PRUNE_SECONDS)
        try:
            more = ledger.run(lambda tx: store.prune(tx.connection, keep), self._at_once())
        except Busy:
            self._prune_at = time.monotonic() + 1
        except DBAPIError as error:  # no reason to stop running tasks
            log.warning("tasks.unpruned", error=log.summary(error))
        else:
            if more:
                self._prune_at = -math.inf
                control_of(self).wake()
