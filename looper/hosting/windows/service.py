"""The service's own process."""

import contextlib
import dataclasses
import os
import sys
import threading
from multiprocessing.connection import Listener
from pathlib import Path
from typing import NoReturn

assert sys.platform == "win32"

import servicemanager
import win32serviceutil
import winerror

from looper.hosting.config.settings import settings_for
from looper.hosting.health.hosted import Hosted
from looper.hosting.process.serving import explain, serve
from looper.hosting.windows.installing import Installed
from looper.hosting.windows.manager import ANSWER_SECONDS, STATES, pipe_name

_CODES = {state: code for code, state in STATES.items()}
_BEAT_SECONDS = 0.5


class Service(win32serviceutil.ServiceFramework):
    """Passes Windows' requests to the looper, and the looper's state to Windows."""

    _svc_name_: str

    def __init__(self, args: list[str]) -> None:
        self._hosted: Hosted | None = None
        self._lock = threading.Lock()
        self._over = threading.Event()
        super().__init__(args)

    def SvcRun(self) -> None:
        self._publish()
        threading.Thread(target=self._beat, name="looper-service", daemon=True).start()
        try:
            status = self._serve()
        except Exception as error:
            servicemanager.LogErrorMsg(explain(error))
            status = 1
        if status:
            self._exit(status)  # after a return, pywin32 would tell Windows that all went well
        with self._lock:
            self._over.set()

    def _exit(self, status: int) -> NoReturn:
        with self._lock:
            error = winerror.ERROR_SERVICE_SPECIFIC_ERROR if status else 0
            self.ReportServiceStatus(_CODES["stopped"], 0, error, status)
            os._exit(status)

    def _serve(self) -> int:
        installed = Installed.read(self._svc_name_)
        try:
            os.chdir(installed.working_directory)
            settings = settings_for(installed.target, installed.options)
            settings.refuse_what_windows_lacks()
        except Exception as error:
            Path(installed.log_file).parent.mkdir(parents=True, exist_ok=True)
            with open(installed.log_file, "a", encoding="utf-8") as file:
                print(explain(error), file=file)
            raise
        # The default would be in the profile of the service's account, where nobody looks.
        log_file = settings.log_file or Path(installed.log_file)
        self._hosted = hosted = Hosted(dataclasses.replace(settings, log_file=log_file))
        listener = Listener(pipe_name(self._svc_name_))
        threading.Thread(target=self._answer, args=(listener, hosted), daemon=True).start()
        return serve([hosted], on_ready=self._publish, on_failure=servicemanager.LogErrorMsg)

    def _answer(self, listener: Listener, hosted: Hosted) -> None:
        """Only administrators and the service's own account may write to the pipe."""
        while True:
            with contextlib.suppress(OSError, EOFError), listener.accept() as pipe:
                if pipe.poll(ANSWER_SECONDS):
                    if pipe.recv_bytes(16) == b"end":
                        self._exit(0)
                    pipe.send_bytes(hosted.report().dumps())

    def _beat(self) -> None:
        # Windows gives up on a start or a stop that it hears nothing of.
        while not self._over.wait(_BEAT_SECONDS):
            self._publish()

    def _publish(self) -> None:
        with self._lock:
            if not self._over.is_set():
                state = self._hosted.report().state if self._hosted else "starting"
                self.ReportServiceStatus(_CODES[state], waitHint=30_000)

    def _request(self, verb: str) -> None:
        if self._hosted and self._hosted.looper is not None:
            getattr(self._hosted.looper, verb)()
        self._publish()

    def SvcStop(self) -> None:
        self._request("stop")

    def SvcShutdown(self) -> None:
        self._request("stop")

    def SvcPause(self) -> None:
        self._request("pause")

    def SvcContinue(self) -> None:
        self._request("resume")

    def SvcInterrogate(self) -> None:
        self._publish()


def main(name: str) -> None:
    Service._svc_name_ = name
    servicemanager.Initialize(name, None)
    servicemanager.PrepareToHostSingle(Service)
    servicemanager.StartServiceCtrlDispatcher()  # type: ignore[no-untyped-call]
