"""`looper table`: look inside, and repair. SQLAlchemy is imported only when a command runs."""

import csv
import io
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from looper import log
from looper.cli.common import (
    json_option,
    one_line,
    plain,
    say,
    say_fields,
    say_json,
    span,
)
from looper.cli.named_table import NamedTable
from looper.cli.suggest import suggest
from looper.cli.table_options import Given, with_table
from looper.errors import LooperError

if TYPE_CHECKING:
    from looper.db.transaction import Transaction
    from looper.db.types import Key
    from looper.ledger.flow.report import Held
    from looper.ledger.ledger import Ledger
    from looper.ledger.reports import Failure

_KEYS_SHOWN = 10
_REASONS = {
    "hold": "postponed by a handler",
    "rate": "at its rate",
    "limit": "at its running limit",
}


@click.group()
def table() -> None:
    """Declare a table, look at it, and retry rows.

    Name a TARGET, or give --db and --table. Only `retry` writes.
    """


table.add_command(suggest)


@table.command()
@click.argument("words", metavar="[TARGET]", nargs=-1)
@with_table
@json_option
def status(words: Sequence[str], as_json: bool, **described: Given) -> None:
    """Show counts, lag, who holds what, what is held back, and a missing index."""
    from looper.ledger import reports
    from looper.ledger.flow import report

    ledger, counts, holders, held = NamedTable(words, described, keys=False).inspect(
        lambda ledger, tx: (
            ledger,
            vars(reports.status(ledger, tx)),
            reports.holders(ledger, tx),
            report.held(ledger, tx),
        )
    )
    index = (missing := ledger.target.index_ddl(only_missing=True)) and f"{missing};"
    if as_json:
        more = {"holders": holders, "held": list(map(vars, held)), "missing_index": index or None}
        return say_json({"table": ledger.label, **counts, **more})
    say(ledger.label)
    say_fields([*(counts | {"lag": span(counts["lag"])}).items()])
    for holder, keys in holders.items():
        rest = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
        say_fields([("held by", f"{holder}: {' '.join(map(_text, keys[:_KEYS_SHOWN]))}{rest}")])
    for each in held:
        say_fields([("held back", _why_held(each))])
    if index:
        say(f"The index is missing, so each poll reads the whole table. Run:\n  {index}")


@table.command()
@click.argument("words", metavar="[TARGET] [KEY]...", nargs=-1)
@with_table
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

    named = NamedTable(words, described)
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
@with_table
@click.option("--all", "every", is_flag=True, help="Every failed row.")
def retry(words: Sequence[str], every: bool, **described: Given) -> None:
    """Make failed rows start afresh. Write keys as `failed` lists them."""
    from looper.ledger import reports

    named = NamedTable(words, described)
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
@with_table
@json_option
def schema(words: Sequence[str], as_json: bool, **described: Given) -> None:
    """Print the DDL for the ledger, the index and any notify trigger."""
    target = NamedTable(words, described, keys=False).inspect(
        lambda ledger, tx: ledger.intended(tx)
    )
    ddl = {"ledger": target.ledger_ddl(), "index": target.index_ddl()}
    trigger = target.trigger_ddl()
    if as_json:
        return say_json(ddl | {"trigger": trigger})
    click.echo(f"-- The ledger. A worker creates it if it may.\n{ddl['ledger']};\n")
    known = "" if target.index_ddl(only_missing=True) else " The table has one that serves already."
    click.echo(f"-- The index that finds due rows.{known}\n{ddl['index']};")
    if trigger:
        click.echo(f"\n-- Optional: wakes workers as soon as a row arrives.\n{trigger};")


def _why_held(held: "Held") -> str:
    what = "all rows" if held.group is None else f"group {one_line(log.clean(held.group))}"
    why = _REASONS.get(held.reason) or f"behind {held.reason} row {_text(held.key)}"
    return f"{what}: {why}" + ("" if held.seconds is None else f", for {span(held.seconds)}")


def _text(key: "Key") -> str:
    """A key as it is listed, and typed: hex for bytes, and commas between its parts."""
    if not isinstance(key, tuple):
        return one_line(log.clean(plain(key)))
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(_text, key))
    return line.getvalue()


def _find(
    ledger: "Ledger", tx: "Transaction", texts: Sequence[str]
) -> tuple[list["Key"], list[str]]:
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
