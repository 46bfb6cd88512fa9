"""Handlers that are past their timeout. A thread can't be killed, so say where it is stuck."""

import contextlib
import math
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from looper import log
from looper.delivery.attempt import Attempt
from looper.worker.runners.base import Runner, Slot
from looper.worker.settings import is_async

_LOOK_SECONDS = 0.1


def overdue(runner: Runner) -> list[tuple[Slot, Attempt]]:
    limit, now = runner.handler.timeout, time.monotonic()
    if limit is None:
        return []
    running = [(slot, attempt) for slot in runner.slots if (attempt := slot.attempt)]
    return [
        (slot, attempt)
        for slot, attempt in running
        if attempt.row is not None and now - slot.started > (limit(attempt.row) or math.inf)
    ]


@contextlib.contextmanager
def logging_overdue(runner: Runner) -> Iterator[None]:
    """During the block, log each of a runner's handlers that is overdue, once."""
    over = threading.Event()
    threading.Thread(target=_watch, args=(runner, over), name="looper-timeout", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _watch(runner: Runner, over: threading.Event) -> None:
    assert runner.handler.timeout
    ledger = runner.holder.ledger
    reported: dict[Slot, float] = {}
    suspected: dict[Slot, float] = {}
    while not over.wait(_LOOK_SECONDS):
        for slot, attempt in overdue(runner):
            frame = sys._current_frames().get(slot.thread or 0)
            is_certain = slot.started == suspected.get(slot) or not is_async(runner.handler.deliver)
            suspected[slot] = slot.started  # a coroutine gets until the next look to be cancelled
            if frame is not None and is_certain and reported.get(slot) != slot.started:
                reported[slot] = slot.started
                log.error(
                    "handler.overdue",
                    table=ledger.label,
                    key=ledger.public_key(attempt.key),
                    timeout=runner.handler.timeout(attempt.row),
                    exception=log.clean("".join(traceback.format_stack(frame))).rstrip(),
                )
