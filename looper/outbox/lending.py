"""Claims in the application's hands, and how those that it has left behind come back.

A dropped claim gives itself back. But a reference cycle, or a traceback that someone keeps, can
hold one that no code will ever enter, and its lease would be renewed for good.
"""

import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from looper.outbox.claim import Claim
from looper.outbox.keeper import Keeper

R = TypeVar("R")

_collect_at = 0.0


class Claims(list[Claim[R]]):
    """A list of claims. Iterating skips those whose row has stopped being due."""

    def __iter__(self) -> Iterator[Claim[R]]:
        return _Turns(super().__iter__())


class _Turns(Iterator[Claim[Any]]):
    """Notes what is left of a loop that a claim's exception ends. Threads may share one."""

    def __init__(self, rest: Iterator[Claim[Any]]) -> None:
        self._rest = rest
        self._last: Claim[Any] | None = None

    def __next__(self) -> Claim[Any]:
        claim = next(filter(Claim.ready, self._rest))
        self._last = None if claim._raised else claim
        return claim

    def __del__(self) -> None:
        if self._last is not None and self._last._raised:
            self._last._ticket.hold.keeper.left_behind.extend(map(weakref.ref, self._rest))


def give_back_left_behind(keeper: Keeper) -> None:
    """The application asks for new claims, so it won't go on with those."""
    while keeper.left_behind:
        try:
            claim = keeper.left_behind.popleft()()
        except IndexError:
            return
        if claim is not None and not claim._ticket.hold.entered:
            claim._drop()


def collect_garbage() -> None:
    """Find claims in reference cycles, which a quiet process may never get round to."""
    global _collect_at
    if gc.isenabled() and time.monotonic() > _collect_at:
        _collect_at = time.monotonic() + 60
        # The application's finalizers may block, and must not hold up a renewal.
        with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
            threading.Thread(target=_collect, name="looper-collect", daemon=True).start()


def _collect() -> None:
    global _collect_at
    started = time.monotonic()
    gc.collect()
    _collect_at = started + min(200 * (time.monotonic() - started), 600)
