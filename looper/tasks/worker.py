"""`TaskWorker`: a `Worker` over `looper_tasks`."""

import inspect
import math
import time
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any

from sqlalchemy.exc import DBAPIError

from looper import log
from looper.control import Details
from looper.db.errors import Busy
from looper.db.resolve import Database
from looper.db.transaction import Deadline
from looper.db.transactor import Transactor
from looper.delivery.attempt import current
from looper.errors import ConfigError
from looper.ledger.ledger import Ledger
from looper.options import Duration
from looper.table.limit import Limit
from looper.table.spec import Spec
from looper.tasks import arguments, discovery, store
from looper.tasks.base import BaseTaskWorker, TaskOutbox
from looper.tasks.registry import Task, registered, task_of
from looper.tasks.schema import calls
from looper.worker.settings import is_async

_RECOUNT_SECONDS = 5


class _Tasks(TaskOutbox):
    retries_vary = True

    def __init__(self, worker: "TaskWorker") -> None:
        self._known = worker._known()
        super().__init__(worker, calls, calls.c.name.in_(sorted(self._known)))

    def retries_for(self, row: Any) -> Spec[Any]:
        return self._known[row.name].retries

    def origin_of(self, row: Any) -> tuple[str | None, Mapping[str, str]]:
        return row.name, arguments.producer_in(row.arguments)


class TaskWorker(BaseTaskWorker):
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
        sleep: The longest wait between polls, unless other workers are draining a backlog.
        timeout: For tasks that have none of their own.
        rate: The most tasks to start each second in this process.
        context: A function whose result is entered around each task.
        stop_timeout: End the process, with status 1, if a stop takes longer than this.
        atomic: With Django's `database()`, a task's ORM writes commit with its mark.
    """

    tasks: Collection[Callable[..., object]] | None = None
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
        atomic: bool | None = None,
    ) -> None:
        own = {
            "tasks": tasks,
            "keep": keep,
            "lease": lease,
            "in_order": in_order,
            "limit": limit,
            "group_limit": group_limit,
        }
        vars(self).update({name: value for name, value in own.items() if value is not None})
        super().__init__(
            db,
            concurrency=concurrency,
            sleep=sleep,
            timeout=timeout,
            rate=rate,
            context=context,
            stop_timeout=stop_timeout,
            atomic=atomic,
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

    def _outbox(self) -> TaskOutbox:
        return _Tasks(self)

    def _keeps_results(self) -> bool:
        return any(task.keep_result for task in self._known().values())

    @property
    def deliver(self) -> Callable[[Any], object]:
        functions = {
            name: _keeping_result(task.function) if task.keep_result else task.function
            for name, task in self._known().items()
        }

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
        super()._prepare(transactor, deadline)
        self._recount_at = -math.inf
        self._own_names, self._unknown = frozenset(self._known()), {}
        if not self._own_names:
            log.warning("tasks.none", fix="import the modules that define your @task functions")

    def _describe(self, details: Details) -> Details:
        return details | {"unknown_tasks": dict(self._unknown)}

    def _chores(self, ledger: Ledger) -> None:
        self._report_unknown(ledger)
        super()._chores(ledger)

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


def _keeping_result(function: Callable[..., object]) -> Callable[..., object]:
    def keep(result: object) -> None:
        attempt = current.get()
        assert attempt
        attempt.keep(arguments.pack_result(result))

    async def keep_awaited(result: object) -> None:
        while inspect.isawaitable(result):
            result = await result
        keep(result)

    def call(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        if inspect.isawaitable(result):
            return keep_awaited(result)
        keep(result)
        return None

    async def call_async(*args: object, **kwargs: object) -> None:
        await keep_awaited(function(*args, **kwargs))

    return call_async if is_async(function) else call
