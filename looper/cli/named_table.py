"""The table that a command line names: by a worker's TARGET, or by options."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

from looper import log
from looper.cli import table_options
from looper.cli.common import script, the_one
from looper.cli.table_options import Given
from looper.errors import ConfigError, LooperError
from looper.hosting.config.settings import Settings
from looper.hosting.process import targets

if TYPE_CHECKING:
    from looper.db.transaction import Transaction
    from looper.ledger.ledger import Ledger
    from looper.reports.inspector import Inspector
    from looper.worker.worker import Worker

T = TypeVar("T")

keys_argument = click.argument("words", metavar="[TARGET] KEY...", nargs=-1)
target_argument = click.argument("words", metavar="[TARGET]", nargs=-1)


class NamedTable:
    """The table that the command line names, and the keys that follow."""

    def __init__(
        self, words: Sequence[str], described: dict[str, Given], *, keys: bool = True
    ) -> None:
        self._given = table_options.given(described)
        self._target = None
        if words and not (self._given or script()):
            self._target, *words = words
        if words and not keys:
            raise click.UsageError(f"unexpected {words[0]!r}; give one TARGET, or --db and --table")
        if not (self._given or self._target or script()):
            raise click.UsageError("give a TARGET, or --db URL and --table NAME")
        self.keys = words

    @contextlib.contextmanager
    def opened(self) -> Iterator["Inspector"]:
        from looper.reports.inspector import Inspector
        from looper.worker.settings import inspector_of

        with database_errors():
            if not self._given:
                # What the application prints must not end up in the JSON or the DDL.
                with (
                    contextlib.redirect_stdout(sys.stderr),
                    inspector_of(load(the_one(self._target))) as own,
                ):
                    yield own
                return
            try:
                with Inspector.here(*table_options.described(self._given)) as described:
                    described.is_the_workers = False
                    yield described
            except ConfigError as error:
                raise table_options.in_own_terms(error) from None

    def inspect(self, report: Callable[["Ledger", "Transaction"], T]) -> T:
        with self.opened() as inspector:
            return inspector.look(report)


@contextlib.contextmanager
def database_errors() -> Iterator[None]:
    """Turn what the database refuses into one line."""
    from sqlalchemy.exc import DBAPIError

    from looper.db.errors import reason

    try:
        yield
    except DBAPIError as error:
        raise LooperError(f"can't use the database: {reason(error)}") from None


def load(settings: Settings) -> "Worker":
    from looper.worker.settings import database_of

    targets.enter(settings)
    try:
        worker = targets.worker_behind(targets.load(settings))
        database_of(worker)  # its `db` may be a function, which fails as an import would
    except LooperError:
        raise
    except Exception as error:
        raise LooperError(f"can't load {settings.name}:\n{log.trace(error)}") from None
    return worker
