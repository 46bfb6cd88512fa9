"""Read and check a worker's options, whether passed or set in its class."""

import contextlib
import inspect
from typing import TYPE_CHECKING, Any

from looper import log, options
from looper.control import control_of
from looper.errors import ConfigError
from looper.loop import call_hook, check_callable
from looper.outbox.engines import resolve
from looper.outbox.outbox import Outbox, as_outbox
from looper.worker.handler import Handler

if TYPE_CHECKING:
    from looper.worker.worker import Worker

MAX_CONCURRENCY = 10_000


def option(worker: "Worker", name: str) -> Any:
    """Read an option. A function of no arguments in the class body is not a method."""
    value = getattr(worker, name)
    if inspect.ismethod(value) and value.__self__ is worker:
        parameters = inspect.signature(value.__func__).parameters
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        if len(parameters) == (name == "deliver") and "self" not in parameters and not variadic:
            return value.__func__
    return value


def check_options(worker: "Worker") -> None:
    options.count("concurrency", worker.concurrency, most=MAX_CONCURRENCY)
    options.seconds("sleep", worker.sleep, least=0.001)
    if worker.timeout is not None:
        options.seconds("timeout", worker.timeout, least=0.001)
    if worker.stop_timeout is not None:
        options.seconds("stop_timeout", worker.stop_timeout)
    if worker.rate is not None:
        options.number("rate", worker.rate, least=1e-6)
    if worker.context is not None:
        check_callable("context", worker.context)
    check_callable("deliver", worker.deliver)


def outbox_of(worker: "Worker") -> Outbox[Any]:
    if worker.table is None:
        raise ConfigError(f"{type(worker).__name__} has no table; pass one, or set `table = ...`")
    outbox = as_outbox(worker.table)
    # These would be ignored. One that the table was given too is only a shared constant.
    for name in ("lease", "max_attempts", "backoff", "where", "scheduled_at", "delivered_at"):
        value = getattr(worker, name, None)
        if name == "lease" and value is not None:
            value = options.seconds(name, value)
        if value is not None and str(value) != str(getattr(outbox, name)):
            raise ConfigError(
                f"{name} is the table's option; write table = Outbox(..., {name}=...)"
            )
    return outbox


def handler_of(worker: "Worker") -> Handler:
    check_options(worker)
    deliver = option(worker, "deliver")
    if (
        getattr(deliver, "__qualname__", "") == "Worker.deliver"
        and deliver.__module__ == "looper.worker.worker"
    ):
        raise ConfigError(
            f"{type(worker).__name__} has no handler; pass deliver=, or define deliver(self, row)"
        )
    try:
        with contextlib.suppress(ValueError):  # some built-ins have no signature
            inspect.signature(deliver, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise ConfigError(f"deliver must take one argument, the row ({error})") from None

    def on_failure(row: Any, error: BaseException, parked: bool) -> None:
        control_of(worker).last_error = log.summary(error)
        try:
            call_hook(worker, "on_failure", row, error, parked, around=lambda: entered(worker))
        except BaseException as leaving:
            control_of(worker).abort(leaving)

    return Handler(deliver, on_failure, option(worker, "context"), worker._timeouts())


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def bind_of(worker: "Worker", db: Any = None) -> Any:
    """The worker's Engine or Connection. Flask's can only be found inside its context."""
    db = option(worker, "db") if db is None else db
    if db is None:
        raise ConfigError(f"{type(worker).__name__} has no db; pass one, or set `db = ...`")
    with entered(worker) if callable(db) else contextlib.nullcontext():
        return resolve(db, outbox_of(worker))


def entered(worker: "Worker") -> Any:
    """The worker's context, unless it has none or an async one."""
    manager = None if worker.context is None else option(worker, "context")()
    return manager if hasattr(manager, "__enter__") else contextlib.nullcontext()
