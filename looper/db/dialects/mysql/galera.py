"""A MariaDB server may be one node of a Galera cluster, in which every node takes writes.

Locks stay on their node. Of two transactions that *write* one row on different nodes, the second to
commit fails as if in a deadlock. And a node applies the others' commits a little late.
"""

import weakref
from collections.abc import Sequence

from sqlalchemy import Connection, Dialect

from looper.db.transaction import cursor_of, raise_wrapped
from looper.db.types import DriverRow

# A transaction's first statement, of whatever kind, waits for all that the cluster has committed.
CATCH_UP = "wsrep_sync_wait = 15"

# By engine, since an application may open a connection for each transaction.
_leads_to_node: weakref.WeakKeyDictionary[Dialect, bool] = weakref.WeakKeyDictionary()


def detect(connection: Connection) -> bool:
    """Whether this connection's server is a node, which it may have become at a restart."""
    info = connection.info
    if "looper_galera" not in info:
        found = _ask(connection, "SHOW VARIABLES LIKE 'wsrep_on'")  # some builds don't have it
        info["looper_galera"] = any(value == "ON" for _, value in found)
        _leads_to_node[connection.dialect] = info["looper_galera"]
    return bool(info["looper_galera"])


def is_node(connection: Connection) -> bool:
    """What the engine's last connection to be asked has said."""
    known = _leads_to_node.get(connection.dialect)
    return detect(connection) if known is None else known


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
