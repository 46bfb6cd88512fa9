"""Which project a directory belongs to, and what its pyproject.toml says. Imports none of it."""

import difflib
import hashlib
import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from looper.errors import ConfigError


@dataclass(frozen=True)
class Project:
    root: Path
    name: str | None
    daemons: dict[str, object]

    @property
    def file(self) -> Path:
        return self.root / "pyproject.toml"

    def state_directory(self) -> Path:
        """Where pid files and logs go by default: one place for all of a project's releases."""
        # Not XDG's variables: cron lacks them, and would start a second copy.
        base = os.environ.get("LOOPER_STATE_DIR") or os.path.expanduser("~/.local/state/looper")
        home = self._home()
        digest = hashlib.sha256(os.fsencode(home) + (self.name or "").encode()).hexdigest()[:8]
        label = slug(self.name or home.name).encode("ascii", "ignore").decode()  # for any locale
        return Path(base, f"{label}-{digest}").absolute()

    def _home(self) -> Path:
        """The root, less the part that changes with each release.

        The project's name alone would let a restart in staging stop production.
        """
        for release in (self.root, *self.root.parents):
            if release.parent.name == "releases":
                return release.parent.parent / self.root.relative_to(release)
        if os.path.realpath(self.root.parent / "current") == str(self.root):
            return self.root.parent
        return self.root


def find_project(directory: Path) -> Project:
    """The nearest directory with a pyproject.toml, or else `directory` itself."""
    directory = directory.resolve()
    for root in (directory, *directory.parents):
        if os.path.isfile(root / "pyproject.toml"):
            return _read(root)
    return Project(directory, None, {})


def _read(root: Path) -> Project:
    file = root / "pyproject.toml"
    try:
        data = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {file} as TOML in UTF-8: {error}") from None

    def table(*path: str) -> dict[str, object]:
        found = data
        for depth, key in enumerate(path, 1):
            found = found.get(key, {})
            if not isinstance(found, dict):
                raise ConfigError(f"{file}: write [{'.'.join(path[:depth])}] as a table")
        return found

    for key in table("tool", "looper").keys() - {"daemons"}:
        raise ConfigError(f"{file}: [tool.looper] has no {key!r}; {suggest(key, ['daemons'])}")
    name = table("project").get("name") or table("tool", "poetry").get("name")
    return Project(root, str(name) if name else None, table("tool", "looper", "daemons"))


def working_directory() -> Path:
    """Its absolute path. One that has been deleted has none, and is still of use as `.`."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path()


def suggest(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, 1)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(choices)}"


def slug(text: str) -> str:
    """Text that is safe as a file's name."""
    return re.sub(r"[^\w.-]+", "_", text).strip(".-")[-60:] or "project"
