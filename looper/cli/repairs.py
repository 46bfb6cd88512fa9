"""The `looper table` commands that write: retry, discard, pause and resume."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from looper.cli.common import say
from looper.cli.named_table import NamedTable, keys_argument, target_argument
from looper.cli.table_options import Given, with_table
from looper.errors import LooperError

if TYPE_CHECKING:
    from looper.db.transaction import Transaction
    from looper.ledger.ledger import Ledger
    from looper.reports.inspector import Inspector

_EXPLAINED = 10
_ONLY_WITH_THESE_OPTIONS = (
    "A row that had never run stays discarded only if the worker has these same options; "
    "to be sure of that, name its TARGET."
)


def _some_text(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text is not None and not text.strip():  # as from a shell variable that is not set
        raise click.UsageError("--error needs some text of the error")
    return text


error_option = click.option(
    "--error", metavar="TEXT", callback=_some_text, help="Rows whose error has this text."
)
discarded_option = click.option(
    "--discarded", is_flag=True, help="The discarded rows, in place of the failed."
)
_all_option = click.option("--all", "every", is_flag=True, help="Every failed row.")


@click.command()
@keys_argument
@with_table
@_all_option
@error_option
@discarded_option
def retry(
    words: Sequence[str], every: bool, error: str | None, discarded: bool, **described: Given
) -> None:
    """Make failed or discarded rows start afresh. Write keys as `failed` lists them."""
    _repair("retry", NamedTable(words, described), every, error, discarded)


@click.command()
@keys_argument
@with_table
@_all_option
@error_option
def discard(words: Sequence[str], every: bool, error: str | None, **described: Given) -> None:
    """Dismiss rows. They stay undelivered and untouched, until they are retried."""
    _repair("discard", NamedTable(words, described), every, error, False)


def _repair(verb: str, named: NamedTable, every: bool, error: str | None, discarded: bool) -> None:
    from looper.reports.failures import Match
    from looper.reports.keys import keys_for
    from looper.reports.repairs import Choice

    if bool(named.keys) == bool(every or error):
        raise click.UsageError(f"give either the keys to {verb}, or --all, or --error TEXT")
    if named.keys and discarded:
        raise click.UsageError("--discarded goes with --all or --error; a key needs no option")
    with named.opened() as inspector:
        repair = inspector.retry if verb == "retry" else inspector.discard
        keys = inspector.look(lambda ledger, tx: keys_for(ledger, tx, named.keys))
        if named.keys:
            counts = {text: repair(Choice([key])) for text, key in keys.items()}
            count, left = sum(counts.values()), [t for t in named.keys if not counts.get(t)]
        else:
            count, left = repair(Choice(None, Match(error) if error else None, discarded)), []
        what = "has no failed row" if verb == "retry" else "can't discard row"
        refusal = refuse(inspector, left, what) if left else None
    if count or not left:
        say(f"{count} row(s) {'will be retried' if verb == 'retry' else 'discarded'}")
    if verb == "discard" and count and named.keys and not inspector.is_the_workers:
        click.echo(_ONLY_WITH_THESE_OPTIONS, err=True)
    if refusal:
        raise refusal


def refuse(inspector: "Inspector", texts: Sequence[str], what: str) -> LooperError:
    """The error for keys that a command could do nothing with, with how each row stands."""
    from looper.reports.why import explain_text

    def explain(ledger: "Ledger", tx: "Transaction") -> str:
        reasons = " ".join(explain_text(ledger, tx, text).text for text in texts[:_EXPLAINED])
        return f"{ledger.label} {what} {', '.join(map(repr, texts))}. {reasons}"

    return LooperError(inspector.look(explain))


@click.command()
@target_argument
@with_table
def pause(words: Sequence[str], **described: Given) -> None:
    """Have no row start on any host, until `resume`. It outlasts restarts."""
    with NamedTable(words, described, keys=False).opened() as inspector:
        changed = inspector.set_paused(True)
    say("paused on every host; rows that are running will finish" if changed else "already paused")


@click.command()
@target_argument
@with_table
def resume(words: Sequence[str], **described: Given) -> None:
    """Go on after `pause`, on every host."""
    with NamedTable(words, described, keys=False).opened() as inspector:
        changed = inspector.set_paused(False)
    say("resumed" if changed else "not paused")


COMMANDS = [retry, discard, pause, resume]
