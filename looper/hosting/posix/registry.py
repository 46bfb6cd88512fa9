"""How a daemon makes itself known, and how the verbs find it."""

import contextlib
import os
import sys
from pathlib import Path

assert sys.platform != "win32"

from looper.errors import LooperError
from looper.hosting.config.options import OPTIONS
from looper.hosting.config.project import slug
from looper.hosting.config.settings import Settings
from looper.hosting.health.hosted import Target
from looper.hosting.posix import channel
from looper.hosting.posix.pidfile import PidFile


def register(hosted: Target) -> bool:
    """Make this process the daemon that the verbs find. False if another is."""
    settings = hosted.settings
    pidfile = PidFile(settings.pid_path)
    given = {name: value for name, value in settings.given.items() if name in OPTIONS}
    log_file = str(settings.log_file) if settings.log_file else None
    if not pidfile.acquire({"log_file": log_file, "given": given}):
        return False
    if link := _signpost(settings):
        with contextlib.suppress(OSError):  # with a pid_file, there need be no home directory
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(pidfile.path)
    hosted.listeners.append(channel.Server(pidfile.socket).listen)
    return True


def locate(settings: Settings) -> PidFile:
    """The running daemon's pid file. A relative `pid_file` may be in an earlier release."""
    own, link = PidFile(settings.pid_path), _signpost(settings)
    if link and os.path.islink(link) and own.holder() is None:
        earlier = PidFile(link.readlink())
        if earlier.holder() is not None:
            return earlier
    return own


def namesakes(settings: Settings) -> list[Path]:
    """The pid files of daemons of this name that run in other copies of the project."""
    own = settings.state_directory
    label = own.name.rpartition("-")[0]
    found = []
    for directory in sorted(own.parent.glob(f"{label}-????????")):
        path = directory / f"{slug(settings.name)}.pid"
        with contextlib.suppress(LooperError):  # another user's
            if directory != own and PidFile(path).holder() is not None:
                found.append(path)
    return found


def _signpost(settings: Settings) -> Path | None:
    if settings.named and "pid_file" not in settings.given:
        return settings.state_directory / f"{settings.name}.last"
    return None
