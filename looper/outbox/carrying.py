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

# The largest row to carry in a stock, which may never be used.
STOCKED_BYTES = 2000


class Carrying:
    """In each result, a candidate's key, position and size come first, and its `columns` last.

    Between them, PostgreSQL gives how many of the candidates it claimed. If together they exceed
    `:bytes` it claims none, and that count and the columns are NULL. SQLite gives NULL. MariaDB
    gives the fingerprint, and its columns are incomplete for a row over `STOCKED_BYTES`.

    Attributes:
        scans: The statements, by the name of the scan. Empty if this table's can't carry rows.
        singly: Whether only claims of one row use them, through `insert`.
        insert: Claims a row if it has this `:fingerprint`.
    """

    def __init__(self, sql: Statements, columns: Sequence[Column[Any]]) -> None:
        self.scans: dict[str, str] = {}
        self.singly, self.insert = isinstance(sql.dialect, MySQL), ""
        names = [sql.table.column(column) for column in columns]
        scans = sql.scans.keys() - {"sorted"}
        if isinstance(sql.dialect, PostgreSQL):
            self.scans = {scan: _fused(sql, scan, names) for scan in scans}
        # A sort would copy all the rows, and a UNION may change the types of their values.
        elif names and sql.table.indexed() and len(sql.table.pending_ranges()) == 1:
            extra = ["NULL", *names]
            if self.singly:
                fingerprint = sql.dialect.join([f"coalesce(crc32({name}), -1)" for name in names])
                self.insert = sql.insert_where(f"AND {fingerprint} = :fingerprint")
                extra = [fingerprint, *(_if_small(sql, column) for column in columns)]
            self.scans = {scan: sql.candidates(scan, *extra) for scan in scans}


def _if_small(sql: Statements, column: Column[Any]) -> str:
    sizes = {name.lower(): size for name, size in sql.sizes.items()}  # MariaDB ignores case
    name, size = sql.table.column(column), sizes.get(column.name.lower())
    return f"CASE WHEN {size} <= {STOCKED_BYTES} THEN {name} END" if size else name


def _fused(sql: Statements, scan: str, columns: list[str]) -> str:
    found = sql.candidates(
        scan,
        f"{sql.digest} AS digest",
        f"{sql.due} AS due",
        *(f"{column} AS value_{n}" for n, column in enumerate(columns)),
    )
    keys, fits = ", ".join(sql.key_names), "(SELECT fits FROM total)"
    values = "".join(f", CASE WHEN {fits} THEN value_{n} END" for n in range(len(columns)))
    return (
        f"WITH found AS MATERIALIZED ({found} {sql.dialect.lock_rows}), "
        "total AS (SELECT sum(looper_size) <= :bytes AS fits FROM found), "
        # The candidates' subquery read an older snapshot: only the insert says who won.
        f"won AS (INSERT {sql.entering(f'{keys}, coalesce(looper_at, -1), digest')} FROM found "
        f"WHERE due AND {fits} ON CONFLICT DO NOTHING RETURNING 1) "
        f"SELECT {keys}, looper_at, looper_size, "
        f"CASE WHEN {fits} THEN (SELECT count(*) FROM won) END{values} FROM found"
    )
