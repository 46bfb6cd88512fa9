"""run, start, stop, restart, status, pause and resume, as plain functions.

Each takes `Settings`, and raises `LooperError` with what to tell the user.
"""

import contextlib
import dataclasses
import functools
import math
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from looper import log
from looper.errors import ConfigError, LooperError
from looper.forks import closed_in_children
from looper.hosting.config.options import OPTIONS, flag
from looper.hosting.config.program import ERRAND_VARIABLE, ORDER_VARIABLE, Program, this_program
from looper.hosting.config.settings import Settings
from looper.hosting.health.hosted import Hosted, Target
from looper.hosting.health.report import Report
from looper.hosting.process.serving import serve

if TYPE_CHECKING:
    from looper.hosting.process.errands import Errand

START_SECONDS = 60
FORCE_SECONDS = 3

T = TypeVar("T")
Say = Callable[[str], None]


class Platform(Protocol):
    """What `posix.platform` and `windows.platform` each provide."""

    def status(self, settings: Settings) -> Report: ...

    def start(self, settings: Settings, program: Program, timeout: float) -> bool:
        """Return once the loop runs: True if this call started it."""

    def stop(self, settings: Settings, timeout: float, force: bool, say: Say) -> bool:
        """Return once the process has ended: False if there was none. `timeout` may be inf."""

    def pause(self, settings: Settings, paused: bool) -> None: ...

    def for_restart(self, settings: Settings) -> Settings:
        """The settings to start again with. Asked before the old daemon is stopped."""


def _platform() -> Platform:
    name = "windows" if sys.platform == "win32" else "posix"
    return cast(Platform, import_module(f"looper.hosting.{name}.platform"))


def run(*targets: Settings, program: Callable[[], Program] = this_program) -> int:
    """Run in the foreground, taking over the process's streams. Returns the exit status.

    `program` gives what a supervisor's children are to run.
    """
    agreed = _agreed(targets)
    served, serve_them = _hosts_for(agreed, program)
    for each in served:
        _register(each)
    if agreed[0].log_file is None:
        return serve_them()
    with closed_in_children(open(os.dup(2), "wb", buffering=0)) as console:

        def repeat(text: str) -> None:
            if not os.path.sameopenfile(2, console.fileno()):
                console.write(f"{text}\n".encode())

        return serve_them(on_failure=repeat)


def _hosts_for(
    targets: Sequence[Settings], program: Callable[[], Program]
) -> tuple[Sequence[Target], Callable[..., int]]:
    """The targets as others will see them, and the function that serves them."""
    if sys.platform == "win32":
        targets[0].refuse_what_windows_lacks()
    elif targets[0].supervised:
        from looper.hosting.family.supervisor import Supervisor

        supervisor = Supervisor(targets, program())
        return supervisor.targets, supervisor.serve
    hosted = [Hosted(each) for each in targets]
    return hosted, functools.partial(serve, hosted)


def start(
    settings: Settings, program: Program, *, timeout: float = START_SECONDS, say: Say = print
) -> None:
    """Start a daemon unless it is running, and return once its loop runs."""
    started = _platform().start(settings, program, timeout)
    report = status(settings)
    if report.state == "stopped":
        return say(f"{settings.name}: ran, and has finished")
    if report.state == "dead":
        raise LooperError(f"{settings.name} started, and died; see {report.log_file}")
    where = f", log {report.log_file}" if report.log_file else ""
    say(f"{settings.name}: {'started' if started else 'already running'} (pid {report.pid}{where})")
    if started and report.last_error:
        say(f"{settings.name}: is running, and has logged an error: {report.last_error}")
    if started and sys.platform != "win32":
        from looper.hosting.posix.registry import namesakes

        # It may be an earlier release, in a layout that does not show it.
        for path in namesakes(settings):
            say(f"{settings.name}: also runs in another copy of this project (pid file {path})")


