"""`looper table`: look inside, and repair. SQLAlchemy is imported only when a command runs."""

import contextlib
import csv
import io
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from looper import log
from looper.cli.common import (
    F,
    json_option,
    one_line,
    plain,
    say,
    say_fields,
    say_json,
    script,
    span,
    the_one,
    with_options,
)
from looper.errors import ConfigError, LooperError
from looper.hosting.config.options import flag
from looper.hosting.process import targets

if TYPE_CHECKING:
    from looper.outbox.ledger import Ledger
    from looper.outbox.reports import Failure

_KEYS_SHOWN = 10
_DESCRIBING = {
    "table": ("NAME", "The table, in place of a TARGET."),
    "db": ("URL", "Its database. Or set LOOPER_DB, which keeps a password out of `ps`."),
    "scheduled_at": ("COLUMN", "When a row is due (scheduled_at), or '' if there is none."),
    "delivered_at": ("COLUMN", "When it was delivered (delivered_at)."),
    "flag": ("COLUMN", "A flag or status column, in place of that."),
    "pending": ("VALUE", "The flag's value for a row that waits."),
    "done": ("VALUE", "The flag's value for a delivered row."),
    "where": ("SQL", "Only rows that match."),
    "timezone": ("ZONE", "The zone of times that are stored without one (UTC)."),
}
_AS_OPTIONS = (
    "here those are --scheduled-at COLUMN (or ''), --delivered-at COLUMN, "
    "and --flag COLUMN with --pending and --done"
)


def _with_table(command: F) -> F:
    command = with_options("directory")(command)
    for name, (metavar, text) in reversed(_DESCRIBING.items()):
        command = click.option(flag(name), metavar=metavar, help=text)(command)
    return command


@click.group()
def table() -> None:
    """Look at a worker's table, and retry rows.

    Name a TARGET, or give --db and --table. Only `retry` writes.
    """


@table.command()
@click.argument("words", metavar="[TARGET]", nargs=-1)
@_with_table
@json_option
def status(words: Sequence[str], as_json: bool, **options: Any) -> None:
    """Show counts, lag, who holds what, and a missing index."""
    from looper.outbox import reports

    with _opened(words, options, keys=False) as (ledger, _):
        counts = vars(ledger.link.run(lambda tx: reports.status(ledger, tx)))
        holders = ledger.link.run(lambda tx: reports.holders(ledger, tx))
    index = None if ledger.sql.table.indexed() else f"{ledger.sql.table.index_ddl()};"
    if as_json:
        return say_json(
            {"table": ledger.label, **counts, "holders": holders, "missing_index": index}
        )
    say(ledger.label)
    say_fields([*(counts | {"lag": span(counts["lag"])}).items()])
    for holder, keys in holders.items():
        more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
        say_fields([("held by", f"{holder}: {' '.join(map(_text, keys[:_KEYS_SHOWN]))}{more}")])
    if index:
        say(f"The index is missing, so each poll reads the whole table. Run:\n  {index}")


@table.command()
@click.argument("words", metavar="[TARGET] [KEY]...", nargs=-1)
@_with_table
@json_option
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="List at most this many (100, or with --json all).",
)
def failed(words: Sequence[str], as_json: bool, limit: int | None, **options: Any) -> None:
    """List failed rows, parked ones first. With keys, show their whole tracebacks."""
    from looper.outbox import reports

    with _opened(words, options) as (ledger, texts):
        keys, unknown = _find(ledger, texts)
        limit = limit or (None if as_json or texts else 100)
        rows = []
        if keys or not texts:
            rows = ledger.link.run(
                lambda tx: reports.failures(ledger, tx, keys, limit and limit + 1)
            )
    if as_json:
        say_json([vars(row) for row in rows[:limit]])
    elif texts:
        for row in rows[:limit]:
            say(f"{_text(row.key)}: {_state(row)}, after {row.attempts} attempt(s)\n{row.error}\n")
    else:
        _list(rows[:limit])
        if limit and len(rows) > limit:
            say(f"These are the first {limit}; see --limit.")
    _refuse(ledger, unknown)


@table.command()
@click.argument("words", metavar="[TARGET] KEY...", nargs=-1)
@_with_table
@click.option("--all", "every", is_flag=True, help="Every failed row.")
def retry(words: Sequence[str], every: bool, **options: Any) -> None:
    """Make failed rows start afresh. Write keys as `failed` lists them."""
    from looper.outbox import reports

    with _opened(words, options) as (ledger, texts):
        if every == bool(texts):
            raise click.UsageError("give either the keys to retry, or --all")
        keys, unknown = _find(ledger, texts)
        if keys or every:  # no keys would mean all
            count = ledger.link.run(lambda tx: reports.retry(ledger, tx, keys))
            say(f"{count} row(s) will be retried")
    _refuse(ledger, unknown)


