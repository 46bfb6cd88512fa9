"""The ledger's own table."""

import hashlib
from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    String,
    Table,
    Text,
    TypeDecorator,
)

PARKED = 1e12  # a `held_until` that never comes
ERROR_LIMIT = 8000  # bytes of error text kept for each row


def short_name(name: str) -> str:
    """Fit a name into PostgreSQL's 63 bytes, keeping different names different."""
    data = name.encode()
    if len(data) <= 63:
        return name
    return f"{data[:54].decode(errors='ignore')}_{hashlib.sha256(data).hexdigest()[:8]}"


def ledger_table(
    metadata: MetaData, table: Table, schema: str | None, keys: Sequence[Column[Any]], mark: str
) -> Table:
    """Declare the ledger for `table`, whose delivered column is `mark`."""
    name = short_name(f"looper_{table.name}_{mark}")
    if (known := metadata.tables.get(f"{schema}.{name}" if schema else name)) is not None:
        return known
    # On MySQL the ledger's key must have the collation that the table's key inherits.
    inherited = {k: v for k, v in table.kwargs.items() if k.endswith(("_charset", "_collate"))}
    return Table(
        name,
        metadata,
        *(
            Column(f"key_{n}", _storage(key), primary_key=True, autoincrement=False)
            for n, key in enumerate(keys, 1)
        ),
        # Who holds the row. NULL while it waits for a retry or is parked.
        Column("token", BigInteger),
        # Seconds since 1970, on the database's clock.
        Column("held_until", Double, nullable=False),
        Column("attempts", Integer, nullable=False),
        # 1 once a claimer has seen the lease run out, and has granted the grace.
        Column("flagged", SmallInteger, nullable=False),
        # Holders in a row that died with it.
        Column("deaths", Integer, nullable=False),
        # How often the row under this key has been taken for a new one.
        Column("replaced", SmallInteger, nullable=False),
        # The row's `scheduled_at` when it was claimed. BLOB has SQLite keep any type as it is.
        Column("seen", Double().with_variant(LargeBinary(), "sqlite"), nullable=False),
        Column("digest", String(80), nullable=False),
        Column("holder", String(80)),
        # ASCII, with backslash escapes, so that no database's encoding can refuse it.
        Column("error", Text),
        schema=schema,
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
        **inherited,
    )


def _storage(key: Column[Any]) -> Any:
    # Alembic would write the application's own type into a migration without importing it.
    return key.type.impl_instance if isinstance(key.type, TypeDecorator) else key.type


def pack_error(text: str) -> str:
    """Fit error text into the ledger, keeping its start and its end."""
    packed = text.encode("unicode_escape").decode("ascii")
    if len(packed) <= ERROR_LIMIT:
        return packed
    keep = min(len(text), ERROR_LIMIT) // 3
    return pack_error(f"{text[:keep]}\n[...]\n{text[-keep:]}")


def unpack_error(packed: str | None) -> str | None:
    return packed and packed.encode("ascii", "replace").decode("unicode_escape", "replace")
