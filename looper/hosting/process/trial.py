"""Before a restart stops the old daemon, see in another process that the new code would start."""

import contextlib
import contextvars
import dataclasses
import errno
import os
import subprocess
import sys
import tempfile
import threading
from typing import NoReturn

from looper.errors import LooperError
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.process import errands, targets
from looper.hosting.process.serving import explain, prepare
from looper.hosting.waiting import tail
from looper.loop import Looper

_NO_IMPORT, _NO_ZONE = 1, 3
_LOOK_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class _Trial:
    settings: Settings
    program: Program

    def serve(self, source: object) -> NoReturn:
        errands.accept()
        settings, status = dataclasses.replace(self.settings, source=source), 0
        try:
            prepare(settings)
            if refusal := _zone_refusal(targets.load(settings)):
                print(explain(refusal), file=sys.stderr)
                status = _NO_ZONE
        except BaseException as error:
            if not _is_the_old_daemons_doing(error):
                print(explain(error), file=sys.stderr)
                status = _NO_IMPORT
        os._exit(status)  # without waiting for any thread that the import has started


def try_import(settings: Settings, program: Program, timeout: float) -> None:
    """Raises `LooperError` if the target can't be loaded as a daemon would load it."""
    quiet = {"source": None, "log_file": None, "stdout_file": None, "log_format": "text"}
    with tempfile.TemporaryFile() as output:
        process = errands.start(_Trial(settings.with_values(quiet), program), output=output)
        try:
            if process.wait(timeout) == 0:
                return
            what = "would not start" if process.returncode == _NO_ZONE else "did not import"
            reason = f"the new code {what}:\n{tail(output, 0).strip()}"
        except subprocess.TimeoutExpired:
            reason = "the new code did not import in time; see --start-timeout"
        finally:
            errands.kill_group(process)
            process.wait()
    raise LooperError(f"{settings.name} is left running, as {reason}")


def _zone_refusal(looper: Looper) -> LooperError | None:
    """Look at a worker's table, and write nothing.

    No other trouble counts: `on_start` may create or migrate the table, and a restart must be
    possible while the database is away.
    """
    if not looper._shares_work():
        return None
    from looper.table.zones import UnknownZone
    from looper.worker.settings import inspect_table

    refusals: list[LooperError] = []

    def look() -> None:
        with contextlib.suppress(Exception):
            try:
                inspect_table(targets.as_worker(looper), lambda ledger, tx: None)
            except UnknownZone as refusal:
                refusals.append(refusal)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[look], daemon=True)
    thread.start()
    thread.join(_LOOK_SECONDS)
    return refusals[0] if refusals else None


def _is_the_old_daemons_doing(error: BaseException) -> bool:
    """A module that takes a port or a lock as it is imported can't be tried beside its daemon."""
    return isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EWOULDBLOCK)
