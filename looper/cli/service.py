"""`looper service`: install a target as a Windows service, and remove it."""

import sys
from typing import Any

import click

from looper.cli.common import Group, chosen, say, with_options, with_targets
from looper.errors import LooperError
from looper.hosting import verbs
from looper.hosting.options import OPTIONS

_ELSEWHERE = "services are for Windows; here use `looper start`, or `looper unit` for systemd"
_POSIX_ONLY = ("pid_file", "user", "group", "umask")


@click.group(cls=Group)
def service() -> None:
    """Install or remove a Windows service."""


@service.command()
@with_targets
@with_options(*(name for name in OPTIONS if name not in _POSIX_ONLY))
def install(**options: Any) -> None:
    """Install a service that starts at boot, or change its options."""
    if sys.platform == "win32":
        from looper.hosting import windows

        for settings in chosen(**options):
            name = windows.install(settings)
            say(f"{settings.name}: installed as {name} (log {settings.log_path})")
    else:
        raise LooperError(_ELSEWHERE)


@service.command()
@with_targets
@with_options("directory")
def uninstall(**options: Any) -> None:
    """Stop a service, waiting for the work in hand, and remove it."""
    if sys.platform == "win32":
        from looper.hosting import windows

        for settings in chosen(**options):
            if verbs.status(settings).alive:
                verbs.stop(settings, say=say)
            removed = windows.uninstall(settings)
            say(f"{settings.name}: {'uninstalled' if removed else 'not installed'}")
    else:
        raise LooperError(_ELSEWHERE)
