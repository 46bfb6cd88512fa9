"""The `looper` command. It parses, calls and prints; `--help` must not import SQLAlchemy."""

import click

from looper.cli import daemons, drain, scaffold, service, table, web
from looper.cli.common import HELP, Group
from looper.hosting import verbs


@click.group(cls=Group, context_settings=HELP)
@click.version_option(package_name="looper-worker")
def cli() -> None:
    """Run, control and inspect loopers.

    A TARGET is module:Class, file.py:Class, or a name under [tool.looper.daemons].
    """
    verbs.serve_if_started()


for _command in (
    *daemons.COMMANDS,
    drain.drain,
    table.table,
    web.web,
    service.service,
    scaffold.new,
    scaffold.unit,
):
    cli.add_command(_command)
