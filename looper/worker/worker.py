"""`Worker`: the loop and the claim together."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeAlias

from sqlalchemy import Table

from looper.db.resolve import Database
from looper.db.types import UserRow, Value
from looper.delivery.holder import Counts
from looper.options import Duration
from looper.table.spec import Spec
from looper.worker.run import Run
from looper.worker.settings import WorkerBase, check_options

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    R = TypeVar("R", default=UserRow)
else:
    from typing import TypeVar

    R = TypeVar("R")
TableLike: TypeAlias = str | Table | type[R] | Spec[R]


class Worker(WorkerBase, Generic[R]):
    """Delivers a table's due rows until stopped. Each option may be a class attribute instead.

    `Worker[Mailing]` has a type checker match the table and the handlers against that class.

    Args:
        db: A URL, Engine, Session or sessionmaker, plain or async, or a function returning one.
        table: A name, a `Table`, an ORM class or an `Outbox`.
        deliver: The handler, called with each row. It may be `async def`.
        deliver_batch: In its place, a handler that is called with a list of rows.
        batch_size: The most rows in such a list.
        concurrency: How many rows run at once, on threads or on one event loop.
        sleep: The longest wait between polls, unless other workers are draining a backlog.
        timeout: Past this, an async handler is cancelled and fails. With `--processes`, any other
            is killed and fails. Without that, it keeps its row, and the worker is unhealthy.
        rate: The most handler calls to start each second in this process.
        context: A function, such as `app.app_context`, whose result is entered around each row.
        stop_timeout: End the process, with status 1, if a stop takes longer than this.
        atomic: With Django's `database()`, the handler's ORM writes commit with the mark.
    """

    db: "Database | None" = None
    table: TableLike[R] | None = None

    def __init__(
        self,
        db: "Database | None" = None,
        table: TableLike[R] | None = None,
        *,
        deliver: Callable[[R], object] | None = None,
        deliver_batch: Callable[[list[R]], object] | None = None,
        batch_size: int | None = None,
        concurrency: int | None = None,
        sleep: Duration | None = None,
        timeout: Duration | None = None,
        rate: float | None = None,
        context: Callable[[], Value] | None = None,
        stop_timeout: Duration | None = None,
        atomic: bool | None = None,
    ) -> None:
        given = locals()
        vars(self).update({name: given[name] for name in _OPTIONS if given[name] is not None})
        check_options(self)

    def deliver(self, row: R, /) -> Value:
        """Deliver one row. Returning marks it delivered; an exception has it retried."""
        raise NotImplementedError

    def deliver_batch(self, rows: list[R], /) -> Value:
        """Deliver up to `batch_size` rows of one group. An exception applies to them all."""
        raise NotImplementedError

    def on_failure(self, row: R, error: Exception, parked: bool, /) -> Value:
        """Called after each failed attempt: the place for alerts.

        `row` is None if it could not be decoded. `parked` says that it won't be tried again.
        """

    def run(self) -> None:
        """Work until stopped."""
        Run(self, drain=False).work()

    def drain(self) -> Counts:
        """Work until nothing is due, or until stopped."""
        return Run(self, drain=True).work()


_OPTIONS = list(inspect.signature(Worker.__init__).parameters)[1:]
