"""Borrow the stop signals for a while, and give them back. A forked child gets them back too."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NoReturn

Handler = Callable[[int, FrameType | None], object]

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")

# Supervisors and shells often send one signal twice, to the process and to its group.
_ECHO_SECONDS = 1


@dataclass(frozen=True, eq=False)
class _Loan:
    number: int
    ours: Handler | int
    theirs: Handler | int


_loans: list[_Loan] = []
received: set[int] = set()  # the signals that have stopped a run


@contextlib.contextmanager
def borrowed(numbers: Iterable[int], handler: Handler | int) -> Iterator[None]:
    """Handle these signals during the block. Off the main thread, they are left alone."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                loan = _Loan(number, handler, signal.getsignal(number) or signal.SIG_DFL)
                _loans.append(loan)
                stack.callback(_give_back, loan)
                signal.signal(number, handler)
        yield


def _give_back(loan: _Loan) -> None:
    if loan in _loans:
        signal.signal(loan.number, loan.theirs)
        _loans.remove(loan)


@contextlib.contextmanager
def stop_on_signals(stop: Callable[[], None], *, pass_on: bool = False) -> Iterator[None]:
    """Call `stop` on the first signal, and end the process on a later one.

    `stop` runs inside a signal handler, so it may take no lock and may not log. With `pass_on`,
    the first signal is raised again after the block, for the handler that was there before.
    """
    first: int | None = None
    first_at = 0.0

    def handle(number: int, _frame: FrameType | None) -> None:
        nonlocal first, first_at
        if first is None:
            first_at, first = time.monotonic(), number
            received.add(number)
            stop()
        elif time.monotonic() - first_at > _ECHO_SECONDS:
            exit_now("a second signal arrived", 128 + number)

    try:
        with borrowed(_stop_signals(), handle):
            yield
    finally:
        if pass_on and first is not None:
            signal.raise_signal(first)


def _stop_signals() -> Iterator[int]:
    for name in _NAMES:
        number = getattr(signal, name, None)
        # nohup ignores HUP, so that the hang-up is survived.
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
            yield number


def exit_now(reason: str, status: int) -> NoReturn:
    """End the process without waiting for any thread or lock."""
    with contextlib.suppress(OSError):
        os.write(2, f"looper: {reason}; exiting without finishing the work in hand\n".encode())
    os._exit(status)


if sys.platform != "win32":
    _forking = threading.local()

    def _block() -> None:
        # Python discards a signal that reaches a new child before its hooks have run.
        numbers = {loan.number for loan in _loans.copy()}
        _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def _unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(_forking, "blocked", ()))

    def _give_all_back() -> None:
        while _loans:
            loan = _loans.pop()
            if signal.getsignal(loan.number) is loan.ours:
                signal.signal(loan.number, loan.theirs)
        _unblock()

    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_give_all_back)
