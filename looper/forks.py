"""Keep what is Looper's out of a child that the application forks."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)

_private: weakref.WeakSet[_Closable] = weakref.WeakSet()
_descriptors: list[int] = []


def in_each_child(action: Callable[[], object]) -> None:
    """Call `action` in every child that is forked from now on."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def closed_in_children(file: C) -> C:
    """Return this socket or unbuffered file, which forked children will close."""
    _private.add(file)
    return file


def close_descriptors_in_children(*descriptors: int) -> None:
    """The same, for descriptors that stay open for as long as this process lives."""
    _descriptors.extend(descriptors)


def skipped_in_children(action: Callable[[], object]) -> Callable[[], None]:
    """Wrap a clean-up, as a child that exits unwinds its copy of the parent's stack."""
    pid = os.getpid()

    def guarded() -> None:
        if os.getpid() == pid:
            action()

    return guarded


def _close_all() -> None:
    for file in list(_private):
        with contextlib.suppress(OSError):
            file.close()
    while _descriptors:
        with contextlib.suppress(OSError):
            os.close(_descriptors.pop())


in_each_child(_close_all)
