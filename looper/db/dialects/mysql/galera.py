"""A MariaDB server may be one node of a Galera cluster, in which every node takes writes.

Locks stay on their node. Of two transactions that *write* one row on different nodes, the second to
commit fails as if in a deadlock. And a node applies the others' commits a little late.
"""

from collections.abc import Sequence

from sqlalchemy import Connection

from looper.db.transaction import cursor_of, raise_wrapped
from looper.db.types import DriverRow

# A transaction's first statement, of whatever kind, waits for all that the cluster has committed.
CATCH_UP = "wsrep_sync_wait = 15"


def is_node(connection: Connection) -> bool:
    if "looper_galera" not in connection.info:
        found = _ask(connection, "SHOW VARIABLES LIKE 'wsrep_on'")  # some builds don't have it
        connection.info["looper_galera"] = any(value == "ON" for _, value in found)
    return bool(connection.info["looper_galera"])


def catch_up(connection: Connection) -> None:
    """As `CATCH_UP`, but once, so that a connection of the application's stays as it was."""
    if is_node(connection):
        _ask(connection, f"SET STATEMENT {CATCH_UP} FOR SELECT 1")


def _ask(connection: Connection, query: str) -> Sequence[DriverRow]:
    try:
        cursor = cursor_of(connection)
        cursor.execute(query)
        return list(cursor.fetchall())
    except connection.dialect.loaded_dbapi.Error as error:
        raise_wrapped(connection, error)
