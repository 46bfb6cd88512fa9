"""Run the tasks that `Backend` has stored."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any

import django
from django.apps import apps
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS, TaskContext, TaskResultStatus, task_backends
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json
from sqlalchemy import ColumnElement
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.errors import Busy
from looper.delivery.attempt import Attempt, current
from looper.delivery.outcome import steering
from looper.django.tasks import records
from looper.django.tasks.backend import Backend
from looper.django.tasks.records import Result
from looper.errors import ConfigError, LooperError, Postpone
from looper.ledger.outcome import Kind
from looper.processes import supervision
from looper.table.spec import Spec
from looper.tasks import arguments, store
from looper.tasks.base import BaseTaskWorker, TaskOutbox
from looper.worker.settings import is_async


class _Queues(TaskOutbox):
    """`retries_vary` stays false, so that a task with one attempt still outlives a crash."""

    in_line = None

    def __init__(self, worker: "Worker") -> None:
        self._backend = backend = worker._backend()
        name, queues = records.loaded.c.name, worker.queues or backend.queues
        if isinstance(queues, str):
            raise ConfigError(f"queues must be a list of names, not {queues!r}")
        if backend.queues and (unknown := sorted(set(queues) - backend.queues)):
            raise ConfigError(
                f"TASKS[{backend.alias!r}] has no queue {unknown[0]!r}; "
                f"use one of: {', '.join(sorted(backend.queues))}"
            )
        where: ColumnElement[bool]
        if queues:
            where = name.in_([records.name_for(backend.alias, each) for each in sorted(queues)])
        else:
            where = name.startswith(records.name_for(backend.alias, ""), autoescape=True)
        super().__init__(worker, records.loaded, where)

    def retries_for(self, row: Any) -> Spec[Any]:
        try:
            task = records.task_at(records.path_of(row))
        except Exception:
            return self  # a worker with newer code may know it
        most, backoff = self._backend.retries_of(task)
        return Spec(records.loaded, timezone="UTC", max_attempts=most, backoff=backoff)

    def origin_of(self, row: Any) -> tuple[str | None, Mapping[str, str]]:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return records.path_of(row), arguments.producer_in(row.arguments)
        return None, {}


class Worker(BaseTaskWorker):
    """Runs the tasks of one backend in `settings.TASKS`. It sets Django up if need be.

    It takes the options of `looper.Worker`, and as class attributes `keep`, `lease` and `limit`.

    Attributes:
        backend: The backend's alias.
        queues: The queues to take tasks from. By default, all.
    """

    backend: str = DEFAULT_TASK_BACKEND_ALIAS
    queues: Collection[str] | None = None

    def _backend(self) -> Backend:
        if not apps.ready:
            django.setup()
        found = task_backends[self.backend]
        if not isinstance(found, Backend):
            raise ConfigError(
                f"TASKS[{self.backend!r}]['BACKEND'] must be 'looper.django.tasks.Backend'"
            )
        return found

    @property
    def db(self) -> Any:  # type: ignore[override]
        return self._backend().database

    def _outbox(self) -> TaskOutbox:
        return _Queues(self)

    def _keeps_results(self) -> bool:
        return True

    def deliver(self, row: Any, /) -> None:
        attempt, result = current.get(), records.unpack(row)
        assert attempt
        sender, task = type(result.task.get_backend()), result.task
        _start(attempt, result)
        attempt.pressing = True
        attempt.afterwards = functools.partial(_announce_end, sender, result)
        try:
            task_started.send(sender, task_result=result)
            if self.atomic and is_async(task.func):
                raise ConfigError("Django has no async transactions, so atomic can't run this task")
            context: list[object] = [TaskContext(task_result=result)] if task.takes_context else []
            value = normalize_json(task.call(*context, *result.args, **result.kwargs))
            _end(attempt, result, TaskResultStatus.SUCCESSFUL, value)
        except BaseException as error:
            if not isinstance(steering(error), Postpone):
                result.errors.append(records.error_of(type(error), log.trace(error)))
            _end(attempt, result, TaskResultStatus.FAILED, None)
            raise


def _start(attempt: Attempt, result: Result) -> None:
    """Store that it runs, before it does: the attempt must count even if the worker dies."""
    now = timezone.now()
    result.worker_ids.append(supervision.own_name())
    records.update(result, status=TaskResultStatus.RUNNING, finished_at=None)
    records.update(result, started_at=result.started_at or now, last_attempted_at=now)
    started, ledger = {attempt.key: records.pack_attempts(result)}, attempt.holder.ledger
    if attempt.session is not None and ledger.transactor.dialect.in_process:
        return  # `atomic` has taken the database's only write lock
    try:
        ledger.run(lambda tx: store.write_results(tx, started))
    except (Busy, DBAPIError):
        raise Postpone(1) from None  # no fault of the task's


def _end(attempt: Attempt, result: Result, status: TaskResultStatus, value: object) -> None:
    records.update(result, status=status, finished_at=timezone.now(), _return_value=value)
    attempt.keep(records.pack_attempts(result))


def _announce_end(sender: type, result: Result, outcome: Kind, error: BaseException | None) -> None:
    """Once it is stored, so that a receiver which looks the result up finds the same."""
    if outcome is Kind.DELIVERED:
        task_finished.send_robust(sender, task_result=result)
    elif outcome is Kind.PARKED:
        error = error or LooperError("the task's outcome could not be stored")
        if result.status != TaskResultStatus.FAILED:  # it returned, and its commit failed
            result.errors.append(records.error_of(type(error), log.trace(error)))
            records.update(result, status=TaskResultStatus.FAILED)
        # Django's receiver logs what is being handled, so that is a copy with no local variables.
        _, copy, frames = log.exc_info(error)
        try:
            raise copy
        except BaseException:
            copy.__traceback__, copy.__context__ = frames, None
            with log.reported(error):
                task_finished.send_robust(sender, task_result=result)
