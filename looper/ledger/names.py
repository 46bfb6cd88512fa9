"""The ledger's name, which two pairs of a table and a column may both spell."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator

from sqlalchemy import MetaData, Table, inspect
from sqlalchemy.exc import DBAPIError

from looper.db.reflection import reflect
from looper.db.transaction import Transaction, escape
from looper.db.transactor import Transactor
from looper.ledger.schema import short_name
from looper.table.reflect import ReflectedTable


def usual_name(table: str, mark: str) -> str:
    return short_name(f"looper_{table}_{mark}")


def distinct_name(table: str, mark: str) -> str:
    suffix = hashlib.sha256(f"{table}\0{mark}".encode()).hexdigest()[:8]
    return short_name(f"looper_{table}_{mark}_{suffix}")


def name_in_metadata(metadata: MetaData, table: Table, mark: str) -> str:
    for name, column in _rivals(table.name, mark):
        rival = metadata.tables.get(f"{table.schema}.{name}" if table.schema else name)
        if rival is not None and any(each.name == column for each in rival.c):
            return distinct_name(table.name, mark)
    return usual_name(table.name, mark)


def name_in_database(tx: Transaction, table: ReflectedTable) -> str:
    schema, own, mark = table.facts.schema, table.label, table.mark_name
    tables = inspect(tx.connection).get_table_names(schema)
    contested = distinct_name(own, mark) in tables or any(
        name in tables and column in reflect(tx, schema, name)[0].c
        for name, column in _rivals(own, mark)
    )
    return distinct_name(own, mark) if contested else usual_name(own, mark)


def take_unshared_ledger(transactor: Transactor, ledger: Table, usual: str, stage: int) -> None:
    """Rename the ledger of the usual name, if it has only this outbox's entries.

    That is one step, so workers that are using it never miss each other's entries.
    """
    dialect, catalog = transactor.dialect, transactor.dialect.catalog
    others = (
        f"SELECT 1 FROM {dialect.quote(ledger.schema, usual)} WHERE digest NOT LIKE '{stage},%'"
    )

    def rename(tx: Transaction) -> None:
        has_table = functools.partial(catalog.has_table, tx.connection, ledger.schema)
        if has_table(usual) and not has_table(ledger.name) and not tx.rows(f"{others} LIMIT 1"):
            tx.write()
            tx.count(escape(catalog.rename_table(ledger.schema, usual, ledger.name)))

    if not transactor.nested:
        with contextlib.suppress(DBAPIError):  # another worker was first, or this role may not
            transactor.run(rename)


def leave_shared_ledger(transactor: Transactor, ledger: Table, usual: str, stage: int) -> None:
    """Move an outbox's entries from the ledger of the usual name, and drop that once it is empty.

    Workers that still use it then find it missing, and look at their table afresh.
    """
    dialect = transactor.dialect
    old, new = dialect.quote(ledger.schema, usual), dialect.quote(ledger.schema, ledger.name)
    own = f"digest LIKE '{stage},%'"
    moved = " AND ".join(f"_new.{key.name} = {old}.{key.name}" for key in ledger.primary_key)

    def move(tx: Transaction) -> bool:
        if not dialect.catalog.has_table(tx.connection, ledger.schema, usual):
            return False
        if tx.rows(f"SELECT 1 FROM {old} WHERE {own} LIMIT 1"):
            found, _ = reflect(tx, ledger.schema, usual)
            columns = ", ".join(column.name for column in ledger.c if column.name in found.c)
            tx.write()
            tx.count(
                f"INSERT INTO {new} ({columns}) SELECT {columns} FROM {old} "
                f"WHERE {own} AND NOT EXISTS (SELECT 1 FROM {new} _new WHERE {moved})"
            )
            tx.count(f"DELETE FROM {old} WHERE {own}")
        return not tx.rows(f"SELECT 1 FROM {old} LIMIT 1")

    if transactor.run(move) and not transactor.nested:
        with contextlib.suppress(DBAPIError):  # an empty table does no harm
            transactor.run(lambda tx: tx.count(f"DROP TABLE IF EXISTS {old}"))


def _rivals(table: str, mark: str) -> Iterator[tuple[str, str]]:
    """The other pairs that give the same name."""
    words = f"{table}_{mark}".split("_")
    for count in range(1, len(words)):
        name, column = "_".join(words[:count]), "_".join(words[count:])
        if name != table:
            yield name, column
