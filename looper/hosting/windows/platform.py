"""The daemon's verbs on Windows, where a daemon is a service. `verbs.Platform` describes them."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path

assert sys.platform == "win32"

import pywintypes
import win32api
import win32con
import win32event
import win32service
import winerror

from looper.errors import ConfigError, LooperError
from looper.hosting.config.options import flag
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.health.report import Report
from looper.hosting.waiting import await_end, log_size, log_tail
from looper.hosting.windows.installing import Installed
from looper.hosting.windows.manager import (
    ANSWER_SECONDS,
    NotInstalled,
    explained,
    opened,
    pipe_name,
    query,
    send,
    service_name,
)


def status(settings: Settings) -> Report:
    try:
        found = query(settings)
    except NotInstalled:
        return Report(settings.name, "stopped", problems=["it is not installed as a service"])
    state = found.state
    report = Report(settings.name, state, log_file=str(_log(settings)))
    if state == "stopped":
        died = found.exit_code == winerror.ERROR_PROCESS_ABORTED
        return dataclasses.replace(report, state="dead") if died else report
    report = dataclasses.replace(report, pid=found.pid)
    problem = "it does not answer"
    try:
        return dataclasses.replace(Report.loads(_ask(settings, b"status")), state=state)
    except PermissionError:
        problem = "only an administrator may ask how it is"
    except (OSError, EOFError, ValueError):
        pass
    settled = state in ("running", "paused")
    return dataclasses.replace(report, problems=[problem]) if settled else report


def start(settings: Settings, program: Program, timeout: float) -> bool:
    """The service runs the program that it was installed with."""
    log = _log(for_restart(settings))
    logged, deadline, started = log_size(log), time.monotonic() + timeout, True
    with opened(settings, win32service.SERVICE_START) as handle:
        try:
            win32service.StartService(handle, None)
        except pywintypes.error as error:
            if error.winerror != winerror.ERROR_SERVICE_ALREADY_RUNNING:
                raise
            started = False
    while (found := query(settings)).state in ("starting", "stopping"):
        if time.monotonic() > deadline:
            if not started:
                raise LooperError(f"{settings.name} has a process, but it is still {found.state}")
            _kill(settings, found.pid)
            raise LooperError(
                f"{settings.name} did not reach loopme() in time, and was ended; "
                f"see --start-timeout\n{_tail(log, logged)}".strip()
            )
        time.sleep(0.05)
    if found.state == "stopped" and not started:
        return start(settings, program, deadline - time.monotonic())  # it was on its way down
    if found.exit_code:
        why = _tail(log, logged) or "see the Application log in the Event Viewer"
        raise LooperError(f"{settings.name} did not start:\n{why}")
    return started


def stop(settings: Settings, timeout: float, force: bool, say: Callable[[str], None]) -> bool:
    if not (report := status(settings)).alive:
        return False
    pid, asked = query(settings).pid, False

    def alive() -> bool:
        nonlocal asked
        asked = asked or send(settings, win32service.SERVICE_CONTROL_STOP)
        # The service counts as stopped a moment before its process has ended.
        return bool(win32event.WaitForSingleObject(process, 0) != win32event.WAIT_OBJECT_0)

    with explained(settings):
        try:
            process = win32api.OpenProcess(win32con.SYNCHRONIZE, False, pid)
        except pywintypes.error as error:
            if error.winerror != winerror.ERROR_INVALID_PARAMETER:
                raise
            time.sleep(0.1)  # its process has just ended, or has no id yet
            stop(settings, timeout, force, say)
            return True
        await_end(
            settings.name,
            report.pid or pid,
            alive=alive,
            report=lambda: status(settings),
            kill=lambda: _kill(settings, pid),
            timeout=timeout,
            force=force,
            say=say,
        )
    return True


def pause(settings: Settings, paused: bool) -> None:
    state = query(settings).state
    control = (
        win32service.SERVICE_CONTROL_PAUSE if paused else win32service.SERVICE_CONTROL_CONTINUE
    )
    if state not in ("running", "paused") or not send(settings, control):
        raise LooperError(f"{settings.name} is not running ({state})")


def for_restart(settings: Settings) -> Settings:
    settings.refuse_what_windows_lacks()
    if given := sorted(settings.given.keys() - {"directory", "pid_file"}):
        raise ConfigError(
            f"a service keeps its options; pass {flag(given[0])} to `looper service install`"
        )
    return settings


def _log(settings: Settings) -> Path:
    query(settings)  # which says so if it is not installed
    installed = Installed.read(service_name(settings))
    return Path(str(installed.options.get("log_file") or settings.log_file or installed.log_file))


def _tail(log: Path, start: int) -> str:
    return log_tail(log, start).replace("\r\n", "\n").strip()


def _ask(settings: Settings, request: bytes) -> bytes:
    with Client(pipe_name(service_name(settings))) as pipe:
        pipe.send_bytes(request)
        if not pipe.poll(ANSWER_SECONDS):
            raise TimeoutError
        return pipe.recv_bytes()


def _kill(settings: Settings, pid: int) -> None:
    # Asked first, as Windows takes a killed service for a crashed one, and may start it again.
    with contextlib.suppress(OSError, EOFError):
        _ask(settings, b"end")
    # A virtual environment's launcher takes the interpreter with it.
    with contextlib.suppress(pywintypes.error):  # it has just ended
        win32api.TerminateProcess(win32api.OpenProcess(win32con.PROCESS_TERMINATE, False, pid), 1)
