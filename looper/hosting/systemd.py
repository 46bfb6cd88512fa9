"""systemd: the unit file, and the readiness and watchdog notifications."""

import contextlib
import os
import re
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from looper.errors import ConfigError


class Notifier:
    """Does nothing unless systemd is listening."""

    def __init__(self) -> None:
        # Taken out of the environment, so that a handler's subprocess can't speak for this one.
        self._address = re.sub("^@", "\0", os.environ.pop("NOTIFY_SOCKET", ""))
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        mine = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog = int(microseconds) / 1e6 if mine and microseconds.isdecimal() else 0
        self.interval = self.watchdog / 4 or 1  # at which to feed it

    def send(self, message: str) -> None:
        if self._address and sys.platform != "win32":
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as s,
            ):
                s.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)


def unit(name: str, command: Sequence[str], directory: Path, user: str, group: str | None) -> str:
    """A unit that runs `command` in the foreground."""
    for text in (name, *command, str(directory), user, group or ""):
        if not text.isprintable() or text.endswith(("\\", " ")):
            raise ConfigError(f"a unit file can't hold {text!r}; rename it")
    # systemd expands $ in the arguments, and not in the program's path.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    lines = [
        "[Unit]",
        f"Description=Looper: {name}",
        "Wants=network-online.target",
        "After=network-online.target",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=notify",
        f"ExecStart={' '.join(map(_quoted, words))}",
        f"WorkingDirectory={directory}",
        f"User={user}",
        *([f"Group={group}"] if group else []),
        "Restart=on-failure",
        "RestartSec=1",
        "WatchdogSec=60",
        "# TERM goes to the worker alone, so that its subprocesses finish the work in hand.",
        "KillMode=mixed",
        "# Keep this above the longest job.",
        "TimeoutStopSec=600",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines).replace("%", "%%")


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w/.:=@+-]+", word, re.ASCII):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'
