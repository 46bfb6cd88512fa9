"""`TaskWorker`: a `Worker` over `looper_tasks`."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from types import MappingProxyType
from typing import Any

from sqlalchemy.exc import DBAPIError

from looper import log, options
from looper.control import Details, control_of
from looper.db.errors import Busy
from looper.db.reflection import reflect
from looper.db.resolve import Database
from looper.db.transaction import ORDINARY, Deadline, Transaction, escape
from looper.db.transactor import Transactor
from looper.errors import ConfigError
from looper.ledger.ledger import Ledger
from looper.options import Duration
from looper.outbox import Outbox
from looper.table.limit import Limit
from looper.table.spec import Spec
from looper.tasks import arguments, creation, discovery, flow, store
from looper.tasks.registry import Task, registered, task_of
from looper.tasks.schema import JOB_PREFIX, NAME, calls, tasks
from looper.worker.settings import is_async
from looper.worker.worker import Worker

_PRUNE_SECONDS = 60
_RECOUNT_SECONDS = 5
_LOOK_SECONDS = 0.25
_MAX_KEEP = 50 * 365 * 86400


class _Tasks(Outbox[Any]):
    """The rows of some tasks. Those of others are never claimed, and so spend no attempt."""

    retries_vary = True
    in_line = escape(
        f"{NAME}.name NOT LIKE '{JOB_PREFIX}%'"
    )  # no task overtakes one of another name

    def __init__(self, worker: "TaskWorker", uses: flow.Uses) -> None:
        self._known = worker._known()
        super().__init__(
            calls,
            where=calls.c.name.in_(sorted(self._known)),
            timezone="UTC",
            order_by="priority desc" if uses.priorities else None,
            group_by="group_name" if uses.groups or worker._needs_groups else None,
            in_order=worker.in_order,
            limit=worker.limit,
            group_limit=worker.group_limit,
            lease=worker.lease,
        )

    def retries_for(self, row: Any) -> Spec[Any]:
        return self._known[row.name].retries


class TaskWorker(Worker):
    """Runs offloaded tasks. Each option may be a class attribute instead.

    Args:
        db: The database that `offload` writes to.
        tasks: The functions to run. By default every `@task` imported before the worker starts,
            and in a Django project those in each app's `tasks` module.
        keep: How long a finished task stays in the table. Parked ones are never deleted.
        lease: How long after its worker's death a task is given to another.
        in_order: The tasks of a `group` run one at a time, in order. Those with none are one group.
        limit: A `Limit` on all tasks, across all hosts.
        group_limit: A `Limit` on each group.
        concurrency: As for `Worker`, as are the options below.
        sleep: The longest wait between polls.
        timeout: For tasks that have none of their own.
        rate: The most tasks to start each second in this process.
        context: A function whose result is entered around each task.
        stop_timeout: End the process, with status 1, if a stop takes longer than this.
    """

    tasks: Collection[Callable[..., object]] | None = None
    keep: Duration = timedelta(days=7)
    lease: Duration = 30
    in_order: bool = False
    limit: Limit | None = None
    group_limit: Limit | None = None
    _uses = flow.Uses()
    _look_at = -math.inf
    _prune_at = -math.inf
    _recount_at = -math.inf
    _own_names: frozenset[str] = frozenset()
    _unknown: Mapping[str, int] = MappingProxyType({})

    def __init__(
        self,
        db: "Database | None" = None,
        *,
        tasks: Collection[Callable[..., object]] | None = None,
        keep: Duration | None = None,
        lease: Duration | None = None,
        in_order: bool | None = None,
        limit: Limit | None = None,
        group_limit: Limit | None = None,
        concurrency: int | None = None,
        sleep: Duration | None = None,
        timeout: Duration | None = None,
        rate: float | None = None,
        context: Callable[[], object] | None = None,
        stop_timeout: Duration | None = None,
    ) -> None:
        own: dict[str, object] = {
            "tasks": tasks,
            "keep": keep,
            "lease": lease,
            "in_order": in_order,
        }
        own |= {"limit": limit, "group_limit": group_limit}
        vars(self).update({name: value for name, value in own.items() if value is not None})
        super().__init__(
            db,
            concurrency=concurrency,
            sleep=sleep,
            timeout=timeout,
            rate=rate,
            context=context,
            stop_timeout=stop_timeout,
        )
        self._kept()
        for name in ("max_attempts", "backoff"):
            if hasattr(self, name):
                raise ConfigError(f"{name} is each task's option; write @task({name}=...)")

    def _known(self) -> dict[str, Task]:
        if self.tasks is None:
            discovery.import_django_tasks()
            return dict(registered)
        if isinstance(self.tasks, str) or not isinstance(self.tasks, Collection):
            raise ConfigError(f"tasks must be a list of @task functions, not {self.tasks!r}")
        return {name: task for task in map(task_of, self.tasks) for name in task.names}

    def _kept(self) -> timedelta:
        return timedelta(seconds=min(options.seconds("keep", self.keep), _MAX_KEEP))

    @property
    def table(self) -> Outbox[Any]:
        return _Tasks(self, self._uses)

    @property
    def _needs_groups(self) -> bool:
        return bool(self.in_order or self.group_limit)

    @property
    def deliver(self) -> Callable[[Any], object]:
        functions = {name: task.function for name, task in self._known().items()}

        def call(row: Any) -> Any:
            _, name, packed = row
            args, kwargs = arguments.unpack(packed)
            return functions[name](*args, **kwargs)

        async def call_async(row: Any) -> object:
            return await call(row)

        # Among plain functions, a coroutine keeps a thread waiting while the event loop runs it.
        return call_async if functions and all(map(is_async, functions.values())) else call

    def _timeouts(self) -> Callable[[Any], float | None] | None:
        default = super()._timeouts()
        own = {name: task.timeout for name, task in self._known().items() if task.timeout}
        if not own:
            return default
        return lambda row: own.get(row.name) or (default(row) if default else None)

    def _prepare(self, transactor: Transactor, deadline: Deadline) -> None:
        creation.prepare(transactor, deadline, full=self._needs_groups)
        self._uses = transactor.run(self._uses_at_start, deadline)
        if self._uses.priorities or self._uses.groups or self._needs_groups:
            flow.add_indexes(transactor, self.table, deadline)
        self._prune_at = self._recount_at = -math.inf
        self._own_names, self._unknown = frozenset(self._known()), {}
        if not self._own_names:
            log.warning("tasks.none", fix="import the modules that define your @task functions")

    def _uses_at_start(self, tx: Transaction) -> flow.Uses:
        found, _ = reflect(tx, tx.connection.schema_for_object(tasks), NAME)
        return flow.in_use(tx, flow.Uses()) if "group_name" in found.c else flow.Uses()

    def _before_report(self, report: Callable[[Callable[[Ledger, Transaction], Any]], Any]) -> None:
        self._uses = report(lambda ledger, tx: self._uses_at_start(tx))

    def _describe(self, details: Details) -> Details:
        return details | {"unknown_tasks": dict(self._unknown)}

    def _new_table(self, ledger: Ledger) -> Outbox[Any] | None:
        spec, uses = ledger.spec, self._uses
        if time.monotonic() >= self._look_at and "group_name" in ledger.target.table.real.c:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            uses = self._uses = ledger.run(lambda tx: flow.in_use(tx, self._uses), self._at_once())
        if (spec.order_by or not uses.priorities) and (spec.group_by or not uses.groups):
            return None
        flow.add_indexes(ledger.transactor, self.table, ORDINARY)
        return self.table

    def _chores(self, ledger: Ledger) -> None:
        self._report_unknown(ledger)
        self._prune(ledger)

    def _at_once(self) -> Deadline:
        return Deadline(lock_wait=0, cancelled=lambda: not self.running)

    def _report_unknown(self, ledger: Ledger) -> None:
        """Count the due tasks that this worker can't run, and log each name as it appears."""
        if (started := time.monotonic()) < self._recount_at:
            return
        self._recount_at = started + _RECOUNT_SECONDS
        try:
            unknown = ledger.run(
                lambda tx: store.count_unknown(tx.connection, self._own_names), self._at_once()
            )
        except (Busy, DBAPIError):
            return  # the claim that follows reports an outage
        # The count reads every due row, so behind a long backlog it is made less often.
        self._recount_at += 100 * (time.monotonic() - started)
        for name in sorted(unknown.keys() - self._unknown.keys()):
            log.warning("tasks.unknown", task=name, count=unknown[name], fix=self._remedy(name))
        self._unknown = unknown

    def _remedy(self, name: str) -> str:
        if name in registered:
            return "unless another worker runs it, add it to this worker's tasks"
        function = name.rpartition(".")[2]
        for known in sorted(self._own_names):
            if known.rpartition(".")[2] == function:
                return f"if it is this worker's {known}, write @task(name={name!r}) on that"
        return "unless another worker runs it, import its module before this worker starts"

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
