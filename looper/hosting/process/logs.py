"""Set up logging in a process that Looper owns, where the application has not."""

import faulthandler
import logging
import sys
import threading
from typing import TYPE_CHECKING

from looper import log
from looper.hosting.config.settings import Settings
from looper.hosting.process.streams import fields_of
from looper.log import records

if TYPE_CHECKING:  # structlog is slow to import
    from structlog.typing import EventDict, Processor


def catch_crashes() -> None:
    faulthandler.enable(2)
    threading.excepthook = _thread_crashed


def configure(settings: Settings) -> None:
    """Call this after importing the application, whose own set-up then stands.

    Every event goes through `logging`, where the application's handlers and error trackers are.
    """
    import structlog

    as_json = settings.log_format == "json"
    level = logging.getLevelNamesMapping()[(settings.log_level or "info").upper()]
    if settings.log_level or not records.LOGGER.level:
        records.LOGGER.setLevel(level)
    if not structlog.is_configured() and (as_json or not records.is_set_up()):
        structlog.configure(
            [records.from_structlog],
            wrapper_class=structlog.make_filtering_bound_logger(level),
            logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        )
    console = _Console(_formatter(as_json, fields_of(settings)))
    if not logging.root.handlers:
        logging.root.setLevel(level)
        console.set_up()
    if as_json:
        console.set_up()
        records.LOGGER.addFilter(console)


class _Console(logging.Filter):
    """Sees that records reach standard error in one format.

    As a filter it does so before each of Looper's: the application may replace the handlers at
    any time, as Alembic does.
    """

    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__()
        self._formatter = formatter
        self._handler = logging.StreamHandler()

    def set_up(self) -> None:
        from structlog.stdlib import ProcessorFormatter

        streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        handlers = [
            handler
            for handler in logging.root.handlers
            if isinstance(handler, logging.StreamHandler) and handler.stream in streams
        ]
        for handler in handlers or [self._handler]:
            handler.setStream(sys.stderr)
            if not isinstance(handler.formatter, ProcessorFormatter):
                handler.setFormatter(self._formatter)
            logging.root.addHandler(handler)

    def filter(self, record: logging.LogRecord) -> bool:
        self.set_up()
        return True


def _formatter(as_json: bool, fields: dict[str, int]) -> logging.Formatter:
    import structlog

    renderer: Processor = structlog.processors.JSONRenderer(default=str)
    if not as_json:
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty() and sys.platform != "win32",
            repr_native_str=True,  # a key may hold what a terminal would obey
            exception_formatter=structlog.dev.plain_traceback,
            sort_keys=False,
        )
    steps: list[Processor] = [
        _unpack,
        lambda _logger, _method, values: {**values, **fields},
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.ExceptionRenderer(lambda info: log.trace(info[1])),
    ]
    if not as_json:
        steps.append(_tame_event)
    return structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=steps)


def _unpack(_logger: object, _method: str, values: "EventDict") -> "EventDict":
    """Give an event its fields back. Any other record gets its logger's name."""
    record: logging.LogRecord = values["_record"]
    if message := records.message_of(record):
        values.update(message.fields, event=message.event)
        if values.pop("exc_info", None):
            values["exception"] = record.exc_text
    else:
        values["logger"] = record.name
    return values


def _tame_event(_logger: object, _method: str, values: "EventDict") -> "EventDict":
    """The application's messages may quote anything, and the renderer prints them as they are."""
    values["event"] = log.indented(str(values["event"]))
    return values


def _thread_crashed(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_value and not isinstance(crash.exc_value, SystemExit):
        name = crash.thread and crash.thread.name
        log.error("thread.crashed", thread=name, exception=crash.exc_value)
