"""Run targets in this process, on any platform: import them, watch them, report a crash."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module

from looper import log
from looper.errors import ConfigError, LooperError
from looper.hosting import logs, streams, targets
from looper.hosting.health import Hosted
from looper.hosting.settings import Settings
from looper.hosting.systemd import Notifier
from looper.loop import Looper, run_all
from looper.signals import borrowed

# A loop whose first call raises ConfigError ends at once, and should fail its start.
_FIRST_CALL_SECONDS = 0.2


def _run(loopers: list[Looper]) -> None:
    if len(loopers) == 1:
        loopers[0].run()  # on the main thread, as it would be in a script
    else:
        run_all(*loopers)


def serve(
    hosted: Sequence[Hosted],
    *,
    work: Callable[[list[Looper]], None] = _run,
    on_ready: Callable[[], None] = lambda: None,
    on_failure: Callable[[str], None] = lambda text: None,
) -> int:
    """Run the targets until they end, and return the exit status.

    The first target's settings stand for the process. `on_ready` is called, from another thread,
    once every loop runs. `on_failure` is given a mistake's one line, or a crash's traceback.
    """
    pid = os.getpid()
    try:
        _host(hosted, work, on_ready)
    except BaseException as error:
        if os.getpid() != pid:
            raise  # a forked child ends in its own way
        return _failed(hosted[0].settings, error, on_failure)
    return 0


def _host(
    hosted: Sequence[Hosted], work: Callable[[list[Looper]], None], on_ready: Callable[[], None]
) -> None:
    settings = hosted[0].settings
    with contextlib.ExitStack() as stack:
        # For the time outside any loop. A container's first process ignores TERM by default.
        stack.enter_context(borrowed([signal.SIGTERM], lambda *_: sys.exit(0)))
        descriptors = prepare(settings)
        for each in hosted:
            each.looper = targets.load(each.settings)
        logs.configure(settings)
        stack.enter_context(_ignoring_reloads())
        for each in hosted:
            each.loaded()
        if settings.health_port:
            from looper.hosting.web import listening

            stack.enter_context(listening(hosted))
        stack.enter_context(_watching(hosted, descriptors, on_ready))
        work([each.looper for each in hosted if each.looper is not None])


def _failed(settings: Settings, error: BaseException, on_failure: Callable[[str], None]) -> int:
    """Report what ended the run, and return the exit status."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, SystemExit) and not error.code:
        return 0
    text = explain(error)
    if settings.log_format == "json" or settings.log_file:
        logs.configure(settings)
        # Error trackers want the exception itself, which serves unless there is more to say.
        log.error("process.failed", exception=error if text == log.trace(error) else text)
    else:
        print(text, file=sys.stderr)
    on_failure(text)
    return error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1


def prepare(settings: Settings) -> list[streams.Descriptor]:
    """Give this process a daemon's surroundings. Logs are opened before root is given up."""
    targets.enter(settings)
    logs_made = [p for p in (settings.log_file, settings.stdout_file) if p and not p.exists()]
    descriptors = streams.redirect(settings)
    logs.catch_crashes()
    if settings.user or settings.group:
        if sys.platform == "win32":
            raise ConfigError("user and group are not available on Windows; leave them out")
        else:
            from looper.hosting import accounts

            import_module("structlog")  # while it can be read, so that a failure can be logged
            accounts.become(settings, logs_made)
    return descriptors


def explain(error: BaseException) -> str:
    """One line for a mistake in the set-up, and the traceback for anything else."""
    if isinstance(error, LooperError):
        return f"Error: {log.indented(str(error))}"
    if isinstance(error, ImportError) and not os.access(os.__file__, os.R_OK):
        return f"{log.trace(error)}\nThis user can't read {sys.base_prefix}; use another Python."
    return log.trace(error)


def _ignoring_reloads() -> contextlib.AbstractContextManager[None]:
    """With no terminal to hang up, HUP is logrotate's or a reload's, and must not stop the loop."""
    if sys.platform != "win32":
        try:
            os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
        except OSError:
            return borrowed([signal.SIGHUP], signal.SIG_IGN)
    return contextlib.nullcontext()


def _watching(
    hosted: Sequence[Hosted], descriptors: list[streams.Descriptor], on_ready: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    over, systemd = threading.Event(), Notifier()

    def await_loops() -> bool:
        while not all(each.control.last_poll or each.control.started.is_set() for each in hosted):
            if over.wait(0.005):
                return False
        deadline = time.monotonic() + _FIRST_CALL_SECONDS
        while time.monotonic() < deadline and not all(each.control.overdue_at for each in hosted):
            if over.wait(0.005):
                return False
        return True

    def watch() -> None:
        if not await_loops():
            return
        for each in hosted:
            each.ready = True
        systemd.send("READY=1")
        on_ready()
        stopping = False
        while not over.wait(min(0.5, systemd.watchdog / 4 or 1)):
            for descriptor in descriptors:
                descriptor.follow()
            # An outage is left out: a restart would not cure it.
            stuck = [each.stuck(each.control.details()) for each in hosted]
            if systemd.watchdog and not any(stuck):
                systemd.send("WATCHDOG=1")
            if not stopping and (stopping := all(each.control.stopping for each in hosted)):
                systemd.send("STOPPING=1")

    return beside("looper-health", watch, over)


@contextlib.contextmanager
def beside(name: str, function: Callable[[], None], over: threading.Event) -> Iterator[None]:
    """Run `function` on a thread during the block. It must return once `over` is set."""
    thread = threading.Thread(target=function, name=name, daemon=True)
    with contextlib.ExitStack() as stack:
        thread.start()
        stack.callback(thread.join)
        stack.callback(over.set)
        yield
