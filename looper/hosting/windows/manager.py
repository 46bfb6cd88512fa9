"""Calls to Windows' service manager, with its errors explained."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

import pywintypes
import win32service
import winerror

from looper.errors import LooperError
from looper.hosting.config.project import slug
from looper.hosting.config.settings import Settings
from looper.hosting.health.report import State

if TYPE_CHECKING:
    from _win32typing import PySC_HANDLE

assert sys.platform == "win32"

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


class Condition(NamedTuple):
    """What the service manager says of a service."""

    state: State
    pid: int
    exit_code: int


def service_name(settings: Settings) -> str:
    return f"looper-{settings.state_directory.name}-{slug(settings.name)}"


def pipe_name(service: str) -> str:
    return rf"\\.\pipe\{service}"


def query(settings: Settings) -> Condition:
    with opened(settings, win32service.SERVICE_QUERY_STATUS) as handle:
        found = cast(dict[str, int], win32service.QueryServiceStatusEx(handle))
    state = STATES.get(found["CurrentState"], "running")
    return Condition(state, found["ProcessId"], found["Win32ExitCode"])


def send(settings: Settings, control: int) -> bool:
    """False if the service can't take it now."""
    rights = win32service.SERVICE_STOP | win32service.SERVICE_PAUSE_CONTINUE
    with opened(settings, rights) as handle:
        try:
            win32service.ControlService(handle, control)
        except pywintypes.error as error:
            if error.winerror not in _NOT_NOW:
                raise
            return False
    return True


@contextlib.contextmanager
def opened(settings: Settings, rights: int) -> Iterator["PySC_HANDLE"]:
    with connected(settings, win32service.SC_MANAGER_CONNECT) as manager:
        handle = win32service.OpenService(manager, service_name(settings), rights)
        try:
            yield handle
        finally:
            win32service.CloseServiceHandle(handle)


@contextlib.contextmanager
def connected(settings: Settings, rights: int) -> Iterator["PySC_HANDLE"]:
    with explained(settings):
        manager = win32service.OpenSCManager(None, None, rights)
        try:
            yield manager
        finally:
            win32service.CloseServiceHandle(manager)


@contextlib.contextmanager
def explained(settings: Settings) -> Iterator[None]:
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
