"""`looper service`: install a target as a Windows service, and remove it."""

import sys
from collections.abc import Sequence

import click

from looper.cli.common import Group, chosen, say, with_options, with_targets
from looper.errors import LooperError
from looper.hosting import verbs
from looper.hosting.config.options import OPTIONS

_ELSEWHERE = "services are for Windows; here use `looper start`, or `looper unit` for systemd"
_POSIX_ONLY = ("pid_file", "user", "group", "umask", "processes", "max_memory")


@click.group(cls=Group)
def service() -> None:
    """Install or remove a Windows service."""


@service.command()
@with_targets
@with_options(*(name for name in OPTIONS if name not in _POSIX_ONLY))
def install(targets: Sequence[str], every: bool) -> None:
    """Install a service that starts at boot, or change its options."""
    if sys.platform == "win32":
        from looper.hosting.windows import installing

        for settings in chosen(targets, every):
            name = installing.install(settings)
            say(f"{settings.name}: installed as {name} (log {settings.log_path})")
    else:
        raise LooperError(_ELSEWHERE)


@service.command()
@with_targets
@with_options("directory")
def uninstall(targets: Sequence[str], every: bool) -> None:
    """Stop a service, waiting for the work in hand, and remove it."""
    if sys.platform == "win32":
        from looper.hosting.windows import installing

        for settings in chosen(targets, every):
            if verbs.status(settings).alive:
                verbs.stop(settings, say=say)
            removed = installing.uninstall(settings)
            say(f"{settings.name}: {'uninstalled' if removed else 'not installed'}")
    else:
        raise LooperError(_ELSEWHERE)
