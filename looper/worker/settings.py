"""Read and check a worker's options, whether passed or set in its class."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection, Engine

from looper import log, options, spelling
from looper.control import Details, control_of
from looper.db.resolve import resolve, source_of, unwrap
from looper.db.scope import Scope, session_of
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.db.transactor import Transactor
from looper.db.types import UserRow, Value
from looper.errors import ConfigError
from looper.ledger.ledger import Ledger
from looper.loop import Looper, call_hook, check_callable, check_spelling
from looper.options import Duration
from looper.outbox import Outbox, as_outbox
from looper.reports.inspector import Inspector
from looper.table.delivered import Delivered
from looper.table.limit import Limit
from looper.table.names import names_of, sorts_of
from looper.worker.handler import Handler

T = TypeVar("T")

MAX_CONCURRENCY = MAX_BATCH = 10_000
_TABLE_OPTIONS = ("lease", "max_attempts", "backoff", "where", "scheduled_at", "delivered_at")
# A worker may well have attributes of its own by these names.
_SHARED_NAMES = (
    "delivered",
    "null_is_due",
    "order_by",
    "in_order",
    "group_by",
    "limit",
    "group_limit",
)
_NOTHING = contextlib.nullcontext()


class Listing(NamedTuple):
    """A table of text, for the page."""

    title: str
    columns: list[str]
    rows: list[list[str]]


class WorkerBase(Looper):
    """What a run needs of a `Worker`: its options, and the hooks of Looper's own subclasses."""

    db: Value = None
    table: Value = None
    concurrency: int = 1
    sleep: Duration = 1
    timeout: Duration | None = None
    rate: float | None = None
    context: Value = None
    stop_timeout: Duration | None = None
    batch_size: int | None = None
    atomic: bool = False

    def _spellings(self) -> dict[str, str]:
        return {name: name for name in _TABLE_OPTIONS} | super()._spellings()

    def _shares_work(self) -> bool:
        return True

    def _prepare(self, transactor: Transactor, deadline: Deadline) -> None:
        """Called before the table is first looked at."""

    def _chores(self, ledger: Ledger) -> None:
        """Called before each round of claiming, where an outage is waited out."""

    def _new_table(self, ledger: Ledger) -> Outbox[UserRow] | None:
        """The table with other options, if it is time to go on with those."""
        return None

    def _before_report(
        self, report: Callable[[Callable[[Ledger, Transaction], Value]], Value]
    ) -> None:
        """Called before a command looks at the table, with a way to look first."""

    def _listing(self, ledger: Ledger, tx: Transaction) -> Listing | None:
        """What the page shows of this kind of worker alone."""
        return None

    def _describe(self, details: Details) -> Details:
        """What to tell a host, given what any worker would."""
        return details

    def _handler_context(self) -> Value:
        """The function whose result is entered around each call to the handler, or None."""
        return options.read(self, "context")

    def _timeouts(self) -> Callable[[UserRow], float | None] | None:
        """A function from a row to its timeout, or None if no row has one."""
        if self.timeout is None:
            return None
        seconds = options.seconds("timeout", self.timeout)
        return lambda row: seconds


def check_options(worker: WorkerBase) -> None:
    options.count("concurrency", worker.concurrency, most=MAX_CONCURRENCY)
    options.seconds("sleep", worker.sleep, least=0.001)
    options.timeout(worker.timeout)
    if worker.stop_timeout is not None:
        options.seconds("stop_timeout", worker.stop_timeout)
    if worker.rate is not None:
        options.number("rate", worker.rate, least=1e-6)
    if worker.context is not None:
        check_callable("context", worker.context)
    check_callable("deliver", options.read(worker, "deliver", arguments=1))
    check_callable("deliver_batch", options.read(worker, "deliver_batch", arguments=1))


def outbox_of(worker: WorkerBase) -> Outbox[UserRow]:
    if worker.table is None:
        check_spelling(worker)
        raise ConfigError(f"{type(worker).__name__} has no table; pass one, or set `table = ...`")
    outbox = as_outbox(worker.table)
    # These would be ignored. One that the table was given too is only a shared constant.
    for name in _TABLE_OPTIONS:
        value = getattr(worker, name, None)
        if name == "lease" and value is not None:
            value = options.seconds(name, value)
        if value is not None and str(value) != str(getattr(outbox, name)):
            raise _tables_option(name)
    for name in _SHARED_NAMES:
        value = inspect.getattr_static(worker, name, None)
        if _would_change(outbox, name, value) and not spelling.is_used(worker, name):
            raise _tables_option(name)
    return outbox


def _would_change(outbox: Outbox[UserRow], name: str, value: object) -> bool:
    """Whether the table's option could take this value, and has another."""
    if name == "delivered":
        return isinstance(value, Delivered) and value != outbox.delivered
    if name in ("null_is_due", "in_order"):
        return value is True and not getattr(outbox, name)
    if name in ("limit", "group_limit"):
        return isinstance(value, Limit) and value != getattr(outbox, name)
    try:
        if name == "group_by":
            return names_of(name, value) not in ((), outbox.group_by)
        return sorts_of(value) not in ((), outbox.order_by)
    except ConfigError:
        return False


