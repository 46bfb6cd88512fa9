"""From a TARGET and its options to the settings of one daemon, without importing it."""

import dataclasses
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from looper.errors import ConfigError
from looper.hosting.config.options import checked
from looper.hosting.config.project import Project, find_project, slug, suggest, working_directory

_TARGET = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*")
_FORMS = "module:Class or file.py:Class"

Options = Mapping[str, object]


@dataclass(frozen=True)
class Settings:
    """One daemon. The fields from `directory` on are described in `options.OPTIONS`."""

    name: str
    target: str
    state_directory: Path
    source: object = None  # the class, instance or factory, if it is imported already
    named: bool = False  # it is in [tool.looper.daemons]
    child: int | None = None  # its number, in a process that a supervisor started
    given: Options = field(default_factory=dict)  # the options that the caller passed
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    directory: Path = field(default_factory=working_directory)
    pid_file: Path | None = None
    log_file: Path | None = None
    stdout_file: Path | None = None
    log_format: str = "text"
    log_level: str | None = None
    processes: int | None = None
    max_memory: str | None = None
    user: str | None = None
    group: str | None = None
    umask: str | None = None
    health_port: int | None = None
    health_host: str = "127.0.0.1"
    stall_timeout: float | None = None
    outage_timeout: float = 60

    @property
    def pid_path(self) -> Path:
        return self.pid_file or self.state_directory / f"{slug(self.name)}.pid"

    @property
    def log_path(self) -> Path:
        """Where the log goes when there is no terminal to write to."""
        return self.log_file or self.state_directory / f"{slug(self.name)}.log"

    @property
    def supervised(self) -> bool:
        return bool(self.processes or self.max_memory)

    def refuse_what_windows_lacks(self) -> None:
        for name in ("processes", "max_memory"):
            if getattr(self, name):
                raise ConfigError(f"{name} is not available on Windows; leave it out")

    def with_options(self, options: Options) -> "Settings":
        given = checked(options)
        return dataclasses.replace(self, given={**self.given, **given}).with_values(given)

    def with_values(self, values: Options) -> "Settings":
        """A copy with these fields changed. `options.checked` has vouched for their types."""
        return dataclasses.replace(self, **values)  # type: ignore[arg-type]


def settings_for(target: str, options: Options) -> Settings:
    """The settings for `module:Class`, `file.py:Class` or a name in [tool.looper.daemons]."""
    directory = _directory(options)
    if _TARGET.fullmatch(target):
        place = target.rpartition(":")[0]
        home = (directory / place).parent if place.endswith(".py") else directory
        return _settings(find_project(home), target, directory).with_options(options)
    project = find_project(directory)
    daemons = _daemons(project)
    if target not in daemons:
        hint = suggest(target, daemons) if daemons else "there is no [tool.looper.daemons] here"
        raise ConfigError(f"{target!r} is not {_FORMS}, nor a daemon's name; {hint}")
    return daemons[target].with_options(options)


def settings_of(source: object, options: Options) -> Settings:
    """The settings for a Looper class, instance or factory that is imported already."""
    # From the script, so that it finds its daemon from any directory.
    file = _script()
    installed = "site-packages" in file.parts or file.parent.name in ("bin", "Scripts")
    project = find_project(Path.cwd() if installed else file.parent)
    settings = _settings(project, target_of(source), _directory(options))
    return dataclasses.replace(settings, source=source).with_options(options)


def target_of(source: object) -> str:
    """The TARGET that stands for a class, instance or factory."""
    names = vars(sys.modules["__main__"])
    described = source if hasattr(source, "__qualname__") else type(source)
    place, name = described.__module__, getattr(described, "__name__", "")
    if described is not source:
        alias = next((key for key, value in names.items() if value is source), None)
        # Two scripts may make instances of one class, each with its own arguments.
        if alias or names.keys() & {name, place.partition(".")[0]}:
            place, name = "__main__", alias or name
    return f"{_script() if place == '__main__' else place}:{name}"


def _script() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "script.py").absolute()


def all_settings(options: Options) -> list[Settings]:
    """The settings for every daemon in [tool.looper.daemons]."""
    project = find_project(_directory(options))
    if not project.daemons:
        raise ConfigError(f"--all needs a [tool.looper.daemons] table in {project.file}")
    return [each.with_options(options) for each in _daemons(project).values()]


def _directory(options: Options) -> Path:
    given = checked(options).get("directory")
    directory = given if isinstance(given, Path) else working_directory()
    if not directory.is_dir():
        raise ConfigError(f"there is no directory {directory}")
    return directory


def _settings(project: Project, target: str, directory: Path) -> Settings:
    """However a target is spelt it is one daemon: the named one, if just one runs it."""
    name = _canonical(project, target, directory)
    named = [
        each
        for each in _daemons(project).values()
        if _canonical(project, each.target, each.directory) == name
    ]
    if len(named) == 1:
        return named[0]
    return Settings(name, target, project.state_directory(), directory=directory)


def _canonical(project: Project, target: str, directory: Path) -> str:
    place, _, attribute = target.rpartition(":")
    path = directory / (place if place.endswith(".py") else f"{place.replace('.', '/')}.py")
    if place.endswith(".py") or path.exists():
        path = path.parent.resolve() / path.stem
        inside = path.is_relative_to(project.root)
        place = ".".join(path.relative_to(project.root).parts) if inside else path.name
    return f"{place.removeprefix('src.')}:{attribute}"


def _daemons(project: Project) -> dict[str, Settings]:
    daemons: dict[str, Settings] = {}
    for name, entry in project.daemons.items():
        try:
            daemons[name] = new = _daemon(project, name, entry)
            for other in daemons.values():
                if other is not new and other.pid_path == new.pid_path:
                    raise ConfigError(f"{other.name!r} has the same pid_file; give each its own")
        except ConfigError as error:
            raise ConfigError(f"{project.file}: [tool.looper.daemons.{name}]: {error}") from None
    return daemons


def _daemon(project: Project, name: str, entry: object) -> Settings:
    if slug(name) != name:
        raise ConfigError("a name may have up to 60 letters, digits, dots, - and _")
    values = checked(entry if isinstance(entry, dict) else {"target": entry}, project.root)
    target = str(values.pop("target", ""))
    if not _TARGET.fullmatch(target):
        raise ConfigError(f"target must be {_FORMS}" + (f", not {target!r}" if target else ""))
    state = project.state_directory()
    return Settings(name, target, state, named=True, directory=project.root).with_values(values)
