"""The Unix socket on which a daemon answers `status`, `pause` and `resume`."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from looper import log
from looper.errors import LooperError
from looper.forks import closed_in_children
from looper.hosting.health.hosted import Target
from looper.hosting.health.report import Report

assert sys.platform != "win32"

_LONGEST_ADDRESS = 100
PATIENCE = 3


class Server:
    """Owns the socket, for the rest of the process's life. It is for the pid lock's holder alone.

    Until `listen` it refuses callers, which tells them that the daemon is starting.
    """

    def __init__(self, path: Path) -> None:
        self._socket = closed_in_children(socket.socket(socket.AF_UNIX))
        umask = os.umask(0o177)  # for its owner alone
        try:
            path.unlink(missing_ok=True)
            _reach(self._socket.bind, path)
        except OSError as error:
            raise LooperError(f"can't listen on {path}: {error}; see --pid-file") from None
        finally:
            os.umask(umask)

    def listen(self, hosted: Target) -> None:
        """Call this once the application is imported: gevent can't patch beside a thread."""
        # Wrapped again, in case the application has replaced the class.
        self._socket = closed_in_children(socket.socket(fileno=self._socket.detach()))
        self._socket.settimeout(None)
        self._socket.listen()
        threading.Thread(
            target=self._serve, args=[hosted], name="looper-control", daemon=True
        ).start()

    def _serve(self, hosted: Target) -> None:
        while self._socket.fileno() != -1:
            try:
                with closed_in_children(self._socket.accept()[0]) as client:
                    _answer(client, hosted)
            except OSError:
                time.sleep(0.05)  # the caller left, or descriptors have run out
            except Exception as error:
                log.error("status.failed", exception=error)


def _answer(client: socket.socket, hosted: Target) -> None:
    client.settimeout(PATIENCE)
    request = client.recv(16)
    if request == b"pause":
        hosted.pause(True)
    elif request == b"resume":
        hosted.pause(False)
    client.sendall(hosted.report().dumps())


def ask(path: Path, request: str, patience: float = PATIENCE) -> Report:
    """Raises OSError or ValueError if there is no answer."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(patience)
        _reach(client.connect, path)
        client.sendall(request.encode())
        with client.makefile("rb") as stream:
            return Report.loads(stream.read())


def _reach(action: Callable[[str], None], path: Path) -> None:
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        return action(str(path))
    # Back by descriptor, as the working directory may have been deleted.
    here = os.open(os.curdir, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        os.chdir(path.parent)
        action(path.name)
    finally:
        os.fchdir(here)
        os.close(here)
