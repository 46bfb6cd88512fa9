"""What applications call their columns and statuses. In each list, the surest comes first."""

import re
from collections.abc import Sequence

SCHEDULE = (
    *("scheduled", "schedule", "available", "send", "deliver", "run", "nextrun", "due", "golive"),
    *("execute", "perform", "process", "publish", "visible", "notbefore", "eta", "remind", "fire"),
    *("nextattempt", "nexttry", "nextretry", "retry"),
)
DONE = (
    *("sent", "delivered", "processed", "dispatched", "done", "completed", "complete", "finished"),
    *("succeeded", "success", "handled", "executed", "published", "relayed", "notified"),
    *("indexed", "synced", "exported"),
)
ENDED = ("end", "ended")
NOT_DONE = ("pending", "unsent", "dirty", "needsreindex", "needsindex", "needssync")
STATUS = ("status", "state", "statusname", "statusid", "statuscode")
CREATED = ("created", "added", "inserted", "enqueued", "queued", "occurred", "create", "timestamp")
UPDATED = ("updated", "modified", "changed", "update", "write")
TAKEN = ("reserved", "locked", "claimed", "claimid", "leased", "started")
STOPPED = ("failed", "cancelled", "canceled", "deleted", "discarded", "paused")
EXPIRY = ("expires", "expire", "expiry", "expiration", "expired", "valid")
PRIORITY = ("priority", "prio")
VERSION = ("version", "revision", "generation")
QUEUE = ("queue", "queuename")
ATTEMPTS = ("attempts", "retries", "retrycount", "numberofretries", "tries", "faildelay")

PENDING_VALUES = (
    *("pending", "queued", "enqueued", "outgoing", "unsent", "scheduled", "new", "waiting"),
    *("ready", "todo", "available", "requeued", "rescheduled", "retry"),
)
RUNNING_VALUES = ("running", "sending", "processing", "inprogress", "inprocess", "executing")
FAILED_VALUES = ("failed", "error", "exception", "errored", "failure", "dead")

QUEUE_TABLES = ("queue", "outbox", "job", "task", "spool")
MESSAGE_TABLES = ("message", "mail", "email", "notification", "event", "webhook", "reminder", "sms")

_BEFORE = "(?:is|date|time|when)?"
_AFTER = "(?:at|on|after|for|until|date|time|timestamp|ts|ms|utc|gmt|local|flag)*"
_OF_TIME = re.compile(r"^(date|time|when)|(_at|_on|_after|_for|_until|date|time|stamp|_ts|_ms)$")
_ZONES = ("utc", "gmt")
# `last_run_at` is no schedule, and `not_sent` no mark.
_NEGATING = frozenset({"last", "first", "previous", "prev", "not", "no", "max", "min", "http"})


def split(name: str) -> list[str]:
    """The words of a name in snake case or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def rank(name: str, stems: Sequence[str]) -> tuple[int, int] | None:
    """How well a column's name fits, lowest first, or None. Other words may lead it."""
    parts = split(name)
    if _NEGATING.intersection(parts) and parts[:2] != ["not", "before"]:
        return None
    for leading in range(len(parts)):
        rest = "".join(parts[leading:])
        for place, stem in enumerate(stems):
            if stem in rest and re.fullmatch(f"{_BEFORE}{stem}{_AFTER}", rest):
                return leading, place
    return None


def fits(name: str, stems: Sequence[str]) -> bool:
    return rank(name, stems) is not None


def sounds_like_a_time(name: str) -> bool:
    return says_utc(name) or bool(_OF_TIME.search("_".join(split(name))))


def says_utc(name: str) -> bool:
    return any(word in _ZONES for word in split(name))
