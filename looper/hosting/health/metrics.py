"""Prometheus metrics. They are read at each scrape, so a delivery pays nothing for them."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest

from looper import log
from looper.hosting.health.hosted import Hosted

if TYPE_CHECKING:
    from looper.worker.worker import Worker

_FRESH_SECONDS = 1
_PATIENCE = 2
_COUNTERS = {
    "deliveries": (["delivered"], "Rows that this process delivered."),
    "failures": (["failed", "parked"], "Attempts that failed in this process."),
    "postponements": (["postponed"], "Rows that this process postponed."),
}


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
        thread.join(_PATIENCE)
        return self._counts

    def _count(self) -> None:
        from looper.ledger import reports
        from looper.worker.settings import inspect_table

        began, self._counts = time.monotonic(), {}
        try:
            self._counts = vars(inspect_table(self._worker, reports.status))
        except Exception as error:
            log.debug("metrics.uncounted", error=log.summary(error))
        # However often it is scraped, counting takes at most a tenth of the time.
        now = time.monotonic()
        self._fresh_until = now + max(_FRESH_SECONDS, 9 * (now - began))


class Metrics:
    def __init__(self, hosted: Sequence[Hosted]) -> None:
        self._tables = {each: TableWatch(cast("Worker", each.looper)) for each in hosted}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def page(self) -> tuple[str, bytes]:
        """The content type and the body, with the application's own metrics too."""
        body = generate_latest(self._registry) + generate_latest(REGISTRY)
        return "text/plain; version=0.0.4; charset=utf-8", body

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for hosted, table in self._tables.items():
            for sample in _samples(hosted, table):
                name = f"looper_{sample.name}"
                family = families.setdefault(name, Metric(name, sample.help, sample.kind))
                labels = {"looper": hosted.settings.name}
                if sample.state:
                    labels["state"] = sample.state
                family.add_sample(name + sample.suffix, labels, float(sample.value))
        yield from families.values()


class _Sample(NamedTuple):
    name: str
    help: str
    value: float
    kind: str = "gauge"
    suffix: str = ""
    state: str | None = None


def _samples(hosted: Hosted, table: TableWatch) -> Iterator[_Sample]:
    report = hosted.report()
    details = report.details
    yield _Sample("healthy", "1 if /healthz passes.", report.healthy)
    yield _Sample("paused", "1 if paused.", report.state == "paused")
    if report.last_poll:
        yield _Sample("last_poll_timestamp_seconds", "When the last poll began.", report.last_poll)
    if "handled" not in details:
        return  # it is no worker, and has no table
    for name, (kinds, text) in _COUNTERS.items():
        yield _Sample(name, text, sum(details[kind] for kind in kinds), "counter", "_total")
    for suffix, key in (("_count", "handled"), ("_sum", "handler_seconds")):
        yield _Sample("duration_seconds", "Time in handlers.", details[key], "summary", suffix)
    for state, value in table.counts().items():
        if state == "lag":
            yield _Sample("lag_seconds", "How long the oldest due row has waited.", value)
        else:
            yield _Sample("rows", "Undelivered rows in the table.", value, state=state)
