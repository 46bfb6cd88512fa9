"""Errors as text that is fit to log and to store."""

import functools
import re
import traceback
from types import CodeType, TracebackType

_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S+(?=@)|(\b(?:password|passwd|pwd)=)[^\s&;]+", re.I)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_QUOTED = re.compile(r"""(?<!\w)(['"]).*\1""")
_ABOUT_A_VALUE = re.compile(r"IntegrityError|DataError|\b(value|entry|input)\b")
_DATABASE_MODULES = (
    "sqlalchemy",
    "psycopg",
    "asyncpg",
    "pymysql",
    "MySQLdb",
    "sqlite3",
    "django.db",
)
_MESSAGE_LIMIT = 2000
MOST_CAUSES = 20
MOST_MEMBERS = 5
_MOST_REMEMBERED = 200
_paths: dict[tuple[tuple[CodeType, str, int], ...], str] = {}


def clean(text: str) -> str:
    """Hide passwords, and spell out what a terminal would obey or a database would refuse."""
    if "@" in text or "=" in text:
        text = _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)
    return text if text.isprintable() else _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def indented(text: str) -> str:
    """Clean text of several lines, none of which can then pass for the start of a log entry."""
    return re.sub(r"\n(?=\S)", "\n  ", clean(text))


def summary(error: BaseException) -> str:
    """Return an exception's type and message, as one line."""
    name, text = clean(type(error).__name__), message(error)
    return f"{name}: {text}" if text else name


def message(error: BaseException) -> str:
    """Return an exception's message, as one line."""
    try:
        text = str(error)[:_MESSAGE_LIMIT]
    except Exception:
        text = "<unprintable>"
    kind: type = type(error)
    if names := _names_if_a_databases(kind):
        # Later lines hold the statement's values, and the first may quote the offending one.
        text = text.partition("\n")[0]
        if _ABOUT_A_VALUE.search(f"{text} {names}"):
            text = _QUOTED.sub("'...'", text)
    # What follows a line break could pass for a log line of its own.
    return clean(text).replace("\n", "\\n")


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _names_if_a_databases(kind: type) -> str:
    """Those of a database error's class and its bases."""
    if any(base.__module__.startswith(_DATABASE_MODULES) for base in kind.__mro__):
        return " ".join(base.__name__ for base in kind.__mro__)
    return ""


def cause_of(error: BaseException) -> BaseException | None:
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def trace(error: BaseException) -> str:
    """Return an exception's traceback with those of its causes, fit to log and to store."""
    return "\n".join(_trace(error, set()))


def _trace(error: BaseException, seen: set[int]) -> list[str]:
    seen.add(id(error))
    lines = []
    cause = cause_of(error)
    if cause is not None and id(cause) not in seen and len(seen) < MOST_CAUSES:
        lines += [*_trace(cause, seen), "", "That led to:", ""]
    if error.__traceback__:
        lines += ["Traceback (most recent call last):", _frames(error.__traceback__)]
    lines.append(summary(error))
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions[:MOST_MEMBERS]:
            lines += ["", "In that group:", "", *_trace(member, seen)]
    return lines


def _frames(first: TracebackType) -> str:
    """Rows fail by the thousand along one path, and to format it takes longer than a delivery."""
    steps = []
    step: TracebackType | None = first
    while step:
        code = step.tb_frame.f_code
        steps.append((code, code.co_filename, step.tb_lasti))  # equal code may be in two files
        step = step.tb_next
    if (text := _paths.get(path := tuple(steps))) is None:
        if len(_paths) >= _MOST_REMEMBERED:
            _paths.clear()
        text = _paths[path] = clean("".join(traceback.format_tb(first))).rstrip()
    return text
