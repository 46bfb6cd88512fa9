"""Find a table's columns by what the user called them."""

from sqlalchemy import Table, Uuid

from looper.db.types import UserColumn, UserRow
from looper.errors import ConfigError
from looper.table.spec import Spec


def declared_table(spec: Spec[UserRow]) -> Table | None:
    """The table as the user's code defines it, unless they gave only its name."""
    if spec.mapper is None:
        return spec.table if isinstance(spec.table, Table) else None
    tables = [table for table in spec.mapper.tables if isinstance(table, Table)]
    if not tables:
        raise ConfigError(f"{spec.table.__name__} is not mapped to a table; pass the table")
    # With joined inheritance, the one that has the mark.
    marks = [
        spec.mapper.columns.get(spec.delivered_at),
        *(table.c.get(spec.delivered_at) for table in tables),
    ]
    owners = [getattr(mark, "table", None) for mark in marks]
    return next((table for table in tables if any(table is each for each in owners)), tables[0])


def mark_column(spec: Spec[UserRow], table: Table) -> UserColumn:
    if spec.flag:
        return _find(spec, table, spec.delivered_at, "delivered=Flag(...)", "")
    other = " (or delivered=Flag(...) for a flag)"
    return _find(spec, table, spec.delivered_at, "delivered_at=...", other)


def schedule_column(spec: Spec[UserRow], table: Table) -> UserColumn | None:
    if spec.scheduled_at is None:
        return None
    other = " (or scheduled_at=None if it has no time)"
    return _find(spec, table, spec.scheduled_at, "scheduled_at=...", other)


def version_column(spec: Spec[UserRow], table: Table) -> UserColumn | None:
    return None if spec.version is None else _find(spec, table, spec.version, "version=...", "")


def _find(spec: Spec[UserRow], table: Table, name: str, option: str, other: str) -> UserColumn:
    """Find a column by its name, by its ORM attribute's, or by its name in another case."""
    if spec.mapper is not None and name in spec.mapper.columns:
        name = spec.mapper.columns[name].name
    matches = [column for column in table.c if column.name == name] or [
        column for column in table.c if column.name.lower() == name.lower()
    ]
    if len(matches) != 1:
        raise ConfigError(
            f"table {table.name!r} has no column {name!r}; pass Outbox({option}) with one of: "
            f"{', '.join(column.name for column in table.c)}{other}"
        )
    return matches[0]


def key_columns(table: Table, scheduled: UserColumn | None) -> list[UserColumn]:
    keys = list(table.primary_key)
    if not keys:
        raise ConfigError(
            f"table {table.name!r} has no primary key, so its rows can't be told apart; "
            "add one, such as an id column"
        )
    # Partitioning forces the time into the key. A row that is rescheduled is still the same row.
    rest = [key for key in keys if key is not scheduled]
    return rest if len(rest) == 1 and _is_generated(rest[0]) else keys


def _is_generated(key: UserColumn) -> bool:
    random = isinstance(key.type, Uuid) and key.server_default is not None
    return random or key.autoincrement is True or key.identity is not None
