"""All that is known of the user's table and its ledger, from one look at the database."""

from dataclasses import dataclass
from datetime import tzinfo

from sqlalchemy import MetaData, Table

from looper.db.times import TimeColumn
from looper.db.transaction import Transaction, unescape
from looper.db.types import UserRow
from looper.ledger import names
from looper.ledger.schema import ledger_table, short_name
from looper.table import zones
from looper.table.conditions import where_sql
from looper.table.marks import Mark, mark_of
from looper.table.reflect import ReflectedTable
from looper.table.rows import Rows
from looper.table.spec import Spec


@dataclass(frozen=True)
class Target:
    """
    Attributes:
        zone: That of the table's times without one, if it is known.
        definition: Equal to `definition_now` for as long as all of this holds.
    """

    table: ReflectedTable
    zone: tzinfo | None
    schedule: TimeColumn | None
    mark: Mark
    where: str
    rows: Rows
    ledger: Table
    definition: str

    @classmethod
    def look_at(cls, spec: Spec[UserRow], tx: Transaction) -> "Target":
        table = ReflectedTable(spec, tx)
        table.refuse_null_keys(tx)
        zone, schedule = spec.zone, None
        if (column := table.scheduled) is not None:
            zone = zones.zone_of(table, tx, column)
            schedule = table.dialect.time_column(table.column(column), column, zone)
        where = where_sql(spec, table.dialect.engine, table.declared)
        name = names.name_in_database(tx, table)
        return cls(
            table=table,
            zone=zone,
            schedule=schedule,
            mark=mark_of(table, tx, zone),
            where=where,
            rows=Rows(table),
            ledger=ledger_table(
                MetaData(), name, table.real, table.facts.schema, table.key_columns
            ),
            definition=_definition(tx, table, where),
        )

    def definition_now(self, tx: Transaction) -> str:
        table, where = self.table, self.where
        if table.spec.mapper is not None:  # its Session's listeners may have changed their mind
            where = where_sql(table.spec, table.dialect.engine, table.declared)
        return "" if self.mark.is_outdated(tx) else _definition(tx, table, where)

    def ledger_ddl(self) -> str:
        return ";\n".join(self.table.dialect.catalog.create_table(self.ledger))

    def index_ddl(self) -> str:
        """The index that lets a claim find due rows in order."""
        table, catalog = self.table, self.table.dialect.catalog
        first = None if catalog.partial_indexes else table.delivered
        columns = [c.name for c in (first, table.scheduled, *table.key_columns) if c is not None]
        name = short_name(f"ix_{table.label}_{table.delivered.name}_due")
        ddl = catalog.due_index(table.facts.schema, table.label, name, list(dict.fromkeys(columns)))
        pending = unescape(self.mark.any_of(self.mark.pending_tests, self.mark.name))[1:-1]
        return f"{ddl} WHERE {pending}" if catalog.partial_indexes else ddl

    def trigger_ddl(self) -> str | None:
        """The optional trigger that wakes workers, where the database has one."""
        table, name = self.table, short_name(f"{self.ledger.name}_notify")
        scheduled = None if table.scheduled is None else table.scheduled.name
        return table.dialect.catalog.notify_trigger(
            table.facts.schema, table.label, name, scheduled
        )


def _definition(tx: Transaction, table: ReflectedTable, where: str) -> str:
    return table.dialect.catalog.definition(tx, table.facts.schema, table.label) + where
