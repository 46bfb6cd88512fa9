"""Prometheus metrics. They are read at each scrape, so a delivery pays nothing for them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import Metric, generate_latest

from looper.control import Details
from looper.hosting.health.hosted import Target, is_worker
from looper.hosting.health.report import Report
from looper.hosting.health.scrapes import Scrape

PROCESS_LABEL = "looper_process"
_COUNTERS = {
    "deliveries": (["delivered"], "Rows that this process delivered."),
    "failures": (["failed", "parked"], "Attempts that failed in this process."),
    "postponements": (["postponed"], "Rows that this process postponed."),
}


class Metrics:
    def __init__(self, targets: Sequence[Target], scrape: Callable[[], Scrape]) -> None:
        self._targets, self._scrape = targets, scrape

    def page(self) -> tuple[str, bytes]:
        """The content type and the body, with the application's own metrics too."""
        return "text/plain; version=0.0.4; charset=utf-8", generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        scrape, families = self._scrape(), dict[str, Metric]()
        for target, table in zip(self._targets, scrape.tables, strict=True):
            for sample in _samples(target.report(), table):
                name = f"looper_{sample.name}"
                family = families.setdefault(name, Metric(name, sample.help, sample.kind))
                labels = {"looper": target.settings.name, **dict(sample.labels)}
                family.add_sample(name + sample.suffix, labels, float(sample.value))
        yield from families.values()
        yield from scrape.application


class _Sample(NamedTuple):
    name: str
    help: str
    value: float
    kind: str = "gauge"
    suffix: str = ""
    labels: Sequence[tuple[str, str]] = ()


def _samples(report: Report, table: dict[str, float]) -> Iterator[_Sample]:
    details = report.details
    yield _Sample("healthy", "1 if /healthz passes.", report.healthy)
    yield _Sample("paused", "1 if paused.", report.state == "paused")
    if report.last_poll:
        yield _Sample("last_poll_timestamp_seconds", "When the last poll began.", report.last_poll)
    for process in report.processes:
        yield from _of_process(process) if process["state"] != "retiring" else ()
    if "table_paused" in details:
        yield _Sample("table_paused", "1 if paused on every host.", details["table_paused"])
    if not is_worker(details):
        return
    for name, (kinds, text) in _COUNTERS.items():
        yield _Sample(name, text, sum(details[kind] for kind in kinds), "counter", "_total")
    for suffix, key in (("_count", "handled"), ("_sum", "handler_seconds")):
        yield _Sample("duration_seconds", "Time in handlers.", details[key], "summary", suffix)
    for state, value in table.items():
        if state == "lag":
            yield _Sample("lag_seconds", "How long the oldest due row has waited.", value)
        elif state != "paused":
            yield _Sample(
                "rows", "Undelivered rows in the table.", value, labels=[("state", state)]
            )


def _of_process(process: Details) -> Iterator[_Sample]:
    samples = [
        _Sample("process_up", "1 if its loop runs.", process["state"] in ("running", "paused")),
        _Sample("process_memory_bytes", "Its resident size.", process["memory"] or 0),
    ]
    for name, key, text in (
        ("deliveries", "delivered", "Rows that it has delivered since it started."),
        ("restarts", "restarts", "How often it has been replaced."),
    ):
        samples.append(_Sample(f"process_{name}", text, process[key] or 0, "counter", "_total"))
    return (each._replace(labels=[(PROCESS_LABEL, str(process["number"]))]) for each in samples)
