"""Import a target, and make a Looper of it."""

import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from looper.errors import ConfigError
from looper.hosting.config.project import suggest
from looper.hosting.config.settings import Settings
from looper.loop import Looper

if TYPE_CHECKING:
    from looper.worker.worker import Worker


def enter(settings: Settings) -> None:
    """Take on a daemon's directory, environment and umask."""
    try:
        os.chdir(settings.directory)
    except OSError as error:
        raise ConfigError(f"can't work in {settings.directory}: {error.strerror}") from None
    os.environ.update(settings.env)
    if settings.umask is not None:
        os.umask(int(settings.umask, 8))


def load(settings: Settings) -> Looper:
    """The Looper that the target is, or that it returns when called."""
    found = _find(settings) if settings.source is None else settings.source
    foreign = isinstance(found, type) and not issubclass(found, Looper)
    if not isinstance(found, Looper) and callable(found) and not foreign:
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise ConfigError(
                f"{settings.target} can't be called without arguments ({error}); "
                "name an instance, or a function that returns one"
            ) from None
        found = found()
    if not isinstance(found, Looper):
        kind = found.__name__ if isinstance(found, type) else type(found).__name__
        raise ConfigError(
            f"{settings.target} must be a Looper class, an instance, "
            f"or a function that returns one, not {kind}"
        )
    if (settings.processes or 1) > 1 and not found._shares_work():
        raise ConfigError(
            f"processes can't be above 1 for {settings.target}, as each copy would do all of its "
            "work; use a Worker, or a Scheduler with a db"
        )
    return found


def _find(settings: Settings) -> object:
    place, _, path = settings.target.rpartition(":")
    directory = settings.directory.resolve()  # a `current` link may move while this runs
    sys.path.insert(0, str(directory))
    found: object = _file(directory, place) if place.endswith(".py") else _module(place, directory)
    for name in path.split("."):
        if not hasattr(found, name):
            public = [each for each in dir(found) if not each.startswith("_")]
            hint = suggest(name, public) if public else "it is empty"
            raise ConfigError(f"{place} has no {name!r}; {hint}")
        found = getattr(found, name)
    return found


def _module(name: str, directory: Path) -> ModuleType:
    try:
        return _import(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
    raise ConfigError(f"there is no module {name!r} in {directory} or installed; see --directory")


def _file(directory: Path, place: str) -> ModuleType:
    """Import a file under its ordinary name, so that importing it again gives the same module."""
    file = (directory / place).resolve()
    if not file.is_file():
        raise ConfigError(f"there is no file {file}")
    top = file.parent
    while (top / "__init__.py").exists():
        top = top.parent
    sys.path.insert(0, str(top))
    name = ".".join(file.relative_to(top).with_suffix("").parts)
    spec = None if "." in file.stem else importlib.util.find_spec(name)
    if spec is None or not spec.origin or Path(spec.origin).resolve() != file:
        raise ConfigError(
            f"{file.name} can't be imported, as {name!r} means another module; rename it"
        )
    return _import(name)


def _import(name: str) -> ModuleType:
    # import_module would bury the application's error in importlib's frames.
    __import__(name)
    return sys.modules[name]


class NoTable(ConfigError):
    """The target is not a worker."""


def as_worker(looper: Looper) -> "Worker":
    from looper.worker.worker import Worker  # imports SQLAlchemy

    if not isinstance(looper, Worker):
        raise NoTable(f"{type(looper).__name__} is not a Worker, so it has no table")
    return looper


def worker_behind(looper: Looper) -> "Worker":
    """As `as_worker`, but a Scheduler with a db has a table too."""
    from looper.schedule.scheduler import Scheduler

    if not isinstance(looper, Scheduler):
        return as_worker(looper)
    if (worker := looper._worker()) is None:
        raise NoTable(f"{type(looper).__name__} has no db, so it has no table")
    return worker
