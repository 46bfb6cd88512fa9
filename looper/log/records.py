"""Events as records of the standard `logging` module."""

import contextlib
import logging
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from looper.log.stand_in import exc_info
from looper.log.text import trace

LOGGER = logging.getLogger("looper")


@dataclass(frozen=True)
class Message:
    """The text of a record, with the parts that a structured format keeps apart."""

    event: str
    fields: Mapping[str, object]

    def __str__(self) -> str:
        values = dict(self.fields)
        stack = values.pop("exception", None)
        line = " ".join([self.event, *(f"{name}={value!r}" for name, value in values.items())])
        return f"{line}\n{stack}" if stack else line


class _Fallback(logging.Handler):
    """Writes to standard error for as long as the application has no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_set_up():
            return
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        with contextlib.suppress(Exception):  # a full disk, or no standard error at all
            sys.stderr.write(f"{now} [{record.levelname.lower()}] {self.format(record)}\n")
            sys.stderr.flush()


_FALLBACK = _Fallback()
LOGGER.addHandler(_FALLBACK)


def is_set_up() -> bool:
    """Whether the application has a handler for Looper's records."""
    if any(handler is not _FALLBACK for handler in LOGGER.handlers):
        return True
    return not LOGGER.propagate or logging.root.hasHandlers()


def is_wanted(level: int) -> bool:
    # By default `fileConfig` and `dictConfig` disable every logger that they don't name, so running
    # a migration would hide all later failures. A level is the way to silence Looper.
    LOGGER.disabled = False
    if is_set_up():
        return LOGGER.isEnabledFor(level)
    return level >= (LOGGER.level or logging.INFO) and level > logging.root.manager.disable


def send(
    level: int, event: str, fields: dict[str, object], logger: logging.Logger = LOGGER
) -> None:
    """Hand an event to `logging`, even with no handlers: error trackers listen without one."""
    error = fields.get("exception")
    record = logger.makeRecord(logger.name, level, __file__, 0, "", (), None)
    if isinstance(error, BaseException):
        del fields["exception"]
        record.exc_info, record.exc_text = exc_info(error), trace(error)
    record.looper_message = message = Message(event, fields)
    record.msg = str(message)
    logger.handle(record)


def message_of(record: logging.LogRecord) -> Message | None:
    """The event behind a record, if it came from `send`."""
    return getattr(record, "looper_message", None)


def from_structlog(_logger: object, method: str, values: Mapping[str, object]) -> NoReturn:
    """A last processor for structlog, which sends the application's events the same way."""
    import structlog

    fields = dict(values)
    if given := fields.pop("exc_info", None):
        error = given[1] if isinstance(given, tuple) else given
        fields["exception"] = error if isinstance(error, BaseException) else sys.exception()
    level = logging.getLevelNamesMapping().get(method.upper(), logging.ERROR)
    send(level, str(fields.pop("event", "")), fields, logging.root)
    raise structlog.DropEvent
