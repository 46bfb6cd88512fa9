"""Start a daemon, and hear from it whether its loop runs."""

import contextlib
import dataclasses
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO, Literal

assert sys.platform != "win32"

from looper.errors import LooperError
from looper.hosting.config.program import ORDER_VARIABLE, Program
from looper.hosting.config.settings import Settings
from looper.hosting.posix import detach
from looper.hosting.posix.pidfile import PidFile
from looper.hosting.waiting import log_size, log_tail, tail

_EXIT_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class _News:
    """What has been heard of a new daemon."""

    pid: int | None = None
    session: int | None = None
    # "taken" means that another daemon got the lock.
    outcome: Literal["ready", "taken", "failed", "ended", "late"] | None = None
    text: str = ""


def launch(settings: Settings, program: Program, deadline: float) -> bool:
    """Return True once the new daemon's loop runs, or False if another got there first."""
    settings = dataclasses.replace(settings, log_file=settings.log_path, source=None)
    logged = log_size(settings.log_path)
    # This takes what the program prints on its way to Looper, which then opens the log.
    with tempfile.TemporaryFile() as output:
        with _spawn(settings, program, output) as pipe:
            news = _hear(pipe, deadline)
        if news.outcome in ("ready", "taken"):
            return news.outcome == "ready"
        _end(news, PidFile(settings.pid_path))
        last_words = log_tail(settings.log_path, logged) or tail(output, 0)
    raise LooperError(_complaint(settings.name, news, last_words))


def _spawn(settings: Settings, program: Program, output: IO[bytes]) -> IO[bytes]:
    """Return the pipe on which the daemon reports."""
    reader, writer = os.pipe()
    pipe = open(reader, "rb", buffering=0)  # noqa: SIM115
    # Not on the command line, where every user could read the settings' `env`.
    with tempfile.TemporaryFile() as order, open(writer, "wb"):
        pickle.dump((settings, program), order)
        order.seek(0)
        plan = {
            "command": program.command,
            "path": [str(entry) for entry in sys.path],
            "variable": ORDER_VARIABLE,
            "order": order.fileno(),
            "pipe": writer,
        }
        subprocess.run(
            [sys.executable, "-P", detach.__file__, json.dumps(plan)],
            cwd=program.directory,
            env={**os.environ, **program.env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[order.fileno(), writer],
        )
    return pipe


def _hear(pipe: IO[bytes], deadline: float) -> _News:
    """Read the daemon's messages, up to the one that settles its start."""
    news, unread = _News(), b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while news.outcome is None:
            # Until it has said who it is, there would be no way to end it.
            wait = max(deadline - time.monotonic(), 0) if news.pid else None
            if not selector.select(wait):
                return dataclasses.replace(news, outcome="late")
            more = pipe.read(65536)
            if not more:
                return dataclasses.replace(news, outcome="ended")
            *lines, unread = (unread + more).split(b"\n")
            for line in lines:
                news = dataclasses.replace(news, **json.loads(line))
    return news


def _end(news: _News, pidfile: PidFile) -> None:
    """A start that reports failure must leave nothing running."""
    if news.pid is None:
        return
    patience = time.monotonic() + (0 if news.outcome == "late" else _EXIT_SECONDS)
    while pidfile.holder() == news.pid and time.monotonic() < patience:
        time.sleep(0.01)
    # It may not have come as far as the lock. Its session tells it from a new owner of the pid.
    with contextlib.suppress(ProcessLookupError):
        if os.getsid(news.pid) == news.session:
            os.kill(news.pid, signal.SIGKILL)
    while pidfile.holder() == news.pid:
        time.sleep(0.01)
    pidfile.clear()


def _complaint(name: str, news: _News, last_words: str) -> str:
    if news.outcome == "failed":
        if news.text.startswith("Error: "):
            return news.text.removeprefix("Error: ")
        return f"{name} did not start:\n{news.text}"
    reason = "ended before its loop ran"
    if news.outcome == "late":
        reason = "did not reach loopme() in time, and was ended; see --start-timeout"
    return f"{name} {reason}\n{last_words}".strip()
