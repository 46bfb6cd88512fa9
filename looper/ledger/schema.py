"""The ledger's own tables. They are a stored format, which later releases must be able to open."""

import hashlib
from collections.abc import Sequence

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    String,
    Table,
    Text,
    TypeDecorator,
)

from looper.db.types import UserColumn, UserRow, UserType
from looper.table.spec import Spec

PARKED = 1e12  # a `held_until` that never comes
DISCARDED = 2e12  # another, for a row that someone has dismissed
IN_GRACE, STRANDED = 1, 2  # the values of `flagged`
FLOW = "looper_flow"
ERROR_LIMIT = 8000  # bytes of error text kept for each row


def short_name(name: str) -> str:
    """Fit a name into PostgreSQL's 63 bytes, keeping different names different."""
    data = name.encode()
    if len(data) <= 63:
        return name
    return f"{data[:54].decode(errors='ignore')}_{hashlib.sha256(data).hexdigest()[:8]}"


def ledger_table(
    metadata: MetaData,
    name: str,
    table: Table,
    schema: str | None,
    keys: Sequence[UserColumn],
    spec: Spec[UserRow],
) -> Table:
    """Declare the ledger for `table`, with what the outbox's groups and limits need."""
    ledger = metadata.tables.get(f"{schema}.{name}" if schema else name)
    if ledger is None:
        ledger = _plain_ledger(metadata, name, table, schema, keys)
    if spec.gated and "group_id" not in ledger.c:
        # The row's group when it was claimed. See `table/groups.py`.
        ledger.append_column(Column("group_id", String(100)))
        # Who holds it, and the most handler calls that this worker could then have at once.
        ledger.append_column(Column("worker_id", BigInteger))
        ledger.append_column(Column("slots", Integer))
        # 1 if the claim's rows of one group run as one call, or one after another.
        ledger.append_column(Column("in_turn", SmallInteger))
    if spec.counts_running and not ledger.indexes:
        Index(short_name(f"{name}_groups"), ledger.c.token, ledger.c.group_id)
    return ledger


def flow_table(metadata: MetaData, schema: str | None) -> Table:
    """Declare the table in which a schema's outboxes keep their rates and holds."""
    if (known := metadata.tables.get(f"{schema}.{FLOW}" if schema else FLOW)) is not None:
        return known
    exact = String(100).with_variant(String(100, collation="utf8mb4_bin"), "mysql", "mariadb")
    return Table(
        FLOW,
        metadata,
        # A ledger's name, or a shared limit's. `flow/store.py` explains the kinds.
        Column("name", exact, primary_key=True),
        Column("kind", exact, primary_key=True),
        Column("item", exact, primary_key=True),
        # Seconds since 1970, on the database's clock. After that, the row means nothing.
        Column("ends_at", Double, nullable=False),
        Column("note", Text),
        Index(f"{FLOW}_ends_at", "ends_at"),
        schema=schema,
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
    )


def _plain_ledger(
    metadata: MetaData, name: str, table: Table, schema: str | None, keys: Sequence[UserColumn]
) -> Table:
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
        # A name from `processes/presence.py` or, while no one holds the row, perhaps a witness.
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
