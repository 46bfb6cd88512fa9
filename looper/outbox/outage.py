"""Report an outage when it starts and when it ends, not on every poll."""

import threading
import time

from looper import log
from looper.outbox.link import Busy

_ORDINARY_LOCK_SECONDS = 5


class Outage:
    """Lasts while any activity (claiming, settling, renewing) is failing."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._failing: dict[str, float] = {}
        self.since: float | None = None  # monotonic
        self.error: str | None = None

    def failed(self, activity: str, error: BaseException) -> bool:
        """Note a failure. Returns whether it began the outage."""
        with self._lock:
            now = time.monotonic()
            began = self._failing.setdefault(activity, now)
            if isinstance(error, Busy) and now - began < _ORDINARY_LOCK_SECONDS:
                return False
            self.error = log.summary(error)
            if self.since is not None:
                return False
            self.since = began
        log.error("database.unavailable", table=self._table, error=self.error)
        return True

    def passed(self, activity: str) -> None:
        with self._lock:
            self._failing.pop(activity, None)
            if self._failing or self.since is None:
                return
            seconds, self.since = time.monotonic() - self.since, None
        log.info("database.recovered", table=self._table, seconds=round(seconds, 1))
