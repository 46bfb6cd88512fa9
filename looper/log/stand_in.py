"""A copy of an exception that is safe to give to any log handler.

Error trackers and rich tracebacks read the local variables of each frame, which hold rows and
secrets. The copy has the type, the cleaned message, the causes and the lines, and nothing else.
"""

import functools
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, TracebackType

from looper.log.text import MOST_CAUSES, MOST_MEMBERS, cause_of, message

ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None]


def exc_info(error: BaseException) -> ExcInfo:
    copy = _copy(error, set())
    return type(error), copy, copy.__traceback__


def _copy(error: BaseException, seen: set[int]) -> BaseException:
    seen.add(id(error))
    copy = _namesake(type(error))(message(error))
    cause = cause_of(error)
    if cause is not None and id(cause) not in seen and len(seen) < MOST_CAUSES:
        copy.__cause__ = _copy(cause, seen)
    if isinstance(error, BaseExceptionGroup):
        members = error.exceptions[:MOST_MEMBERS]
        vars(copy)["exceptions"] = tuple(_copy(member, seen) for member in members)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        add_caller(copy, code.co_filename, line or 0, code.co_name, module)
    return copy


def add_caller(error: BaseException, file: str, line: int, function: str, module: str = "") -> None:
    """Add a line to the outer end of an exception's traceback."""
    frame = _empty_frame(file, function, module)
    error.__traceback__ = TracebackType(error.__traceback__, frame, -1, line)


def _namesake(kind: type[BaseException]) -> type[BaseException]:
    """Not a subclass, which could be forbidden, or need the attributes that are left out."""
    names: dict[str, object] = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    # So that a filter's `isinstance` still holds. Formatters would ask a SyntaxError for its text.
    if not issubclass(kind, SyntaxError):
        names["__class__"] = kind
    return type(kind.__name__, (Exception,), names)


@functools.lru_cache(maxsize=1024)
def _empty_frame(file: str, function: str, module: str) -> FrameType:
    """The frame of a generator that never ran has no variables and no caller."""
    renamed = _generator.__code__.replace(co_filename=file, co_name=function)
    frame: FrameType = FunctionType(renamed, {"__name__": module})().gi_frame
    return frame


def _generator() -> Iterator[None]:
    yield
