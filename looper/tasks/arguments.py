"""A call's arguments, as the JSON object `{"args": [...], "kwargs": {...}}`, and its result."""

import enum
import functools
import json
import math
import re
import sys
from collections.abc import Iterable
from typing import Any

from looper import tracing
from looper.errors import ConfigError, GiveUp
from looper.tasks.registry import Task

MAX_BYTES = 1_000_000
MAX_DEPTH = 100
MAX_CALLS, MAX_TOTAL_BYTES = 100_000, 100_000_000

# Python's default limit on reading an integer. The worker may have it even if the caller doesn't.
_MAX_DIGITS = sys.int_info.default_max_str_digits
_TOO_LONG = 10**_MAX_DIGITS
_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().decode


def pack(task: Task, args: object, kwargs: object) -> str:
    """Check the arguments, so that a mistake shows in the caller and not in a worker."""
    if not isinstance(args, (tuple, list)):
        raise ConfigError(f"args must be a tuple, as in args=(value,), not {type(args).__name__}")
    if not isinstance(kwargs, dict):
        raise ConfigError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    args, kwargs = tuple(args), dict(kwargs)
    room = _room_after(args, MAX_BYTES, -1)
    if kwargs:
        room = _room_after(kwargs, room, -1)
    if room < 0 or len(text := _encode({"args": args, "kwargs": kwargs})) > MAX_BYTES:
        raise too_large(task.name)
    try:
        _check_shape(task, len(args), *kwargs)
    except TypeError as error:
        raise ConfigError(f"the arguments don't fit {task.name}: {error}") from None
    return text


def too_large(name: str) -> ConfigError:
    return ConfigError(
        f"the arguments of {name} take over {MAX_BYTES:,} bytes as JSON; "
        "store the data, and pass its path or its id"
    )


def with_producer(texts: list[str]) -> list[str]:
    """Add the current span, if there is one, to each call's object."""
    if not (headers := tracing.producer()):
        return texts
    return [f'{text[:-1]},"trace":{_encode(headers)}}}' for text in texts]


def producer_in(text: str) -> dict[str, str]:
    try:
        return dict(_decode(text)["trace"])
    except (ValueError, LookupError, TypeError):
        return {}


def pack_many(task: Task, calls: Iterable[object]) -> list[str]:
    if isinstance(calls, str | bytes | dict) or not isinstance(calls, Iterable):
        raise ConfigError(f"calls must be a list, as in [(1,), (2,)], not {type(calls).__name__}")
    packed: list[str] = []
    room = MAX_TOTAL_BYTES
    for call in calls:
        try:
            text = pack(task, (), call) if isinstance(call, dict) else pack(task, call, {})
        except ConfigError as error:
            raise ConfigError(f"calls[{len(packed)}]: {error}") from None
        packed.append(text)
        if (room := room - len(text)) < 0 or len(packed) > MAX_CALLS:
            raise ConfigError(
                f"offload_many takes at most {MAX_CALLS:,} calls and {MAX_TOTAL_BYTES:,} bytes; "
                "call it several times, with one Session or Connection to keep them together"
            )
    return packed


def pack_result(value: object) -> str:
    """The task has done its work, so a result that can't be kept must not have it run again."""
    try:
        fits = _room_after(value, MAX_BYTES, 0) >= 0
    except ConfigError as error:
        raise GiveUp(f"the task returned, but its result can't be kept: {error}") from None
    if not fits or len(text := _encode(value)) > MAX_BYTES:
        raise GiveUp(
            f"the task returned, but its result takes over {MAX_BYTES:,} bytes as JSON; "
            "store the data, and return its path or its id"
        )
    return text


@functools.lru_cache(maxsize=1024)
def _check_shape(task: Task, count: int, *names: str) -> None:
    task.signature.bind(*[None] * count, **dict.fromkeys(names))


def _room_after(value: object, room: int, depth: int) -> int:
    """Refuse what JSON would alter or can't hold. Stops as soon as `room` is surely used up."""
    # Exact types, as an instance of a subclass would arrive as one of its base.
    if type(value) is dict:
        room -= sum(map(_key_length, value))
        value = list(value.values())
    if type(value) is not list and type(value) is not tuple:
        return room - _least_length(value)
    if depth >= MAX_DEPTH:
        raise ConfigError(f"a task's values contain themselves, or nest over {MAX_DEPTH} deep")
    for item in value:
        if room < 0:
            break
        room = _room_after(item, room, depth + 1)
    return room - 1


def _key_length(key: object) -> int:
    if type(key) is not str:
        raise ConfigError(
            f"JSON would turn a dict's {type(key).__name__} key into plain text; "
            "use str keys, or a list of pairs"
        )
    return _least_length(key)


def _least_length(value: object) -> int:
    """The fewest bytes that a value with no parts takes as JSON, if JSON can hold it."""
    if type(value) is str:
        if not value.isascii() and _SURROGATE_PAIR.search(value):
            raise ConfigError(
                "JSON would join two surrogates in a task's text into one character; "
                "pass text that is decoded in full"
            )
        return len(value) + 1
    if type(value) is int:
        if abs(value) >= _TOO_LONG:
            raise ConfigError(f"a worker can't read over {_MAX_DIGITS} digits; pass hex(number)")
    elif type(value) is float:
        if not math.isfinite(value):
            raise ConfigError(f"a task's values must be JSON, which has no {value}; pass None")
    elif value is not None and type(value) is not bool:
        raise ConfigError(
            f"a task's values must be JSON, which has no {type(value).__name__}; "
            f"pass {_substitute(value)} instead"
        )
    return 1


def _substitute(value: object) -> str:
    if isinstance(value, enum.Enum):
        return "its .value"
    for base in (str, int, float, dict, list, tuple):
        if isinstance(value, base):
            return f"a plain {base.__name__}"
    return "text, a number or an id"


def unpack(text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = _decode(text)
        return call["args"], call["kwargs"]
    except (ValueError, LookupError, TypeError):
        raise GiveUp("the task's arguments are not as offload() writes them") from None
