"""`@task`: the functions that a row may name. A row never causes an import."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

from looper import options
from looper.backoff import Backoff
from looper.errors import ConfigError
from looper.loop import check_callable
from looper.options import Duration
from looper.outbox.spec import Spec
from looper.tasks import schema

F = TypeVar("F", bound=Callable[..., Any])

registered: dict[str, "Task"] = {}


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    function: Callable[..., Any]
    module: str
    signature: inspect.Signature
    retries: Spec[Any]
    timeout: float | None


@overload
def task(function: F, /) -> F: ...
@overload
def task(
    *,
    name: str | None = None,
    max_attempts: int = 25,
    backoff: Backoff | None = None,
    timeout: Duration | None = None,
) -> Callable[[F], F]: ...
def task(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    max_attempts: int = 25,
    backoff: Backoff | None = None,
    timeout: Duration | None = None,
) -> Any:
    """Mark a function or `async def` as one that `offload` may run. It can still be called.

    Args:
        function: The function, when written as a bare `@task`.
        name: What rows call it. By default `module.function`; set it to move or rename the
            function while rows are waiting.
        max_attempts: How often it is tried before it is parked.
        backoff: The waits between attempts. By default they double from 5 s to 6 hours.
        timeout: In place of the worker's `timeout`.
    """
    retries = Spec(schema.tasks, max_attempts=max_attempts, backoff=backoff)
    seconds = None if timeout is None else options.seconds("timeout", timeout, least=0.001)
    register = functools.partial(_register, name=name, retries=retries, timeout=seconds)
    return register if function is None else register(function)


def _register(function: Any, name: str | None, retries: Spec[Any], timeout: float | None) -> Any:
    if not inspect.isfunction(function):
        raise ConfigError(
            f"@task goes on a function, not a {type(function).__name__}; "
            "give options by keyword, as in @task(name='import_parts')"
        )
    check_callable("a task", function)
    module = _module_name(function)
    if name is None:
        if function.__name__ == "<lambda>":
            raise ConfigError("a lambda has no name for rows to call it by; use def")
        name = f"{module}.{function.__qualname__}"
    schema.check_name("a task's name", name)
    # The same definition run again, by a reload or an application factory, takes its place.
    other = registered.get(name)
    if other and (other.module, other.function.__qualname__) != (module, function.__qualname__):
        raise ConfigError(
            f"the task name {name!r} belongs to {other.module}.{other.function.__qualname__}; "
            "pass another as @task(name=...)"
        )
    # A wrapper may supply some arguments itself, so only its own signature is sure, unless it
    # says that it passes on whatever it is given.
    signature = inspect.signature(function, follow_wrapped=False)
    if all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
        signature = inspect.signature(function)
    entry = Task(name, function, module, signature, retries, timeout)
    registered[name] = vars(function)["_looper_task"] = entry
    return function


def _module_name(function: Any) -> str:
    """The name that the module has when imported, even if here it was run as a script."""
    if function.__module__ not in ("__main__", "__mp_main__"):
        return str(function.__module__)
    main = sys.modules[function.__module__]
    return getattr(main.__spec__, "name", None) or Path(getattr(main, "__file__", "main")).stem


def task_of(function: object) -> Task:
    entry: Task | None = getattr(function, "_looper_task", None)
    if entry is not None and entry.function is function:
        return entry
    name = getattr(function, "__qualname__", f"a {type(function).__name__}")
    if entry is None:
        raise ConfigError(f"{name} is not a task; pass a function that is marked @task")
    raise ConfigError(
        f"{name} is a bound method or a wrapper, which a worker would not have; "
        "use a plain function, with @task above its other decorators"
    )
