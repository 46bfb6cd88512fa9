"""Logging that is visible with no set-up, follows the application's, and leaks nothing."""

import contextlib
import logging
import re
import sys
import time
import traceback
from typing import Any

_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S+(?=@)|(\b(?:password|passwd|pwd)=)[^\s&;]+", re.I)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_QUOTED = re.compile(r"""(?<!\w)(['"]).*\1""")
_ABOUT_A_VALUE = re.compile(r"IntegrityError|DataError|\b(value|entry|input)\b")
_DATABASE_MODULES = ("sqlalchemy", "psycopg", "pymysql", "MySQLdb", "sqlite3", "django.db")
_MESSAGE_LIMIT = 2000


def debug(event: str, **fields: Any) -> None:
    _emit(logging.DEBUG, event, fields)


def info(event: str, **fields: Any) -> None:
    _emit(logging.INFO, event, fields)


def warning(event: str, **fields: Any) -> None:
    _emit(logging.WARNING, event, fields)


def error(event: str, **fields: Any) -> None:
    """Log an error. Pass a traceback as text, `exception=trace(error)`, never as `exc_info`.

    Given the exception itself, some of structlog's renderers print its local variables.
    """
    _emit(logging.ERROR, event, fields)


def clean(text: str) -> str:
    """Hide passwords, and spell out what a terminal would obey or a database would refuse."""
    text = _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def summary(error: BaseException) -> str:
    """Return an exception's type and message, fit to log and to store."""
    kind = type(error)
    try:
        message = str(error)[:_MESSAGE_LIMIT]
    except Exception:
        message = "<unprintable>"
    if any(base.__module__.startswith(_DATABASE_MODULES) for base in kind.__mro__):
        # Later lines hold the statement's values, and the first may quote the offending one.
        message = message.partition("\n")[0]
        if _ABOUT_A_VALUE.search(" ".join([message, *(base.__name__ for base in kind.__mro__)])):
            message = _QUOTED.sub("'...'", message)
    return clean(f"{kind.__name__}: {message}" if message else kind.__name__)


def trace(error: BaseException) -> str:
    """Return an exception's traceback with those of its causes, fit to log and to store."""
    return "\n".join(_trace(error, set()))


def _trace(error: BaseException, seen: set[int]) -> list[str]:
    seen.add(id(error))
    lines = []
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and id(cause) not in seen and len(seen) < 20:
        lines += [*_trace(cause, seen), "", "That led to:", ""]
    if error.__traceback__:
        frames = "".join(traceback.format_tb(error.__traceback__))
        lines += ["Traceback (most recent call last):", clean(frames).rstrip()]
    lines.append(summary(error))
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions[:5]:
            lines += ["", "In that group:", "", *_trace(member, seen)]
    return lines


def _emit(level: int, event: str, fields: dict[str, Any]) -> None:
    name = logging.getLevelName(level).lower()
    # A full disk, a closed terminal or a faulty log processor must not stop the work.
    with contextlib.suppress(Exception):
        # An application that never imported structlog has not configured it either.
        structlog = sys.modules.get("structlog")
        if structlog and structlog.is_configured():
            getattr(structlog.get_logger("looper"), name)(event, **fields)
            return
        logger = logging.getLogger("looper")
        if logger.hasHandlers():
            if logger.isEnabledFor(level):
                logger.log(level, "%s", _line(event, fields))
        elif level >= (logger.level or logging.INFO) and sys.stderr:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            sys.stderr.write(f"{now} [{name}] {_line(event, fields)}\n")
            sys.stderr.flush()


def _line(event: str, fields: dict[str, Any]) -> str:
    exception = fields.pop("exception", None)
    line = " ".join([event, *(f"{name}={value!r}" for name, value in fields.items())])
    return f"{line}\n{exception}" if exception else line
