"""All that is known of the user's table and its ledger, from one look at the database."""

from dataclasses import dataclass
from datetime import tzinfo

from sqlalchemy import MetaData, Table

from looper.db.times import TimeColumn
from looper.db.transaction import Transaction
from looper.db.types import UserColumn, UserRow
from looper.errors import ConfigError
from looper.ledger import names
from looper.ledger.schema import flow_table, ledger_table, short_name
from looper.table import zones
from looper.table.conditions import where_sql
from looper.table.indexes import Indexes
from looper.table.marks import Mark, mark_of
from looper.table.reflect import ReflectedTable
from looper.table.rows import Rows
from looper.table.spec import Spec


@dataclass(frozen=True)
class Target:
    """
    Attributes:
        zone: That of the table's times without one, if it is known.
        time_indexes: With `group_by`, what finds the groups that have due rows.
        definition: Equal to `definition_now` for as long as all of this holds.
    """

    table: ReflectedTable
    zone: tzinfo | None
    schedule: TimeColumn | None
    mark: Mark
    indexes: Indexes
    time_indexes: Indexes | None
    index_hint: str
    where: str
    rows: Rows
    ledger: Table
    flow: Table
    definition: str

    @classmethod
    def look_at(cls, spec: Spec[UserRow], tx: Transaction) -> "Target":
        table = ReflectedTable(spec, tx)
        zone, schedule = spec.zone, None
        if (column := table.scheduled) is not None:
            _refuse_other_text(table, tx, column)
            zone = zones.zone_of(table, tx, column)
            schedule = table.dialect.time_column(table.column(column), column, zone)
        mark, where = mark_of(table, tx, zone), _where(table)
        table.refuse_null_keys(tx, f"({' OR '.join(mark.pending)})")
        name, indexes = names.name_in_database(tx, table), Indexes(table, mark)
        schema, keys = table.facts.schema, table.key_columns
        return cls(
            table=table,
            zone=zone,
            schedule=schedule,
            mark=mark,
            indexes=indexes,
            time_indexes=Indexes(table, mark, by_time=True) if spec.group_by else None,
            index_hint=table.facts.index_hint if indexes.sufficient else "",
            where=where,
            rows=Rows(table),
            ledger=ledger_table(MetaData(), name, table.real, schema, keys, spec),
            flow=flow_table(MetaData(), schema),
            definition=_definition(tx, table, where),
        )

    def definition_now(self, tx: Transaction) -> str:
        table, where = self.table, self.where
        if table.spec.mapper is not None:  # its Session's listeners may have changed their mind
            where = _where(table)
        return "" if self.mark.is_outdated(tx) else _definition(tx, table, where)

    @property
    def own_tables(self) -> list[Table]:
        return [self.ledger, self.flow] if self.table.spec.gated else [self.ledger]

    def ledger_ddl(self) -> str:
        create = self.table.dialect.catalog.create_table
        return ";\n".join(statement for table in self.own_tables for statement in create(table))

    def index_ddl(self, *, only_missing: bool = False) -> str:
        """The statements for the indexes that claims need."""
        wanted = {"due": self.indexes}
        if self.time_indexes:
            wanted = {"groups": self.indexes, "due": self.time_indexes}
        return ";\n".join(
            indexes.ddl(short_name(f"ix_{self.table.label}_{self.table.mark_name}_{name}"))
            for name, indexes in wanted.items()
            if not (only_missing and indexes.sufficient)
        )

    def trigger_ddl(self) -> str | None:
        """The optional trigger that wakes workers, where the database has one."""
        table, name = self.table, short_name(f"{self.ledger.name}_notify")
        scheduled = None if table.scheduled is None else table.scheduled.name
        return table.dialect.catalog.notify_trigger(
            table.facts.schema, table.label, name, scheduled
        )


def _where(table: ReflectedTable) -> str:
    where = where_sql(table.spec, table.dialect.engine, table.declared)
    # A unique index allows NULL. A row that gets it later is counted as filtered, and stops none.
    nullable = [table.column(key) for key in table.key_columns if table.unique and key.nullable]
    return f"({where} AND {' IS NOT NULL AND '.join(nullable)} IS NOT NULL)" if nullable else where


def _refuse_other_text(table: ReflectedTable, tx: Transaction, column: UserColumn) -> None:
    times = table.dialect.time_column(table.column(column), column, None)
    if times.holds_no_times(table.sampler(tx, column)):
        raise ConfigError(
            f"column {column.name!r} holds text, and none of it is an ISO 8601 time; "
            "name another as scheduled_at, or pass scheduled_at=None if the table has no time"
        )


def _definition(tx: Transaction, table: ReflectedTable, where: str) -> str:
    return table.dialect.catalog.definition(tx, table.facts.schema, table.label) + where
