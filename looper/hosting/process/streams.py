"""Standard output and error that follow a rotated file, and never fail a handler."""

import atexit
import contextlib
import io
import json
import os
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from looper.errors import ConfigError
from looper.forks import in_each_child
from looper.hosting.config.settings import Settings

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Descriptor(io.RawIOBase):
    """Descriptor 1 or 2. Pointing that at the file catches subprocesses and C libraries too."""

    def __init__(self, number: int, path: Path | None, *, is_open: bool) -> None:
        self._number, self._path = number, path
        self.name = "<stdout>" if number == 1 else "<stderr>"
        self.mode = "wb"
        if path and not is_open:
            try:
                self._open(path)
            except OSError as error:
                raise ConfigError(
                    f"can't write the log {path}: {error.strerror}; see --log-file"
                ) from None

    def _open(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Appending, so that `copytruncate` leaves no hole.
        opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
        if opened != self._number:
            os.dup2(opened, self._number)
            os.close(opened)

    def follow(self) -> None:
        """Open the file afresh if it has been moved or deleted."""
        if path := self._path:
            with contextlib.suppress(OSError):
                if not (path.exists() and os.path.samestat(path.stat(), os.fstat(self._number))):
                    self._open(path)

    def write(self, data: "ReadableBuffer") -> int:
        self.follow()
        whole = left = bytes(data)
        # On a full disk or a closed pipe, a print() that raised would fail its row.
        with contextlib.suppress(OSError):
            while left:
                left = left[os.write(self._number, left) :]
        return len(whole)

    def fileno(self) -> int:
        return self._number

    def isatty(self) -> bool:
        return os.isatty(self._number)

    def writable(self) -> bool:
        return True


class Lines(io.TextIOWrapper):
    """Writes whole lines at once, so that threads don't mix theirs. As JSON, if asked."""

    mode = "w"

    def __init__(self, descriptor: Descriptor, name: str, settings: Settings) -> None:
        super().__init__(descriptor, encoding="utf-8", errors="backslashreplace")
        self.descriptor, self._event = descriptor, name
        self._as_json, self._fields = settings.log_format == "json", fields_of(settings)
        self._unfinished: dict[int, str] = {}
        atexit.register(self._finish)
        in_each_child(self._unfinished.clear)  # or both processes would write them

    def write(self, text: str) -> int:
        thread = threading.get_ident()
        lines, newline, rest = (self._unfinished.get(thread, "") + text).rpartition("\n")
        self._unfinished[thread] = rest
        self._send(lines + newline)
        if not 0 < len(rest) < io.DEFAULT_BUFFER_SIZE:
            self.flush()
        return len(text)

    def flush(self) -> None:
        self._send(self._unfinished.pop(threading.get_ident(), ""))

    def _finish(self) -> None:
        for thread in list(self._unfinished):
            self._send(self._unfinished.pop(thread, ""))

    def _send(self, text: str) -> None:
        if self._as_json:
            text = "".join(f"{self._json(line)}\n" for line in text.split("\n") if line)
        if text:
            self.descriptor.write(text.encode(self.encoding, "backslashreplace"))

    def _json(self, line: str) -> str:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(json.loads(line), dict):
                return line
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        fields = {"event": self._event, "text": line, "level": "info", "timestamp": now}
        return json.dumps(fields | self._fields)


def fields_of(settings: Settings) -> dict[str, int]:
    """What tells this process's lines from those of others in the same log."""
    return {"process": settings.child} if settings.child else {}


def redirect(settings: Settings) -> list[Descriptor]:
    """Replace `sys.stdout` and `sys.stderr` for the rest of the process's life."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)  # for whatever holds the old one
    # A supervisor has opened them for its children, perhaps before it gave up root.
    is_open = settings.child is not None
    out = Descriptor(1, settings.stdout_file or settings.log_file, is_open=is_open)
    err = Descriptor(2, settings.log_file, is_open=is_open)
    sys.stdout, sys.stderr = Lines(out, "stdout", settings), Lines(err, "stderr", settings)
    return [out, err]
