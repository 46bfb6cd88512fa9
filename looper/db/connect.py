"""Choose the transactor for a database."""

from collections.abc import Callable

from sqlalchemy import Engine

from looper.db.borrowed import BorrowedConnection
from looper.db.pool import OwnPool
from looper.db.resolve import single_connection
from looper.db.transactor import Transactor


def transactor_for(
    engine: Engine, patience: float, find_again: Callable[[], Engine] | None = None
) -> Transactor:
    """Connections of Looper's own, unless no second connection would see the rows."""
    if single_connection(engine.url):
        return BorrowedConnection(engine)
    return OwnPool(engine, patience, find_again)
