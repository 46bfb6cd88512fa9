"""Prometheus metrics. They are read at each scrape, so a delivery pays nothing for them."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest

from looper import log
from looper.hosting.health import Hosted

_FRESH_SECONDS = 1
_PATIENCE = 2
_COUNTERS = {
    "deliveries": (["delivered"], "Rows that this process delivered."),
    "failures": (["failed", "parked"], "Attempts that failed in this process."),
    "postponements": (["postponed"], "Rows that this process postponed."),
}


class TableWatch:
    """A worker's table, counted on a thread so that a silent database can't hang a scrape."""

    def __init__(self, worker: Any) -> None:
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
        thread.join(_PATIENCE)
        return self._counts

    def _count(self) -> None:
        from looper.worker.settings import bind_of, outbox_of

        began, self._counts = time.monotonic(), {}
        try:
            self._counts = vars(outbox_of(self._worker).status(bind_of(self._worker)))
        except Exception as error:
            log.debug("metrics.uncounted", error=log.summary(error))
        # However often it is scraped, counting takes at most a tenth of the time.
        now = time.monotonic()
        self._fresh_until = now + max(_FRESH_SECONDS, 9 * (now - began))


class Metrics:
    def __init__(self, hosted: Sequence[Hosted]) -> None:
        self._tables = {each: TableWatch(each.looper) for each in hosted}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def page(self) -> tuple[str, bytes]:
        """The content type and the body, with the application's own metrics too."""
        body = generate_latest(self._registry) + generate_latest(REGISTRY)
        return "text/plain; version=0.0.4; charset=utf-8", body

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for hosted, table in self._tables.items():
            for name, kind, text, suffix, labels, value in _samples(hosted, table):
                family = families.setdefault(name, Metric(f"looper_{name}", text, kind))
                labels = {"looper": hosted.settings.name} | labels
                family.add_sample(family.name + suffix, labels, float(value))
        yield from families.values()


def _samples(
    hosted: Hosted, table: TableWatch
) -> Iterator[tuple[str, str, str, str, dict[str, str], float]]:
    report = hosted.report()
    details = report.details
    yield "healthy", "gauge", "1 if /healthz passes.", "", {}, report.healthy
    yield "paused", "gauge", "1 if paused.", "", {}, report.state == "paused"
    if report.last_poll:
        text = "When the last poll began."
        yield "last_poll_timestamp_seconds", "gauge", text, "", {}, report.last_poll
    if "handled" not in details:
        return
    for name, (kinds, text) in _COUNTERS.items():
        yield name, "counter", text, "_total", {}, sum(details[kind] for kind in kinds)
    for suffix, key in (("_count", "handled"), ("_sum", "handler_seconds")):
        yield "duration_seconds", "summary", "Time in handlers.", suffix, {}, details[key]
    for state, value in table.counts().items():
        if state == "lag":
            yield "lag_seconds", "gauge", "How long the oldest due row has waited.", "", {}, value
        else:
            yield "rows", "gauge", "Undelivered rows in the table.", "", {"state": state}, value
