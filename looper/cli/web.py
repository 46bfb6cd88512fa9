"""`looper web`."""

from collections.abc import Sequence

import click

from looper.cli import table_options
from looper.cli.common import chosen, say
from looper.cli.named_table import load
from looper.cli.table_options import Given, with_table
from looper.errors import ConfigError
from looper.hosting.process.targets import NoTable

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@click.command()
@click.argument("targets", metavar="TARGET...", nargs=-1)
@click.option(
    "--all", "every", is_flag=True, help="All in [tool.looper.daemons] that have a table."
)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="By default, loopback.")
@click.option("--port", default=8737, type=click.IntRange(0, 65535), help="8737, or 0 for any.")
@with_table
def web(targets: Sequence[str], every: bool, host: str, port: int, **described: Given) -> None:
    """Serve a page that shows each table, with buttons to retry, discard and pause."""
    from looper.web.board import Board
    from looper.web.server import serve

    given = table_options.given(described)
    if given and (targets or every):
        raise click.UsageError("give either targets, or --db URL and --table NAME")
    if not host.strip():  # which would mean every address
        raise click.UsageError("--host needs an address")
    boards = []
    if given:
        outbox, db = table_options.described(given)
        boards.append(Board((db, outbox), is_the_workers=False))
    for settings in [] if given else chosen(targets, every):
        try:
            has_own_name = ":" not in settings.name  # from [tool.looper.daemons]
            boards.append(Board(load(settings), settings.name if has_own_name else None))
        except NoTable:
            if not every:
                raise
    if not boards:
        raise ConfigError("none of the daemons has a table to show")

    def announce(link: str) -> None:
        if host not in _LOOPBACK:
            say("This is plain HTTP, so whoever can watch the network can take the token.")
        say(f"Open {link}")

    serve(boards, host, port, announce)
