"""`Outbox`: a table's description, with the ways to look at it and repair it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection, Engine, MetaData, Table

from looper.db.borrowed import BorrowedConnection
from looper.db.connect import transactor_for
from looper.db.resolve import Database, resolve, unwrap
from looper.db.scope import Scope
from looper.db.transaction import Transaction
from looper.db.types import UserRow, Value
from looper.errors import ConfigError
from looper.ledger import names, reports
from looper.ledger.ledger import Ledger
from looper.ledger.reports import Failure, Status
from looper.ledger.schema import flow_table, ledger_table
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
        return inspect(self, db, reports.status)

    def failed(self, db: Database, *keys: Value, limit: int | None = None) -> list[Failure]:
        """List the rows that are parked or waiting for a retry, or those of them in `keys`."""
        return inspect(self, db, lambda ledger, tx: reports.failures(ledger, tx, keys, limit))

    def retry(self, db: Database, *keys: Value, all: bool = False) -> int:
        """Make these rows, or with `all=True` every failed one, start afresh. Returns how many.

        `all` leaves out a row whose flag has a value that may mean "cancelled". Give its key.
        """
        if all and keys:
            raise ConfigError("give retry() either keys or all=True, not both")
        return inspect(
            self, db, lambda ledger, tx: reports.retry(ledger, tx, None if all else keys)
        )

    def ledger(self, metadata: MetaData) -> Table:
        """Declare the ledger in `metadata`, so that Alembic creates it and doesn't drop it."""
        table = columns.declared_table(self)
        if table is None and (table := metadata.tables.get(self.table)) is None:
            raise ConfigError(
                f"table {self.table!r} is not in this metadata; declare it before calling ledger()"
            )
        keys = columns.key_columns(self, table, columns.unique_keys(table))
        mark = columns.mark_name(columns.mark_column(self, table))
        name = names.name_in_metadata(table.metadata, table, mark)
        if self.gated:
            flow_table(metadata, table.schema)
        return ledger_table(metadata, name, table, table.schema, keys, self)


def as_outbox(table: UserRow) -> Outbox[UserRow]:
    return table if isinstance(table, Outbox) else Outbox(table)


def inspect(spec: Spec[UserRow], db: object, report: Callable[[Ledger, Transaction], T]) -> T:
    """Run a report on a table, in the caller's scope."""
    found = unwrap(db)
    surroundings = Scope.here(found, orm=spec.mapper is not None)
    return run_report(spec, resolve(found, spec), surroundings, report)


def run_report(
    spec: Spec[UserRow],
    bind: Engine | Connection,
    surroundings: Scope,
    report: Callable[[Ledger, Transaction], T],
) -> T:
    """It does not create the ledger. A Connection is used as it is."""
    transactor = (
        BorrowedConnection(bind)
        if isinstance(bind, Connection)
        else transactor_for(bind, spec.lease)
    )

    def run() -> T:
        ledger = Ledger(transactor, spec, read_only=True)
        return transactor.run(lambda tx: report(ledger, tx))

    with contextlib.closing(transactor):
        return surroundings.run(run)
