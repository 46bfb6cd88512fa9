"""Tell apart the functions that one `def` makes, as inside a decorator or a factory."""

import contextlib
import enum
import functools
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType

_PLAIN = (str, bytes, int, float, type(None), enum.Enum, PurePath, type, BuiltinFunctionType)
_DEEPEST = 5


def inner_functions(function: FunctionType) -> list[FunctionType]:
    """The functions that this one holds on to, through any number of wrappers."""
    found = [function]
    for outer in found:  # which grows as it is read
        for value in _captured(outer):
            for inner in _functions_in(value):
                if inner not in found:
                    found.append(inner)
    return found[1:]


def alike(one: FunctionType, other: FunctionType) -> bool:
    """Whether both come from one `def`, and hold equal plain values and objects of equal types.

    Objects are not compared, as an application factory makes a new application each time.
    """
    return _outline(one, _DEEPEST) == _outline(other, _DEEPEST)


def _outline(value: object, depth: int) -> object:
    # By type(), since isinstance() would wake a lazy proxy.
    if issubclass(type(value), _PLAIN):
        return value
    if depth == 0:
        return type(value)
    if type(value) is FunctionType:
        return value.__code__, _outline(_captured(value), depth - 1)
    if type(value) is functools.partial:
        return _outline([value.func, value.args, value.keywords], depth - 1)
    if type(value) is dict:
        return _outline(list(value.items()), depth)
    if type(value) is list or type(value) is tuple:
        return [_outline(item, depth - 1) for item in value]
    return type(value)


def _captured(function: FunctionType) -> list[object]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            values.append(cell.cell_contents)
    return values


def _functions_in(value: object) -> Iterator[FunctionType]:
    if type(value) is FunctionType:
        yield value
    elif type(value) is MethodType:
        yield from _functions_in(value.__func__)
    elif type(value) is functools.partial:
        yield from _functions_in(value.func)
    else:
        # A decorator that is a class keeps its function in an attribute, as `lru_cache` does.
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            yield from (each for each in list(attributes.values()) if type(each) is FunctionType)
