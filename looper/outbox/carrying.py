"""Scans that carry each candidate's row, so that a claim need not read it a second time.

A row that was read before it was claimed may have been edited in between. Each database rules that
out in its own way: PostgreSQL locks and claims in the scan itself, SQLite says whether anyone has
committed since, and MariaDB claims a row only if its fingerprint is the same.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Column

from looper.outbox.dialects.mysql import MySQL
from looper.outbox.dialects.postgresql import PostgreSQL
from looper.outbox.statements import Statements


class Carrying:
    """In each result, a candidate's key, position and size come first, and its `columns` last.
    Those are incomplete if its size is over `:small`, so that a scan can't fill memory.

    Between them, PostgreSQL gives how many of the candidates it claimed, or NULL if it claimed none
    because together they exceed `:bytes`. MariaDB gives the fingerprint, and SQLite NULL.

    Attributes:
        scans: The statements, by the name of the scan.
        insert: Claims one row if it has this `:fingerprint`. None where there is no need.
    """

    def __init__(self, sql: Statements, columns: Sequence[Column[Any]]) -> None:
        self.insert: str | None = None
        names = [sql.table.column(column) for column in columns]
        if isinstance(sql.dialect, PostgreSQL):
            self.scans = {name: _fused(sql, name, names) for name in sql.scans}
            return
        between = "NULL"
        if isinstance(sql.dialect, MySQL):
            between = sql.dialect.join([f"coalesce(crc32({name}), -1)" for name in names] or ["0"])
            self.insert = sql.insert_where(f"AND {between} = :fingerprint")
        sizes = {name.lower(): size for name, size in sql.sizes.items()}
        values = [
            f"CASE WHEN {size} <= :small THEN {name} END"
            if (size := sizes.get(column.name.lower()))
            else name
            for name, column in zip(names, columns, strict=True)
        ]
        extra = [f"{value} AS value_{n}" for n, value in enumerate([between, *values])]
        self.scans = {name: sql.candidates(name, *extra) for name in sql.scans}
        if len(sql.table.pending_ranges()) > 1:
            self.scans = sql.peek  # a UNION may change the types of the values


def _fused(sql: Statements, scan: str, columns: list[str]) -> str:
    found = sql.candidates(
        scan,
        f"{sql.digest} AS digest",
        f"{sql.due} AS due",
        *(f"{column} AS value_{n}" for n, column in enumerate(columns)),
    )
    keys, fits = ", ".join(sql.key_names), "(SELECT fits FROM total)"
    values = "".join(
        f", CASE WHEN looper_size <= :small THEN value_{n} END" for n in range(len(columns))
    )
    return (
        f"WITH found AS MATERIALIZED ({found} {sql.dialect.lock_rows}), "
        "total AS (SELECT sum(looper_size) <= :bytes AS fits FROM found), "
        # The candidates' subquery read an older snapshot: only the insert says who won.
        f"won AS (INSERT {sql.entering(f'{keys}, coalesce(looper_at, -1), digest')} FROM found "
        f"WHERE due AND {fits} ON CONFLICT DO NOTHING RETURNING 1) "
        f"SELECT {keys}, looper_at, looper_size, "
        f"CASE WHEN {fits} THEN (SELECT count(*) FROM won) END{values} FROM found"
    )
