"""PostgreSQL's catalog."""

import re
from collections.abc import Sequence
from datetime import tzinfo

from sqlalchemy import DateTime, Numeric, String, Table

from looper.db.dialects.base.catalog import Catalog, SessionZone, TableFacts
from looper.db.transaction import Transaction, unescape
from looper.db.types import UserColumn

_THE_TABLE = "to_regclass(CAST(:name AS text))"
_BASE_TYPES = f"""
    WITH RECURSIVE resolved(name, type, modifier, depth) AS (
        SELECT attname, atttypid, atttypmod, 0 FROM pg_attribute WHERE attrelid = {_THE_TABLE}
        UNION ALL
        SELECT name, typbasetype, typtypmod, depth + 1
        FROM resolved JOIN pg_type ON pg_type.oid = type WHERE typtype = 'd'
    )
    SELECT name, format_type(type, modifier) FROM resolved WHERE depth > 0 ORDER BY depth
"""
_DEFINITION = f"""
    SELECT concat(
        (SELECT string_agg(concat_ws(' ', attrelid, attname, atttypid, atttypmod, attcollation,
                attnotnull, atthasdef), ',' ORDER BY attnum)
            FROM pg_attribute WHERE attrelid = {_THE_TABLE} AND attnum > 0),
        (SELECT string_agg(concat(' ', indexrelid), ',' ORDER BY indexrelid)
            FROM pg_index WHERE indrelid = {_THE_TABLE} AND indisvalid),
        (SELECT relrowsecurity FROM pg_class WHERE oid = {_THE_TABLE})
    )
"""


class PostgreSQLCatalog(Catalog):
    def complete(self, tx: Transaction, table: Table) -> TableFacts:
        name = {"name": self.name_of(table)}
        if any(hasattr(column.type, "data_type") for column in table.c):
            bases = {column: base for column, base in tx.rows(_BASE_TYPES, name)}
            for column, base in bases.items():
                _resolve_domain(table.c[column], base)
        ((schema, hides_rows),) = tx.rows(
            "SELECT nspname, row_security_active(pg_class.oid) FROM pg_class "
            f"JOIN pg_namespace n ON n.oid = relnamespace WHERE pg_class.oid = {_THE_TABLE}",
            name,
        )
        return TableFacts(schema, hides_rows=hides_rows)

    def definition(self, tx: Transaction, schema: str | None, name: str) -> str:
        return str(tx.scalar(_DEFINITION, {"name": unescape(self.quote(schema, name))}))

    def may_read(self, tx: Transaction, schema: str | None, name: str) -> bool:
        query = f"SELECT has_table_privilege({_THE_TABLE}, 'SELECT')"
        return bool(tx.scalar(query, {"name": unescape(self.quote(schema, name))}))

    def namespace(self, tx: Transaction) -> str:
        return str(tx.scalar("SELECT CAST(current_schemas(false) AS text)"))

    def session_zone(self, tx: Transaction, instants: Sequence[int]) -> SessionZone:
        offsets = ", ".join(f"date_part('timezone', to_timestamp({at:d}))" for at in instants)
        ((name, *seconds),) = tx.rows(f"SELECT current_setting('TimeZone'), {offsets}")
        return SessionZone(name, list(map(round, seconds)))

    def zone_of_aware_values(self, zone: tzinfo) -> tzinfo | None:
        return None

    def change_column(self, column: UserColumn) -> list[str]:
        name, kind = column.name, column.type.compile(self.driver)
        plain = kind.partition(" COLLATE ")[0]
        return [
            f"ALTER TABLE {self.name_of(column.table)} ALTER COLUMN {name} TYPE {kind} "
            f"USING CAST(CAST({name} AS text) AS {plain})"
        ]

    def notify_trigger(
        self, schema: str | None, table: str, name: str, scheduled: str | None
    ) -> str | None:
        function = self.quote(schema, "looper_notify")
        events = "INSERT" if scheduled is None else f"INSERT OR UPDATE OF {self.quote(scheduled)}"
        # Once for each statement: for each row, it would cut the rate of inserts to a third.
        return unescape(
            f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql AS $$\n"
            "BEGIN PERFORM pg_notify('looper_' || TG_RELID, ''); RETURN NULL; END $$;\n"
            f"CREATE TRIGGER {self.quote(name)} AFTER {events} ON {self.quote(schema, table)}\n"
            f"FOR EACH STATEMENT EXECUTE FUNCTION {function}()"
        )


def _resolve_domain(column: UserColumn, base: str) -> None:
    """Give a column its domain's base type. Reflection drops all from the first bracket on."""
    kind = column.type
    while hasattr(kind, "data_type"):
        kind = kind.data_type
    sizes = [int(digits) for digits in re.findall(r"\d+", base)]
    size, scale, *_ = *sizes, None, None
    if isinstance(kind, DateTime):
        kind = type(kind)(timezone="with time zone" in base, precision=size)  # type: ignore[call-arg]
    elif isinstance(kind, String) and base.startswith("character"):
        kind = type(kind)(size, kind.collation)
    elif isinstance(kind, Numeric) and base.startswith("numeric"):
        kind = type(kind)(size, scale)
    column.type = kind
