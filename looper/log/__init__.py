"""Logging that is visible with no set-up, follows the application's, and leaks nothing.

Events go to structlog if the application has configured it, and otherwise to `logging`.
"""

import contextlib
import logging
import sys

from looper.log import records
from looper.log.sentry import reported
from looper.log.stand_in import exc_info
from looper.log.text import clean, indented, message, summary, trace

__all__ = [
    "clean",
    "debug",
    "error",
    "exc_info",
    "indented",
    "info",
    "message",
    "reported",
    "summary",
    "trace",
    "warning",
]


def debug(event: str, **fields: object) -> None:
    _emit(logging.DEBUG, event, fields)


def info(event: str, **fields: object) -> None:
    _emit(logging.INFO, event, fields)


def warning(event: str, **fields: object) -> None:
    """Log a warning. It takes `exception` as `error` does."""
    _emit(logging.WARNING, event, fields)


def error(event: str, **fields: object) -> None:
    """Log an error. `exception` is the exception itself, or a stack as text."""
    with contextlib.suppress(Exception), reported(fields.get("exception")):
        _emit(logging.ERROR, event, fields)


def _emit(level: int, event: str, fields: dict[str, object]) -> None:
    # A full disk, a closed terminal or a faulty log processor must not stop the work.
    with contextlib.suppress(Exception):
        if _application_uses_structlog():
            _to_structlog(level, event, fields)
        elif records.is_wanted(level):
            records.send(level, event, fields)


def _application_uses_structlog() -> bool:
    # It is slow to import, and an application that never imported it has not configured it.
    structlog = sys.modules.get("structlog")
    if structlog is None or not structlog.is_configured():
        return False
    return records.from_structlog not in structlog.get_config()["processors"]


def _to_structlog(level: int, event: str, fields: dict[str, object]) -> None:
    import structlog

    exception = fields.get("exception")
    if isinstance(exception, BaseException):
        # The text is for a configuration that has no processor for `exc_info`.
        fields |= {"exception": trace(exception), "exc_info": exc_info(exception)}
    method = logging.getLevelName(level).lower()
    getattr(structlog.get_logger("looper"), method)(event, **fields)