def _tables_option(name: str) -> ConfigError:
    return ConfigError(f"{name} is the table's option; write table = Outbox(..., {name}=...)")


def handler_of(worker: WorkerBase) -> Handler:
    check_options(worker)
    name, batch_size = _handlers_name(worker)
    deliver = options.read(worker, name, arguments=1)
    try:
        with contextlib.suppress(ValueError):  # some built-ins have no signature
            inspect.signature(deliver, follow_wrapped=False).bind(None)
    except TypeError as error:
        what = "a list of rows" if batch_size else "the row"
        raise ConfigError(f"{name} must take one argument, {what} ({error})") from None

    def on_failure(row: UserRow, error: BaseException, parked: bool) -> None:
        control_of(worker).last_error = log.summary(error)
        try:
            call_hook(worker, "on_failure", row, error, parked, around=lambda: entered(worker))
        except BaseException as leaving:
            control_of(worker).abort(leaving)

    return Handler(deliver, on_failure, worker._handler_context(), worker._timeouts(), batch_size)


def on_database(worker: WorkerBase, handler: Handler, engine: Engine) -> Handler:
    """The handler, with what the framework that owns the database does around it."""
    handler = replace(handler, source=source_of(engine))
    if not worker.atomic or callable(worker.atomic):
        return handler
    if handler.source is None:
        if spelling.is_used(worker, "atomic"):
            return handler  # the worker has its own use for the name
        raise ConfigError(
            "atomic is for Django's ORM, with db = looper.django.database(); "
            "with SQLAlchemy, write through current_claim().session"
        )
    if is_async(handler.deliver):
        raise ConfigError("Django has no async transactions; with atomic, use a plain handler")
    return replace(handler, deliver=handler.source.atomically(handler.deliver, engine))


def _handlers_name(worker: WorkerBase) -> tuple[str, int]:
    """And the size of its batches, or 0. A worker may have its own use for either name alone."""
    single, batch = (_is_given(worker, name) for name in ("deliver", "deliver_batch"))
    if batch and worker.batch_size is not None:
        return "deliver_batch", options.count("batch_size", worker.batch_size, most=MAX_BATCH)
    if single and (worker.batch_size is None or spelling.is_used(worker, "batch_size")):
        return "deliver", 0
    if batch:
        raise ConfigError("deliver_batch needs batch_size, the most rows to give it at once")
    if worker.batch_size is not None:
        raise ConfigError("batch_size needs deliver_batch(self, rows), in place of deliver")
    raise ConfigError(
        f"{type(worker).__name__} has no handler; pass deliver=, or define deliver(self, row)"
    )


def _is_given(worker: WorkerBase, name: str) -> bool:
    method = options.read(worker, name, arguments=1)
    inherited = getattr(method, "__qualname__", "") == f"Worker.{name}"
    return not (inherited and method.__module__ == "looper.worker.worker")


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def database_of(worker: WorkerBase, db: object = None) -> tuple[Engine | Connection, Scope]:
    """The worker's Engine or Connection, and the scope of its transactions."""
    outbox = outbox_of(worker)
    given = options.read(worker, "db") if db is None else db
    if given is None:
        raise ConfigError(f"{type(worker).__name__} has no db; pass one, or set `db = ...`")
    context = None if worker.context is None else lambda: entered(worker)
    variables = contextvars.copy_context()
    # Flask's engine can only be found inside its context.
    with entered(worker) if callable(given) else _NOTHING:
        found = unwrap(given)
        bind = resolve(found, outbox)
        session = session_of(found, orm=outbox.mapper is not None)
    return bind, Scope(session, context, variables)


def bind_of(worker: WorkerBase) -> Engine | Connection:
    bind, _ = database_of(worker)
    return bind


def finder_of(worker: WorkerBase) -> Callable[[], Engine] | None:
    """How to find the engine again, if `db` is a function: its answer may have changed."""
    return (lambda: bind_of(worker).engine) if callable(options.read(worker, "db")) else None


def inspector_of(worker: WorkerBase, deadline: Deadline = ORDINARY) -> Inspector:
    """For the worker's table, as the worker sees it."""
    bind, surroundings = database_of(worker)
    with Inspector(outbox_of(worker), bind, surroundings, deadline) as first:
        worker._before_report(first.look)
    return Inspector(outbox_of(worker), bind, surroundings, deadline)


def inspect_table(worker: WorkerBase, report: Callable[[Ledger, Transaction], T]) -> T:
    with inspector_of(worker) as inspector:
        return inspector.look(report)


def entered(worker: WorkerBase) -> contextlib.AbstractContextManager[object]:
    """The worker's context, unless it has none or an async one."""
    manager = None if worker.context is None else options.read(worker, "context")()
    return manager if isinstance(manager, contextlib.AbstractContextManager) else _NOTHING
