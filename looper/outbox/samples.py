"""What only a table's values can show: how they are spelt, and mistakes that would hide rows."""

import re
from collections.abc import Callable
from typing import Any

from sqlalchemy import Date, DateTime, Float, Integer, TypeDecorator

from looper.errors import ConfigError
from looper.outbox import instants
from looper.outbox.link import Tx
from looper.outbox.statements import Statements

_DATE, _DATE_TIME = "2000-01-01", "2000-01-01 00:00:00.000000"


def _sample(tx: Tx, sql: Statements, column: str, condition: str) -> Any:
    """A value from among the last rows or the first, so that a large table costs no more."""
    for direction in ("DESC", "ASC"):
        order = ", ".join(f"{sql.table.column(key)} {direction}" for key in sql.table.keys)
        some = f"SELECT {column} AS v FROM {sql.table.name} ORDER BY {order} LIMIT 1000"
        value = tx.scalar(f"SELECT v FROM ({some}) sample WHERE {condition} LIMIT 1")
        if value is not None:
            return value
    return None


def check_values(tx: Tx, sql: Statements) -> None:
    """Refuse values that SQLite's loose typing lets in, and that would never be due."""
    table = sql.table
    if table.dialect.engine.name != "sqlite":
        return
    for key in table.keys:
        if tx.rows(f"SELECT 1 FROM {table.name} WHERE {table.column(key)} IS NULL LIMIT 1"):
            raise ConfigError(
                f"table {table.label!r} has rows whose key {key.name!r} is NULL; fill them in, and "
                "declare the column INTEGER PRIMARY KEY to have SQLite number new rows"
            )
    name, flag = table.delivered.name, table.spec.flag
    mark = table.column(table.delivered)
    if flag is None:
        blank = _sample(tx, sql, mark, "v IN ('', 0, '0', 'NULL', 'null', 'None')")
        if blank is not None:
            raise ConfigError(
                f"column {name!r} holds {blank!r}, which is neither NULL nor a time; "
                "set it to NULL in the rows that wait or, for a flag, "
                f"pass Outbox(delivered=Flag({name!r}))"
            )
    elif flag.pending is False and _sample(tx, sql, mark, "typeof(v) = 'text'") is not None:
        raise ConfigError(
            f"column {name!r} holds text; say which values it takes, "
            f"as in Flag({name!r}, pending='f', done='t')"
        )


def mark_spelling(tx: Tx, sql: Statements) -> Callable[[Any], Any]:
    """Return a function from a stored `scheduled_at` to a value that the mark should look like.

    The column's own values decide; failing those its type; failing that, the schedule's spelling.
    """
    table = sql.table
    if sql.marks is None or sql.marks.spelling is None:
        return lambda scheduled: None
    own = _sample(tx, sql, sql.marks.sql, "v IS NOT NULL")
    if (
        isinstance(own, str)
        and instants.in_numbered_zone(own, instants.zone_number(table.spec.zone)) is None
    ):
        own = None
    declared = table.as_declared(table.delivered)
    kind = table.delivered.type if declared is None else declared.type
    if getattr(kind, "date_only", False):
        kind = Date()
    elif isinstance(kind, TypeDecorator):
        kind = kind.impl_instance

    def like(scheduled: Any) -> Any:
        if own is not None:
            return own
        if isinstance(kind, Date):
            return _DATE
        if isinstance(kind, Integer | Float) or table.dialect.engine.name != "sqlite":
            number = 0 if isinstance(scheduled, str | None) else scheduled
            return int(number) if isinstance(kind, Integer) else float(number)
        has_time = scheduled is not None and not re.fullmatch(r"\d+-\d+-\d+", str(scheduled))
        return scheduled if has_time and not isinstance(kind, DateTime) else _DATE_TIME

    return like


def survey(tx: Tx, sql: Statements) -> tuple[Any, bool]:
    """Return a pending time, and whether others are spelt so that they sort differently."""
    assert sql.times
    spelling = sql.times.spelling
    rows = f"FROM {sql.table.name} WHERE {sql.pending} AND {sql.times.sql} IS NOT NULL"
    sample = tx.rows(
        f"SELECT {sql.times.sql}, {spelling} {rows} AND {sql.times.seconds} IS NOT NULL LIMIT 1"
    )
    # The ledger is asked only about the odd ones out.
    like, its = sample[0] if sample else (None, "none")
    odd = f"CASE WHEN {spelling} = :spelling THEN 1 = 0 ELSE {sql.free} END"
    params = {"spelling": its}
    if isinstance(like, str) and its is not None:  # the same test, at a quarter of the cost
        params["pattern"] = instants.pattern(like)
        odd = f"CASE WHEN {sql.times.sql} GLOB :pattern THEN 1 = 0 ELSE {odd} END"
    return like, bool(tx.rows(f"SELECT 1 {rows} AND {odd} LIMIT 1", params))
