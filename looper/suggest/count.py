"""Count what a draft would deliver, with the report that `looper table status` prints."""

from dataclasses import dataclass

from sqlalchemy.exc import DBAPIError

from looper.db.errors import reason
from looper.db.resolve import Database
from looper.errors import LooperError
from looper.outbox import Outbox
from looper.reports.counts import Status
from looper.suggest.draft import Draft
from looper.table.delivered import Delete


@dataclass(frozen=True)
class Count:
    """
    Attributes:
        due: The rows that it would deliver now, or None if they can't be counted.
        assumed_zone: The zone that they were counted in, if that is undecided.
    """

    summary: str
    due: int | None = None
    assumed_zone: str | None = None


def count(db: Database, draft: Draft) -> Count:
    if draft.obstacles:
        return Count("Nothing was counted. Run this again once the table has been changed.")
    if draft.blanks:
        return Count("Nothing was counted: the declaration won't run until you fill it in.")
    try:
        status = Outbox(draft.table, **draft.options).status(db)
    except LooperError as error:
        return Count(f"Nothing was counted, as Looper refuses this declaration: {error}")
    except DBAPIError as error:
        return Count(f"Nothing was counted, as the database failed: {reason(error)}")
    zone = draft.options["timezone"] if "timezone" in draft.cautions else None
    return Count(_summary(draft, status, zone), status.due, zone)


def _summary(draft: Draft, status: Status, zone: str | None) -> str:
    deletes = isinstance(draft.options.get("delivered"), Delete)
    verb = "deliver and DELETE" if deletes else "deliver"
    counted = f", counted with timezone={zone!r}" if zone else ""
    others = {
        "for later": status.scheduled,
        "with no time": status.unscheduled,
        "running": status.running,
        "failed": status.parked + status.retrying,
    }
    rest = ", ".join(f"{number} {state}" for state, number in others.items() if number)
    sentence = f"As printed, it would {verb} {status.due} row(s) now{counted}."
    return f"{sentence} Besides those: {rest}." if rest else sentence