@table.command()
@click.argument("words", metavar="[TARGET]", nargs=-1)
@_with_table
@json_option
def schema(words: Sequence[str], as_json: bool, **options: Any) -> None:
    """Print the DDL for the ledger, the index and PostgreSQL's notify trigger."""
    from looper.outbox.wakeups import notify_ddl

    with _opened(words, options, keys=False) as (ledger, _):
        description = ledger.sql.table
        ddl = {"ledger": ledger.ddl(), "index": description.index_ddl()}
        trigger = notify_ddl(ledger)
    if as_json:
        return say_json(ddl | {"trigger": trigger})
    click.echo(f"-- The ledger. A worker creates it if it may.\n{ddl['ledger']};\n")
    known = " The table has one that serves already." if description.indexed() else ""
    click.echo(f"-- The index that finds due rows.{known}\n{ddl['index']};")
    if trigger:
        click.echo(f"\n-- Optional: wakes workers as soon as a row arrives.\n{trigger};")


@contextlib.contextmanager
def _opened(
    words: Sequence[str], options: dict[str, Any], *, keys: bool = True
) -> Iterator[tuple["Ledger", Sequence[str]]]:
    """The table that the command line names, and the keys that follow."""
    from sqlalchemy.exc import DBAPIError

    from looper.outbox.outbox import inspecting

    given = {name: options[name] for name in _DESCRIBING if options[name] is not None}
    target = None
    if words and not (given or script()):
        target, *words = words
    if words and not keys:
        raise click.UsageError(f"unexpected {words[0]!r}; give one TARGET, or --db and --table")
    if not (given or target or script()):
        raise click.UsageError("give a TARGET, or --db URL and --table NAME")
    try:
        outbox, db = _described(**given) if given else _of_target(target)
        with inspecting(outbox, db) as ledger:
            yield ledger, words
    except DBAPIError as error:
        raise LooperError(f"can't use the database: {log.summary(error.orig or error)}") from None
    except ConfigError as error:
        if given and re.search(r"(Outbox|Flag)\(", str(error)):  # a remedy that is in Python
            raise ConfigError(f"{error}; {_AS_OPTIONS}") from None
        raise


def _described(**given: Any) -> tuple[Any, str]:
    from looper.outbox.outbox import Outbox
    from looper.outbox.spec import Flag

    db = given.pop("db", None) or os.environ.get("LOOPER_DB")
    if not db or "table" not in given:
        raise click.UsageError("give both --db URL and --table NAME, or only a TARGET")
    values = {name: given.pop(name) for name in ("pending", "done") if name in given}
    if "flag" in given:
        values = {n: int(v) if re.fullmatch(r"0|-?[1-9]\d*", v) else v for n, v in values.items()}
        given["delivered"] = Flag(given.pop("flag"), **values)
    elif values:
        raise click.UsageError("--pending and --done need --flag COLUMN")
    if given.get("scheduled_at") == "":
        given["scheduled_at"] = None
    return Outbox(**given), db


def _of_target(target: str | None) -> tuple[Any, Any]:
    from looper.worker.settings import bind_of, outbox_of

    settings = the_one(target)
    targets.enter(settings)
    # What the application prints on import must not end up in the JSON or the DDL.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            worker = targets.as_worker(targets.load(settings))
            return outbox_of(worker), bind_of(worker)
        except LooperError:
            raise
        except Exception as error:
            raise LooperError(f"can't load {settings.name}:\n{log.trace(error)}") from None


def _text(key: Any) -> str:
    """A key as it is listed, and typed: hex for bytes, and commas between its parts."""
    if not isinstance(key, tuple):
        return one_line(log.clean(plain(key)))
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(_text, key))
    return line.getvalue()


def _find(ledger: "Ledger", texts: Sequence[str]) -> tuple[list[Any], list[str]]:
    """The keys that these texts stand for, and the texts that stand for none."""
    from looper.outbox import reports

    waiting = ledger.link.run(lambda tx: reports.waiting(ledger, tx)) if texts else []
    known = {_text(key): key for key in waiting}
    return [known[t] for t in texts if t in known], [t for t in texts if t not in known]


def _refuse(ledger: "Ledger", unknown: Sequence[str]) -> None:
    if unknown:
        raise LooperError(
            f"{ledger.label} has no failed row {', '.join(map(repr, unknown))}; "
            "one that you have edited starts afresh by itself, "
            "and `looper table failed` lists the rest"
        )


def _list(rows: Sequence["Failure"]) -> None:
    if not rows:
        return say("No failed rows.")
    lines = [("KEY", "ATTEMPTS", "STATE", "ERROR")]
    lines += [(_text(r.key), str(r.attempts), _state(r), _headline(r.error)) for r in rows]
    widths = [max(len(line[n]) for line in lines) for n in range(3)]
    for line in lines:
        say("  ".join([*map(str.ljust, line, widths), line[3]]))


def _state(row: "Failure") -> str:
    return f"retry in {span(row.retry_at.timestamp() - time.time())}" if row.retry_at else "parked"


def _headline(trace: str) -> str:
    """The first line of the last exception's message."""
    lines = trace.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    return next((line for line in lines if line.strip() and not line.startswith(" ")), "")[:200]
