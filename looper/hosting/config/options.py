"""The options of a hosted looper: one table for the command line and for pyproject.toml."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from looper import options
from looper.errors import ConfigError
from looper.hosting.config.project import suggest

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]|%[A-Za-z_]\w+%")
_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?) ?([KMGT])i?B?", re.ASCII | re.IGNORECASE)
MOST_PROCESSES = 128


class Option(NamedTuple):
    check: Callable[[str, object], object]
    metavar: str
    help: str


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip() or _CONTROL.search(value):
        raise ConfigError(f"{name} must be one line of text, not {value!r}")
    if value != value.strip():
        raise ConfigError(f"{name} {value!r} begins or ends with a space; remove that")
    return value


def _path(name: str, value: object) -> Path:
    path = Path(os.path.expanduser(_text(name, value)))
    if str(path).startswith("~"):
        raise ConfigError(f"{name} {value!r} is in the home of no known user; write it out")
    try:
        os.fsencode(path)
    except UnicodeError:
        raise ConfigError(f"{name} {value!r} needs a UTF-8 locale; set PYTHONUTF8=1") from None
    return path


def _file(name: str, value: object) -> Path:
    if value == "-" or str(value).endswith(("/", os.sep)):
        raise ConfigError(f"{name} must name a file, not {value!r}; or leave it out")
    return _path(name, value)


def _account(name: str, value: object) -> str:
    return _text(name, str(value) if type(value) is int else value)


def _umask(name: str, value: object) -> str:
    # As a number, 22 and 0o22 would both look right, and only one would be.
    if not isinstance(value, str) or not re.fullmatch(r"(0o?)?[0-7]{1,3}", value):
        raise ConfigError(f'{name} must be octal digits as text, such as "027", not {value!r}')
    return value


def _port(name: str, value: object) -> int:
    return options.count(name, _numeric(int, value), most=65535)


def _processes(name: str, value: object) -> int:
    return options.count(name, _numeric(int, value), most=MOST_PROCESSES)


def _size(name: str, value: object) -> str:
    # As a number, 500 could be bytes or megabytes.
    if not isinstance(value, str) or not _SIZE.fullmatch(value) or bytes_in(value) < 2**20:
        raise ConfigError(f'{name} must be a size such as "500M" or "1.5G", not {value!r}')
    return value


def bytes_in(size: str) -> int:
    found = _SIZE.fullmatch(size)
    assert found
    return int(float(found[1]) * 1024 ** ("KMGT".index(found[2].upper()) + 1))


def _seconds(name: str, value: object) -> float:
    return options.number(name, _numeric(float, value), least=0.1)


def _numeric(kind: Callable[[str], float], value: object) -> object:
    try:
        return kind(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _one_of(*choices: str) -> Callable[[str, object], str]:
    def check(name: str, value: object) -> str:
        if str(value).lower() not in choices:
            raise ConfigError(f"{name} can't be {value!r}; {suggest(str(value), choices)}")
        return str(value).lower()

    return check


def _environment(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ConfigError(f'{name} must be a table, such as {{ MODE = "live" }}')
    for key, each in value.items():
        # The value is not repeated: it may be a secret.
        if not re.fullmatch(r"[^=\0\s]+", key) or type(each) not in (str, int) or "\0" in str(each):
            raise ConfigError(f'{name} can\'t hold {key!r} as it is; write NAME = "text"')
    return {_exportable(key): _exportable(str(each)) for key, each in value.items()}


def _exportable(text: str) -> str:
    """Text that the locale can't spell goes into the environment as UTF-8, as the file has it."""
    try:
        os.fsencode(text)
    except UnicodeError:
        return os.fsdecode(text.encode())
    return text


OPTIONS = {
    "directory": Option(_path, "DIR", "Work in, and import from, this directory."),
    "pid_file": Option(_file, "FILE", "The pid file, which identifies the daemon."),
    "log_file": Option(_file, "FILE", "Append the log, prints and crashes to this file."),
    "stdout_file": Option(_file, "FILE", "Append prints to this file instead."),
    "log_format": Option(_one_of("text", "json"), "text|json", "The log's format (text)."),
    "log_level": Option(
        _one_of("debug", "info", "warning", "error"), "LEVEL", "debug, info, warning or error."
    ),
    "processes": Option(_processes, "N", "Run N workers under a supervisor, with hard timeouts."),
    "max_memory": Option(_size, "SIZE", "Replace a worker that grows past this, such as 500M."),
    "user": Option(_account, "USER", "Run as this user."),
    "group": Option(_account, "GROUP", "Run in this group (the user's own)."),
    "umask": Option(_umask, "MASK", "The umask, in octal (the caller's)."),
    "health_port": Option(_port, "PORT", "Serve /healthz and /metrics on this port."),
    "health_host": Option(_text, "HOST", "Serve them on this address (127.0.0.1)."),
    "stall_timeout": Option(
        _seconds, "SECONDS", "Unhealthy if one poll takes longer (60 for a Worker, else no limit)."
    ),
    "outage_timeout": Option(_seconds, "SECONDS", "Unhealthy if an outage lasts longer (60)."),
}
_CHECKS = {name: option.check for name, option in OPTIONS.items()}
_CHECKS |= {"target": _text, "env": _environment}


def checked(given: Mapping[str, object], root: Path | None = None) -> dict[str, object]:
    """Check options, and make paths absolute: from `root`, if they come from a file there."""
    result: dict[str, object] = {}
    for key, typed in given.items():
        name = key.replace("-", "_")
        if name not in _CHECKS:
            raise ConfigError(f"there is no option {key!r}; {suggest(name, _CHECKS)}")
        if name in result:
            raise ConfigError(f"{name} is set twice; keep one")
        value = _CHECKS[name](key, typed)
        if isinstance(value, Path):
            if root and _VARIABLE.search(str(typed)):
                raise ConfigError(
                    f"{key} {typed!r} has a variable, which no shell expands here; "
                    "write the path out, or begin it with ~"
                )
            value = root / value if root else value.absolute()
        result[name] = value
    return result


def flag(name: str) -> str:
    """An option's name on the command line."""
    return f"--{name.replace('_', '-')}"
