"""Priorities and groups cost a worker nothing until some task has one."""

import contextlib
from typing import NamedTuple

from sqlalchemy.exc import DBAPIError

from looper.db.dialects import dialect_for
from looper.db.errors import Busy
from looper.db.transaction import Deadline, Transaction, escape
from looper.db.transactor import Transactor
from looper.db.types import UserRow
from looper.ledger.target import Target
from looper.table.spec import Spec
from looper.tasks.schema import NAME, tasks


class Uses(NamedTuple):
    priorities: bool = False
    groups: bool = False


def in_use(tx: Transaction, known: Uses) -> Uses:
    """Add what the stored tasks show. The table must have the columns."""
    table = dialect_for(tx.connection.engine).quote(tx.connection.schema_for_object(tasks), NAME)

    def has(column: str, test: str) -> bool:
        query = f"SELECT 1 FROM {table} WHERE {column} {test} ORDER BY {column} LIMIT 1"
        return bool(tx.rows(query))

    priorities = known.priorities or has("priority", "<> 0")
    return Uses(priorities, known.groups or has("group_name", "IS NOT NULL"))


def add_indexes(transactor: Transactor, spec: Spec[UserRow], deadline: Deadline) -> None:
    """If another worker is first, that does as well. If none may, opening gives the DDL."""

    def add(tx: Transaction) -> None:
        ddl = Target.look_at(spec, tx).index_ddl(only_missing=True)
        for statement in filter(None, ddl.split(";")):
            tx.write()
            tx.count(escape(statement))

    if not transactor.borrowed:
        with contextlib.suppress(DBAPIError, Busy):
            transactor.run(add, deadline)
