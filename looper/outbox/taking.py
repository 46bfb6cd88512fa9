"""Write the entries for one page of candidates, as far as the batch has room.

Each function returns the candidates that it tried, and how many of them got a new entry. If all
did, and their rows came with them, it adds those to the batch.
"""

from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from looper.outbox.batch import Batch
from looper.outbox.link import Tx
from looper.outbox.rows import is_undecodable
from looper.outbox.statements import Statements

Taken = tuple[Sequence[Any], int]
Params = dict[str, Any]

_STOCKED_BYTES = 2000  # the largest row to carry in a stock that may never be used


class Undecodable(Exception):
    """The result of a carrying scan could not be read, so its keys are not known either."""


def carry(tx: Tx, batch: Batch, scan: str, params: Params) -> Sequence[Any]:
    """Run a scan that carries its rows."""
    limits = {"bytes": min(batch.bytes, 1e15), "small": _small(batch)}
    try:
        return tx.rows(batch.source.carrying.scans[scan], params | limits)
    except Exception as error:
        if is_undecodable(error):
            raise Undecodable from None
        raise


def _small(batch: Batch) -> float:
    """The size of the largest row to carry: twice its share of the batch."""
    if batch.source.carrying.insert:
        return _STOCKED_BYTES
    return 2 * min(batch.bytes, 1e15) / batch.room


def take_carried(
    sql: Statements, tx: Tx, batch: Batch, params: Params, stock: deque[Any], version: Any
) -> Taken:
    """Take the whole of a stock that was just carried, at this `version` of the database."""
    found, width = list(stock), len(sql.key_names)
    size = sum(map(itemgetter(width + 1), found))
    if not found or size > batch.bytes:
        return take_stock(sql, tx, batch, params, stock)
    stock.clear()
    small = _small(batch)
    batch.bytes -= size
    if (won := found[0][width + 2]) is None:
        won = _insert(sql, tx, sql.insert, found, params)
    if won == len(found) and version == (sql.version and tx.scalar(sql.version)):
        _adopt(sql, tx, batch, found, small)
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
    if (insert := batch.source.carrying.insert) and len(found) == 1 and len(row) > width + 2:
        if won := _insert(sql, tx, insert, found, params | {"fingerprint": row[width + 2]}):
            _adopt(sql, tx, batch, found, _STOCKED_BYTES)
        return found, won
    return found, _insert(sql, tx, sql.insert, found, params)


def _insert(sql: Statements, tx: Tx, insert: str, found: Sequence[Any], params: Params) -> int:
    tx.write()
    return tx.count(insert, sql.many(sql.keys_of(found), unreadable=0) | params)


def _adopt(sql: Statements, tx: Tx, batch: Batch, found: Sequence[Any], small: float) -> None:
    """Add the carried rows to the batch. Any that it is left without are loaded afterwards."""
    width = len(sql.key_names)
    if len(batch.rows) < len(batch.keys) or len(found[0]) == width + 3:
        return
    try:
        rows = batch.source.decode(found, width + 3)
    except Exception:
        return  # the load will find the row that is at fault
    if max(map(itemgetter(width + 1), found)) > small:
        large = [n for n, row in enumerate(found) if row[width + 1] > small]
        loaded = batch.source.load(tx, sql.keys_of([found[n] for n in large]))
        for n, row in zip(large, loaded, strict=True):
            rows[n] = row
    batch.rows += rows
