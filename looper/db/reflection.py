"""Read a table's definition from the database."""

import contextlib
import re
import warnings
from collections.abc import Iterator

from sqlalchemy import MetaData, Table
from sqlalchemy.exc import SAWarning

from looper.db.dialects import dialect_for
from looper.db.dialects.base.catalog import TableFacts
from looper.db.transaction import Transaction

_OWN_WARNINGS = ("ignore", None, SAWarning, re.compile(re.escape(__name__)), 0)


def reflect(tx: Transaction, schema: str | None, name: str) -> tuple[Table, TableFacts]:
    """Raises SQLAlchemy's `NoSuchTableError` if it is not there."""
    with _without_own_warnings():
        table = Table(
            name, MetaData(), schema=schema, autoload_with=tx.connection, resolve_fks=False
        )
    return table, dialect_for(tx.connection.engine).catalog.complete(tx, table)


@contextlib.contextmanager
def _without_own_warnings() -> Iterator[None]:
    """Silence what SQLAlchemy says to this module, of types and indexes that don't matter here.

    `catch_warnings` swaps the whole list of filters, so threads would undo each other's changes.
    """
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, _OWN_WARNINGS)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_OWN_WARNINGS)
