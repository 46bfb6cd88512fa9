"""Rows with random keys or times are on a page each, so a batch outgrows SQLite's defaults."""

from sqlalchemy import Connection

from looper.db.dialects.sqlite.drivers import execute

_MANY_ROWS = 200
_CACHE_BYTES, _LOG_BYTES = 32_000_000, 64_000_000
_USUAL_LOG_PAGES = 1000


def make_room(connection: Connection, rows: int) -> None:
    """Enlarge the cache and the log of a connection of Looper's own, once it takes many rows."""
    info = connection.info
    if rows < _MANY_ROWS or "looper_own" not in info or "looper_roomy" in info:
        return
    info["looper_roomy"] = True
    execute(connection, f"PRAGMA cache_size = -{_CACHE_BYTES // 1024}")
    # Or each commit would bring a checkpoint. An application that chose otherwise has its reasons.
    if execute(connection, "PRAGMA wal_autocheckpoint") == [(_USUAL_LOG_PAGES,)]:
        ((page_size,),) = execute(connection, "PRAGMA page_size")
        execute(connection, f"PRAGMA wal_autocheckpoint = {_LOG_BYTES // page_size}")
