"""The `Looper` mixin: call something again and again, until stopped."""

import contextlib
import enum
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Final, Self

from looper import log, options, spelling
from looper.background import Background, run_together
from looper.backoff import Backoff, checked
from looper.control import Control, control_of
from looper.errors import ConfigError
from looper.forks import skipped_in_children
from looper.options import Duration
from looper.signals import exit_now, stop_on_signals


class Next(enum.Enum):
    AGAIN = enum.auto()
    DONE = enum.auto()  # ends the loop without the hooks and the deadline of a stop


AGAIN: Final = Next.AGAIN
"""Return this from `work` to be called again at once, with no sleep."""

_LOOP_OPTIONS = ("sleep", "backoff", "stop_timeout", "signals")


class Looper:
    """A mixin that runs a callable in a signal-aware loop. It has no `__init__` to call.

    Every hook may be `async def`.
    """

    def run(self) -> None:
        """Override this to call `loopme`. The `looper` command and `background` call it."""
        raise ConfigError(
            f"{type(self).__name__} needs a run() method, such as: "
            "def run(self): self.loopme(self.work, sleep=60)"
        )

    def loopme(
        self,
        work: Callable[[], object],
        *,
        sleep: Duration = 60,
        backoff: Backoff | None = None,
        stop_timeout: Duration | None = None,
        signals: bool = True,
    ) -> None:
        """Call `work()`, sleep, and repeat until stopped.

        An exception is logged, passed to `on_error` and followed by a longer wait. Only a
        `ConfigError` before the first success ends the loop.

        Args:
            work: A function or `async def`. If it returns `AGAIN`, the sleep is skipped.
            sleep: The wait between calls.
            backoff: The waits after failures, never shorter than `sleep`. By default they double
                from `sleep` (or a second) up to five minutes.
            stop_timeout: End the process, with status 1, if a stop takes longer than this.
            signals: Stop on TERM, INT and HUP. They are left alone off the main thread.
        """
        check_callable("work", work)
        pause = options.seconds("sleep", sleep)
        backoff = checked(backoff, Backoff(first=max(pause, 1), cap=300))
        with lifecycle(self, stop_timeout=stop_timeout, signals=signals) as control:
            control.started.set()
            failures, succeeded = 0, False
            while _await_turn(self, control):
                control.last_poll = time.time()
                try:
                    result = control.call(work)
                except Exception as error:
                    if isinstance(error, ConfigError) and not succeeded:
                        raise
                    failures += 1
                    delay = max(pause, backoff.delay(failures))
                    _report(self, error, delay)
                else:
                    failures, succeeded = 0, True
                    if result is AGAIN:
                        continue
                    if result is Next.DONE:
                        break
                    delay = pause
                control.rest(delay)

    @property
    def running(self) -> bool:
        """Whether the loop has started, and has not been asked to stop."""
        control = control_of(self)
        return control.active and not control.stopping

    def stop(self) -> None:
        """End the loop after the call in hand. Safe from any thread or signal handler."""
        control_of(self).stop()

    def pause(self) -> None:
        """Start no more work until `resume`. Safe from any thread or signal handler."""
        control_of(self).pause(True)

    def resume(self) -> None:
        """Go on after `pause`. Safe from any thread or signal handler."""
        control_of(self).pause(False)

    def wake(self) -> None:
        """Cut short this sleep, or the next. Safe from any thread or signal handler."""
        control_of(self).wake()

    def wait(self, seconds: Duration) -> bool:
        """Sleep. Returns True after the full time, and False, early, on a stop."""
        return control_of(self).wait(options.seconds("wait()", seconds, least=-math.inf))

    def background(self) -> Background[Self]:
        """Run `run()` in a thread for the length of a `with` or `async with` block.

        With `async with`, coroutines run on the caller's event loop.
        """
        return Background(self)

    def on_start(self) -> object:
        """Called before the first `work()`. An exception here ends the run."""

    def on_stopping(self) -> object:
        """Called from another thread on the request to stop, while `work` may still block."""

    def on_stop(self) -> object:
        """Called after the last `work()`, however the loop ended."""

    def on_pause(self) -> object:
        """Called when the loop pauses."""

    def on_resume(self) -> object:
        """Called when the loop goes on after a pause."""

    def on_error(self, error: Exception) -> object:
        """Called with each exception from `work`, after it is logged."""

    def _shares_work(self) -> bool:
        """Whether several copies would divide the work between them."""
        return False

    def _spellings(self) -> dict[str, str]:
        """The options that a class body may have been meant to set, and how to write each."""
        if own := spelling.class_options(self):
            return {name: name for name in own}
        passed = spelling.compiled_names(self)
        return {name: f"loopme(..., {name}=...)" for name in _LOOP_OPTIONS if name not in passed}


