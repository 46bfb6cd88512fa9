"""Run targets in this process, on any platform: import them, watch them, report a crash."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from looper import log
from looper.errors import ConfigError, LooperError
from looper.hosting.config.settings import Settings
from looper.hosting.health.hosted import Hosted
from looper.hosting.process import logs, streams, targets
from looper.hosting.process.monitor import Monitor
from looper.loop import Looper, run_all
from looper.signals import borrowed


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
    return exit_status(hosted[0].settings, lambda: _host(hosted, work, on_ready), on_failure)


def exit_status(
    settings: Settings, action: Callable[[], object], on_failure: Callable[[str], None]
) -> int:
    """Do what this process is for, and report whatever ends it."""
    pid = os.getpid()
    try:
        action()
    except BaseException as error:
        if os.getpid() != pid:
            raise  # a forked child ends in its own way
        return _failed(settings, error, on_failure)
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
        stack.enter_context(ignoring_reloads())
        for each in hosted:
            each.loaded()
        if settings.health_port:
            from looper.hosting.health.scrapes import Scraper
            from looper.hosting.health.web import listening

            stack.enter_context(listening(hosted, Scraper(hosted).scrape))
        stack.enter_context(Monitor(hosted, descriptors, on_ready).running())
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
            from looper.hosting.process import accounts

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


def ignoring_reloads() -> contextlib.AbstractContextManager[None]:
    """With no terminal to hang up, HUP is logrotate's or a reload's, and must not stop the loop."""
    if sys.platform != "win32":
        try:
            os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
        except OSError:
            return borrowed([signal.SIGHUP], signal.SIG_IGN)
    return contextlib.nullcontext()
