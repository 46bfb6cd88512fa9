"""run, start, stop, restart, status, pause and resume."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import click

from looper.cli.common import (
    chosen,
    complaint,
    daemon_program,
    json_option,
    say,
    say_fields,
    say_json,
    span,
    with_options,
    with_targets,
)
from looper.errors import LooperError
from looper.hosting import verbs
from looper.hosting.report import Report
from looper.hosting.settings import Settings
from looper.options import number


def _seconds(text: str) -> float:
    try:
        return number("it", float(text), most=1e6)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_SECONDS: dict[str, Any] = {"type": _seconds, "metavar": "SECONDS"}
_UNKNOWN = 4  # the LSB's code

_locating = with_options("directory", "pid_file")
_timeout = click.option("--timeout", **_SECONDS, help="Wait no longer for the work in hand.")
_force = click.option(
    "--force", is_flag=True, help=f"Kill it after the timeout ({verbs.FORCE_SECONDS})."
)
_start_timeout = click.option(
    "--start-timeout",
    **_SECONDS,
    default=verbs.START_SECONDS,
    help=f"Wait no longer for the loop to run ({verbs.START_SECONDS}).",
)


@click.command()
@with_targets
@with_options()
def run(**options: Any) -> None:
    """Run in the foreground. Several targets share one process."""
    sys.exit(verbs.run(*chosen(**options)))


@click.command()
@with_targets
@with_options()
@_start_timeout
def start(start_timeout: float, **options: Any) -> None:
    """Start a daemon, and wait until its loop runs."""
    _each(chosen(**options), verbs.start, program=daemon_program(), timeout=start_timeout)


@click.command()
@with_targets
@_locating
@_timeout
@_force
def stop(timeout: float | None, force: bool, **options: Any) -> None:
    """Stop a daemon, and wait for the work in hand."""
    _each(chosen(**options), verbs.stop, timeout=timeout, force=force)


@click.command()
@with_targets
@with_options()
@_timeout
@_force
@_start_timeout
def restart(timeout: float | None, force: bool, start_timeout: float, **options: Any) -> None:
    """Stop a daemon, then start it with the new code."""
    _each(
        chosen(**options),
        verbs.restart,
        program=daemon_program(),
        timeout=timeout,
        force=force,
        start_timeout=start_timeout,
    )


@click.command()
@with_targets
@_locating
def pause(**options: Any) -> None:
    """Start no more work until `resume`."""
    _each(chosen(**options), verbs.pause)


@click.command()
@with_targets
@_locating
def resume(**options: Any) -> None:
    """Go on after `pause`."""
    _each(chosen(**options), verbs.resume)


@click.command()
@with_targets
@_locating
@json_option
@click.option("--check", is_flag=True, help="Exit with 1 if it is running but unhealthy.")
def status(as_json: bool, check: bool, **options: Any) -> None:
    """Show how a daemon is.

    Exits with 0 if it is running, 1 if it died, 3 if it is stopped, and 4 if that is unknown.
    """
    try:
        reports = [verbs.status(each) for each in chosen(**options)]
    except (LooperError, OSError) as error:
        complaint(error).show()
        sys.exit(_UNKNOWN)
    if as_json:
        listed = [report.as_json() for report in reports]
        say_json(listed if options["every"] or len(listed) > 1 else listed[0])
    else:
        for report in reports:
            show(report)
    sys.exit(min({report.exit_status(check=check) for report in reports} - {0}, default=0))


def show(report: Report) -> None:
    """Print a report for a person."""
    state = {"dead": "dead, and its pid file remains", "silent": "running, but silent"}
    say(f"{report.name}: {state.get(report.state, report.state)}")
    details = report.details
    counts = [f"{details[n]} {n}" for n in ("delivered", "failed", "parked") if n in details]
    say_fields(
        [
            ("health", "; ".join(report.problems) or ("good" if report.healthy else None)),
            ("pid", report.pid),
            ("uptime", None if report.uptime is None else span(report.uptime)),
            ("memory", report.memory and f"{report.memory / 2**20:.0f} MiB"),
            ("last poll", report.last_poll and _when(report.last_poll)),
            ("last error", report.last_error),
            ("rows", ", ".join(counts) or None),
            ("in hand", ", ".join(details.get("running", ())[:20]) or None),
            *(
                ("job", f"{j['name']}: last {_when(j['last_run'])}, next {_when(j['next_run'])}")
                for j in details.get("jobs", ())
            ),
            *(
                ("unknown", f"{count} due task(s) named {name}")
                for name, count in details.get("unknown_tasks", {}).items()
            ),
            ("directory", report.directory),
            ("log", report.log_file),
            ("pid file", report.pid_file),
        ]
    )


def _when(moment: float | None) -> str:
    if moment is None:
        return "never"
    ahead = moment - time.time()
    return f"in {span(ahead)}" if ahead > 0 else f"{span(-ahead)} ago"


def _each(targets: Sequence[Settings], verb: Callable[..., None], **options: Any) -> None:
    """One daemon's failure does not hold up the others."""
    failed = False
    for settings in targets:
        try:
            verb(settings, say=say, **options)
        except LooperError as error:
            complaint(error).show()
            failed = True
    sys.exit(int(failed))


COMMANDS = [run, start, stop, restart, status, pause, resume]
