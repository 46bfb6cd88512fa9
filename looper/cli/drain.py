"""`looper drain`: deliver what is due, and exit."""

import contextlib
import dataclasses
import sys
import threading
from typing import TYPE_CHECKING

import click

from looper.cli.common import the_one, with_options
from looper.control import control_of
from looper.errors import LooperError
from looper.hosting.config.settings import Settings
from looper.hosting.health.hosted import Hosted
from looper.hosting.process.serving import serve
from looper.hosting.process.targets import as_worker
from looper.loop import Looper, lifecycle
from looper.threads import beside

if TYPE_CHECKING:
    from looper.worker.worker import Worker

_OUTCOMES = ("delivered", "failed", "postponed", "parked")


@click.command()
@click.argument("target", required=False)
@with_options("directory", "log_format", "log_level", "user", "group", "umask", "outage_timeout")
def drain(target: str | None) -> None:
    """Deliver until nothing is due. Exits with 1 if a row failed, or if it could not finish."""
    settings = the_one(target)
    bar = sys.stderr.isatty() and settings.log_format == "text"
    # The files and the port are the daemon's, which may be running too.
    settings = dataclasses.replace(
        settings,
        log_file=None,
        stdout_file=None,
        health_port=None,
        log_level=settings.log_level or ("warning" if bar else None),
    )

    def work(loopers: list[Looper]) -> None:
        worker = as_worker(loopers[0])
        # Its own lifecycle would forget a stop before it could be seen here.
        with lifecycle(worker) as control, _following(worker, settings, bar):
            counts = vars(worker.drain())
            stopped, outage = control.stopping, control.details().get("outage_seconds")
        click.echo(", ".join(f"{counts[name]} {name}" for name in _OUTCOMES))
        if stopped:
            reason = f"the database is out of reach: {control.last_error}" if outage else "stopped"
            raise LooperError(f"rows may still be due ({reason})")
        failed.append(counts["failed"] + counts["parked"])

    failed: list[int] = []
    sys.exit(serve([Hosted(settings)], work=work) or int(failed != [0]))


def _following(
    worker: "Worker", settings: Settings, bar: bool
) -> contextlib.AbstractContextManager[None]:
    """Draw the progress, and give up on a long outage, in which cron's runs would pile up."""
    control, over = control_of(worker), threading.Event()

    def follow() -> None:
        with contextlib.ExitStack() as stack:
            progress = None
            if due:
                progress = stack.enter_context(
                    click.progressbar(length=due, show_pos=True, label="Rows", file=sys.stderr)
                )
            last = False
            while not last:
                last, details = over.wait(0.1), control.details()
                if (details.get("outage_seconds") or 0) > settings.outage_timeout:
                    control.stop()
                if progress is not None:
                    done = sum(details.get(name, 0) for name in _OUTCOMES)
                    progress.length = max(due, done)  # more may fall due meanwhile
                    progress.update(done - progress.pos)

    due = _due(worker) if bar else 0
    return beside("looper-progress", follow, over)


def _due(worker: "Worker") -> int:
    from sqlalchemy.exc import DBAPIError

    from looper.reports import counts
    from looper.worker.settings import inspect_table

    try:
        return inspect_table(worker, counts.status).due
    except (DBAPIError, LooperError, OSError):
        return 0  # the worker will meet the same trouble, and deal with it
