"""`Outbox`: a table's description, with the ways to look at it and repair it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sqlalchemy import MetaData, Table

from looper import options
from looper.db.resolve import Database
from looper.db.transaction import Transaction
from looper.db.types import UserRow, Value
from looper.errors import ConfigError
from looper.ledger import names
from looper.ledger.ledger import Ledger
from looper.ledger.schema import flow_table, ledger_table
from looper.reports import counts, failures, why
from looper.reports.counts import Status
from looper.reports.failures import ErrorGroup, Failure, Match
from looper.reports.inspector import Inspector
from looper.reports.repairs import Choice
from looper.reports.why import Explanation
from looper.table import columns
from looper.table.spec import R, Spec

T = TypeVar("T")


class Outbox(Spec[R]):
    """A table to deliver from, where the defaults don't fit.

    Args:
        table: A name (`schema.name` works), a `Table` or an ORM class.
        scheduled_at: The column that says when a row is due. None if rows are due at once.
        delivered_at: The column that Looper writes the time of delivery to. Without `delivered`,
            it is NULL until then, and is called `delivered_at` by default.
        delivered: A `Flag`, `Delete()` or `Clear()`, where it is not a time that marks a row.
        null_is_due: A NULL `scheduled_at` means now. By default it means not scheduled.
        order_by: The columns that order due rows ahead of their time, as in `"priority desc"`.
        key: The column or columns of a unique index, if the table has no primary key.
        where: Deliver only rows that match this SQL text or SQLAlchemy expression.
        timezone: The zone of times that are stored without one, as a name or an offset. By
            default, the one that the column's default shows.
        version: A row runs again if, and only if, this column changed since it was claimed.
        group_by: The column or columns that put rows in groups, which take turns.
        in_order: A group's rows run one at a time, and none overtakes one that has failed.
        limit: A `Limit` on the whole outbox, across all hosts.
        group_limit: A `Limit` on each group.
        lease: How long after its worker's death a row is given to another. At least 0.5 s.
        max_attempts: How often a row is tried before it is parked.
        backoff: The waits between attempts. By default they double from 5 s to 6 hours.
    """

    def status(self, db: Database) -> Status:
        """Count the undelivered rows. Writes nothing."""
        return inspect(self, db, counts.status)

    def explain(self, db: Database, key: Value) -> Explanation:
        """Say why a row has not been delivered, or when it was, and what to do about it."""
        return inspect(self, db, lambda ledger, tx: why.explain(ledger, tx, key))

    def failed(
        self,
        db: Database,
        *keys: Value,
        limit: int | None = None,
        error: str | None = None,
        discarded: bool = False,
    ) -> list[Failure]:
        """List the rows that are parked or waiting for a retry, or those of them in `keys`.

        Args:
            error: Only those whose exception's type and message contain this text.
            discarded: The discarded rows instead.
        """
        match = _match(error)
        if limit is not None:
            options.number("limit", limit, least=0)
        return inspect(
            self,
            db,
            lambda ledger, tx: failures.failures(
                ledger, tx, keys, limit, match, discarded=discarded
            ),
        )

    def errors(self, db: Database) -> list[ErrorGroup]:
        """Group the failed rows by their error, the largest group first."""
        return inspect(self, db, failures.error_groups)

    def retry(
        self,
        db: Database,
        *keys: Value,
        all: bool = False,
        error: str | None = None,
        discarded: bool = False,
    ) -> int:
        """Make rows start afresh: these, `all` that have failed, or those with an `error`.

        With `discarded`, those two choose among the discarded rows. They leave out a row whose
        flag has a value that may mean "cancelled": give its key. Returns how many.
        """
        with Inspector.here(self, db) as inspector:
            return inspector.retry(_choice("retry", keys, all, error, discarded))

    def discard(
        self, db: Database, *keys: Value, all: bool = False, error: str | None = None
    ) -> int:
        """Dismiss rows until they are retried: these, `all` that failed, or those with an `error`.

        They stay undelivered and untouched. One that is running is left. Returns how many.
        """
        with Inspector.here(self, db) as inspector:
            return inspector.discard(_choice("discard", keys, all, error, False))

    def pause(self, db: Database) -> None:
        """Have no row start on any host, until `resume`. Those that are running finish."""
        with Inspector.here(self, db) as inspector:
            inspector.set_paused(True)

    def resume(self, db: Database) -> None:
        """Undo `pause`."""
        with Inspector.here(self, db) as inspector:
            inspector.set_paused(False)

    def ledger(self, metadata: MetaData, *, flow: bool = False) -> Table:
        """Declare the ledger in `metadata`, so that Alembic creates it and doesn't drop it.

        With `flow`, also the table that a pause, a hold and the page's chart need.
        """
        table = columns.declared_table(self)
        if table is None and (table := metadata.tables.get(self.table)) is None:
            raise ConfigError(
                f"table {self.table!r} is not in this metadata; declare it before calling ledger()"
            )
        keys = columns.key_columns(self, table, columns.unique_keys(table))
        mark = columns.mark_name(columns.mark_column(self, table))
        name = names.name_in_metadata(table.metadata, table, mark)
        if self.gated or flow:
            flow_table(metadata, table.schema)
        return ledger_table(metadata, name, table, table.schema, keys, self)


def as_outbox(table: UserRow) -> Outbox[UserRow]:
    return table if isinstance(table, Outbox) else Outbox(table)


def inspect(spec: Spec[UserRow], db: object, report: Callable[[Ledger, Transaction], T]) -> T:
    """Run a report on a table, in the caller's scope."""
    with Inspector.here(spec, db) as inspector:
        return inspector.look(report)


def _match(error: str | None) -> Match | None:
    if error is not None and not (isinstance(error, str) and error.strip()):
        raise ConfigError(f"error must be some text of the error, not {error!r}")
    return None if error is None else Match(error)


def _choice(
    verb: str, keys: Sequence[Value], every: bool, error: str | None, discarded: bool
) -> Choice:
    if keys and (every or discarded or error is not None):
        raise ConfigError(
            f"give {verb}() either keys, or all=True or error= with their options, not both"
        )
    match = _match(error)
    return Choice(None if every or match else keys, match, discarded)
