"""Register a service, and remove it."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

assert sys.platform == "win32"

import win32con
import win32service
import win32serviceutil

from looper.hosting.config.settings import Settings
from looper.hosting.windows.manager import NotInstalled, connected, opened, service_name

_MODULE = "looper.hosting.windows_service"


@dataclasses.dataclass(frozen=True)
class Installed:
    """What the registry holds of a service. Not its `env`, since every user may read there."""

    target: str
    working_directory: str
    options: dict[str, object]
    log_file: str

    @classmethod
    def read(cls, service: str) -> "Installed":
        return cls(**json.loads(win32serviceutil.GetServiceCustomOption(service, "Looper")))


def install(settings: Settings) -> str:
    """Register a service that starts at boot, or update its options. Returns its name."""
    settings.refuse_what_windows_lacks()
    service = service_name(settings)
    installed = Installed(
        settings.name if settings.named else settings.target,
        str(Path.cwd() if settings.source is None else settings.directory),
        dict(settings.given),
        str(settings.log_path),
    )
    # This interpreter, and so its virtual environment. -P keeps System32 off the import path.
    command = subprocess.list2cmdline([sys.executable, "-P", "-m", _MODULE, service])
    title = f"{settings.name} ({settings.state_directory.name})"
    kind, keep = win32service.SERVICE_WIN32_OWN_PROCESS, win32service.SERVICE_NO_CHANGE
    try:
        with opened(settings, win32service.SERVICE_CHANGE_CONFIG) as handle:
            # The account and the start type stay as they were set in the Services console.
            win32service.ChangeServiceConfig(
                handle, kind, keep, keep, command, None, False, None, None, None, title
            )
    except NotInstalled:
        with connected(settings, win32service.SC_MANAGER_CREATE_SERVICE) as manager:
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
    with contextlib.suppress(NotInstalled), opened(settings, win32con.DELETE) as handle:
        win32service.DeleteService(handle)
        return True
    return False
