"""`Worker`: the loop and the claim together."""

import inspect
from collections.abc import Callable
from typing import Any

from looper import options
from looper.loop import Looper
from looper.options import Duration
from looper.outbox.ledger import Ledger
from looper.outbox.link import Link
from looper.worker.run import Counts, Run
from looper.worker.settings import check_options


class Worker(Looper):
    """Delivers a table's due rows until stopped. Each option may be a class attribute instead.

    Args:
        db: A URL, Engine, Session, sessionmaker or scoped_session, or a function returning one.
        table: A name, a `Table`, an ORM class or an `Outbox`.
        deliver: The handler, called with each row. It may be `async def`.
        concurrency: How many rows run at once, on threads or on one event loop.
        sleep: The longest wait between polls.
        timeout: Past this, an async handler is cancelled and fails. A thread is logged with its
            stack, makes the worker unhealthy, and keeps its row.
        rate: The most rows to start each second in this process.
        context: A function, such as `app.app_context`, whose result is entered around each row.
        stop_timeout: End the process, with status 1, if a stop takes longer than this.
    """

    db: Any = None
    table: Any = None
    concurrency: int = 1
    sleep: Duration = 1
    timeout: Duration | None = None
    rate: float | None = None
    context: Any = None
    stop_timeout: Duration | None = None

    def __init__(
        self,
        db: Any = None,
        table: Any = None,
        *,
        deliver: Callable[[Any], object] | None = None,
        concurrency: int | None = None,
        sleep: Duration | None = None,
        timeout: Duration | None = None,
        rate: float | None = None,
        context: Callable[[], Any] | None = None,
        stop_timeout: Duration | None = None,
    ) -> None:
        given = locals()
        vars(self).update({name: given[name] for name in _OPTIONS if given[name] is not None})
        check_options(self)

    def deliver(self, row: Any, /) -> Any:
        """Deliver one row. Returning marks it delivered; an exception has it retried."""
        raise NotImplementedError

    def on_failure(self, row: Any, error: Exception, parked: bool, /) -> Any:
        """Called after each failed attempt: the place for alerts.

        `row` is None if it could not be decoded. `parked` says that it won't be tried again.
        """

    def run(self) -> None:
        """Work until stopped."""
        Run(self, drain=False).work()

    def drain(self) -> Counts:
        """Work until nothing is due, or until stopped."""
        return Run(self, drain=True).work()

    # For the workers that Looper builds on this one, over a table of its own.

    def _prepare(self, link: Link) -> None:
        """Called before the table is first looked at."""

    def _chores(self, ledger: Ledger) -> None:
        """Called before each round of claiming, where an outage is waited out."""

    def _describe(self, details: dict[str, Any]) -> dict[str, Any]:
        """What to tell a host, given what any worker would."""
        return details

    def _timeouts(self) -> Callable[[Any], float | None] | None:
        """A function from a row to its timeout, or None if no row has one."""
        if self.timeout is None:
            return None
        seconds = options.seconds("timeout", self.timeout)
        return lambda row: seconds


_OPTIONS = list(inspect.signature(Worker.__init__).parameters)[1:]
