"""What `start` and `stop` do on every platform while they wait for a process."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from looper import log
from looper.errors import LooperError
from looper.hosting.health.report import Report
from looper.wording import and_more, one_line

_KEYS_SHOWN = 10
_REMIND_SECONDS = 10
_TAIL_BYTES = 4000


def await_end(
    name: str,
    pid: int,
    *,
    alive: Callable[[], bool],
    report: Callable[[], Report],
    kill: Callable[[], None],
    timeout: float,
    force: bool,
    say: Callable[[str], None],
) -> None:
    """Wait for a process that was asked to stop, saying what it is finishing."""
    deadline, remind = time.monotonic() + timeout, time.monotonic() + 0.5
    while alive():
        if time.monotonic() >= min(deadline, remind):
            work = _in_hand(report())
            if not alive():
                return
            if time.monotonic() < deadline:
                say(f"{name}: waiting for pid {pid} to finish {work}")
                remind += _REMIND_SECONDS
            elif force:
                say(f"{name}: killing pid {pid}, which had not finished {work}")
                kill()
                deadline = remind = time.monotonic() + _REMIND_SECONDS
            else:
                raise LooperError(
                    f"{name} (pid {pid}) is still finishing {work} after {timeout:g} s, "
                    "and will then stop; to end it now, use --force"
                )
        time.sleep(0.005)


def _in_hand(report: Report) -> str:
    if keys := report.details.get("running"):
        shown = one_line(log.clean(", ".join(keys[:_KEYS_SHOWN])))
        return f"{'rows' if len(keys) > 1 else 'row'} {shown}{and_more(keys, _KEYS_SHOWN)}"
    if threads := report.details.get("threads"):
        return f"the application's threads ({', '.join(threads)})"
    if report.details.get("outage_seconds"):
        return "recording its work (the database is out of reach)"
    if report.last_poll and not report.details:
        return f"the call that began {time.time() - report.last_poll:.0f} s ago"
    return "shutting down"


def log_size(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0


def log_tail(path: Path, start: int) -> str:
    if log_size(path) <= start:
        return ""
    with path.open("rb") as file:
        return tail(file, start)


def tail(file: IO[bytes], start: int) -> str:
    """The end of what follows `start`."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(start, size - _TAIL_BYTES))
    return file.read().decode(errors="replace")
