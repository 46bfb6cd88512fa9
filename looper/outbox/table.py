"""Match what the user said about a table with what the database holds."""

import warnings
from typing import Any

from sqlalchemy import (
    Column,
    Connection,
    Enum,
    MetaData,
    String,
    Table,
    Uuid,
    and_,
    exists,
    inspect,
    literal,
    literal_column,
    select,
    text,
    true,
)
from sqlalchemy.exc import NoSuchTableError, SAWarning, SQLAlchemyError

from looper import log
from looper.errors import ConfigError
from looper.outbox.dialects.base import Dialect, escape, unescape
from looper.outbox.schema import ledger_table, short_name
from looper.outbox.spec import Flag, Spec


class Description:
    """A table's columns and conditions, checked against the database.

    Attributes:
        real: The table as reflected. Its types decide how values are compared and written.
        declared: The table as the user declared it. Its types decide what a handler receives.
    """

    def __init__(self, spec: Spec[Any], dialect: Dialect, connection: Connection) -> None:
        self.spec, self.dialect = spec, dialect
        declared = declared_table(spec)
        self.real = _reflect(connection, spec, declared)
        self.declared = self.real if declared is None else declared
        self.label = str(self.real.name)
        schema = dialect.complete(connection, self.real)
        self.name = dialect.quote(schema, self.real.name)
        self.delivered = find_column(spec, self.real, spec.delivered_at, mark=True)
        self.scheduled = (
            find_column(spec, self.real, spec.scheduled_at) if spec.scheduled_at else None
        )
        self.keys = key_columns(self.real, self.scheduled)
        for key in self.keys:
            if type(key.type).__name__ in ("NullType", "BIT"):
                raise ConfigError(
                    f"the key {key.name!r} of {self.label!r} has a type that Looper can't use; "
                    "it takes integer, text, UUID, binary and time keys"
                )
        self.recycles_keys = dialect.recycles_keys(connection, self.real)
        self.untouched = dialect.untouched(connection, self.name)
        self.by_range = dialect.by_range(connection, self.real) if self.indexed() else ""
        self.ledger = ledger_table(MetaData(), self.real, schema, self.keys, self.delivered.name)
        self.where = self._where()
        self._pending, self.done = self._marks()

    def column(self, column: Column[Any]) -> str:
        return self.dialect.quote(self.real.name, column.name)

    def as_declared(self, column: Column[Any]) -> Column[Any] | None:
        return next((c for c in self.declared.c if c.name.lower() == column.name.lower()), None)

    def pending(self, *, qualified: bool = True) -> str:
        name = self.dialect.quote(self.real.name if qualified else None, self.delivered.name)
        return " OR ".join(f"{name} {test}" for test in self._pending).join("()")

    def pending_ranges(self) -> list[str]:
        """`pending`, in parts that the index has in order. With an OR, all would be sorted."""
        if not self.by_range:
            return [self.pending()]
        return [f"({self.column(self.delivered)} {test})" for test in self._pending]

    def index_ddl(self) -> str:
        """The index that lets a claim find due rows in order."""
        columns = self._index_columns()
        quote = self.dialect.quote
        index = quote(short_name(f"ix_{self.real.name}_{self.delivered.name}_due"))
        table = self.name
        if self.dialect.engine.name == "sqlite" and self.real.schema:
            index, table = f"{quote(self.real.schema)}.{index}", quote(self.real.name)
        ddl = f"CREATE INDEX {index} ON {table} ({', '.join(map(quote, columns))})"
        if self.dialect.partial_indexes:
            ddl += f" WHERE {self.pending(qualified=False)[1:-1]}"
        return unescape(ddl)

    def _index_columns(self) -> list[str]:
        mark = None if self.dialect.partial_indexes else self.delivered
        columns = (c for c in (mark, self.scheduled, *self.keys) if c is not None)
        return list(dict.fromkeys(column.name for column in columns))

    def ordered(self) -> bool:
        """Whether the schedule is in any index at all."""
        indexes: tuple[Any, ...] = (*self.real.indexes, self.real.primary_key)
        return self.scheduled is None or any(self.scheduled.name in i.columns for i in indexes)

    def indexed(self) -> bool:
        """Whether some index finds pending rows in order, without reading delivered ones."""
        first = self.keys[0] if self.scheduled is None else self.scheduled
        for index in self.real.indexes:
            names = [column.name for column in index.columns]
            partial = any(
                key.endswith("_where") and self.delivered.name in str(condition)
                for key, condition in index.kwargs.items()
            )
            if (partial and first.name in names) or (
                self.delivered.name in names
                and (
                    self.scheduled is None
                    or first.name in names[names.index(self.delivered.name) :]
                )
            ):
                return True
        return False

    def _marks(self) -> tuple[list[str], str | None]:
        """The tests for a pending row, and for a flag the value to write."""
        flag, column = self.spec.flag, self.delivered
        if flag is None:
            default = str(getattr(column.server_default, "arg", "")).strip("'")
            if not column.nullable or default == "0":
                raise ConfigError(
                    f"column {column.name!r} is NOT NULL or defaults to 0, "
                    "so no row would ever be due; "
                    f"for a flag, pass Outbox(delivered=Flag({column.name!r}))"
                )
            return ["IS NULL"], None
        tests = [] if flag.pending is None else [f"= {self._flag_value(flag, flag.pending)}"]
        if flag.pending is None or (flag.pending is False and column.nullable):
            tests.append("IS NULL")
        return tests, self._flag_value(flag, flag.done)

    def _flag_value(self, flag: Flag, value: Any) -> str:
        real, declared = self.delivered.type, self.as_declared(self.delivered)
        kind = real if declared is None else declared.type
        if isinstance(value, bool) and isinstance(real, String):
            raise ConfigError(
                f"column {flag.column!r} holds text; say which values it takes, "
                f"as in Flag({flag.column!r}, pending='new', done='sent')"
            )
        allowed = getattr(kind, "enums", None)
        if (
            allowed
            and isinstance(value, str)
            and value not in allowed
            and not hasattr(value, "name")
        ):
            raise ConfigError(
                f"column {flag.column!r} can't hold {value!r}; "
                f"give Flag one of: {', '.join(allowed)}"
            )
        if isinstance(value, bool) and type(real).__name__ != "BOOLEAN":
            return f"B'{value:d}'" if type(real).__name__ == "BIT" else f"{value:d}"
        typed = isinstance(kind, Enum) or not isinstance(value, str | int)
        return self._render(literal(value, kind if typed else None), "Flag's value")

    def _where(self) -> str:
        where, mapper = self.spec.condition(self.dialect.engine), self.spec.mapper
        conditions: list[Any] = [true()]
        if where is not None:
            # The line break ends any `--` comment.
            conditions.append(text(f"({escape(where)}\n)") if isinstance(where, str) else where)
        if mapper is not None and mapper.inherits:
            # Only rows of this subclass.
            if mapper.single and mapper.polymorphic_on is not None:
                kinds = [each.polymorphic_identity for each in mapper.self_and_descendants]
                conditions.append(mapper.polymorphic_on.in_(kinds))
            elif mapper.local_table is not self.declared and mapper.inherit_condition is not None:
                conditions.append(exists().where(mapper.inherit_condition))
        # Inside a SELECT, so that a subquery is tied to the row in hand.
        query: Any = select(literal_column("1")).select_from(self.declared).where(and_(*conditions))
        if len(query.get_final_froms()) > 1:
            raise ConfigError(
                f"where may use only columns of the {self.label!r} that was passed as the table; "
                "reach other tables with a subquery, such as exists() or .has()"
            )
        return f"({self._render(query, 'where').partition('WHERE ')[2]})"

    def _render(self, expression: Any, what: str) -> str:
        engine = self.dialect.engine
        schemas = engine.get_execution_options().get("schema_translate_map")
        try:
            compiled = expression.compile(
                engine,
                schema_translate_map=schemas,
                render_schema_translate=bool(schemas),
                compile_kwargs={"literal_binds": True},
            )
        except (SQLAlchemyError, LookupError) as error:
            raise ConfigError(f"{what} can't be written as SQL: {log.summary(error)}") from None
        sql = str(compiled)
        return escape(sql.replace("%%", "%") if "format" in engine.dialect.paramstyle else sql)


