"""The name under which a process holds rows, and proof that the process of a name has died.

A name is `host:pid/` and three fields in hex. The *realm* is the same for processes that can see
each other's pids. The *birth* tells the process from a later one with its pid. Last comes the pid
of its supervisor, or 0. Only Linux gives what a proof needs.
"""

import functools
import hashlib
import os
import re
import secrets
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

LONGEST_NAME = 80
_NAME = re.compile(r"(?P<shown>.*:(?P<pid>\d+))/(?P<realm>\w{10})(?P<birth>\w{5})(?P<above>\w+)")


class _Process(NamedTuple):
    birth: str
    is_zombie: bool


def own_name(supervisor: int) -> str:
    return _name(os.getpid(), supervisor)


def shown(name: str) -> str:
    """`host:pid`."""
    return found["shown"] if (found := _NAME.fullmatch(name)) else name


def has_died(name: str) -> bool:
    """True only with proof. While its supervisor lives, that alone may say so, and why."""
    found = _NAME.fullmatch(name)
    if not found or found["realm"] != _realm(os.getpid()):
        return False
    supervisor = int(found["above"], 16)
    return _is_gone(int(found["pid"]), found["birth"]) and (not supervisor or _is_gone(supervisor))


@functools.cache
def _name(pid: int, supervisor: int) -> str:
    process, realm = _look_up(pid), _realm(pid)
    mark = realm + process.birth if realm and process else secrets.token_hex(8)[:15]
    rest = f":{pid}/{mark}{supervisor:x}"
    return socket.gethostname()[: min(60, LONGEST_NAME - len(rest))] + rest


@functools.cache
def _realm(pid: int) -> str | None:
    if sys.platform == "linux":
        try:
            if os.readlink("/proc/self") == str(pid):  # or it is another namespace's /proc
                boot = Path("/proc/sys/kernel/random/boot_id").read_text()
                facts = (socket.gethostname(), boot, _booted_at(), os.readlink("/proc/self/ns/pid"))
                return hashlib.sha256(repr(facts).encode()).hexdigest()[:10]
        except OSError:
            pass
    return None


if sys.platform == "linux":

    def _booted_at() -> float:
        """Machines that were restored from one snapshot have the same boot id, but not this."""
        clock = time.clock_gettime
        # The best of a few, as the thread may be put aside between the two readings.
        readings = [clock(time.CLOCK_REALTIME) - clock(time.CLOCK_BOOTTIME) for _ in range(5)]
        return round(max(readings), 2)


def _is_gone(pid: int, birth: str | None = None) -> bool:
    try:
        os.kill(pid, 0)  # /proc may hide other users' processes, and this does not
    except ProcessLookupError:
        return True
    except OSError:
        pass
    process = _look_up(pid)
    return process is not None and (process.is_zombie or birth not in (None, process.birth))


def _look_up(pid: int) -> _Process | None:
    try:
        # The command's name comes first, and may hold anything.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        state, threads, started = fields[0], int(fields[17]), int(fields[19])
    except (OSError, IndexError, ValueError):
        return None
    # A process whose first thread has ended shows as a zombie too.
    return _Process(f"{started % 16**5:05x}", state == b"Z" and threads <= 1)
