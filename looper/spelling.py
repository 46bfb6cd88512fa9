"""Catch an option that is misspelt in a class body, where nothing else would notice it.

A false alarm would stop a working program, so every doubt goes the application's way.
"""

import ast
import contextlib
import difflib
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType

from looper.errors import ConfigError

# One slip away from an option, and words in their own right.
_REAL_WORDS = frozenset({"content", "contest", "pipfile", "seep", "signal", "tale", "were"})


def class_options(looper: object) -> list[str]:
    """The attributes that Looper's own classes declare, for a subclass to set."""
    ours = [cls for cls in type(looper).__mro__ if _is_ours(cls)]
    return [name for cls in ours for name in inspect.get_annotations(cls) if name[0] != "_"]


def refuse_near_misses(looper: object, options: Mapping[str, str]) -> None:
    """`options` has each option's name, and how to write it."""
    classes = _applications_classes(looper)
    given = {name for owner in (looper, *classes) for name in getattr(owner, "__dict__", ())}
    unset = [option for option in options if option not in given]
    for cls in classes:
        for name, value in vars(cls).items():
            if name in options or not _may_be_an_option(name, value):
                continue
            meant = next((option for option in unset if _is_near(name, option)), None)
            if meant and not is_used(looper, name):
                raise ConfigError(
                    f"{cls.__name__} sets {name}, which is not an option; write {options[meant]}, "
                    f"or call it _{name} if it is your own"
                )


def is_used(looper: object, name: str) -> bool:
    """Whether the code of the application's classes mentions this name, other than to define it."""
    classes = _applications_classes(looper)
    return name in compiled_names(looper) or any(name in _names_in_source(c) for c in classes)


def compiled_names(looper: object) -> set[str]:
    """The names, keywords and strings in the application's methods. It needs no source."""
    members = [member for cls in _applications_classes(looper) for member in vars(cls).values()]
    return {name for member in members for name in _names_in(member)}


def _is_ours(cls: type) -> bool:
    return cls is object or cls.__module__.startswith("looper.")


def _applications_classes(looper: object) -> list[type]:
    return [cls for cls in type(looper).__mro__ if not _is_ours(cls)]


def _may_be_an_option(name: str, value: object) -> bool:
    is_method = hasattr(type(value), "__get__") and type(value) is not MethodType
    is_nested_class = issubclass(type(value), type) and name[0].isupper()
    return not (name.startswith("_") or name.isupper() or is_method or is_nested_class)


def _is_near(name: str, option: str) -> bool:
    if name.endswith("_"):
        return False  # the usual way to keep clear of a name
    if name.lower().replace("_", "") == option.replace("_", ""):
        return True
    typed, real = name.lower().split("_"), option.split("_")
    if len(typed) != len(real):
        return False
    differing = [(one, other) for one, other in zip(typed, real, strict=True) if one != other]
    return len(differing) == 1 and _is_slip(*differing[0])


def _is_slip(typed: str, word: str) -> bool:
    """The shorter a word is, the more of its neighbours are words too: `date`, `sheep`, `cable`."""
    if typed in _REAL_WORDS or typed.startswith(word) or len(word) < 4:
        return False
    swaps = [word[:n] + word[n + 1] + word[n] + word[n + 2 :] for n in range(len(word) - 1)]
    if typed in swaps or (len(word) >= 7 and typed == word[:-1]):
        return True
    if len(word) < 5 or (typed[:1], typed[-1:]) != (word[0], word[-1]):
        return False
    if typed in _less_a_letter(word) or word in _less_a_letter(typed):
        return True
    return len(word) >= 7 and difflib.SequenceMatcher(None, typed, word).ratio() >= 0.85


def _less_a_letter(word: str) -> list[str]:
    return [word[:n] + word[n + 1 :] for n in range(len(word))]


def _names_in(member: object) -> Iterator[str]:
    # Not isinstance(member, ...), which a proxy such as Flask's answers by finding its target.
    if type(member) is CodeType:
        yield from member.co_names
        for constant in member.co_consts:
            for each in constant if isinstance(constant, tuple) else [constant]:
                yield from [each] if isinstance(each, str) else _names_in(each)
    elif issubclass(type(member), property | staticmethod | classmethod):
        yield from _names_in(getattr(member, "fget", None) or getattr(member, "__func__", None))
    elif type(member) is FunctionType:
        yield from _names_in(member.__code__)
        yield from _names_in(getattr(member, "__wrapped__", None))


def _names_in_source(cls: type) -> Iterator[str]:
    """Only the source shows what the class body itself reads, or a method behind any decorator."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                yield node.id
            elif isinstance(node, ast.Attribute):
                yield node.attr
