"""Create Looper's own tables, and bring those that exist up to the present format."""

from collections.abc import Callable, Sequence

from sqlalchemy import DateTime, Dialect, Enum, Integer, Numeric, String, Table
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.dialects import dialect_for
from looper.db.errors import ErrorKind, is_disconnect, reason
from looper.db.reflection import reflect
from looper.db.transaction import Deadline, Transaction, escape
from looper.db.transactor import Transactor
from looper.db.types import UserColumn, UserType
from looper.errors import ConfigError

_TRIES = 5
_INTEGER_BITS = {"TINYINT": 8, "SMALLINT": 16, "MEDIUMINT": 24, "INTEGER": 32, "BIGINT": 64}


def ensure(
    transactor: Transactor,
    table: Table,
    deadline: Deadline,
    then: Callable[[Transaction], None] = lambda tx: None,
    along_with: Sequence[Table] = (),
) -> None:
    """Create or upgrade `table`, and call `then` in the same transaction if that was needed.

    A role that may not gets a `ConfigError` with the DDL, which covers the tables that go
    `along_with` this one too. An outage raises as it is.
    """
    statements: list[str] = []

    def apply(tx: Transaction) -> None:
        statements[:] = [
            statement
            for each in (table, *along_with)
            for statement in changes(tx, each, temporary=transactor.nested)
        ]
        if statements:
            tx.write()
            for statement in statements:
                tx.count(escape(statement))
            then(tx)

    # Those who start together race, and each loser finds less to do when it looks again.
    for tries_left in reversed(range(_TRIES)):
        try:
            transactor.run(apply, deadline)
            break
        except DBAPIError as error:
            if not statements or is_disconnect(error):
                raise
            if not tries_left:
                if transactor.dialect.error_kind(error) is ErrorKind.UNEXPLAINED:
                    raise
                raise _needs_someone_else(table, statements, error) from None
    if statements and not _creates(statements):
        log.info("table.upgraded", table=table.name, ran="; ".join(statements))


def changes(tx: Transaction, table: Table, *, temporary: bool = False) -> list[str]:
    """The statements that would make the database's table serve as `table` does."""
    catalog = dialect_for(tx.connection.engine).catalog
    if not catalog.has_table(tx.connection, table.schema, table.name):
        return catalog.create_table(table, temporary=temporary)
    found, facts = reflect(tx, table.schema, table.name)
    if set(found.primary_key.columns.keys()) != set(table.primary_key.columns.keys()):
        ddl = [f"DROP TABLE {catalog.name_of(table)}", *catalog.create_table(table)]
        raise ConfigError(
            f"{table.name} was made for another primary key; stop the workers and run this, "
            f"which forgets attempts and parked rows:\n{_script(ddl)}"
        )
    statements = []
    for column in table.c:
        if column.name not in found.c:
            statements.append(catalog.add_column(column, _value_for_old_rows(column)))
        elif column.name in facts.rewritten or (
            column.primary_key
            and not _holds(found.c[column.name].type, column.type, catalog.driver)
        ):
            statements += catalog.change_column(column)
    known = {index.name for index in found.indexes}
    missing = [index for index in table.indexes if index.name not in known]
    statements += sorted(map(catalog.create_index, missing))
    if statements and temporary and catalog.ddl_commits:
        return catalog.create_table(table, temporary=True)  # which hides the one that is there
    return statements


def _holds(actual: UserType, wanted: UserType, driver: Dialect) -> bool:
    """Whether a column of the first type stores and compares every value as the second does."""
    actual_sql, wanted_sql = actual.compile(driver), wanted.compile(driver)
    if actual_sql == wanted_sql:
        return True
    if isinstance(actual, Integer) and isinstance(wanted, Integer):
        has, needs = integer_range(actual_sql), integer_range(wanted_sql)
        return has.start <= needs.start and has.stop >= needs.stop
    if isinstance(actual, Enum) or isinstance(wanted, Enum):
        return False
    if isinstance(actual, String) and isinstance(wanted, String):
        long_enough = actual.length is None or actual.length >= (wanted.length or float("inf"))
        collation = getattr(wanted.dialect_impl(driver), "collation", None)
        return long_enough and actual.collation == collation
    return (
        not isinstance(wanted, DateTime | Numeric)
        and isinstance(actual, type(wanted))
        and (getattr(actual, "length", None) is None)
    )


def integer_range(sql: str) -> range:
    bits = next((bits for name, bits in _INTEGER_BITS.items() if sql.startswith(name)), 32)
    return range(2**bits) if "UNSIGNED" in sql else range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def _value_for_old_rows(column: UserColumn) -> str | None:
    if column.nullable or column.server_default is not None:
        return None
    if isinstance(column.type, DateTime):
        return "'2000-01-01 00:00:00'"
    return "''" if isinstance(column.type, String) else "0"


def _creates(statements: list[str]) -> bool:
    return statements[0].startswith(("CREATE TABLE", "CREATE TEMPORARY"))


def _needs_someone_else(table: Table, statements: list[str], error: DBAPIError) -> ConfigError:
    verb = "create" if _creates(statements) else "upgrade"
    return ConfigError(
        f"can't {verb} {table.name} ({reason(error)}); have someone with the right run this, "
        f"and grant access to it:\n{_script(statements)}"
    )


def _script(statements: list[str]) -> str:
    return "\n".join(f"{statement};" for statement in statements)
