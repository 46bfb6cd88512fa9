"""Daemons on Windows, where they are services."""

import sys
from importlib.util import find_spec

from looper.errors import ConfigError

if sys.platform == "win32" and find_spec("win32service") is None:
    raise ConfigError('a service needs pywin32; run: pip install "looper-worker[windows]"')
