"""A management command that is a daemon."""

import argparse
import contextlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.core.management.base import BaseCommand, CommandError, CommandParser, OutputWrapper
from django.core.management.color import color_style

from looper.backoff import Backoff
from looper.cli.common import Script
from looper.cli.daemons import COMMANDS
from looper.cli.script import main, run_script
from looper.control import control_of
from looper.django.health import HealthChecks
from looper.errors import ConfigError
from looper.hosting.config.program import Program
from looper.hosting.config.project import working_directory
from looper.hosting.verbs import pending_order
from looper.loop import Looper, lifecycle
from looper.options import Duration
from looper.signals import stop_on_signals

_FLAGS = {"pidfile": "--pid-file", "stdout": "--stdout-file", "stderr": "--log-file"}
_TABLE_VERBS = ("drain", "table", "web")
_STARTING = ("start", "restart")
# Someone else's loop doesn't say when it is up, so it counts as started once it has lasted this.
_SETTLE_SECONDS = 1
_STOP_SECONDS = 30


class _Interrupt(KeyboardInterrupt):
    """Libraries that tidy up after Ctrl-C then do so after TERM too."""


class DaemonCommand(BaseCommand, Looper):
    """A management command that runs in the foreground, or takes start, stop, restart and status.

    Write `handle_daemon`, or mix in a worker: `class Command(DaemonCommand, Worker)`.

    Attributes:
        pidfile: The pid file. Like the next two, it is relative to `settings.BASE_DIR`.
        stdout: The file for a started daemon's prints. By default they go with the log.
        stderr: The file for its log and its crashes.
        stop_timeout: End the process, with status 1, if a stop takes longer than this.
            By default 30 s outside `loopme`, and no limit inside it.
    """

    pidfile: str | Path | None = None
    stdout: Any
    stderr: Any
    stop_timeout: Duration | None = None

    _called_from_command_line: bool
    _arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
    _in_own_code = False  # inside `handle_daemon`, and not in `loopme`
    _watches = False  # `handle_daemon` has looked for a stop

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        super(BaseCommand, self).__init__()  # a mixed-in worker's, which Django's doesn't call
        self._health_checks = HealthChecks()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ahead = cls.__mro__[: cls.__mro__.index(DaemonCommand)]
        if any(issubclass(c, Looper) and not issubclass(c, DaemonCommand) for c in ahead):
            raise ConfigError(f"put DaemonCommand first among {cls.__name__}'s base classes")

    def handle_daemon(self, *args: Any, **options: Any) -> Any:
        """The daemon's work, given the command's options. It may be `async def`.

        A stop interrupts it as Ctrl-C would, unless it uses `loopme`, `running` or `wait`, or the
        command has an `on_stopping` that ends it.
        """
        if super().run.__func__ is Looper.run:  # type: ignore[attr-defined]
            raise ConfigError("the command needs a handle_daemon(self, *args, **options) method")
        super().run()

    def run(self) -> None:
        args, options = self._arguments
        if self._called_from_command_line:
            # The host has replaced the streams, and a log file wants no colours.
            self.stdout, self.stderr = OutputWrapper(sys.stdout), OutputWrapper(sys.stderr)
            if not options.get("no_color"):
                self.style = color_style(options.get("force_color", False))
        with self._health_checks.running():
            if self._overrides("handle_daemon"):
                self._host(lambda: self.handle_daemon(*args, **options))
            else:
                self.handle_daemon()

    def _host(self, work: Callable[[], object]) -> None:
        with (
            stop_on_signals(self._on_signal),
            lifecycle(self, stop_timeout=self.stop_timeout, signals=False) as control,
            contextlib.suppress(_Interrupt),
        ):
            settled = threading.Timer(_SETTLE_SECONDS, control.started.set)
            settled.start()
            try:
                self._watches, self._in_own_code = False, True
                if not control.stopping:
                    control.call(work)
            finally:
                self._in_own_code = False
                settled.cancel()
            control.last_poll = time.time()  # tells `start` that it ran, if it was that quick

    def _on_signal(self) -> None:
        control = control_of(self)
        # Someone else's loop may swallow the interrupt, or block where no check is reached.
        if self._in_own_code and control.stop_timeout is None:
            control.stop_timeout = _STOP_SECONDS
        control.stop()
        if self._in_own_code and not (self._watches or self._overrides("on_stopping")):
            raise _Interrupt

    def loopme(
        self,
        work: Callable[[], object],
        *,
        sleep: Duration = 60,
        backoff: Backoff | None = None,
        stop_timeout: Duration | None = None,
        signals: bool = True,
    ) -> None:
        before, self._in_own_code = self._in_own_code, False
        try:
            super().loopme(
                self._health_checks.before_each(work),
                sleep=sleep,
                backoff=backoff,
                stop_timeout=stop_timeout,
                signals=signals,
            )
        finally:
            self._in_own_code = before

    @property
    def running(self) -> bool:
        self._watches = True
        return super().running

    def wait(self, seconds: Duration) -> bool:
        self._watches = True
        return super().wait(seconds)

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(DaemonCommand, name)

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        # Only a loop of Looper's own can be paused.
        unpausable = ("pause", "resume") if self._overrides("handle_daemon") else ()
        commands = [command for command in COMMANDS if command.name not in unpausable]
        # Beside the command's own positionals, an optional `stop` would be taken for one of them.
        optional: Any = {} if parser._get_positional_actions() else {"nargs": "?"}
        verbs = [command.name for command in commands]
        # These have options of their own, so `run_from_argv` takes them before this parser.
        verbs += _TABLE_VERBS if hasattr(self, "drain") else ()
        parser.add_argument("verb", choices=verbs, help="By default, run.", **optional)
        parser._actions.insert(0, parser._actions.pop())
        group = parser.add_argument_group("daemon options")
        for flag, option in _options(commands).items():
            name = next((name for name in _FLAGS if _FLAGS[name] == flag), None)
            kind: Any = {"action": "store_true"} if option.is_flag else {"metavar": option.metavar}
            with contextlib.suppress(argparse.ArgumentError):  # the command's own option wins
                group.add_argument(
                    f"--{name}" if name else flag, dest=flag, help=option.help, **kind
                )
        return parser

    def run_from_argv(self, argv: list[str]) -> None:
        if argv[2:3] and argv[2] in _TABLE_VERBS:
            main(self, argv[2:])
        super().run_from_argv(argv)

    def execute(self, *args: Any, **options: Any) -> str | None:
        for name in ("stdout", "stderr"):
            # call_command(stdout=stream) is taken for the option of the same name.
            if hasattr(options.get(_FLAGS[name]), "write"):
                options[name] = options.pop(_FLAGS[name])
        # A release that fails its checks must still be able to stop the old one.
        if options.get("verb") in ("stop", "status", "pause", "resume"):
            options["skip_checks"] = True
        return super().execute(*args, **options)

    def handle(self, *args: Any, **options: Any) -> None:
        verb = options.pop("verb", None) or "run"
        flags = {flag: options.pop(flag) for flag in _options(COMMANDS) if flag in options}
        self._take_arguments(args, options)
        if verb == "run" and not self._called_from_command_line:
            if flags.get("--processes") or flags.get("--max-memory"):
                raise CommandError("under call_command, only `start` can have --processes")
            return self.run()  # under call_command, the process is not ours to take over
        words = [verb, *self._hosting_words(verb, flags)]
        if self._called_from_command_line:
            main(self, words)
        # The caller of call_command may be a web server, which a daemon must not run again.
        program = self._program() if verb in _STARTING else None
        try:
            run_script(Script(self, words, program))
        except SystemExit as ended:
            if ended.code:
                raise CommandError(f"{verb} failed", returncode=int(ended.code)) from None

    def _take_arguments(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._arguments = args, options

    def _hosting_words(self, verb: str, flags: dict[str, object]) -> list[str]:
        """The hosting options, from the command line or else from the class's attributes."""
        for name, flag in _FLAGS.items():
            path = getattr(type(self), name, None)
            if isinstance(path, property):
                path = path.__get__(self)
            if path and not flags.get(flag) and (name == "pidfile" or verb in _STARTING):
                flags[flag] = Path(getattr(settings, "BASE_DIR", ""), os.path.expanduser(path))
        return [
            flag if value is True else f"{flag}={value}" for flag, value in flags.items() if value
        ]

    def _program(self) -> Program:
        """A program that sets Django up, and runs this command with the same arguments."""
        if not os.environ.get(ENVIRONMENT_VARIABLE) or type(self).__module__ == "__main__":
            raise CommandError(
                "a daemon is a new process, which must be able to import the command and the "
                f"settings; put each in a module, and set {ENVIRONMENT_VARIABLE}"
            )
        args, options = self._arguments
        options = {name: options[name] for name in options.keys() - {"stdout", "stderr"}}
        try:
            payload = pickle.dumps((type(self), args, options))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CommandError(
                f"a daemon is a new process, and can't be given these arguments ({error}); "
                "pass plain values"
            ) from None
        code = f"import django; django.setup(); import {__name__} as c; c.serve_called_command()"
        env = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        return Program([sys.executable, "-c", code], working_directory(), env, payload=payload)


def serve_called_command() -> None:
    """Be the daemon that `call_command` started."""
    if order := pending_order():
        kind, args, options = pickle.loads(order.program.payload)
        command: DaemonCommand = kind()
        command._take_arguments(args, options)
        command._called_from_command_line = True
        order.serve(command)


def _options(commands: list[click.Command]) -> dict[str, click.Option]:
    options = (each for command in commands for each in command.params)
    return {o.opts[0]: o for o in options if isinstance(o, click.Option) and o.name != "every"}
