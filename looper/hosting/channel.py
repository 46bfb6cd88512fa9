"""The Unix socket on which a daemon answers `status`, `pause` and `resume`."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from looper import log
from looper.errors import LooperError
from looper.hosting.health import Hosted
from looper.hosting.report import Report

assert sys.platform != "win32"

_LONGEST_ADDRESS = 100
_PATIENCE = 3


def listen(path: Path, hosted: Hosted) -> None:
    """Answer for the rest of the process's life. Only the pid lock's holder may call this."""
    server = socket.socket(socket.AF_UNIX)
    umask = os.umask(0o177)  # for its owner alone
    try:
        path.unlink(missing_ok=True)
        _reach(server.bind, path)
    except OSError as error:
        raise LooperError(f"can't listen on {path}: {error}; see --pid-file") from None
    finally:
        os.umask(umask)
    server.listen()

    def answer() -> None:
        while True:
            try:
                with server.accept()[0] as client:
                    client.settimeout(_PATIENCE)
                    request = client.recv(16)
                    if hosted.looper is not None and request == b"pause":
                        hosted.looper.pause()
                    elif hosted.looper is not None and request == b"resume":
                        hosted.looper.resume()
                    client.sendall(hosted.report().dumps())
            except OSError:
                time.sleep(0.05)  # the caller left, or descriptors have run out
            except Exception as error:
                log.error("status.failed", exception=error)

    threading.Thread(target=answer, name="looper-control", daemon=True).start()


def ask(path: Path, request: str, patience: float = _PATIENCE) -> Report:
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
    with contextlib.chdir(path.parent):
        action(path.name)
