"""`looper table suggest`."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from looper.cli.common import json_option, say, say_json
from looper.cli.named_table import database_errors
from looper.cli.table_options import DB_HELP, database_url
from looper.wording import one_line

if TYPE_CHECKING:
    from looper.suggest.count import Count
    from looper.suggest.draft import Draft


@click.command()
@click.argument("table", required=False)
@click.option("--db", metavar="URL", help=DB_HELP)
@json_option
def suggest(table: str | None, db: str | None, as_json: bool) -> None:
    """Print an Outbox(...) for TABLE, for you to check. With none, list the likely tables."""
    if not (url := database_url(db)):
        raise click.UsageError("give --db URL, or set LOOPER_DB")
    with database_errors():
        if table is None:
            _list(url, as_json)
        else:
            _declare(url, table, as_json)


def _list(url: str, as_json: bool) -> None:
    from looper.suggest.survey import likely_tables

    tables = likely_tables(url)
    if as_json:
        return say_json([dataclasses.asdict(each) for each in tables])
    for each in tables:
        say(f"{each.table!r}: {', '.join(each.signs)}")
    say("" if tables else "No table here looks like a queue, by its name or its columns.")
    say("For a declaration of any table, run: looper table suggest --db URL TABLE")


def _declare(url: str, table: str, as_json: bool) -> None:
    from looper.suggest.code import code_of
    from looper.suggest.count import count
    from looper.suggest.survey import draft_for

    draft = draft_for(url, table)
    if as_json:
        return say_json(_as_json(draft, code_of(draft), count(url, draft)))
    # Its names are escaped already, and `say` would hide what looks like a password in them.
    click.echo(code_of(draft))
    _section("Why", draft.evidence)
    if draft.questions:
        say("\nFor you to decide:")
    for question in draft.questions:
        _item(question.text)
        for choice in question.choices:
            click.echo(f"      {choice}")
    _section("Looper can't use the table as it is", draft.obstacles)
    # Last, since it alone reads more than a sample.
    say(f"\n{one_line(count(url, draft).summary)}")


def _as_json(draft: "Draft", code: str, counted: "Count") -> dict[str, object]:
    return {
        "table": draft.table,
        "code": code,
        "evidence": draft.evidence,
        "undecided": [dataclasses.asdict(question) for question in draft.questions],
        "obstacles": draft.obstacles,
        **dataclasses.asdict(counted),
    }


def _section(title: str, items: Sequence[str]) -> None:
    if items:
        say(f"\n{title}:")
    for item in items:
        _item(item)


def _item(text: str) -> None:
    lines = textwrap.wrap(one_line(text), 96, break_long_words=False, break_on_hyphens=False)
    say("  - " + "\n    ".join(lines))
