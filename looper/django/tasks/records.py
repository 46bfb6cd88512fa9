"""A `TaskResult` as a row of `looper_tasks`. It is a stored format.

`name` is `django:BACKEND:QUEUE`. `arguments` has the call, and `result` its attempts so far.
"""

import json
from dataclasses import asdict
from datetime import datetime
from typing import Any, TypeAlias

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.module_loading import import_string

from looper.errors import ConfigError, LooperError
from looper.tasks import arguments
from looper.tasks.schema import DJANGO_PREFIX, MAX_NAME, aware, part_of_tasks

Result: TypeAlias = "TaskResult[Any, Any]"
AnyTask: TypeAlias = "Task[Any, Any]"

loaded = part_of_tasks("id", "name", "arguments", "created_at", "priority", "result")
_TIMES = ("started_at", "last_attempted_at", "finished_at")
_MOST_ERRORS = 25


def name_for(backend: str, queue: str) -> str:
    name = f"{DJANGO_PREFIX}{backend}:{queue}"
    if ":" in backend or len(name) > MAX_NAME or not name.isprintable():
        raise ConfigError(
            f"{name!r} must be up to {MAX_NAME} printable characters, with no colon in the "
            "backend's alias; shorten the alias or the queue's name"
        )
    return name


def pack_call(result: Result) -> str:
    task = result.task
    call = {"args": result.args, "kwargs": result.kwargs, "task": task.module_path}
    text = json.dumps(call | {"run_after": _text(task.run_after)})
    if len(text) > arguments.MAX_BYTES:
        raise arguments.too_large(task.module_path)
    (text,) = arguments.with_producer([text])
    return text


def pack_attempts(result: Result) -> str:
    """Raises `GiveUp` for a return value that can't be kept."""
    attempts = {name: _text(getattr(result, name)) for name in _TIMES} | {
        "running": result.status == TaskResultStatus.RUNNING,
        "worker_ids": result.worker_ids,
        "errors": [asdict(error) for error in result.errors[-_MOST_ERRORS:]],
    }
    if result.status == TaskResultStatus.SUCCESSFUL:
        # Django allows keys that aren't text, which JSON then turns into text.
        arguments.pack_result(value := json.loads(json.dumps(result.return_value)))
        attempts["value"] = value
    return json.dumps(attempts)


def path_of(row: Any) -> str:
    return str(json.loads(row.arguments)["task"])


def task_at(path: str) -> AnyTask:
    found = import_string(path)
    if not isinstance(found, Task):
        raise LooperError(f"{path} is not a task of django.tasks")
    return found


def unpack(row: Any) -> Result:
    """Its status is READY, or RUNNING if an attempt has begun and not ended."""
    call, attempts = json.loads(row.arguments), json.loads(row.result or "{}")
    _, backend, queue = row.name.split(":", 2)
    task = task_at(call["task"]).using(
        priority=row.priority,
        queue_name=queue,
        run_after=_moment(call["run_after"]),
        backend=backend,
    )
    result: Result = TaskResult(
        task=task,
        id=str(row.id),
        status=TaskResultStatus.RUNNING if attempts.get("running") else TaskResultStatus.READY,
        enqueued_at=as_django_has_it(aware(row.created_at)),
        **{name: _moment(attempts.get(name)) for name in _TIMES},
        args=call["args"],
        kwargs=call["kwargs"],
        backend=backend,
        errors=[TaskError(**error) for error in attempts.get("errors", [])],
        worker_ids=attempts.get("worker_ids", []),
    )
    update(result, _return_value=attempts.get("value"))
    return result


def update(result: Result, **values: object) -> None:
    """It is frozen, and Django's own backends change it in the same way."""
    for name, value in values.items():
        object.__setattr__(result, name, value)


def error_of(kind: type[BaseException], traceback: str) -> TaskError:
    path = f"{kind.__module__}.{kind.__qualname__}"
    return TaskError(exception_class_path=path, traceback=traceback)


def with_zone(moment: datetime) -> datetime:
    return timezone.make_aware(moment) if timezone.is_naive(moment) else moment


def as_django_has_it(moment: datetime) -> datetime:
    return moment if settings.USE_TZ else timezone.make_naive(moment)


def _text(moment: datetime | None) -> str | None:
    return with_zone(moment).isoformat() if moment else None


def _moment(text: str | None) -> datetime | None:
    return as_django_has_it(datetime.fromisoformat(text)) if text else None
