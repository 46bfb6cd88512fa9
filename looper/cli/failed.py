"""`looper table failed`."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from looper.cli.common import json_option, say, say_json
from looper.cli.named_table import NamedTable
from looper.cli.repairs import discarded_option, error_option, refuse
from looper.cli.table_options import Given, with_table
from looper.wording import span

if TYPE_CHECKING:
    from looper.db.transaction import Transaction
    from looper.ledger.ledger import Ledger
    from looper.reports.failures import ErrorGroup, Failure

_GROUPS_SHOWN = 20


@click.command()
@click.argument("words", metavar="[TARGET] [KEY]...", nargs=-1)
@with_table
@json_option
@error_option
@discarded_option
@click.option("--groups", is_flag=True, help="Only the counts for each error.")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="List at most this many (100, or with --json all).",
)
def failed(
    words: Sequence[str],
    as_json: bool,
    error: str | None,
    discarded: bool,
    groups: bool,
    limit: int | None,
    **described: Given,
) -> None:
    """List failed rows, and count them by their error. With keys, show their whole tracebacks."""
    from looper.reports import failures
    from looper.reports.keys import key_text, keys_for

    named = NamedTable(words, described)
    texts, match = named.keys, failures.Match(error) if error else None
    if groups and (texts or error or discarded):
        raise click.UsageError("--groups counts all the failed rows; give it nothing to choose by")
    if groups:
        found = named.inspect(failures.error_groups)[:limit]
        return say_json(list(map(vars, found))) if as_json else _list_groups(found, None)
    limit = limit or (None if as_json or texts else 100)

    def look(ledger: "Ledger", tx: "Transaction") -> tuple[list["Failure"], list[str]]:
        keys = keys_for(ledger, tx, texts)
        if texts and not keys:
            return [], list(texts)
        most = None if texts else limit and limit + 1
        rows = failures.failures(ledger, tx, list(keys.values()), most, match, discarded=discarded)
        listed = {key_text(row.key) for row in rows}
        return rows, [t for t in texts if t not in keys or key_text(keys[t]) not in listed]

    with named.opened() as inspector:
        rows, unknown = inspector.look(look)
        grouped = len(rows) > 1 and not (as_json or texts or error or discarded)
        counted = inspector.look(failures.error_groups) if grouped else []
        refusal = refuse(inspector, unknown, "has no failed row") if unknown else None
    if as_json:
        say_json([vars(row) for row in rows[:limit]])
    elif texts:
        for row in rows[:limit]:
            state = f"{_state(row)}, after {row.attempts} attempt(s)"
            say(f"{key_text(row.key)}: {state}\n{row.error}\n")
    elif discarded and not rows:
        say("No discarded rows.")
    else:
        _list(rows, limit)
    if counted:
        say("")
        _list_groups(counted, _GROUPS_SHOWN)
    if refusal:
        raise refusal
    return None


def _list(rows: Sequence["Failure"], limit: int | None) -> None:
    from looper.reports.failures import headline
    from looper.reports.keys import key_text

    lines = [
        (key_text(row.key), str(row.attempts), _state(row), headline(row.error)[:200])
        for row in rows[:limit]
    ]
    _say_columns(("KEY", "ATTEMPTS", "STATE", "ERROR"), lines)
    if limit and len(rows) > limit:
        say(f"These are the first {limit}; see --limit.")


def _list_groups(groups: Sequence["ErrorGroup"], limit: int | None) -> None:
    lines = [(str(each.parked), str(each.retrying), each.error) for each in groups[:limit]]
    _say_columns(("PARKED", "RETRYING", "ERROR"), lines)
    if limit and len(groups) > limit:
        say(f"These are the largest {limit} of {len(groups)} groups; see --groups.")


def _say_columns(heading: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    if not lines:
        return say("No failed rows.")
    widths = [max(len(line[n]) for line in (heading, *lines)) for n in range(len(heading) - 1)]
    for line in (heading, *lines):
        say("  ".join([*map(str.ljust, line, widths), line[-1]]))


def _state(row: "Failure") -> str:
    if row.retry_at:
        wait = row.retry_at.timestamp() - time.time()
        return f"retry in {span(wait)}" if wait >= 1 else "retry due"
    return "discarded" if row.discarded else "parked"
