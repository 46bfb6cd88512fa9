"""The `looper` command. It parses, calls and prints; `--help` must not import SQLAlchemy."""

from importlib import import_module
from importlib.util import find_spec

import click

from looper.cli import daemons, drain, scaffold, table
from looper.cli.common import Group


@click.group(cls=Group)
@click.version_option(package_name="looper-worker")
def cli() -> None:
    """Run, control and inspect loopers.

    A TARGET is module:Class, file.py:Class, or a name under [tool.looper.daemons].
    """


for _command in (*daemons.COMMANDS, drain.drain, table.table, scaffold.new, scaffold.unit):
    cli.add_command(_command)
if find_spec("looper.cli.service"):
    cli.add_command(import_module("looper.cli.service").service)
