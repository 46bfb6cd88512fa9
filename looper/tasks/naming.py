"""What a task is called, so that every process calls it the same."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    """The module in which a function is defined.

    Attributes:
        module: Its name when imported, even if this process runs it as a script.
        other_names: What a process that reaches the same file in another way may call it.
        root: For a script, the folder from which `module` can be imported.
    """

    module: str
    other_names: tuple[str, ...] = ()
    root: str | None = None


def home_of(function: Callable[..., object]) -> Home:
    namespace = namespace_of(function)
    file = namespace.get("__file__")
    if function.__module__ in ("__main__", "__mp_main__"):
        return _home_of_script(file, getattr(namespace.get("__spec__"), "name", "__main__"))
    module = function.__module__
    if isinstance(file, str):
        _, full_name = _place(file)
        if full_name.endswith(f".{module}"):  # imported from inside its package
            return Home(module, (full_name,))
    return Home(module)


def namespace_of(function: Callable[..., object]) -> Mapping[str, object]:
    """The globals of the function's module."""
    # Under a profiler or a debugger, sys.modules["__main__"] is that tool and not the script.
    namespace: Mapping[str, object] = getattr(inspect.unwrap(function), "__globals__", {})
    if namespace.get("__name__") == function.__module__:
        return namespace
    return getattr(sys.modules.get(function.__module__), "__dict__", {})


def _home_of_script(file: object, run_as: str) -> Home:
    """`run_as` is what followed `python -m`, or else `__main__`."""
    if not isinstance(file, str):
        return Home("main")
    root, full_name = _place(file)
    if run_as != "__main__" and not full_name.endswith(f".{run_as}"):
        return Home(run_as)
    short_name = Path(file).stem if run_as == "__main__" else run_as
    return Home(full_name, () if short_name == full_name else (short_name,), str(root))


def _place(file: str) -> tuple[Path, str]:
    """The folder that holds the file's outermost package, and the file's dotted name from there."""
    path = Path(file).resolve()
    root = path.parent
    while root.name.isidentifier() and (root / "__init__.py").exists():
        root = root.parent
    parts = [*path.parent.relative_to(root).parts, path.stem]
    return root, ".".join(parts).removesuffix(".__init__")
