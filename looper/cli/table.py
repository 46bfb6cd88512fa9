"""`looper table`: look inside, and repair. SQLAlchemy is imported only when a command runs."""

import contextlib
import csv
import io
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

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
    from looper.db.transaction import Transaction
    from looper.ledger.ledger import Ledger
    from looper.ledger.reports import Failure
    from looper.outbox import Outbox
    from looper.worker.worker import Worker

T = TypeVar("T")
Given = str | None  # the value of an option

_KEYS_SHOWN = 10
_DESCRIBING = {
    "table": ("NAME", "The table, in place of a TARGET."),
    "db": ("URL", "Its database. Or set LOOPER_DB, which keeps a password out of `ps`."),
    "scheduled_at": ("COLUMN", "When a row is due (scheduled_at), or '' if there is none."),
    "delivered_at": ("COLUMN", "When it was delivered (delivered_at)."),
    "flag": ("COLUMN", "A flag or status column, in place of that."),
    "pending": ("VALUE", "The flag's value for a row that waits."),
    "done": ("VALUE", "The flag's value for a delivered row."),
    "running": ("VALUE", "The flag's value while your own code sends a row."),
    "version": ("COLUMN", "The column whose change makes a row run again."),
    "where": ("SQL", "Only rows that match."),
    "timezone": ("ZONE", "The zone of times that are stored without one."),
}
_AS_OPTIONS = (
    "here those are --scheduled-at COLUMN (or ''), --delivered-at COLUMN, "
    "--flag COLUMN with --pending and --done, and --timezone ZONE"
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
def status(words: Sequence[str], as_json: bool, **described: Given) -> None:
    """Show counts, lag, who holds what, and a missing index."""
    from looper.ledger import reports

    ledger, counts, holders = _Named(words, described, keys=False).inspect(
        lambda ledger, tx: (ledger, vars(reports.status(ledger, tx)), reports.holders(ledger, tx))
    )
    index = None if ledger.target.indexes.sufficient else f"{ledger.target.index_ddl()};"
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
def failed(words: Sequence[str], as_json: bool, limit: int | None, **described: Given) -> None:
    """List failed rows, parked ones first. With keys, show their whole tracebacks."""
    from looper.ledger import reports

    named = _Named(words, described)
    texts = named.keys
    limit = limit or (None if as_json or texts else 100)

    def look(ledger: "Ledger", tx: "Transaction") -> tuple[str, list["Failure"], list[str]]:
        keys, unknown = _find(ledger, tx, texts)
        wanted = keys or not texts
        rows = reports.failures(ledger, tx, keys, limit and limit + 1) if wanted else []
        return ledger.label, rows, unknown

    label, rows, unknown = named.inspect(look)
    if as_json:
        say_json([vars(row) for row in rows[:limit]])
    elif texts:
        for row in rows[:limit]:
            say(f"{_text(row.key)}: {_state(row)}, after {row.attempts} attempt(s)\n{row.error}\n")
    else:
        _list(rows[:limit])
        if limit and len(rows) > limit:
            say(f"These are the first {limit}; see --limit.")
    _refuse(label, unknown)


@table.command()
@click.argument("words", metavar="[TARGET] KEY...", nargs=-1)
@_with_table
@click.option("--all", "every", is_flag=True, help="Every failed row.")
def retry(words: Sequence[str], every: bool, **described: Given) -> None:
    """Make failed rows start afresh. Write keys as `failed` lists them."""
    from looper.ledger import reports

    named = _Named(words, described)
    if every == bool(named.keys):
        raise click.UsageError("give either the keys to retry, or --all")

    def retry_them(ledger: "Ledger", tx: "Transaction") -> tuple[str, int, list[str]]:
        keys, unknown = _find(ledger, tx, named.keys)
        return ledger.label, reports.retry(ledger, tx, None if every else keys), unknown

    label, count, unknown = named.inspect(retry_them)
    if count or not unknown:
        say(f"{count} row(s) will be retried")
    _refuse(label, unknown)


@table.command()
@click.argument("words", metavar="[TARGET]", nargs=-1)
@_with_table
@json_option
def schema(words: Sequence[str], as_json: bool, **described: Given) -> None:
    """Print the DDL for the ledger, the index and any notify trigger."""
    target = _Named(words, described, keys=False).inspect(lambda ledger, tx: ledger.target)
    ddl = {"ledger": target.ledger_ddl(), "index": target.index_ddl()}
    trigger = target.trigger_ddl()
    if as_json:
        return say_json(ddl | {"trigger": trigger})
    click.echo(f"-- The ledger. A worker creates it if it may.\n{ddl['ledger']};\n")
    known = " The table has one that serves already." if target.indexes.sufficient else ""
    click.echo(f"-- The index that finds due rows.{known}\n{ddl['index']};")
    if trigger:
        click.echo(f"\n-- Optional: wakes workers as soon as a row arrives.\n{trigger};")


class _Named:
    """The table that the command line names, and the keys that follow."""

    def __init__(
        self, words: Sequence[str], described: dict[str, Given], *, keys: bool = True
    ) -> None:
        self._given = {n: value for n in _DESCRIBING if (value := described[n]) is not None}
        self._target = None
        if words and not (self._given or script()):
            self._target, *words = words
        if words and not keys:
            raise click.UsageError(f"unexpected {words[0]!r}; give one TARGET, or --db and --table")
        if not (self._given or self._target or script()):
            raise click.UsageError("give a TARGET, or --db URL and --table NAME")
        self.keys = words

    def inspect(self, report: Callable[["Ledger", "Transaction"], T]) -> T:
        from sqlalchemy.exc import DBAPIError

        from looper.db.errors import reason
        from looper.outbox import inspect
        from looper.worker.settings import inspect_table

        try:
            if self._given:
                return inspect(*_described(self._given), report)
            # What the application prints must not end up in the JSON or the DDL.
            with contextlib.redirect_stdout(sys.stderr):
                return inspect_table(_load(self._target), report)
        except DBAPIError as error:
            raise LooperError(f"can't use the database: {reason(error)}") from None
        except ConfigError as error:
            if self._given and re.search(r"(Outbox|Flag)\(", str(error)):  # a remedy in Python
                raise ConfigError(f"{error}; {_AS_OPTIONS}") from None
            raise


def _described(given: dict[str, str]) -> tuple["Outbox[Any]", str]:
    from looper.outbox import Outbox
    from looper.table.delivered import Flag

    db = given.get("db") or os.environ.get("LOOPER_DB")
    if not db or "table" not in given:
        raise click.UsageError("give both --db URL and --table NAME, or only a TARGET")
    values = {n: _flag_value(given[n]) for n in ("pending", "done", "running") if n in given}
    if values and "flag" not in given:
        raise click.UsageError("--pending and --done need --flag COLUMN")
    outbox: Outbox[Any] = Outbox(
        given["table"],
        scheduled_at=given.get("scheduled_at", "scheduled_at") or None,
        delivered_at=given.get("delivered_at"),
        delivered=Flag(given["flag"], **values) if "flag" in given else None,
        where=given.get("where"),
        timezone=given.get("timezone"),
        version=given.get("version"),
    )
    return outbox, db


def _flag_value(text: str) -> int | str:
    return int(text) if re.fullmatch(r"0|-?[1-9]\d*", text) else text


def _load(target: str | None) -> "Worker":
    from looper.worker.settings import database_of

    settings = the_one(target)
    targets.enter(settings)
    try:
        worker = targets.as_worker(targets.load(settings))
        database_of(worker)  # its `db` may be a function, which fails as an import would
    except LooperError:
        raise
    except Exception as error:
        raise LooperError(f"can't load {settings.name}:\n{log.trace(error)}") from None
    return worker


def _text(key: Any) -> str:
    """A key as it is listed, and typed: hex for bytes, and commas between its parts."""
    if not isinstance(key, tuple):
        return one_line(log.clean(plain(key)))
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(_text, key))
    return line.getvalue()


def _find(ledger: "Ledger", tx: "Transaction", texts: Sequence[str]) -> tuple[list[Any], list[str]]:
    """The keys that these texts stand for, and the texts that stand for none."""
    from looper.ledger import reports

    waiting = reports.waiting(ledger, tx) if texts else []
    known = {_text(key): key for key in waiting}
    return [known[t] for t in texts if t in known], [t for t in texts if t not in known]


def _refuse(label: str, unknown: Sequence[str]) -> None:
    if unknown:
        raise LooperError(
            f"{label} has no failed row {', '.join(map(repr, unknown))}; "
            "one that you have rescheduled starts afresh by itself, "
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
