"""Write the entries for one page of candidates, as far as the batch has room.

Each function returns the candidates that it tried, and how many of them got a new entry. If all
did, and their rows came with them, it adds those to the batch.
"""

import contextlib
from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from looper.outbox.batch import Batch
from looper.outbox.carrying import STOCKED_BYTES
from looper.outbox.dialects.sqlite import SQLite
from looper.outbox.link import Tx
from looper.outbox.rows import is_undecodable
from looper.outbox.statements import Statements

Taken = tuple[Sequence[Any], int]
Params = dict[str, Any]


class Undecodable(Exception):
    """The result of a carrying scan could not be read, so its keys are not known either."""


def carry(sql: Statements, tx: Tx, batch: Batch, scan: str, params: Params) -> Sequence[Any]:
    """Run a scan that carries its rows."""
    query = batch.source.carrying.scans[scan]

    def until_full(cursor: Any) -> list[Any]:
        found, left, size = [], batch.bytes, len(sql.key_names) + 1
        try:
            for row in cursor:
                found.append(row)
                if (left := left - row[size]) < 0:
                    break
        finally:
            cursor.execute("")  # ends the query, which would else keep its read lock
        return found

    try:
        if isinstance(sql.dialect, SQLite):  # it reads each row only when asked for it
            return tx.read(query, params, until_full)
        return tx.rows(query, params | {"bytes": min(batch.bytes, 1e18)})
    except Exception as error:
        if is_undecodable(error):
            raise Undecodable from None
        raise


def take_carried(
    sql: Statements, tx: Tx, batch: Batch, params: Params, stock: deque[Any], version: Any
) -> Taken:
    """Take the whole of a stock that was just carried, at this `version` of the database."""
    found, width = list(stock), len(sql.key_names)
    size = sum(map(itemgetter(width + 1), found))
    if not found or size > batch.bytes:
        return take_stock(sql, tx, batch, params, stock)
    stock.clear()
    batch.bytes -= size
    if (won := found[0][width + 2]) is None:
        won = _insert(sql, tx, sql.insert, found, params)
    if won == len(found) and version == (sql.version and tx.scalar(sql.version)):
        _adopt(sql, batch, found)
    return found, won


def take_stock(sql: Statements, tx: Tx, batch: Batch, params: Params, stock: deque[Any]) -> Taken:
    """Take from candidates that were found earlier."""
    found, width = [], len(sql.key_names)
    for _ in range(min(batch.room, len(stock))):
        found.append(row := stock.popleft())
        batch.bytes -= row[width + 1]
        if batch.bytes <= 0:
            break
    if not found:
        return [], 0
    carrying, first = batch.source.carrying, found[0]
    if carrying.singly and len(found) == 1 and len(first) > width + 2:
        won = _insert(sql, tx, carrying.insert, found, params | {"fingerprint": first[width + 2]})
        if won and first[width + 1] <= STOCKED_BYTES:
            _adopt(sql, batch, found)
        return found, won
    return found, _insert(sql, tx, sql.insert, found, params)


def _insert(sql: Statements, tx: Tx, insert: str, found: Sequence[Any], params: Params) -> int:
    tx.write()
    return tx.count(insert, sql.many(sql.keys_of(found), unreadable=0) | params)


def _adopt(sql: Statements, batch: Batch, found: Sequence[Any]) -> None:
    """Add the carried rows to the batch. Any that it is left without are loaded afterwards."""
    skip = len(sql.key_names) + 3
    if len(batch.rows) == len(batch.keys) and len(found[0]) > skip:
        with contextlib.suppress(Exception):  # the load will find the row that is at fault
            batch.rows += batch.source.decode(found, skip)
