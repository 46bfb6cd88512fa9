"""What the commands share: targets, options, errors and output."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import click

from looper import log
from looper.errors import LooperError
from looper.hosting.config.options import OPTIONS, flag
from looper.hosting.config.program import Program, this_program
from looper.hosting.config.project import find_project
from looper.hosting.config.settings import (
    Settings,
    all_settings,
    settings_for,
    settings_of,
    target_of,
)
from looper.wording import one_line, plain

F = TypeVar("F", bound=Callable[..., object])

_OPTIONS_KEY = "looper.options"

PAUSED = "paused on every host, until `looper table resume`"
HELP = {"help_option_names": ["-h", "--help"]}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@dataclass(frozen=True)
class Script:
    """The context's `obj` under `looper.main`, where the script is the only target."""

    source: object
    words: Sequence[str]
    program: Program | None = None  # what a daemon runs, if not this script again

    @property
    def call(self) -> tuple[str, ...]:
        """What tells this call of `looper.main` from any other in the script."""
        return target_of(self.source), *self.words


class Group(click.Group):
    """Turns a mistake into one line."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (LooperError, OSError) as error:
            raise complaint(error) from None
        except click.UsageError as error:
            if type(error).__name__ == "NoArgsIsHelpError":
                raise
            raise click.UsageError(error.format_message()) from None  # with no usage above it


def complaint(error: LooperError | OSError) -> click.ClickException:
    if isinstance(error, FileNotFoundError) and error.filename is None:
        return click.ClickException("the current directory is gone; cd to another")
    return click.ClickException(log.clean(str(error)))


def with_options(*names: str) -> Callable[[F], F]:
    """Add these hosting options to a command, or all of them. `chosen` applies their values."""

    def keep(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta.setdefault(_OPTIONS_KEY, {})[option.name] = value

    def decorate(command: F) -> F:
        for name in reversed(names or OPTIONS):
            option = OPTIONS[name]
            command = click.option(
                flag(name),
                metavar=option.metavar,
                help=option.help,
                expose_value=False,
                callback=keep,
            )(command)
        return command

    return decorate


def with_targets(command: F) -> F:
    every = click.option("--all", "every", is_flag=True, help="All in [tool.looper.daemons].")
    return click.argument("targets", metavar="TARGET...", nargs=-1)(every(command))


def script() -> Script | None:
    return click.get_current_context().find_object(Script)


def daemon_program() -> Program:
    """What a daemon of this command is to run."""
    if own := script():
        return own.program or this_program(own.call)
    return this_program()


def chosen(targets: Sequence[str], every: bool = False) -> list[Settings]:
    """The settings of the targets on the command line, with the options given there."""
    options: dict[str, str] = click.get_current_context().meta.get(_OPTIONS_KEY, {})
    if own := script():
        if targets or every:
            raise click.UsageError("this script is the target; name no other")
        return [settings_of(own.source, options)]
    if every and targets:
        raise click.UsageError("give either targets or --all")
    if not (every or targets):
        names = ", ".join(find_project(Path(options.get("directory") or ".").absolute()).daemons)
        raise click.UsageError(
            "give a TARGET: module:Class, file.py:Class, or a name in [tool.looper.daemons]"
            + (f" ({names})" if names else "")
        )
    found = all_settings(options) if every else [settings_for(t, options) for t in targets]
    if len(found) > 1 and options.get("pid_file"):
        raise click.UsageError("--pid-file is for one target; set each one's in pyproject.toml")
    return found


def the_one(target: str | None) -> Settings:
    return chosen([target] if target else [])[0]


def say(text: str) -> None:
    click.echo(log.clean(text))


def say_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=plain))


def say_fields(fields: Sequence[tuple[str, object]]) -> None:
    for name, value in fields:
        if value is not None:
            say(f"  {name:<11} {one_line(value)}")
