"""Inside a new daemon: take the order that `start` left, serve it, and say how the start went."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import pickle
import sys
from typing import NoReturn

assert sys.platform != "win32"

from looper.forks import closed_in_children
from looper.hosting.config.program import ORDER_VARIABLE, Program
from looper.hosting.config.settings import Settings
from looper.hosting.health.hosted import Hosted, Target
from looper.hosting.posix.registry import register
from looper.hosting.process.serving import explain, serve


class Order:
    """What this process was started to do. It owns the pipe to the `start` that waits."""

    def __init__(self, settings: Settings, program: Program, pipe: int) -> None:
        self.program = program
        self._settings = settings
        os.set_inheritable(pipe, False)
        self._pipe = closed_in_children(io.FileIO(pipe, "w"))

    def serve(self, source: object) -> NoReturn:
        """Be the daemon. `source` is its class, instance or factory, or None to import it."""
        del os.environ[ORDER_VARIABLE]
        settings = dataclasses.replace(self._settings, source=source)
        if settings.supervised:
            from looper.hosting.family.supervisor import Supervisor

            supervisor = Supervisor([settings], self.program)
            self._register(supervisor.targets[0])
            sys.exit(supervisor.serve(on_ready=self._tell_ready, on_failure=self._tell_failure))
        self._register(hosted := Hosted(settings))
        status = serve([hosted], on_ready=self._tell_ready, on_failure=self._tell_failure)
        if status == 0 and hosted.control.last_poll:
            self._tell_ready()  # it ran, and has finished already
        sys.exit(status)

    def _register(self, target: Target) -> None:
        try:
            if not register(target):
                self._tell("taken")
                os._exit(0)
        except Exception as error:
            self._tell_failure(explain(error))
            os._exit(1)

    def _tell_ready(self) -> None:
        self._tell("ready")

    def _tell_failure(self, text: str) -> None:
        self._tell("failed", text)

    def _tell(self, outcome: str, text: str = "") -> None:
        """Only the first outcome is sent."""
        with contextlib.suppress(OSError, ValueError), io.BufferedWriter(self._pipe) as pipe:
            pipe.write(json.dumps({"outcome": outcome, "text": text}).encode() + b"\n")


def pending_order() -> Order | None:
    """The order for this process, if it has one that it is not yet serving."""
    pid, _, descriptors = os.environ.get(ORDER_VARIABLE, "").partition(" ")
    # A subprocess that the program starts on its way here sees the variable too.
    return _read(descriptors) if pid == str(os.getpid()) else None


@functools.cache
def _read(descriptors: str) -> Order:
    order, pipe = map(int, descriptors.split())
    with open(order, "rb") as file:
        settings, program = pickle.load(file)
    return Order(settings, program, pipe)
