"""The ledger's own table. It is a stored format: later releases must open what this one writes."""

import hashlib
from collections.abc import Sequence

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

from looper.db.types import UserColumn, UserType

PARKED = 1e12  # a `held_until` that never comes
IN_GRACE, STRANDED = 1, 2  # the values of `flagged`
ERROR_LIMIT = 8000  # bytes of error text kept for each row


def short_name(name: str) -> str:
    """Fit a name into PostgreSQL's 63 bytes, keeping different names different."""
    data = name.encode()
    if len(data) <= 63:
        return name
    return f"{data[:54].decode(errors='ignore')}_{hashlib.sha256(data).hexdigest()[:8]}"


def ledger_table(
    metadata: MetaData, name: str, table: Table, schema: str | None, keys: Sequence[UserColumn]
) -> Table:
    """Declare the ledger for `table`."""
    if (known := metadata.tables.get(f"{schema}.{name}" if schema else name)) is not None:
        return known
    # The ledger's key must have the collation that the table's key inherits.
    inherited = {k: v for k, v in table.kwargs.items() if k.endswith(("_charset", "_collate"))}
    return Table(
        name,
        metadata,
        *(_key_column(f"key_{n}", key) for n, key in enumerate(keys, 1)),
        # Who holds the row. NULL while it waits for a retry or is parked.
        Column("token", BigInteger),
        # Seconds since 1970, on the database's clock.
        Column("held_until", Double, nullable=False),
        Column("attempts", Integer, nullable=False),
        # IN_GRACE once a claimer has seen the lease run out. STRANDED if the row was parked
        # with its flag at `failed`, or at a value that Looper doesn't know.
        Column("flagged", SmallInteger, nullable=False),
        # Holders in a row that died with it.
        Column("deaths", Integer, nullable=False),
        # The digest's layout: which columns it is made of. See `table/identity.py`.
        Column("replaced", SmallInteger, nullable=False),
        # The row's `scheduled_at` when it was claimed. A BLOB keeps any type as it is.
        Column("seen", Double().with_variant(LargeBinary(), "sqlite"), nullable=False),
        Column("digest", String(80), nullable=False),
        # `host:pid` or, while no one holds the row, perhaps a witness.
        Column("holder", String(80)),
        # ASCII, with backslash escapes, so that no database's encoding can refuse it.
        Column("error", Text),
        schema=schema,
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
        **inherited,
    )


def _key_column(name: str, key: UserColumn) -> UserColumn:
    # Alembic would write the application's own type into a migration without importing it.
    kind: UserType = key.type.impl_instance if isinstance(key.type, TypeDecorator) else key.type
    # With no default, some servers would set a TIMESTAMP anew at each update.
    default = "2000-01-01 00:00:00" if type(kind).__name__ == "TIMESTAMP" else None
    return Column(name, kind, primary_key=True, autoincrement=False, server_default=default)


def pack_error(text: str) -> str:
    """Fit error text into the ledger, keeping its start and its end."""
    packed = text.encode("unicode_escape").decode("ascii")
    if len(packed) <= ERROR_LIMIT:
        return packed
    keep = min(len(text), ERROR_LIMIT) // 3
    return pack_error(f"{text[:keep]}\n[...]\n{text[-keep:]}")


def unpack_error(packed: str | None) -> str | None:
    return packed and packed.encode("ascii", "replace").decode("unicode_escape", "replace")
