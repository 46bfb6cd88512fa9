"""Fork a daemon, and hear from it whether its loop runs."""

import contextlib
import dataclasses
import gc
import json
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from looper import log
from looper.errors import LooperError
from looper.hosting import channel
from looper.hosting.health import Hosted
from looper.hosting.options import OPTIONS
from looper.hosting.settings import Settings
from looper.hosting.waiting import log_size, log_tail

assert sys.platform != "win32"

from looper.hosting.pidfile import PidFile  # noqa: E402


def register(hosted: Hosted) -> bool:
    """Make this process the daemon that the verbs find. False if another is."""
    settings = hosted.settings
    pidfile = PidFile(settings.pid_path)
    given = {name: value for name, value in settings.given.items() if name in OPTIONS}
    if not pidfile.acquire({"log_file": settings.log_file, "given": given}):
        return False
    if link := _signpost(settings):
        with contextlib.suppress(OSError):  # with a pid_file, there need be no home directory
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(pidfile.path)
    channel.listen(pidfile.socket, hosted)
    return True


def locate(settings: Settings) -> PidFile:
    """The running daemon's pid file. A relative `pid_file` may be in an earlier release."""
    own, link = PidFile(settings.pid_path), _signpost(settings)
    if link and os.path.islink(link) and own.holder() is None:
        earlier = PidFile(link.readlink())
        if earlier.holder() is not None:
            return earlier
    return own


def _signpost(settings: Settings) -> Path | None:
    if settings.named and "pid_file" not in settings.given:
        return settings.state_directory / f"{settings.name}.last"
    return None


def launch(settings: Settings, deadline: float) -> bool:
    """Return True once the new daemon's loop runs, or False if another got there first.

    In the daemon itself this ends in SystemExit.
    """
    settings = dataclasses.replace(settings, log_file=settings.log_path)
    logged = log_size(settings.log_path)
    _close_idle_connections()
    sys.stdout.flush()
    sys.stderr.flush()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.close(reader)
        _be_daemon(settings, writer)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        heard = _hear(pipe, deadline)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    if "ready" in heard or "taken" in heard:
        return "ready" in heard
    # Whether it failed or hangs, a start that reports failure must leave nothing running.
    pidfile, grace = PidFile(settings.pid_path), time.monotonic() + (0 if "late" in heard else 2)
    while (pid := heard.get("pid")) and pidfile.holder() == pid:
        if time.monotonic() > grace:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    if pid:
        pidfile.clear()
    if text := heard.get("failed"):
        mistake = text.removeprefix("Error: ")
        raise LooperError(mistake if mistake != text else f"{settings.name} did not start:\n{text}")
    reason = "ended before its loop ran"
    if "late" in heard:
        reason = "did not reach loopme() in time, and was ended; see --start-timeout"
    raise LooperError(f"{settings.name} {reason}\n{log_tail(settings.log_path, logged)}".strip())


def _hear(pipe: Any, deadline: float) -> dict[str, Any]:
    """Read the daemon's messages, up to the one that settles its start."""
    heard: dict[str, Any] = {}
    data = b""
    while not heard.keys() - {"pid"}:
        # Until it has said who it is, there would be no way to end it.
        wait = max(deadline - time.monotonic(), 0) if heard else None
        if not select.select([pipe], [], [], wait)[0]:
            return heard | {"late": True}
        if not (more := pipe.read(65536)):
            break
        *lines, data = (data + more).split(b"\n")
        for line in lines:
            heard |= json.loads(line)
    return heard


def _be_daemon(settings: Settings, pipe: int) -> NoReturn:
    def tell(**message: Any) -> None:
        with contextlib.suppress(OSError):  # the caller has heard enough, and gone
            os.write(pipe, json.dumps(message).encode() + b"\n")

    try:
        import daemon  # type: ignore[import-untyped]

        from looper.hosting.serving import serve

        umask = os.umask(0o077)
        daemon.DaemonContext(
            working_directory=".",
            umask=umask,
            detach_process=True,
            signal_map={},
            files_preserve=_own_descriptors(),
        ).open()
        hosted = Hosted(settings)
        if not register(hosted):
            tell(taken=True)
            os._exit(0)
    except BaseException as error:
        tell(failed=f"Error: {error}" if isinstance(error, LooperError) else log.trace(error))
        os._exit(1)
    tell(pid=os.getpid())
    status = serve([hosted], on_ready=lambda: tell(ready=True), on_failure=lambda t: tell(failed=t))
    if status == 0 and hosted.control.last_poll:
        tell(ready=True)  # it ran, and has finished already
    sys.exit(status)


def _own_descriptors() -> list[int]:
    """Those that this process opened, as against inherited: live objects still use them."""
    own = []
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if not os.get_inheritable(number):
                own.append(number)
    return own


def _close_idle_connections() -> None:
    """If an imported application has pooled connections, the caller's exit would break them."""
    if pools := sys.modules.get("sqlalchemy.pool"):
        for each in gc.get_objects():
            if type(each) is pools.QueuePool:
                each.dispose()
