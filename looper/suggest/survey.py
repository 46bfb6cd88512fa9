"""Look at a database: which tables are likely, and a draft for one of them."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sqlalchemy import MetaData, Table, inspect
from sqlalchemy.exc import NoSuchTableError, SAWarning

from looper.db import reflection
from looper.db.connect import transactor_for
from looper.db.resolve import Database, resolve
from looper.db.transaction import Transaction
from looper.errors import ConfigError
from looper.suggest import mark, rows, sample, schedule, words
from looper.suggest.draft import Draft

T = TypeVar("T")

_PATIENCE = 30
_OWN_PREFIX = "looper_"


@dataclass(frozen=True)
class Likely:
    table: str
    signs: list[str]


def likely_tables(db: Database) -> list[Likely]:
    """By names alone, the likeliest first. No row is read."""
    tables = _read(db, lambda tx: inspect(tx.connection).get_multi_columns())
    found = [
        Likely(name, signs)
        for (_, name), columns in tables.items()
        if not name.startswith(_OWN_PREFIX)
        and (signs := _signs(name, [column["name"] for column in columns]))
    ]
    return sorted(found, key=lambda each: (-len(each.signs), each.table))


def draft_for(db: Database, name: str) -> Draft:
    return _read(db, lambda tx: _draft(tx, name))


def _read(db: Database, look: Callable[[Transaction], T]) -> T:
    transactor = transactor_for(resolve(db).engine, _PATIENCE)
    # SQLAlchemy warns of each type that it does not know.
    quietly = warnings.catch_warnings(action="ignore", category=SAWarning)
    with contextlib.closing(transactor), quietly:
        return transactor.run(look)


def _signs(table: str, columns: Sequence[str]) -> list[str]:
    """What speaks for a table, or nothing if that is too little. Most tables have a status."""

    def first(role: str, stems: Sequence[str], among: Sequence[str] = columns) -> list[str]:
        return [f"{role} {name!r}" for name in among if words.fits(name, stems)][:1]

    times = [name for name in columns if words.sounds_like_a_time(name)]
    nouns = {word.removesuffix("s") for word in words.split(table)}
    is_queue = any(word in table.lower() for word in words.QUEUE_TABLES)
    is_message = not nouns.isdisjoint(words.MESSAGE_TABLES)
    strong = first("schedule", words.SCHEDULE, times)
    strong += first("mark", (*words.DONE, *words.NOT_DONE))
    weak = first("status", words.STATUS) + first("attempts", words.ATTEMPTS)
    weak += first("priority", words.PRIORITY)
    named = ["its name"] if is_queue or is_message else []
    return named + strong + weak if is_queue or strong or len(named + weak) > 1 else []


def _draft(tx: Transaction, name: str) -> Draft:
    draft = Draft(name)
    table = _reflect(tx, draft)
    key = rows.declare_key(draft, table)
    found = sample.take(tx, table, key)
    whole = found.size < 2 * sample.ROWS
    read = f"All {found.size} rows were" if whole else f"A sample of {found.size} rows was"
    draft.evidence.insert(0, f"{read} read.")
    scheduled = schedule.declare(draft, found)
    mark.declare(draft, found, scheduled)
    if not draft.obstacles:
        schedule.declare_zone(draft, tx)
    if scheduled is not None:
        schedule.declare_null(draft, found, scheduled)
    schedule.ask_about_other_times(draft, found, scheduled)
    rows.declare_order(draft, found, key)
    rows.ask_about_conditions(draft, found)
    rows.ask_about_version(draft, found)
    return draft


def _reflect(tx: Transaction, draft: Draft) -> Table:
    schema, _, name = draft.table.rpartition(".")
    try:
        return reflection.reflect(tx, schema or None, name)[0]
    except NoSuchTableError:
        raise ConfigError(
            f"there is no table {draft.table!r}; leave it out to list the likely ones"
        ) from None
    except ConfigError as error:  # as for a table without transactions
        draft.obstacles.append(str(error))
        return Table(
            name, MetaData(), schema=schema or None, autoload_with=tx.connection, resolve_fks=False
        )
