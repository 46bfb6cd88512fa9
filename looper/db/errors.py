"""What an error from the database means for Looper."""

import enum

from sqlalchemy.exc import DBAPIError, OperationalError

from looper import log
from looper.errors import LooperError


class ErrorKind(enum.Enum):
    """Only what is certain has a kind of its own. The rest is judged by experiment."""

    BUSY = enum.auto()  # someone holds a lock; soon they won't
    MISSING = enum.auto()  # no such table, column or index
    REFUSED = enum.auto()  # a constraint rejected a row
    MISTAKE = enum.auto()  # a wrong password, database name, right or piece of SQL
    UNEXPLAINED = enum.auto()


class Busy(LooperError):
    """Another transaction holds a lock that Looper needs."""


class Outdated(LooperError):
    """The table is no longer defined as it was when Looper looked at it."""


class HungUp(OperationalError):
    """Looper gave up waiting for the server. To the driver, that looks like the server's doing."""

    @classmethod
    def after(cls, seconds: float, waiting_for: str) -> "HungUp":
        reason = TimeoutError(f"Looper hung up after {seconds:.0f} s of waiting for {waiting_for}")
        return cls(None, None, reason, connection_invalidated=True)


def is_disconnect(error: BaseException) -> bool:
    """Whether the server was lost or never reached, as opposed to answering with an error."""
    return isinstance(error, DBAPIError) and error.connection_invalidated


def reason(error: BaseException) -> str:
    """The driver's own words, as one line."""
    return log.summary(error.orig or error if isinstance(error, DBAPIError) else error)
