"""Set up logging in a process that Looper owns, where the application has not."""

import faulthandler
import logging
import sys
import threading
from typing import Any

from looper import log
from looper.hosting.settings import Settings


def catch_crashes() -> None:
    faulthandler.enable(2)
    threading.excepthook = _thread_crashed


def configure(settings: Settings) -> None:
    """Call this after importing the application, whose own set-up then stands."""
    import structlog  # slow to import

    as_json = settings.log_format == "json"
    level = logging.getLevelNamesMapping()[(settings.log_level or "info").upper()]
    steps: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.ExceptionRenderer(lambda info: log.trace(info[1])),
    ]
    renderer: Any = structlog.processors.JSONRenderer(default=str)
    if not as_json:
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty() and sys.platform != "win32",
            repr_native_str=True,  # a key may hold what a terminal would obey
            exception_formatter=structlog.dev.plain_traceback,
            sort_keys=False,
        )
    root, own = logging.getLogger(), logging.getLogger("looper")
    if settings.log_level or not own.level:
        own.setLevel(level)
    if not structlog.is_configured() and (as_json or not own.hasHandlers()):
        structlog.configure(
            [*steps, renderer],
            wrapper_class=structlog.make_filtering_bound_logger(level),
            logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        )
    if not root.handlers:
        root.addHandler(logging.StreamHandler())
        root.setLevel(level)
    elif not as_json:
        return
    formatter = structlog.stdlib.ProcessorFormatter(
        renderer, foreign_pre_chain=[structlog.stdlib.add_logger_name, *steps]
    )
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    for handler in root.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream in consoles:
            handler.setStream(sys.stderr)
            if not isinstance(handler.formatter, structlog.stdlib.ProcessorFormatter):
                handler.setFormatter(formatter)


def _thread_crashed(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_value and not isinstance(crash.exc_value, SystemExit):
        name = crash.thread and crash.thread.name
        log.error("thread.crashed", thread=name, exception=log.trace(crash.exc_value))
