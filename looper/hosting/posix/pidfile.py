"""The pid file, and the lock beside it that says whether its daemon is alive.

The pid comes from the kernel's record of the lock, never from a file, so it can't be stale. The
lock's file is never deleted, a forked child does not inherit the lock, and any death frees it.
"""

import atexit
import contextlib
import errno
import fcntl
import json
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict, cast

from looper.errors import ConfigError, LooperError
from looper.forks import close_descriptors_in_children, skipped_in_children

assert sys.platform != "win32"

# `struct flock`: its layout, and where the type and the pid are.
_LAYOUT, _TYPE, _PID = ("hhqqi0q", 0, 4) if sys.platform == "linux" else ("qqihhi0q", 3, 2)


class Notes(TypedDict, total=False):
    """What a daemon was started with."""

    log_file: str | None
    given: dict[str, object]


class PidFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = Path(f"{path}.sock")
        self._lock = Path(f"{path}.lock")
        self._notes = Path(f"{path}.json")

    def acquire(self, notes: Notes) -> bool:
        """Hold the lock until this process ends. False if another has it."""
        with self._explained("write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = _open(self._lock, os.O_RDWR | os.O_CREAT)
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                os.close(lock)
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    return False
                raise
            pid = _open(self.path, os.O_RDWR | os.O_CREAT)
            if (held := os.read(pid, 100).strip()) and not held.isdigit():
                raise ConfigError(f"{self.path} is not a pid file; name another with --pid-file")
            os.ftruncate(pid, 0)
            os.pwrite(pid, b"%d\n" % os.getpid(), 0)
            with open(self._notes, "w", opener=_open) as file:
                json.dump(notes, file, default=str)
        # Not file objects, whose collection would free the lock before the process had ended.
        close_descriptors_in_children(lock, pid)
        atexit.register(skipped_in_children(lambda: self._tidy(pid)))
        return True

    def holder(self) -> int | None:
        """The daemon's pid, or None. It is 0 if the daemon is in another container."""
        with self._explained("read"):
            try:
                lock = _open(self._lock, os.O_RDONLY)
            except FileNotFoundError:
                return None
            fields = list(struct.unpack(_LAYOUT, bytes(struct.calcsize(_LAYOUT))))
            fields[_TYPE] = fcntl.F_WRLCK
            try:
                answer = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack(_LAYOUT, *fields))
            finally:
                os.close(lock)
        found = struct.unpack(_LAYOUT, answer)
        return None if found[_TYPE] == fcntl.F_UNLCK else max(int(found[_PID]), 0)

    def written(self) -> int | None:
        """The pid in the file, which may be anyone's by now."""
        try:
            return int(self.path.read_text())
        except (OSError, ValueError):
            return None

    def notes(self) -> Notes:
        """What the last daemon was started with."""
        try:
            with open(self._notes, opener=_open) as file:
                # Root must not take its options from a file that another user wrote.
                mine = os.fstat(file.fileno()).st_uid in (0, os.geteuid())
                return cast(Notes, dict(json.load(file))) if mine else {}
        except (OSError, ValueError):
            return {}

    def clear(self) -> None:
        """Remove a dead daemon's pid."""
        if self.written() is not None and self.holder() is None:
            with self._explained("remove"):
                self.path.unlink(missing_ok=True)

    def _tidy(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(pid, 0)  # a daemon that gave up root may not remove it
            self.path.unlink()
            self.socket.unlink()

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LooperError(
                f"can't {verb} {error.filename or self.path}: {error.strerror}; see --pid-file"
            ) from None


def _open(path: Path | str, flags: int) -> int:
    # Root must not follow a link that was planted in a shared directory.
    return os.open(path, flags | os.O_NOFOLLOW, 0o644)
