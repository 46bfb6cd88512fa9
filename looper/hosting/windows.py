"""The daemon's verbs on Windows, where a daemon is a service. `verbs.Platform` describes them."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from looper.errors import ConfigError, LooperError
from looper.hosting.options import flag
from looper.hosting.program import Program
from looper.hosting.project import slug
from looper.hosting.report import Report, State
from looper.hosting.settings import Settings
from looper.hosting.waiting import await_end, log_size, log_tail

assert sys.platform == "win32"

try:
    import pywintypes
    import win32api
    import win32con
    import win32event
    import win32service
    import win32serviceutil
    import winerror
except ImportError:
    raise ConfigError(
        'a service needs pywin32; run: pip install "looper-worker[windows]"'
    ) from None

STATES: dict[int, State] = {
    win32service.SERVICE_STOPPED: "stopped",
    win32service.SERVICE_START_PENDING: "starting",
    win32service.SERVICE_RUNNING: "running",
    win32service.SERVICE_PAUSED: "paused",
    win32service.SERVICE_STOP_PENDING: "stopping",
}
ANSWER_SECONDS = 3
# The service is on its way up or down.
_NOT_NOW = (
    winerror.ERROR_INVALID_SERVICE_CONTROL,
    winerror.ERROR_SERVICE_CANNOT_ACCEPT_CTRL,
    winerror.ERROR_SERVICE_NOT_ACTIVE,
)


class NotInstalled(LooperError):
    pass


@dataclasses.dataclass(frozen=True)
class Installed:
    """What the registry holds of a service. Not its `env`, since every user may read there."""

    target: str
    working_directory: str
    options: dict[str, Any]
    log_file: str

    @classmethod
    def read(cls, service: str) -> "Installed":
        return cls(**json.loads(win32serviceutil.GetServiceCustomOption(service, "Looper")))


def service_name(settings: Settings) -> str:
    return f"looper-{settings.state_directory.name}-{slug(settings.name)}"


def pipe_name(service: str) -> str:
    return rf"\\.\pipe\{service}"


def install(settings: Settings) -> str:
    """Register a service that starts at boot, or update its options. Returns its name."""
    service = service_name(settings)
    installed = Installed(
        settings.name if settings.named else settings.target,
        str(Path.cwd() if settings.source is None else settings.directory),
        dict(settings.given),
        str(settings.log_path),
    )
    # This interpreter, and so its virtual environment. -P keeps System32 off the import path.
    command = subprocess.list2cmdline([sys.executable, "-P", "-m", f"{__name__}_service", service])
    title = f"{settings.name} ({settings.state_directory.name})"
    kind, keep = win32service.SERVICE_WIN32_OWN_PROCESS, win32service.SERVICE_NO_CHANGE
    try:
        with _service(settings, win32service.SERVICE_CHANGE_CONFIG) as handle:
            # The account and the start type stay as they were set in the Services console.
            win32service.ChangeServiceConfig(
                handle, kind, keep, keep, command, None, False, None, None, None, title
            )
    except NotInstalled:
        with _manager(settings, win32service.SC_MANAGER_CREATE_SERVICE) as manager:
            start, errors = win32service.SERVICE_AUTO_START, win32service.SERVICE_ERROR_NORMAL
            created = win32service.CreateService(
                manager,
                service,
                title,
                0,
                kind,
                start,
                errors,
                command,
                None,
                False,
                None,
                None,
                None,
            )
            win32service.CloseServiceHandle(created)
    stored = json.dumps(vars(installed), default=str)
    win32serviceutil.SetServiceCustomOption(service, "Looper", stored)
    return service


def uninstall(settings: Settings) -> bool:
    """Remove the service. False if there was none."""
    with contextlib.suppress(NotInstalled), _service(settings, win32con.DELETE) as handle:
        win32service.DeleteService(handle)
        return True
    return False


def status(settings: Settings) -> Report:
    try:
        found = _query(settings)
    except NotInstalled:
        return Report(settings.name, "stopped", problems=["it is not installed as a service"])
    state = STATES.get(found["CurrentState"], "running")
    report = Report(settings.name, state, log_file=str(_log(settings)))
    if state == "stopped":
        died = found["Win32ExitCode"] == winerror.ERROR_PROCESS_ABORTED
        return dataclasses.replace(report, state="dead") if died else report
    report = dataclasses.replace(report, pid=found["ProcessId"])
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
    with _service(settings, win32service.SERVICE_START) as handle:
        try:
            win32service.StartService(handle, None)
        except pywintypes.error as error:
            if error.winerror != winerror.ERROR_SERVICE_ALREADY_RUNNING:
                raise
            started = False
    while (state := STATES.get((found := _query(settings))["CurrentState"])) in (
        "starting",
        "stopping",
    ):
        if time.monotonic() > deadline:
            if not started:
                raise LooperError(f"{settings.name} has a process, but it is still {state}")
            _kill(settings, found["ProcessId"])
            raise LooperError(
                f"{settings.name} did not reach loopme() in time, and was ended; "
                f"see --start-timeout\n{_tail(log, logged)}".strip()
            )
        time.sleep(0.05)
    if state == "stopped" and not started:
        return start(settings, program, deadline - time.monotonic())  # it was on its way down
    if found["Win32ExitCode"]:
        why = _tail(log, logged) or "see the Application log in the Event Viewer"
        raise LooperError(f"{settings.name} did not start:\n{why}")
    return started


def stop(settings: Settings, timeout: float, force: bool, say: Callable[[str], None]) -> bool:
    if not (report := status(settings)).alive:
        return False
    pid, asked = _query(settings)["ProcessId"], False

    def alive() -> bool:
        nonlocal asked
        asked = asked or _send(settings, win32service.SERVICE_CONTROL_STOP)
        # The service counts as stopped a moment before its process has ended.
        return bool(win32event.WaitForSingleObject(process, 0) != win32event.WAIT_OBJECT_0)

    with _explained(settings):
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
    state = STATES.get(_query(settings)["CurrentState"])
    control = (
        win32service.SERVICE_CONTROL_PAUSE if paused else win32service.SERVICE_CONTROL_CONTINUE
    )
    if state not in ("running", "paused") or not _send(settings, control):
        raise LooperError(f"{settings.name} is not running ({state})")


def for_restart(settings: Settings) -> Settings:
    if given := sorted(settings.given.keys() - {"directory", "pid_file"}):
        raise ConfigError(
            f"a service keeps its options; pass {flag(given[0])} to `looper service install`"
        )
    return settings


def _log(settings: Settings) -> Path:
    _query(settings)  # which says so if it is not installed
    installed = Installed.read(service_name(settings))
    return Path(installed.options.get("log_file") or settings.log_file or installed.log_file)


def _tail(log: Path, start: int) -> str:
    return log_tail(log, start).replace("\r\n", "\n").strip()


def _query(settings: Settings) -> dict[str, int]:
    with _service(settings, win32service.SERVICE_QUERY_STATUS) as handle:
        found: Any = win32service.QueryServiceStatusEx(handle)
        return dict(found)


def _send(settings: Settings, control: int) -> bool:
    """False if the service can't take it now."""
    rights = win32service.SERVICE_STOP | win32service.SERVICE_PAUSE_CONTINUE
    with _service(settings, rights) as handle:
        try:
            win32service.ControlService(handle, control)
        except pywintypes.error as error:
            if error.winerror not in _NOT_NOW:
                raise
            return False
    return True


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


@contextlib.contextmanager
def _service(settings: Settings, rights: int) -> Iterator[Any]:
    with _manager(settings, win32service.SC_MANAGER_CONNECT) as manager:
        handle = win32service.OpenService(manager, service_name(settings), rights)
        try:
            yield handle
        finally:
            win32service.CloseServiceHandle(handle)


@contextlib.contextmanager
def _manager(settings: Settings, rights: int) -> Iterator[Any]:
    with _explained(settings):
        manager = win32service.OpenSCManager(None, None, rights)
        try:
            yield manager
        finally:
            win32service.CloseServiceHandle(manager)


@contextlib.contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        if error.winerror == winerror.ERROR_SERVICE_DOES_NOT_EXIST:
            raise NotInstalled(
                f"{settings.name} is not installed as a service; run `looper service install` first"
            ) from None
        denied = error.winerror == winerror.ERROR_ACCESS_DENIED
        remedy = " Use a prompt that was opened with 'Run as administrator'." if denied else ""
        raise LooperError(f"{settings.name}: {error.strerror}{remedy}") from None