def declared_table(spec: Spec[Any]) -> Table | None:
    if spec.mapper is None:
        return spec.table if isinstance(spec.table, Table) else None
    tables = [table for table in spec.mapper.tables if isinstance(table, Table)]
    if not tables:
        raise ConfigError(f"{spec.table.__name__} is not mapped to a table; pass the table")
    # With joined inheritance, the one that has the mark.
    marks = [
        spec.mapper.columns.get(spec.delivered_at),
        *(t.c.get(spec.delivered_at) for t in tables),
    ]
    return next(
        (t for t in tables for mark in marks if getattr(mark, "table", None) is t), tables[0]
    )


def find_column(spec: Spec[Any], table: Table, name: str, *, mark: bool = False) -> Column[Any]:
    """Find a column by its name, by its ORM attribute's, or by its name in another case."""
    if spec.mapper is not None and name in spec.mapper.columns:
        name = spec.mapper.columns[name].name
    matches = [c for c in table.c if c.name == name] or [
        c for c in table.c if c.name.lower() == name.lower()
    ]
    if len(matches) != 1:
        option = "scheduled_at=..."
        if mark:
            option = "delivered=Flag(...)" if spec.flag else "delivered_at=..."
        other = "delivered=Flag(...) for a flag" if mark else "scheduled_at=None if it has no time"
        raise ConfigError(
            f"table {table.name!r} has no column {name!r}; pass Outbox({option}) with one of: "
            f"{', '.join(column.name for column in table.c)}"
            + ("" if mark and spec.flag else f" (or {other})")
        )
    return matches[0]


