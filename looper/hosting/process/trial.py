"""Before a restart stops the old daemon, see in another process that the new code imports."""

import dataclasses
import errno
import os
import subprocess
import sys
import tempfile
from typing import NoReturn

from looper.errors import LooperError
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.process import errands, targets
from looper.hosting.process.serving import explain, prepare
from looper.hosting.waiting import tail


@dataclasses.dataclass(frozen=True)
class _Trial:
    settings: Settings
    program: Program

    def serve(self, source: object) -> NoReturn:
        errands.accept()
        settings, status = dataclasses.replace(self.settings, source=source), 0
        try:
            prepare(settings)
            targets.load(settings)
        except BaseException as error:
            if not _is_the_old_daemons_doing(error):
                print(explain(error), file=sys.stderr)
                status = 1
        os._exit(status)  # without waiting for any thread that the import has started


def try_import(settings: Settings, program: Program, timeout: float) -> None:
    """Raises `LooperError` if the target can't be loaded as a daemon would load it."""
    quiet = {"source": None, "log_file": None, "stdout_file": None, "log_format": "text"}
    with tempfile.TemporaryFile() as output:
        process = errands.start(_Trial(settings.with_values(quiet), program), output=output)
        try:
            if process.wait(timeout) == 0:
                return
            reason = f"the new code did not import:\n{tail(output, 0).strip()}"
        except subprocess.TimeoutExpired:
            reason = "the new code did not import in time; see --start-timeout"
        finally:
            errands.kill_group(process)
            process.wait()
    raise LooperError(f"{settings.name} is left running, as {reason}")


def _is_the_old_daemons_doing(error: BaseException) -> bool:
    """A module that takes a port or a lock as it is imported can't be tried beside its daemon."""
    return isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EWOULDBLOCK)