def run_all(*loopers: Looper) -> None:
    """Run several loopers in one process, under one set of signals, until all have ended.

    If one raises, the others are stopped and the exception is raised here.
    """
    for looper in loopers:
        if not isinstance(looper, Looper):
            raise ConfigError(
                f"run_all takes Looper instances, as in run_all(A(), B()): {looper!r}"
            )
    run_together([looper.background() for looper in loopers])


def check_callable(name: str, function: object) -> None:
    """Refuse what can't be called, and what would do nothing when called."""
    if not callable(function):
        raise ConfigError(
            f"{name} must be a function, not a {type(function).__name__}; drop the ()"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"{name} has a `yield`, so calling it would run nothing; remove that")


def check_spelling(looper: Looper) -> None:
    """Refuse an attribute of the class that is a near miss of an option, and would be ignored."""
    spelling.refuse_near_misses(looper, looper._spellings())


def call_hook(
    looper: Looper,
    name: str,
    *args: object,
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> None:
    """Call a hook whose failure should be logged, and change nothing else."""
    try:
        with around():
            control_of(looper).call(getattr(looper, name), *args)
    except Exception as error:
        log.error("hook.failed", looper=type(looper).__name__, hook=name, exception=error)


@contextlib.contextmanager
def lifecycle(
    looper: Looper,
    *,
    stop_timeout: Duration | None = None,
    signals: bool = True,
    pass_signal_on: bool = False,
) -> Iterator[Control]:
    """One run of a looper: its signals, its start and stop hooks, and its event loop.

    It nests, so a host can put it around code that may or may not call `loopme`. With
    `pass_signal_on`, a signal that stopped the run then goes to the program's own handler.
    """
    control = control_of(looper)
    if stop_timeout is not None:
        control.stop_timeout = options.seconds("stop_timeout", stop_timeout)
    if control.active:
        yield control
        return
    check_spelling(looper)
    name = type(looper).__name__
    with contextlib.ExitStack() as stack:
        if signals:
            stack.enter_context(stop_on_signals(control.stop, pass_on=pass_signal_on))
        stack.callback(_reset, control)
        control.active = True
        stack.enter_context(_stop_deadline(control))
        control.call(looper.on_start)
        log.info("loop.started", looper=name)
        stack.callback(skipped_in_children(lambda: log.info("loop.stopped", looper=name)))
        stack.callback(skipped_in_children(lambda: call_hook(looper, "on_stop")))
        stack.enter_context(_stopping_hook(looper, control))
        yield control
        if control.failure:
            raise control.failure


@contextlib.contextmanager
def _on_stop_request(control: Control, action: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `action` on a thread if a stop is requested in the block. Its event ends the block."""
    over = threading.Event()

    def watch() -> None:
        if not control.wait(math.inf, over.is_set):
            action(over)

    thread = threading.Thread(target=watch, name="looper-stop", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        control.ring()
        thread.join()


def _stopping_hook(looper: Looper, control: Control) -> contextlib.AbstractContextManager[None]:
    def announce(_over: threading.Event) -> None:
        log.info("loop.stopping", looper=type(looper).__name__)
        call_hook(looper, "on_stopping")

    return _on_stop_request(control, announce)


def _stop_deadline(control: Control) -> contextlib.AbstractContextManager[None]:
    def enforce(over: threading.Event) -> None:
        if not over.wait(control.stop_timeout):
            exit_now(f"stop_timeout of {control.stop_timeout:g} s ran out", 1)

    return _on_stop_request(control, enforce)


def _reset(control: Control) -> None:
    if control.event_loop:
        control.event_loop.close()
    control.event_loop = control.stop_timeout = control.failure = None
    control.started.clear()
    control.active = control.stopping = False


def _await_turn(looper: Looper, control: Control) -> bool:
    """Sit out a pause. False once the loop should end."""
    if control.paused and not control.stopping:
        control.before_pause()
        log.info("loop.paused", looper=type(looper).__name__)
        call_hook(looper, "on_pause")
        if control.wait(math.inf, lambda: not control.paused):
            log.info("loop.resumed", looper=type(looper).__name__)
            call_hook(looper, "on_resume")
    return not control.stopping


def _report(looper: Looper, error: Exception, delay: float) -> None:
    control_of(looper).last_error = log.summary(error)
    name = type(looper).__name__
    log.error("loop.failed", looper=name, retry_in=round(delay, 1), exception=error)
    call_hook(looper, "on_error", error)
