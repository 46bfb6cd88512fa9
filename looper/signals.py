"""Borrow the stop signals for a while, and give them back."""

import atexit
import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")

# Supervisors and shells often send one signal twice, to the process and to its group.
_ECHO_SECONDS = 1


@contextlib.contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on the first signal, and end the process on a later one.

    `stop` runs inside a signal handler, so it may take no lock and may not log.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    first: float | None = None

    def handle(number: int, _frame: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            # Spares Python's exit one of its several full collections, a tenth of its time.
            atexit.register(gc.disable)
            stop()
        elif time.monotonic() - first > _ECHO_SECONDS:
            exit_now("a second signal arrived", 128 + number)

    borrowed = {}
    for name in _NAMES:
        number = getattr(signal, name, None)
        if number is None or (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
            continue  # nohup asked for the hang-up to be survived
        borrowed[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in borrowed.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def exit_now(reason: str, status: int) -> NoReturn:
    """End the process without waiting for any thread or lock."""
    with contextlib.suppress(OSError):
        os.write(2, f"looper: {reason}; exiting without finishing the work in hand\n".encode())
    os._exit(status)
