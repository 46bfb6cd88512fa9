"""What becomes of the rows that a process holds when it exits, or forks."""

import atexit
import contextlib
import functools
import os
import sys
from typing import Protocol

from looper import forks
from looper.delivery.leases import Leases


class Holding(Protocol):
    leases: Leases

    def close(self) -> None: ...


active: set[Holding] = set()


def watch(holder: Holding) -> None:
    """Have it closed at exit, unless it has been taken out of `active` by then."""
    active.add(holder)
    _close_with_multiprocessing(os.getpid())


@functools.cache
def _close_with_multiprocessing(_pid: int) -> None:
    """A child of multiprocessing ends without running `atexit`."""
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing.Finalize(None, _close_all, exitpriority=0)


@atexit.register
def _close_all() -> None:
    for holder in list(active):
        with contextlib.suppress(KeyboardInterrupt):
            holder.close()


def _leave_to_parent() -> None:
    while active:
        active.pop().leases.let_lapse()


forks.in_each_child(_leave_to_parent)
