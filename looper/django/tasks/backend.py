"""Store a task of Django's in `looper_tasks`, and read its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone
from sqlalchemy import Connection, select

from looper import options
from looper.backoff import Backoff, checked
from looper.django.databases import database
from looper.django.tasks import records
from looper.django.tasks.records import AnyTask, Result
from looper.errors import ConfigError, LooperError
from looper.tasks import store
from looper.tasks.destination import Destination
from looper.tasks.offloading import new_task
from looper.tasks.status import TaskStatus, look_up

_OPTIONS = ("DATABASE", "MAX_ATTEMPTS", "BACKOFF")


@dataclass(frozen=True, slots=True, kw_only=True)
class RetriedTask(Task):  # type: ignore[type-arg]
    """From Django 6.1, `@task` passes these on. They take the place of the backend's."""

    max_attempts: int | None = None
    backoff: Backoff | None = None


class Backend(BaseTaskBackend):
    """The `BACKEND` for `settings.TASKS`. A task is stored inside any open `atomic()` block.

    Its `OPTIONS` are `DATABASE`, an alias; `MAX_ATTEMPTS`, by default 1; and `BACKOFF`.
    """

    task_class = RetriedTask
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if unknown := sorted(self.options.keys() - set(_OPTIONS)):
            raise ConfigError(
                f"TASKS[{alias!r}] has no option {unknown[0]!r}; use {', '.join(_OPTIONS)}"
            )
        self.database = database(self.options.get("DATABASE", DEFAULT_DB_ALIAS))
        self.max_attempts = options.count("MAX_ATTEMPTS", self.options.get("MAX_ATTEMPTS", 1))
        self.backoff = checked(self.options.get("BACKOFF"), Backoff())

    def retries_of(self, task: AnyTask) -> tuple[int, Backoff]:
        most, backoff = getattr(task, "max_attempts", None), getattr(task, "backoff", None)
        most = self.max_attempts if most is None else options.count("max_attempts", most)
        return most, checked(backoff, self.backoff)

    def validate_task(self, task: AnyTask) -> None:
        super().validate_task(task)
        try:
            records.name_for(self.alias, task.queue_name)
            self.retries_of(task)
        except ConfigError as error:
            raise InvalidTask(str(error)) from None

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: dict[str, Any]) -> Result:
        self.validate_task(task)
        result: Result = TaskResult(
            task=task,
            id="",
            status=TaskResultStatus.READY,
            enqueued_at=timezone.now(),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=list(args),
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        row = new_task(
            records.name_for(self.alias, task.queue_name),
            records.pack_call(result),
            at=task.run_after and records.with_zone(task.run_after),
            priority=int(task.priority),
        )
        destination = Destination.joining(self.database)
        task_id = destination.run(lambda connection: store.add(connection, row, full=True))
        records.update(result, id=str(task_id))
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Result:
        text, found = str(result_id), None
        if text.isascii() and text.isdigit() and len(text) < 19:
            found = Destination.joining(self.database).run(lambda each: self._read(each, int(text)))
        if found is None:
            raise TaskResultDoesNotExist(result_id)
        status, row = found
        result = records.unpack(row)
        if status.state == "done":
            records.update(result, status=TaskResultStatus.SUCCESSFUL)
        elif status.state in ("parked", "discarded"):
            if result.finished_at is None or not result.errors:  # it was not the task that raised
                result.errors.append(records.error_of(LooperError, status.error or status.state))
            records.update(result, status=TaskResultStatus.FAILED)
        else:
            running = status.state == "running" and result.status == TaskResultStatus.RUNNING
            state = TaskResultStatus.RUNNING if running else TaskResultStatus.READY
            records.update(result, status=state, finished_at=None)
        return result

    def _read(self, connection: Connection, task_id: int) -> tuple[TaskStatus, Any] | None:
        status = look_up(connection, task_id)
        ours = status and status.name.startswith(records.name_for(self.alias, ""))
        if not (status and ours) or status.state == "cancelled":
            return None
        # Read second, so that it is never older than the state.
        query = select(records.loaded).where(records.loaded.c.id == task_id)
        return (status, row) if (row := connection.execute(query).first()) else None
