"""Write `where`, and whatever else hides rows from the application, as SQL on the table alone."""

from typing import TYPE_CHECKING

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Engine,
    Select,
    Table,
    event,
    literal_column,
    select,
    text,
)
from sqlalchemy.exc import SQLAlchemyError

from looper import log
from looper.db import scope
from looper.db.dialects import dialect_for
from looper.db.transaction import escape
from looper.db.types import UserRow
from looper.errors import ConfigError
from looper.table.spec import Spec

if TYPE_CHECKING:
    from sqlalchemy.orm import Mapper, ORMExecuteState

EVERY_ROW = "(1 = 1)"
# SQLAlchemy writes a whole query, and these show where its parts begin.
_SELECT, _WHERE = "looper_select", "looper_where"


def where_sql(spec: Spec[UserRow], engine: Engine, declared: Table) -> str:
    """The condition that a row is this outbox's."""
    where, mapper = spec.condition(engine), spec.mapper
    conditions: list[ColumnElement[bool]] = [literal_column(_WHERE)]
    if isinstance(where, str):
        # The line break ends any `--` comment.
        conditions.append(text(f"({escape(where)}\n)"))  # type: ignore[arg-type]
    elif where is not None:
        conditions.append(where)
    others = _other_tables(mapper, declared) if mapper else []
    plain: Select[UserRow] = (
        select(literal_column("1")).select_from(declared, *others).where(*conditions)
    )
    if len(plain.get_final_froms()) > 1 + len(others):
        raise ConfigError(
            f"where may use only columns of the {declared.name!r} that was passed as the table; "
            "reach other tables with a subquery, such as exists() or .has()"
        )
    query = plain if mapper is None else _as_the_application_sees(mapper).where(*conditions)
    sql = render(query.order_by(None).prefix_with(_SELECT), engine, "where")
    with_clause = sql.partition(f"SELECT {_SELECT}")[0]
    condition = f"({sql.rpartition('WHERE ' + _WHERE)[2].removeprefix(' AND ') or '1 = 1'})"
    if not (with_clause or others):
        return condition
    tables = [_name(table, engine) for table in others] or ["(SELECT 1 AS one) _one"]
    joins = [render(each, engine, "where") for each in _joins(mapper)] if mapper else []
    return (
        f"(EXISTS ({with_clause}SELECT 1 FROM {', '.join(tables)} "
        f"WHERE {' AND '.join([*joins, condition])}))"
    )


def render(element: ClauseElement, engine: Engine, what: str) -> str:
    """An expression as SQL, with its values written in."""
    schemas = engine.get_execution_options().get("schema_translate_map")
    try:
        sql = str(
            element.compile(
                engine,
                schema_translate_map=schemas,
                render_schema_translate=bool(schemas),
                compile_kwargs={"literal_binds": True},
            )
        )
    except (SQLAlchemyError, LookupError) as error:
        raise ConfigError(f"{what} can't be written as SQL: {log.summary(error)}") from None
    return escape(sql.replace("%%", "%") if "format" in engine.dialect.paramstyle else sql)


def _other_tables(mapper: "Mapper[UserRow]", declared: Table) -> list[Table]:
    """Those that a joined subclass's rows are also in."""
    tables = dict.fromkeys(each.local_table for each in mapper.iterate_to_root())
    joined = bool(_joins(mapper))
    return [t for t in tables if joined and isinstance(t, Table) and t is not declared]


def _joins(mapper: "Mapper[UserRow]") -> list[ColumnElement[bool]]:
    conditions = (each.inherit_condition for each in mapper.iterate_to_root())
    return [condition for condition in conditions if condition is not None]


def _name(table: Table, engine: Engine) -> str:
    schemas = engine.get_execution_options().get("schema_translate_map") or {}
    return dialect_for(engine).quote(schemas.get(table.schema, table.schema), table.name)


class _Seen(Exception):
    """Ends a query once the application's listeners have had their say."""


def _as_the_application_sees(mapper: "Mapper[UserRow]") -> Select[UserRow]:
    """A query for the class, with any criteria that the Session's listeners add."""
    from sqlalchemy.orm import Session, lazyload

    def stop(state: "ORMExecuteState") -> None:
        raise _Seen(state.statement)

    query = select(mapper.class_).options(lazyload("*"))
    if scope.current().filters_queries:
        with Session() as session, scope.current().entered():
            scope.current().lend_to(session)
            event.listen(session, "do_orm_execute", stop)
            try:
                session.execute(query)
            except _Seen as seen:
                (query,) = seen.args
    return query
