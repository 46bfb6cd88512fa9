"""The daemon's verbs on POSIX. `verbs.Platform` describes them."""

import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Callable

from looper import log
from looper.errors import LooperError
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.health.report import Report, State
from looper.hosting.posix import channel, launching, registry
from looper.hosting.process import accounts
from looper.hosting.waiting import await_end

assert sys.platform != "win32"

_SILENT_SECONDS = 5


def status(settings: Settings, patience: float = channel.PATIENCE) -> Report:
    pidfile = registry.locate(settings)
    state: State = "silent"
    problems = ["it does not answer"]
    if pidfile.holder() is not None:
        try:
            return channel.ask(pidfile.socket, "status", patience)
        except ConnectionRefusedError:
            state, problems = "starting", []
        except PermissionError:
            problems = ["only the user who started it may ask how it is"]
        except (OSError, ValueError):
            pass
    log_file = pidfile.notes().get("log_file")
    report = Report(settings.name, "stopped", log_file=log_file, pid_file=str(pidfile.path))
    if (pid := pidfile.holder()) is not None:
        return dataclasses.replace(report, state=state, pid=pid or None, problems=problems)
    return report if pidfile.written() is None else dataclasses.replace(report, state="dead")


def start(settings: Settings, program: Program, timeout: float) -> bool:
    deadline, heard = time.monotonic() + timeout, time.monotonic()
    while True:
        report = status(settings)
        if not report.alive and launching.launch(settings, program, deadline):
            return True
        if report.state in ("running", "paused"):
            return False
        # Another is on its way up or down, and this start has not succeeded until a loop runs.
        heard = heard if report.state == "silent" else time.monotonic()
        if report.alive and time.monotonic() > min(deadline, heard + _SILENT_SECONDS):
            state = report.problems[0] if report.problems else f"it is still {report.state}"
            raise LooperError(f"{settings.name} has a process (pid {report.pid}), but {state}")
        time.sleep(0.05)


def stop(settings: Settings, timeout: float, force: bool, say: Callable[[str], None]) -> bool:
    pidfile, name = registry.locate(settings), settings.name
    if (pid := pidfile.holder()) is None:
        pidfile.clear()
        return False
    if pid == 0:
        raise LooperError(f"{name} runs in another container or on another host; stop it there")

    def send(number: int) -> None:
        try:
            with contextlib.suppress(ProcessLookupError):
                if pidfile.holder() == pid:
                    os.kill(pid, number)
        except PermissionError:
            raise LooperError(f"{name} (pid {pid}) is another user's; use sudo") from None

    # A second TERM would make it drop the work in hand.
    if status(settings, 1).state != "stopping":
        send(signal.SIGTERM)
        send(signal.SIGCONT)
    await_end(
        name,
        pid,
        alive=lambda: pidfile.holder() == pid,
        report=lambda: status(settings, 0.5),
        kill=lambda: send(signal.SIGKILL),
        timeout=timeout,
        force=force,
        say=say,
    )
    pidfile.clear()
    return True


def pause(settings: Settings, paused: bool) -> None:
    report = status(settings)
    if report.state not in ("running", "paused"):
        raise LooperError(f"{settings.name} is not running ({report.state})")
    try:
        channel.ask(registry.locate(settings).socket, "pause" if paused else "resume")
    except (OSError, ValueError) as error:
        raise LooperError(f"{settings.name} did not answer: {log.summary(error)}") from None


def for_restart(settings: Settings) -> Settings:
    pidfile = registry.locate(settings)
    # Or a daemon that was started with --user would come back as root.
    before = pidfile.notes().get("given", {}) if status(settings, 0.1).state != "stopped" else {}
    kept = before.keys() - settings.given.keys() - {"directory"}
    settings = settings.with_options({name: before[name] for name in kept})
    if settings.user or settings.group:
        accounts.look_up(settings)
    return settings
