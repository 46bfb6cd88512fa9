"""`looper table`: look inside, and repair. SQLAlchemy is imported only when a command runs."""

from collections.abc import Sequence

import click

from looper.cli import repairs
from looper.cli.common import PAUSED, json_option, say, say_fields, say_json
from looper.cli.failed import failed
from looper.cli.named_table import NamedTable, keys_argument, target_argument
from looper.cli.suggest import suggest
from looper.cli.table_options import Given, with_table
from looper.wording import and_more, span

_KEYS_SHOWN = 10
_ORDER_UNKNOWN = (
    "Without --in-order, this takes no account of order: the row may be behind another of its "
    "group. Name the worker's TARGET, or add its --in-order and --group-by."
)


@click.group()
def table() -> None:
    """Declare a table, look at it, and repair it.

    Name a TARGET, or give --db and --table. Only retry, discard, pause and resume write.
    """


for _command in (suggest, failed, *repairs.COMMANDS):
    table.add_command(_command)


@table.command()
@target_argument
@with_table
@json_option
def status(words: Sequence[str], as_json: bool, **described: Given) -> None:
    """Show counts, lag, who holds what, what is held back, and a missing index."""
    from looper.reports import counts as counting
    from looper.reports.held import held as held_back
    from looper.reports.keys import key_text

    ledger, counts, holders, held = NamedTable(words, described, keys=False).inspect(
        lambda ledger, tx: (
            ledger,
            vars(counting.status(ledger, tx)),
            counting.holders(ledger, tx),
            held_back(ledger, tx),
        )
    )
    index = (missing := ledger.target.index_ddl(only_missing=True)) and f"{missing};"
    if as_json:
        more = {"holders": holders, "held": list(map(vars, held)), "missing_index": index or None}
        return say_json({"table": ledger.label, **counts, **more})
    paused = counts.pop("paused")
    say(ledger.label + (f" ({PAUSED})" if paused else ""))
    say_fields([*(counts | {"lag": span(counts["lag"])}).items()])
    for holder, keys in holders.items():
        shown = " ".join(map(key_text, keys[:_KEYS_SHOWN]))
        say_fields([("held by", f"{holder}: {shown}{and_more(keys, _KEYS_SHOWN)}")])
    for each in held:
        say_fields([("held back", each)])
    if index:
        statements = [f"  {each};" for each in missing.split(";\n")]
        what = "An index is" if len(statements) == 1 else "Two indexes are"
        say(
            "\n".join([f"{what} missing, so polls slow down as the table grows. Run:", *statements])
        )


@table.command()
@keys_argument
@with_table
@json_option
def why(words: Sequence[str], as_json: bool, **described: Given) -> None:
    """Say why a row has not been delivered, and what to do. Exits with 1 if there is none."""
    from looper.reports.why import explain_text

    named = NamedTable(words, described)
    if not named.keys:
        raise click.UsageError("give the row's KEY")
    found = named.inspect(lambda ledger, tx: [explain_text(ledger, tx, t) for t in named.keys])
    if as_json:
        say_json(
            [{"key": text, **vars(each)} for text, each in zip(named.keys, found, strict=True)]
        )
    for each in [] if as_json else found:
        say(str(each))
    is_due = any(each.state == "due" for each in found)
    if is_due and described["table"] and not (described["in_order"] or as_json):
        click.echo(_ORDER_UNKNOWN, err=True)
    if any(each.state == "missing" for each in found):
        raise SystemExit(1)


@table.command()
@target_argument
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
