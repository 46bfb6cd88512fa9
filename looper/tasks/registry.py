"""`@task`: the functions that a row may name. A row never causes an import."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar, overload

from looper import options
from looper.backoff import Backoff
from looper.errors import ConfigError
from looper.loop import check_callable
from looper.options import Duration
from looper.table.spec import Spec
from looper.tasks import closures, schema
from looper.tasks.naming import Home, home_of, namespace_of

F = TypeVar("F", bound=Callable[..., object])

registered: dict[str, "Task"] = {}  # under each of its names


@dataclass(frozen=True, eq=False)
class Task:
    """A function marked `@task`.

    Attributes:
        names: Every name that a row may call it by. `offload` stores the first.
        definition: The full names of the function and of those that it wraps.
        loading: Differs each time that the function's module is run, as by a reload.
    """

    names: tuple[str, ...]
    function: FunctionType
    home: Home
    definition: tuple[str, ...]
    loading: object
    signature: inspect.Signature
    retries: Spec[Any]
    timeout: float | None
    keep_result: bool

    @property
    def name(self) -> str:
        return self.names[0]


@overload
def task(function: F, /) -> F: ...
@overload
def task(
    *,
    name: str | None = None,
    max_attempts: int = 25,
    backoff: Backoff | None = None,
    timeout: Duration | None = None,
    keep_result: bool = False,
) -> Callable[[F], F]: ...
def task(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    max_attempts: int = 25,
    backoff: Backoff | None = None,
    timeout: Duration | None = None,
    keep_result: bool = False,
) -> F | Callable[[F], F]:
    """Mark a function or `async def` as one that `offload` may run. It can still be called.

    Args:
        function: The function, when written as a bare `@task`.
        name: What rows call it. By default `module.function`; set it to move or rename the
            function while rows are waiting.
        max_attempts: How often it is tried before it is parked.
        backoff: The waits between attempts. By default they double from 5 s to 6 hours.
        timeout: In place of the worker's `timeout`.
        keep_result: Store what it returns, for `task_status`: at most 1,000,000 bytes of JSON.
    """
    retries = Spec(schema.tasks, timezone="UTC", max_attempts=max_attempts, backoff=backoff)
    seconds = options.timeout(timeout)

    def mark(function: F) -> F:
        _register(function, name, retries, seconds, keep_result)
        return function

    return mark if function is None else mark(function)


def _register(
    function: object, name: str | None, retries: Spec[Any], timeout: float | None, keep_result: bool
) -> None:
    if not isinstance(function, FunctionType):
        raise ConfigError(
            f"@task goes on a function, not a {type(function).__name__}; "
            "give options by keyword, as in @task(name='import_parts')"
        )
    check_callable("a task", function)
    inner = closures.inner_functions(function)
    written = _as_written(function, inner)
    entry = Task(
        names=_default_names(function, written) if name is None else (name,),
        function=function,
        home=home_of(written),
        definition=tuple(map(_full_name, [function, *inner])),
        loading=namespace_of(function).get("__spec__"),
        signature=_signature(function),
        retries=retries,
        timeout=timeout,
        keep_result=keep_result,
    )
    schema.check_name("a task's name", entry.name)
    for each in entry.names:
        _check_free(each, entry)
    registered.update(dict.fromkeys(entry.names, entry))
    vars(function)["_looper_task"] = entry


def _default_names(function: FunctionType, written: FunctionType) -> tuple[str, ...]:
    if function.__name__ == "<lambda>":
        raise ConfigError("a lambda has no name for rows to call it by; use def")
    names = []
    # A wrapper's own name comes last, as in another process it could mean another function.
    for each in dict.fromkeys([written, function]):
        home = home_of(each)
        names += [f"{module}.{each.__qualname__}" for module in (home.module, *home.other_names)]
    return tuple(names)


def _as_written(function: FunctionType, inner: list[FunctionType]) -> FunctionType:
    """The function under the decorators, where those have not taken on its name."""
    wrapped = [each for each in inner if not _is_bare_wrapper(each) and each.__name__ != "<lambda>"]
    return wrapped[0] if _is_bare_wrapper(function) and len(wrapped) == 1 else function


def _is_bare_wrapper(function: FunctionType) -> bool:
    """Whether it looks like the wrapper of a decorator that lacks `functools.wraps`."""
    nested = "<locals>" in function.__qualname__ and not hasattr(function, "__wrapped__")
    variadic = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return nested and function.__code__.co_flags & variadic == variadic


def _full_name(function: FunctionType) -> str:
    """The same for one file, whether that was run as a script or imported by any name."""
    home = home_of(function)
    module = max((home.module, *home.other_names), key=len)
    return f"{module}.{function.__qualname__}"


def _signature(function: FunctionType) -> inspect.Signature:
    # A wrapper may supply some arguments itself, so only its own signature is sure, unless it
    # says that it passes on whatever it is given.
    own = inspect.signature(function, follow_wrapped=False)
    passes_on = all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in own.parameters.values())
    return inspect.signature(function) if passes_on else own


def _check_free(name: str, entry: Task) -> None:
    """The same definition run again, by a reload or an application factory, takes its place."""
    other = registered.get(name)
    if other is None or other.definition == entry.definition:
        return
    remedy = "pass another as @task(name=...)"
    if other.definition[0] == entry.definition[0]:
        remedy = f"put @functools.wraps on the decorator's wrapper, or {remedy}"
    raise ConfigError(
        f"the task name {name!r} belongs to {' around '.join(other.definition)}, so it can't "
        f"also mean {' around '.join(entry.definition)}; {remedy}"
    )


def task_of(function: object) -> Task:
    entry: Task | None = getattr(function, "_looper_task", None)
    if entry is None or entry.function is not function:
        name = getattr(function, "__qualname__", f"a {type(function).__name__}")
        if entry is None:
            raise ConfigError(f"{name} is not a task; pass a function that is marked @task")
        raise ConfigError(
            f"{name} is a bound method or a wrapper, which a worker would not have; "
            "use a plain function, with @task above its other decorators"
        )
    latest = registered[entry.name]
    replaced = latest is not entry and latest.loading is entry.loading
    if replaced and not closures.alike(latest.function, entry.function):
        raise ConfigError(
            f"a different function has since taken the task name {entry.name!r}, and a worker "
            "would run that one; give each its own with @task(name=...)"
        )
    return entry
