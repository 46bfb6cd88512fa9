"""What /metrics needs from a process that has imported the application."""

import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from looper import log
from looper.hosting.health.hosted import Hosted, is_worker

if TYPE_CHECKING:
    from prometheus_client import Metric

    from looper.worker.worker import Worker

PATIENCE = 2
_FRESH_SECONDS = 1


class Scrape(NamedTuple):
    tables: Sequence[dict[str, float]]  # each target's counts, or none
    application: "Sequence[Metric]"


class Scraper:
    def __init__(self, hosted: Sequence[Hosted]) -> None:
        self._tables = {each: TableWatch(cast("Worker", each.looper)) for each in hosted}

    def scrape(self, *, with_tables: bool = True) -> Scrape:
        from prometheus_client import REGISTRY

        tables = [
            table.counts() if with_tables and is_worker(hosted.control.details()) else {}
            for hosted, table in self._tables.items()
        ]
        return Scrape(tables, list(REGISTRY.collect()))


class TableWatch:
    """A worker's table, counted on a thread so that a silent database can't hang a scrape."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._counts: dict[str, float] = {}
        self._fresh_until = 0.0

    def counts(self) -> dict[str, float]:
        """Empty if the database did not answer: no figure is better than an old one."""
        with self._lock:
            idle = self._thread is None or not self._thread.is_alive()
            if self._thread is None or (idle and time.monotonic() > self._fresh_until):
                self._thread = threading.Thread(target=self._count, daemon=True)
                self._thread.start()
            thread = self._thread
        thread.join(PATIENCE)
        return self._counts

    def _count(self) -> None:
        from looper.reports import counts
        from looper.worker.settings import inspect_table

        began, self._counts = time.monotonic(), {}
        try:
            self._counts = vars(inspect_table(self._worker, counts.status))
        except Exception as error:
            log.debug("metrics.uncounted", error=log.summary(error))
        # However often it is scraped, counting takes at most a tenth of the time.
        now = time.monotonic()
        self._fresh_until = now + max(_FRESH_SECONDS, 9 * (now - began))