def key_columns(table: Table, scheduled: Column[Any] | None) -> list[Column[Any]]:
    keys = list(table.primary_key)
    if not keys:
        raise ConfigError(
            f"table {table.name!r} has no primary key, so its rows can't be told apart; "
            "add one, such as an id column"
        )
    # Partitioning forces the time into the key. A row that is rescheduled is still the same row.
    rest = [key for key in keys if key is not scheduled]
    return rest if len(rest) == 1 and _is_generated(rest[0]) else keys


def _is_generated(key: Column[Any]) -> bool:
    random = isinstance(key.type, Uuid) and key.server_default is not None
    return random or key.autoincrement is True or key.identity is not None


def _reflect(connection: Connection, spec: Spec[Any], declared: Table | None) -> Table:
    if declared is None:
        schema, _, name = spec.table.rpartition(".")
    else:
        schema, name = declared.schema, declared.name
    schemas = connection.get_execution_options().get("schema_translate_map") or {}
    schema = schemas.get(schema or None, schema or None)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SAWarning)  # of types and indexes that don't matter
            return Table(
                name, MetaData(), schema=schema, autoload_with=connection, resolve_fks=False
            )
    except NoSuchTableError:
        inspector = inspect(connection)
        names = (
            inspector.get_table_names(schema) if not schema or inspector.has_schema(schema) else []
        )
        found = ", ".join([n for n in sorted(names) if not n.startswith("looper_")][:20])
        url = connection.engine.url
        raise ConfigError(
            f"there is no table {f'{schema}.{name}' if schema else name!r} in {url.database!r}; "
            + (f"use one of: {found}" if found else "it has no tables there, so check the URL")
        ) from None
