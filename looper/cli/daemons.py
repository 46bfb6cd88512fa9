"""run, start, stop, restart, status, pause and resume."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import click

from looper.cli.common import (
    PAUSED,
    chosen,
    complaint,
    daemon_program,
    json_option,
    say,
    say_fields,
    say_json,
    with_options,
    with_targets,
)
from looper.control import Details
from looper.errors import LooperError
from looper.hosting import verbs
from looper.hosting.config.settings import Settings
from looper.hosting.health.report import Report
from looper.options import number
from looper.wording import relative, span


def _seconds(text: str) -> float:
    try:
        return number("it", float(text), most=1e6)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_UNKNOWN = 4  # the LSB's code

_locating = with_options("directory", "pid_file")
_timeout = click.option(
    "--timeout", type=_seconds, metavar="SECONDS", help="Wait no longer for the work in hand."
)
_force = click.option(
    "--force", is_flag=True, help=f"Kill it after the timeout ({verbs.FORCE_SECONDS})."
)
_start_timeout = click.option(
    "--start-timeout",
    type=_seconds,
    metavar="SECONDS",
    default=verbs.START_SECONDS,
    help=f"Wait no longer for the loop to run ({verbs.START_SECONDS}).",
)


@click.command()
@with_targets
@with_options()
def run(targets: Sequence[str], every: bool) -> None:
    """Run in the foreground. Several targets share one process, or each of --processes."""
    sys.exit(verbs.run(*chosen(targets, every), program=daemon_program))


@click.command()
@with_targets
@with_options()
@_start_timeout
def start(targets: Sequence[str], every: bool, start_timeout: float) -> None:
    """Start a daemon, and wait until its loop runs."""
    start = partial(verbs.start, program=daemon_program(), timeout=start_timeout, say=say)
    _each(chosen(targets, every), start)


@click.command()
@with_targets
@_locating
@_timeout
@_force
def stop(targets: Sequence[str], every: bool, timeout: float | None, force: bool) -> None:
    """Stop a daemon, and wait for the work in hand."""
    _each(chosen(targets, every), partial(verbs.stop, timeout=timeout, force=force, say=say))


@click.command()
@with_targets
@with_options()
@_timeout
@_force
@_start_timeout
def restart(
    targets: Sequence[str], every: bool, timeout: float | None, force: bool, start_timeout: float
) -> None:
    """Stop a daemon, then start it with the new code."""
    restart = partial(
        verbs.restart,
        program=daemon_program(),
        timeout=timeout,
        force=force,
        start_timeout=start_timeout,
        say=say,
    )
    _each(chosen(targets, every), restart)


@click.command()
@with_targets
@_locating
def pause(targets: Sequence[str], every: bool) -> None:
    """Start no more work until `resume`."""
    _each(chosen(targets, every), partial(verbs.pause, say=say))


@click.command()
@with_targets
@_locating
def resume(targets: Sequence[str], every: bool) -> None:
    """Go on after `pause`."""
    _each(chosen(targets, every), partial(verbs.resume, say=say))


@click.command()
@with_targets
@_locating
@json_option
@click.option("--check", is_flag=True, help="Exit with 1 if it is running but unhealthy.")
def status(targets: Sequence[str], every: bool, as_json: bool, check: bool) -> None:
    """Show how a daemon is.

    Exits with 0 if it is running, 1 if it died, 3 if it is stopped, and 4 if that is unknown.
    """
    try:
        reports = [verbs.status(each) for each in chosen(targets, every)]
    except (LooperError, OSError) as error:
        complaint(error).show()
        sys.exit(_UNKNOWN)
    if as_json:
        listed = [report.as_json() for report in reports]
        say_json(listed if every or len(listed) > 1 else listed[0])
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
            ("table", PAUSED if details.get("table_paused") else None),
            ("pid", report.pid),
            ("uptime", None if report.uptime is None else span(report.uptime)),
            ("memory", report.memory and f"{report.memory / 2**20:.0f} MiB"),
            ("last poll", report.last_poll and _when(report.last_poll)),
            ("last error", report.last_error),
            ("rows", ", ".join(counts) or None),
            ("in hand", ", ".join(details.get("running", ())[:20]) or None),
            *((f"process {each['number']}", _of_process(each)) for each in report.processes),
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


def _of_process(process: Details) -> str:
    parts = [
        process["state"],
        process["pid"] and f"pid {process['pid']}, up {span(process['uptime'])}",
        process["memory"] and f"{process['memory'] / 2**20:.0f} MiB",
        process["delivered"] is not None and f"{process['delivered']} delivered",
        process["running"] and f"{len(process['running'])} in hand",
        process["restarts"] and f"replaced {process['restarts']} time(s)",
    ]
    return ", ".join(part for part in parts if part)


def _when(moment: float | None) -> str:
    if moment is None:
        return "never"
    return relative(moment - time.time())


def _each(targets: Sequence[Settings], verb: Callable[[Settings], None]) -> None:
    """One daemon's failure does not hold up the others."""
    failed = False
    for settings in targets:
        try:
            verb(settings)
        except (LooperError, OSError) as error:
            complaint(error).show()
            failed = True
    sys.exit(int(failed))


COMMANDS = [run, start, stop, restart, status, pause, resume]
