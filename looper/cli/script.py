"""`looper.main`: the command's verbs for one script."""

import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from looper.cli import cli
from looper.cli.common import HELP, Group, Script
from looper.errors import ConfigError
from looper.hosting import verbs
from looper.loop import Looper


def main(target: Looper | Callable[[], Looper], args: Sequence[str] | None = None) -> NoReturn:
    """Give a script the verbs of the `looper` command. With none, it runs in the foreground.

    `start` runs the script again, from the top, and there this call becomes the daemon.

    Args:
        target: A `Looper` class, an instance, or a function that returns one.
        args: The command line, if not `sys.argv[1:]`.
    """
    if not (isinstance(target, Looper) or callable(target)):
        raise ConfigError(
            f"main takes a Looper class, an instance or a function that returns one, not {target!r}"
        )
    words = list(sys.argv[1:] if args is None else args)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words.insert(0, "run")
    run_script(Script(target, words))


def run_script(script: Script) -> NoReturn:
    commands = {name: command for name, command in cli.commands.items() if name != "new"}
    group = Group(
        commands=commands,
        context_settings=HELP,
        callback=lambda: verbs.serve_if_started(script.source, script.call),
        help="With no command, run in the foreground. Give no TARGET.",
    )
    group.main(list(script.words), obj=script)