def serve_if_started(source: object = None, call: Sequence[str] = ()) -> None:
    """In a process that Looper started, do what it is for, and end by raising SystemExit."""
    if order := pending_order():
        if order.program.call == call:
            order.serve(source)
        sys.exit(0)  # an earlier command of the script, which its first run carried out


def pending_order() -> "Errand | None":
    """What this process is for, if it is a daemon, a supervisor's child or a trial."""
    if ERRAND_VARIABLE in os.environ:
        from looper.hosting.process import errands

        if errand := errands.pending():
            return errand
    if sys.platform != "win32" and ORDER_VARIABLE in os.environ:
        from looper.hosting.posix import order

        return order.pending_order()
    return None


def stop(
    settings: Settings, *, timeout: float | None = None, force: bool = False, say: Say = print
) -> None:
    """Stop a daemon, if it is running, and wait for it. Past `timeout`, kill it or raise."""
    if timeout is None:
        timeout = FORCE_SECONDS if force else math.inf
    stopped = _platform().stop(settings, timeout, force, say)
    say(f"{settings.name}: {'stopped' if stopped else 'not running'}")


def restart(
    settings: Settings,
    program: Program,
    *,
    timeout: float | None = None,
    force: bool = False,
    start_timeout: float = START_SECONDS,
    say: Say = print,
) -> None:
    """If the new code imports, stop, and only then start. The old daemon's options are kept."""
    from looper.hosting.process.trial import try_import

    again = _platform().for_restart(settings)
    if status(settings).alive:
        try_import(again, program, start_timeout)
    stop(again, timeout=timeout, force=force, say=say)
    try:
        start(again, program, timeout=start_timeout, say=say)
    except LooperError as error:
        # With no daemon left to keep them from, the next try would run without its --user.
        if kept := sorted(again.given.keys() - settings.given.keys()):
            words = shlex.join(word for n in kept for word in (flag(n), str(again.given[n])))
            raise LooperError(f"{error}\nWhen you start it again, add: {words}") from None
        raise


def status(settings: Settings) -> Report:
    return _platform().status(settings)


def pause(settings: Settings, *, say: Say = print) -> None:
    _platform().pause(settings, True)
    say(f"{settings.name}: paused")


def resume(settings: Settings, *, say: Say = print) -> None:
    _platform().pause(settings, False)
    say(f"{settings.name}: resumed")


def _register(hosted: Target) -> None:
    """Let the other verbs find a foreground run. Without a pid_file, copies may run beside it."""
    if sys.platform != "win32":
        from looper.hosting.posix.registry import register

        settings = hosted.settings
        # A container may have nowhere to write.
        with contextlib.nullcontext() if settings.pid_file else contextlib.suppress(LooperError):
            if register(hosted):
                return
            if settings.pid_file:
                raise LooperError(
                    f"{settings.name} is already running (pid {status(settings).pid})"
                )
            if settings.log_format == "text":
                log.warning("process.another_is_running", name=settings.name)


def _agreed(targets: Sequence[Settings]) -> list[Settings]:
    """Give targets that share a process the same options for it."""
    if len({each.pid_path for each in targets}) < len(targets):
        raise ConfigError("each target needs a pid file of its own; name each target once")
    shared = _merged(targets, _process_options)
    env = _merged(targets, lambda each: each.env)
    return [dataclasses.replace(each, env=env).with_values(shared) for each in targets]


def _process_options(settings: Settings) -> dict[str, object]:
    """The options that hold for a whole process, where they are not the defaults."""
    names = OPTIONS.keys() - {"pid_file", "stall_timeout", "outage_timeout"}
    values = {name: getattr(settings, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(Settings, name, None)}


def _merged(
    targets: Sequence[Settings], values_of: Callable[[Settings], Mapping[str, T]]
) -> dict[str, T]:
    merged: dict[str, T] = {}
    for each in targets:
        for name, value in values_of(each).items():
            if merged.setdefault(name, value) != value:
                raise ConfigError(
                    f"{each.name} differs from another target in {name}, "
                    "so they can't share a process; run them apart"
                )
    return merged
