"""Find a table's columns by what the user called them."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Table, UniqueConstraint, Uuid

from looper.db.types import UserColumn, UserRow
from looper.errors import ConfigError
from looper.table.spec import Spec

SUGGEST = "`looper table suggest --db URL {}` prints a declaration to start from"
_DELETED = "delete"  # in the ledger's name, in place of a column's. It is a reserved word.


def declared_table(spec: Spec[UserRow]) -> Table | None:
    """The table as the user's code defines it, unless they gave only its name."""
    if spec.mapper is None:
        return spec.table if isinstance(spec.table, Table) else None
    tables = [table for table in spec.mapper.tables if isinstance(table, Table)]
    if not tables:
        raise ConfigError(f"{spec.table.__name__} is not mapped to a table; pass the table")
    if spec.mark is None:
        if len(tables) > 1:
            raise ConfigError(
                f"{spec.table.__name__} has its rows in several tables, and Delete() empties one; "
                "pass the base table, and have its foreign keys cascade"
            )
        return tables[0]
    # With joined inheritance, the one that has the mark.
    marks = [spec.mapper.columns.get(spec.mark), *(table.c.get(spec.mark) for table in tables)]
    owners = [getattr(mark, "table", None) for mark in marks]
    return next((table for table in tables if any(table is each for each in owners)), tables[0])


def mark_column(spec: Spec[UserRow], table: Table) -> UserColumn | None:
    """The column that tells a pending row from a delivered one."""
    if spec.flag:
        return find(spec, table, spec.flag.column, "delivered=Flag(...)")
    if spec.mark == spec.scheduled_at:
        return schedule_column(spec, table)
    return None if spec.mark is None else time_column(spec, table)


def mark_name(mark: UserColumn | None) -> str:
    """What the mark is called in the names of the ledger and the index."""
    return _DELETED if mark is None else mark.name


def time_column(spec: Spec[UserRow], table: Table) -> UserColumn | None:
    """The column for the time of delivery."""
    if spec.delivered_at is None:
        return None
    other = "" if spec.delivered else " (or delivered=Flag(...) for a flag, or delivered=Delete())"
    return find(spec, table, spec.delivered_at, "delivered_at=...", other)


def schedule_column(spec: Spec[UserRow], table: Table) -> UserColumn | None:
    if spec.scheduled_at is None:
        return None
    other = " (or scheduled_at=None if it has no time)"
    return find(spec, table, spec.scheduled_at, "scheduled_at=...", other)


def version_column(spec: Spec[UserRow], table: Table) -> UserColumn | None:
    return None if spec.version is None else find(spec, table, spec.version, "version=...")


def find(spec: Spec[UserRow], table: Table, name: str, option: str, other: str = "") -> UserColumn:
    """Find a column by its name, by its ORM attribute's, or by its name in another case."""
    if spec.mapper is not None and name in spec.mapper.columns:
        name = spec.mapper.columns[name].name
    matches = [column for column in table.c if column.name == name] or [
        column for column in table.c if column.name.lower() == name.lower()
    ]
    if len(matches) != 1:
        raise ConfigError(
            f"table {table.name!r} has no column {name!r}; pass Outbox({option}) with one of: "
            f"{', '.join(column.name for column in table.c)}{other}. {SUGGEST.format(table.name)}"
        )
    return matches[0]


def unique_keys(table: Table) -> dict[str, list[str]]:
    """The columns of each unique index or constraint that covers every row, by its name."""
    found = {
        str(each.name or n): [column.name for column in each.columns]
        for n, each in enumerate(table.constraints)
        if isinstance(each, UniqueConstraint)
    }
    for index in table.indexes:
        partial = any(n.endswith("_where") and v is not None for n, v in index.kwargs.items())
        if index.unique and not partial and len(index.columns) == len(index.expressions):
            found[str(index.name)] = [column.name for column in index.columns]
    return dict(sorted(found.items()))


def key_columns(
    spec: Spec[UserRow], table: Table, unique: Mapping[str, Sequence[str]]
) -> list[UserColumn]:
    given = [find(spec, table, name, "key=...") for name in spec.key]
    if not table.primary_key:
        return _unique_key(spec, table, unique, given)
    keys, scheduled = list(table.primary_key), schedule_column(spec, table)
    # Partitioning forces the time into the key. A row that is rescheduled is still the same row.
    rest = [key for key in keys if key is not scheduled]
    keys = rest if len(rest) == 1 and _is_generated(rest[0]) else keys
    if given and set(given) != set(keys):
        # Workers that knew one row by two keys would both run it.
        raise ConfigError(
            f"table {table.name!r} has a primary key, which Looper always uses; leave out key="
        )
    return keys


def _unique_key(
    spec: Spec[UserRow], table: Table, unique: Mapping[str, Sequence[str]], given: list[UserColumn]
) -> list[UserColumn]:
    declared = spec.mapper.primary_key if spec.mapper else getattr(spec.table, "primary_key", ())
    names = {column.name for column in given or declared}
    for columns in unique.values():
        if names == set(columns):
            return [next(c for c in table.c if c.name == name) for name in columns]
    choices = dict.fromkeys(repr(c[0] if len(c) == 1 else list(c)) for c in unique.values())
    remedy = " or ".join(f"Outbox(key={choice})" for choice in choices)
    if given:
        raise ConfigError(
            f"no unique index of {table.name!r} is on exactly ({', '.join(spec.key)}), so two rows "
            f"could have one key; create one{f', or pass {remedy}' if remedy else ''}"
        )
    raise ConfigError(
        f"table {table.name!r} has no primary key, so its rows can't be told apart; "
        + (f"pass {remedy}" if remedy else "add one, such as an id column")
    )


def _is_generated(key: UserColumn) -> bool:
    random = isinstance(key.type, Uuid) and key.server_default is not None
    return random or key.autoincrement is True or key.identity is not None
