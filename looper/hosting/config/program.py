"""The command that a daemon runs.

A daemon is a new interpreter, never a fork of the one that starts it. A fork would share that
one's database connections, and would hold none of its locks on a SQLite file.
"""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from looper.errors import ConfigError
from looper.hosting.config.project import working_directory

# Tells a program that it has been started as a daemon.
ORDER_VARIABLE = "LOOPER_DAEMON_ORDER"
# Tells it that it has been started on an errand, by the process with this pid.
ERRAND_VARIABLE = "LOOPER_ERRAND_FROM"

_INSTEAD = "use `looper start module:Class`"


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    directory: Path
    env: Mapping[str, str] = field(default_factory=dict)  # added to the caller's
    call: Sequence[str] = ()  # which of its calls of `looper.main` is to be the daemon
    payload: bytes = b""  # whatever else it needs to make its looper


def this_program(call: Sequence[str] = ()) -> Program:
    """This process's own command line, to be run again from the top."""
    if sys.argv[0] in ("", "-"):
        raise ConfigError(f"a daemon runs its script again, and this one is in no file; {_INSTEAD}")
    if threading.current_thread() is not threading.main_thread():
        raise ConfigError(
            f"a daemon runs its script again, so only the main thread can start one; {_INSTEAD}"
        )
    return Program([sys.executable, *sys.orig_argv[1:]], _first_directory(), call=call)


def _first_directory() -> Path:
    """Where the command line was typed, in case the program has changed directory since."""
    script, here = sys.modules["__main__"], working_directory()
    file = getattr(script, "__file__", "")
    if script.__spec__ is None:
        # Python made the script's path absolute by putting that directory in front.
        for word in sys.orig_argv[1:]:
            if file.endswith(os.sep + word):
                return Path(file.removesuffix(word))
    elif "-m" in sys.orig_argv and not sys.flags.safe_path and str(here) not in sys.path:
        # `python -m` put that directory on the path, and found the module from there.
        return Path(file).parents[script.__spec__.name.count(".")]
    return here
