"""`looper_tasks`. It is a stored format: later releases must open what this one writes."""

import functools
import hashlib
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    DateTime,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.schema import SchemaItem

from looper.db.dialects import dialect_for
from looper.db.types import UserRow
from looper.errors import ConfigError
from looper.outbox import Outbox

NAME = "looper_tasks"
IF_MISSING = "it is created by the first task that is stored, or the first worker that starts"
MAX_NAME = 200
JOB_PREFIX = "schedule:"  # begins the name of a row that a Scheduler keeps
DJANGO_PREFIX = "django:"  # and of one from `django.tasks`
CANCELLED = '{"cancelled":true}'  # the `arguments` of a task that `cancel` has finished

_MYSQL = ("mysql", "mariadb")
_Time = DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), *_MYSQL)  # in UTC
_LongText = Text().with_variant(mysql.MEDIUMTEXT(), *_MYSQL)


def declare_tasks(metadata: MetaData, *, flow: bool = False) -> Table:
    """Declare `looper_tasks` and its ledger, so that Alembic creates them and doesn't drop them.

    Args:
        metadata: The application's.
        flow: Also declare what `group=` and the limits need.

    Returns:
        The `looper_tasks` table.
    """
    if metadata.schema:
        raise ConfigError(
            f"{NAME} lives in the connection's default schema, not {metadata.schema!r}; "
            "declare it in a MetaData() of its own, and give Alembic both"
        )
    table = metadata.tables[NAME] if NAME in metadata.tables else _declare(metadata, full=True)
    Outbox(table, timezone="UTC", in_order=flow).ledger(metadata)
    return table


def _declare(metadata: MetaData, *, full: bool) -> Table:
    """Without `full`, as in format 1, which serves until a task needs a later column."""

    def index(name: str, *columns: str, where: str, unique: bool = False) -> Index:
        partial: dict[str, Any] = {"postgresql_where": text(where), "sqlite_where": text(where)}
        return Index(f"{NAME}_{name}", *columns, unique=unique, **partial)

    exact = String(MAX_NAME).with_variant(String(MAX_NAME, collation="utf8mb4_bin"), *_MYSQL)
    later: list[SchemaItem] = [
        Column("priority", Integer, nullable=False, server_default="0"),
        Column("group_name", exact),
        Column("result", _LongText),  # JSON in ASCII
        # They show a worker that either is in use. It then makes the indexes that claims need.
        index("priority", "priority", where="priority <> 0"),
        index("group", "group_name", where="group_name IS NOT NULL"),
    ]
    return Table(
        NAME,
        metadata,
        Column("id", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True),
        Column("name", exact, nullable=False),
        # A JSON object in ASCII, which no encoding can refuse, and to which members can be added.
        Column("arguments", _LongText, nullable=False),
        # See `lock_for`. The ledger ignores a column so named, so clearing it unparks nothing.
        Column("key_lock", String(64)),
        Column("created_at", _Time, nullable=False),
        Column("scheduled_at", _Time, nullable=False),
        Column("delivered_at", _Time),
        index("due", "scheduled_at", "id", where="delivered_at IS NULL"),
        # For pruning. MySQL has no partial indexes, and finds due rows with this one too.
        index("done", "delivered_at", "scheduled_at", "id", where="delivered_at IS NOT NULL"),
        index("key", "key_lock", where="key_lock IS NOT NULL", unique=True),
        *(later if full else []),
        sqlite_autoincrement=True,  # or a pruned task's id would come to mean another task
        mysql_engine="InnoDB",
        mariadb_engine="InnoDB",
    )


def part_of_tasks(*names: str) -> Table:
    columns = (Column(c.name, c.type, primary_key=c.primary_key) for c in tasks.c[names])
    return Table(NAME, MetaData(), *columns)


tasks = declare_tasks(MetaData())
outbox: Outbox[UserRow] = Outbox(tasks, timezone="UTC")
ledger = outbox.ledger(tasks.metadata)
# What a worker loads. Decoding the three times would take longer than running a quick task.
calls = part_of_tasks("id", "name", "arguments")


@functools.lru_cache(maxsize=256)
def tables_in(schema: str | None, *, full: bool = True) -> tuple[Table, ...]:
    """The table and its ledger, in the schema that a `schema_translate_map` has chosen."""
    tables = (tasks if full else _declare(MetaData(), full=False), ledger)
    if schema is None:
        return tables
    metadata = MetaData()
    return tuple(table.to_metadata(metadata, schema=schema) for table in tables)


def check_name(what: str, name: object, prefix: str = "") -> None:
    most = MAX_NAME - len(prefix)
    fits = isinstance(name, str) and 0 < len(name) <= most and name.isprintable()
    if not fits or set(str(name)) & set(" :\\"):
        raise ConfigError(
            f"{what} must be 1 to {most} printable characters, with no space, colon or "
            f"backslash, not {name!r}"
        )


def lock_for(name: str, key: str) -> str:
    """A hash, so that keys of any length compare exactly under any collation."""
    return hashlib.sha256(f"{name} {key}".encode(errors="surrogatepass")).hexdigest()


def clock(connection: Connection) -> ColumnElement[datetime]:
    """The database's present, in the form of the table's times."""
    return dialect_for(connection.engine).tasks.clock(_Time)


def aware(stored: datetime) -> datetime:
    return stored.astimezone(UTC) if stored.tzinfo else stored.replace(tzinfo=UTC)
