"""Report an outage when it starts and when it ends, not on every poll."""

import threading
import time

from looper import log
from looper.db.errors import Busy, is_disconnect

_ORDINARY_LOCK_SECONDS = 5


class Outage:
    """Lasts while any activity (claiming, settling, renewing) is failing."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._failing: dict[str, float] = {}
        self._refused: dict[str, float] = {}  # those to which the database answers with an error
        self.since: float | None = None  # monotonic
        self.error: str | None = None

    def failed(self, activity: str, error: BaseException) -> bool:
        """Note a failure. Returns whether it began the outage."""
        with self._lock:
            now = time.monotonic()
            began = self._failing.setdefault(activity, now)
            if isinstance(error, Busy) or is_disconnect(error):
                self._refused.pop(activity, None)
            else:
                self._refused.setdefault(activity, now)
            if isinstance(error, Busy) and now - began < _ORDINARY_LOCK_SECONDS:
                return False
            self.error = log.summary(error)
            if self.since is not None:
                return False
            self.since = began
        log.error("database.unavailable", table=self._table, error=self.error)
        return True

    def passed(self, activity: str) -> None:
        if not self._failing:
            return
        with self._lock:
            self._failing.pop(activity, None)
            self._refused.pop(activity, None)
            if self._failing or self.since is None:
                return
            seconds, self.since = time.monotonic() - self.since, None
        log.info("database.recovered", table=self._table, seconds=round(seconds, 1))

    @property
    def refused_seconds(self) -> float:
        """For how long the database has been within reach, and has refused some activity."""
        with self._lock:
            now = time.monotonic()
            return now - min(self._refused.values(), default=now)
