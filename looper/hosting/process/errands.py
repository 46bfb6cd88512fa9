"""Run a daemon's program again, as a child of this process, and give it something to do."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, NoReturn, Protocol, cast

from looper.hosting.config.program import ERRAND_VARIABLE, Program


class Errand(Protocol):
    """It is pickled. Once the program has reached Looper, `serve` takes over."""

    @property
    def program(self) -> Program: ...

    def serve(self, source: object) -> NoReturn: ...


def start(
    errand: Errand, *, keep: Sequence[int] = (), output: IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    """The child leads a session of its own, and inherits only the descriptors to `keep`."""
    program = errand.program
    with tempfile.TemporaryFile() as order:
        pickle.dump(errand, order)
        order.flush()  # and left at its end, for a program that reads its input
        return subprocess.Popen(
            program.command,
            # After a change of user, the place where the command was typed may be closed to it.
            cwd=program.directory if os.access(program.directory, os.X_OK) else None,
            env={**os.environ, **program.env, ERRAND_VARIABLE: str(os.getpid())},
            stdin=order,
            stdout=output,
            stderr=output,
            pass_fds=keep,
            start_new_session=True,
        )


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """Kill a child, with whatever it has started."""
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def pending() -> Errand | None:
    """This process's errand, if it has one that it is not yet serving."""
    # A subprocess that the program starts on its way here sees the variable too. On Windows, a
    # virtual environment's launcher stands in between.
    sender = os.environ.get(ERRAND_VARIABLE)
    is_ours = sender == str(os.getppid()) or (sender is not None and sys.platform == "win32")
    return _read() if is_ours else None


def accept() -> None:
    del os.environ[ERRAND_VARIABLE]


@functools.cache
def _read() -> Errand:
    with open(0, "rb", closefd=False) as order:
        order.seek(0)
        errand = pickle.load(order)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return cast(Errand, errand)
