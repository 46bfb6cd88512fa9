"""A call's arguments, as the JSON object `{"args": [...], "kwargs": {...}}`."""

import functools
import json
import math
from typing import Any

from looper.errors import ConfigError, GiveUp
from looper.tasks.registry import Task

MAX_BYTES = 1_000_000
MAX_DEPTH = 100

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().decode


def pack(task: Task, args: object, kwargs: object) -> str:
    """Check the arguments, so that a mistake shows in the caller and not in a worker."""
    if not isinstance(args, (tuple, list)):
        raise ConfigError(f"args must be a tuple, as in args=(value,), not {type(args).__name__}")
    if not isinstance(kwargs, dict):
        raise ConfigError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    room = _room_after(args, MAX_BYTES, -1)
    if kwargs:
        room = _room_after(kwargs, room, -1)
    if room < 0 or len(text := _encode({"args": args, "kwargs": kwargs})) > MAX_BYTES:
        raise ConfigError(
            f"the arguments of {task.name} take over {MAX_BYTES:,} bytes as JSON; "
            "store the data, and pass its path or its id"
        )
    try:
        _check_shape(task, len(args), *kwargs)
    except TypeError as error:
        raise ConfigError(f"the arguments don't fit {task.name}: {error}") from None
    return text


@functools.lru_cache(maxsize=1024)
def _check_shape(task: Task, count: int, *names: str) -> None:
    task.signature.bind(*[None] * count, **dict.fromkeys(names))


def _room_after(value: object, room: int, depth: int) -> int:
    """Refuse what JSON would alter or can't hold. Stops as soon as `room` is surely used up."""
    if isinstance(value, str):
        return room - len(value) - 1
    if value is None or isinstance(value, int):
        return room - 1
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ConfigError(f"a task's arguments must be JSON, which has no {value}; pass None")
        return room - 1
    if not isinstance(value, (list, tuple, dict)):
        raise ConfigError(
            f"a task's arguments must be JSON, which has no {type(value).__name__}; "
            "pass text, a number or an id instead"
        )
    if depth >= MAX_DEPTH:
        raise ConfigError(f"a task's arguments contain themselves, or nest over {MAX_DEPTH} deep")
    for item in value:
        if isinstance(value, dict):
            if not isinstance(item, str):
                raise ConfigError(
                    f"JSON would turn a dict's {type(item).__name__} key into text; "
                    "use text keys, or a list of pairs"
                )
            room, item = room - len(item), value[item]
        if (room := _room_after(item, room, depth + 1)) < 0:
            break
    return room - 1


def unpack(text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = _decode(text)
        return call["args"], call["kwargs"]
    except (ValueError, LookupError, TypeError):
        raise GiveUp("the task's arguments are not as offload() writes them") from None
