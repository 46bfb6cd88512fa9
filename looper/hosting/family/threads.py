"""Look at the threads of a process that can't run Python, as when one of them holds the GIL."""

import codecs
import faulthandler
import re
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from looper.processes.supervision import Stack

assert sys.platform != "win32"

LAST_WORDS = signal.SIGVTALRM  # seldom used, and fatal by default

_SAMPLE_SECONDS, _LEAST_WAKINGS = 0.06, 2
_THREAD = re.compile(r"^(?:Current t|T)hread (0x[0-9a-f]+)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Activity(NamedTuple):
    waiting: set[int]  # for the GIL
    spinning: set[int]


def dump_stacks_on_request(file: int) -> None:
    """The process ends there too. A call that the signal cut short could pass for a success."""
    signal.signal(LAST_WORDS, signal.SIG_DFL)
    faulthandler.register(LAST_WORDS, file, all_threads=True, chain=True)


def read_stacks(dump: bytes) -> dict[int, Stack]:
    """Each thread's stack, by its `threading.get_ident()`."""
    _, *parts = _THREAD.split(dump.decode("ascii", "replace"))
    return {
        int(thread, 16): [
            (_unescaped(file), int(line), _unescaped(function))
            for file, line, function in reversed(_FRAME.findall(frames))
        ]
        for thread, frames in zip(parts[::2], parts[1::2], strict=True)
    }


def watch(pid: int, threads: Collection[int]) -> Activity:
    """What some native threads do for a moment. Only Linux tells.

    One that waits for the GIL wakes every 5 ms to ask for it. One that has it, or that is blocked
    in a call of its own, does not.
    """
    before = {thread: _status(pid, thread) for thread in threads}
    time.sleep(_SAMPLE_SECONDS)
    activity = Activity(set(), set())
    for thread, (was_running, wakings_before) in before.items():
        is_running, wakings = _status(pid, thread)
        if wakings - wakings_before >= _LEAST_WAKINGS:
            activity.waiting.add(thread)
        elif was_running and is_running:
            activity.spinning.add(thread)
    return activity


def _status(pid: int, thread: int) -> tuple[bool, int]:
    try:
        text = Path(f"/proc/{pid}/task/{thread}/status").read_bytes()
    except OSError:
        return False, 0
    wakings = re.search(rb"^voluntary_ctxt_switches:\s*(\d+)", text, re.MULTILINE)
    return b"\nState:\tR" in text, int(wakings[1]) if wakings else 0


def _unescaped(text: str) -> str:
    return codecs.decode(text, "unicode_escape", "replace")
