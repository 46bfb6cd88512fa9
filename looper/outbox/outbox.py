"""`Outbox`: a table's description, with the ways to look at it and repair it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, MetaData, Table

from looper.errors import ConfigError
from looper.outbox import reports
from looper.outbox.engines import Database, resolve
from looper.outbox.ledger import Ledger
from looper.outbox.link import Link
from looper.outbox.private import link_to
from looper.outbox.reports import Failure, Status
from looper.outbox.schema import ledger_table
from looper.outbox.spec import R, Spec
from looper.outbox.table import declared_table, find_column, key_columns


class Outbox(Spec[R]):
    """A table to deliver from, where the defaults don't fit.

    Args:
        table: A name (`schema.name` works), a `Table` or an ORM class.
        scheduled_at: The column that says when a row is due. None if rows are due at once.
        delivered_at: The column that is NULL until Looper writes the time of delivery to it.
            By default `delivered_at`.
        delivered: A `Flag`, in place of `delivered_at`.
        where: Deliver only rows that match this SQL text or SQLAlchemy expression.
        timezone: The zone of times that are stored without one.
        lease: How long after its worker's death a row is given to another. At least 0.5 s.
        max_attempts: How often a row is tried before it is parked.
        backoff: The waits between attempts. By default they double from 5 s to 6 hours.
    """

    def status(self, db: Database) -> Status:
        """Count the undelivered rows. Writes nothing."""
        with inspecting(self, db) as ledger:
            return ledger.link.run(lambda tx: reports.status(ledger, tx))

    def failed(self, db: Database, *keys: Any, limit: int | None = None) -> list[Failure]:
        """List the rows that are parked or waiting for a retry, or those of them in `keys`."""
        with inspecting(self, db) as ledger:
            return ledger.link.run(lambda tx: reports.failures(ledger, tx, keys, limit))

    def retry(self, db: Database, *keys: Any) -> int:
        """Make these rows, or with no keys all failed ones, start afresh. Returns how many."""
        with inspecting(self, db) as ledger:
            return ledger.link.run(lambda tx: reports.retry(ledger, tx, keys))

    def ledger(self, metadata: MetaData) -> Table:
        """Declare the ledger in `metadata`, so that Alembic creates it and doesn't drop it."""
        table = declared_table(self)
        if table is None and (table := metadata.tables.get(self.table)) is None:
            raise ConfigError(
                f"table {self.table!r} is not in this metadata; declare it before calling ledger()"
            )
        scheduled = find_column(self, table, self.scheduled_at) if self.scheduled_at else None
        mark = find_column(self, table, self.delivered_at, mark=True)
        return ledger_table(metadata, table, table.schema, key_columns(table, scheduled), mark.name)


def as_outbox(table: Any) -> Outbox[Any]:
    return table if isinstance(table, Outbox) else Outbox(table)


@contextlib.contextmanager
def inspecting(spec: Spec[Any], db: Database) -> Iterator[Ledger]:
    """The table, checked, without creating its ledger. A Connection is used as it is."""
    bind = resolve(db, spec)
    link = Link(bind) if isinstance(bind, Connection) else link_to(bind, spec)
    try:
        yield Ledger(link, spec, read_only=True)
    finally:
        link.close()
