"""The family as one daemon: its report, and its metrics."""

import dataclasses
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

assert sys.platform != "win32"

from looper.control import Details
from looper.hosting.config.settings import Settings
from looper.hosting.family.child import Child
from looper.hosting.family.family import COUNTS, Family
from looper.hosting.family.link import StartScrape
from looper.hosting.family.seat import Seat
from looper.hosting.health.hosted import Target, resident_memory
from looper.hosting.health.report import Report, State
from looper.hosting.health.scrapes import PATIENCE, Scrape

if TYPE_CHECKING:
    from prometheus_client import Metric

_SILENT_SECONDS, _STARTING_SECONDS = 3, 60


class FamilyTarget(Target):
    """A target that runs in each child."""

    def __init__(self, settings: Settings, family: Family, index: int) -> None:
        super().__init__(settings)
        self._family, self._index = family, index

    def pause(self, paused: bool) -> None:
        self._family.pause(self._index, paused)

    def report(self) -> Report:
        family = self._family
        with family.lock:
            reports = [report for each in family.children if (report := self._of(each))]
            processes = [self._describe(seat, child) for seat, child in self._places()]
            details = _merged([r.details for r in reports], dict(family.departed[self._index]))
        problems = [f"process {p['number']}: {text}" for p in processes for text in p["problems"]]
        return dataclasses.replace(
            self._bare_report(self._state(processes)),
            memory=sum(report.memory or 0 for report in reports) + (resident_memory() or 0),
            last_poll=max((r.last_poll for r in reports if r.last_poll), default=None),
            last_error=next((r.last_error for r in reports if r.last_error), family.last_error),
            problems=problems,
            details=details,
            processes=processes,
        )

    def _of(self, child: Child | None) -> Report | None:
        reports = child.answer.reports if child else ()
        return reports[self._index] if reports else None

    def _places(self) -> Iterator[tuple[Seat, Child | None]]:
        for seat in self._family.seats:
            yield seat, seat.child
            for child in self._family.children:
                if child.number == seat.number and child is not seat.child:
                    yield seat, child

    def _describe(self, seat: Seat, child: Child | None) -> Details:
        report = self._of(child) or Report(self.settings.name, "starting")
        state: str = report.state
        problems = [seat.problem] if seat.problem and child is seat.child else []
        if child is None:
            state = "finished" if seat.finished or self._family.stopping else "restarting"
        elif child is not seat.child:
            state = "retiring"
        elif not child.retiring:
            problems += [*report.problems, *_silences(child)]
        return {
            "number": seat.number,
            "pid": child and child.pid,
            "state": state,
            "uptime": child and round(time.monotonic() - child.born, 3),
            "memory": report.memory,
            "restarts": max(seat.starts - 1, 0),
            "delivered": report.details.get("delivered"),
            "running": report.details.get("running", []),
            "problems": problems,
        }

    def _state(self, processes: Sequence[Details]) -> State:
        family, states = self._family, {each["state"] for each in processes}
        if family.stopping or family.is_over:
            return "stopping"
        if not family.ready:
            return "starting"
        is_paused = family.paused[self._index] or "paused" in states
        return "paused" if is_paused and "running" not in states else "running"


def _silences(child: Child) -> list[str]:
    if child.silence > _SILENT_SECONDS:
        return [f"has not answered for {child.silence:.0f} s"]
    age = time.monotonic() - child.born
    is_late = not child.answer.ready and age > _STARTING_SECONDS
    return [f"has not started after {age:.0f} s"] if is_late else []


def _merged(parts: Sequence[Details], departed: Details) -> Details:
    merged = departed | {name: value for part in parts for name, value in part.items()}
    for name in merged.keys() & {*COUNTS, "overdue"}:
        merged[name] = sum(part.get(name, 0) for part in (*parts, departed))
    for name in merged.keys() & {"running", "problems"}:
        merged[name] = [each for part in parts for each in part.get(name, ())]
    if "table_paused" in merged:
        merged["table_paused"] = any(part.get("table_paused") for part in parts)
    if outages := [part["outage_seconds"] for part in parts if part.get("outage_seconds")]:
        merged["outage_seconds"] = max(outages)
    return merged


class FamilyScraper:
    """Asks each child for the application's metrics, and one of them to count the tables."""

    def __init__(self, family: Family) -> None:
        self._family, self._lock = family, threading.Lock()

    def scrape(self) -> Scrape:
        with self._lock:
            seated = [child for seat in self._family.seats if (child := seat.child)]
            children = [c for c in seated if c.answer.ready and c.silence < _SILENT_SECONDS]
            for child in children:
                child.scrape = None
                child.tell(StartScrape(with_tables=child is children[0]))
            deadline = time.monotonic() + PATIENCE + 0.5
            while time.monotonic() < deadline and (late := _unheard(children)):
                for child in late:
                    child.tell().wait(0.1)
                time.sleep(0.005)
            heard = {child.number: child.scrape for child in children if child.scrape}
        first = heard.get(children[0].number) if children else None
        tables = first.tables if first else [{} for _ in self._family.paused]
        return Scrape(tables, _labelled(heard))


def _unheard(children: Sequence[Child]) -> list[Child]:
    return [child for child in children if child.scrape is None and child.status is None]


def _labelled(scrapes: dict[int | None, Scrape]) -> "list[Metric]":
    from looper.hosting.health.metrics import PROCESS_LABEL

    families: dict[str, Metric] = {}
    for number, scrape in scrapes.items():
        for metric in scrape.application:
            label = {PROCESS_LABEL: str(number)}
            samples = [each._replace(labels=each.labels | label) for each in metric.samples]
            metric.samples = []
            families.setdefault(metric.name, metric).samples += samples
    return list(families.values())
