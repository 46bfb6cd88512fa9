"""Inside a supervisor's child: run the targets, obey the supervisor, and answer it."""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

assert sys.platform != "win32"

from looper import log, signals
from looper.errors import ConfigError
from looper.forks import close_descriptors_in_children
from looper.hosting.config.options import bytes_in
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.family import threads
from looper.hosting.family.link import Answer, Link, Order, Pause, StartScrape, Stop
from looper.hosting.health.hosted import Hosted, resident_memory
from looper.hosting.health.report import Report
from looper.hosting.health.scrapes import Scrape, Scraper
from looper.hosting.process import errands
from looper.hosting.process.serving import serve
from looper.processes import supervision
from looper.processes.board import Board


@dataclasses.dataclass(frozen=True)
class Membership:
    """A child's errand. The last four fields are descriptors that it inherits."""

    targets: Sequence[Settings]
    program: Program
    link: int
    board: int
    stacks: int
    lifeline: int

    def serve(self, source: object) -> NoReturn:
        errands.accept()
        for descriptor in (self.link, self.board, self.stacks, self.lifeline):
            os.set_inheritable(descriptor, False)
        close_descriptors_in_children(self.board, self.lifeline)
        threads.dump_stacks_on_request(self.stacks)
        supervision.current = supervision.Supervision(os.getppid(), Board(self.board))
        hosted = [Hosted(dataclasses.replace(each, source=source)) for each in self.targets]
        sys.exit(_Member(hosted, supervision.current, self.link).serve())


class _Member:
    def __init__(self, hosted: list[Hosted], shared: supervision.Supervision, link: int) -> None:
        self._hosted, self._shared, self._descriptor = hosted, shared, link
        self._link: Link | None = None
        self._failure: str | None = None
        self._status: int | None = None
        self._scraper: Scraper | None = None
        self._scrapes: list[Scrape] = []

    def serve(self) -> int:
        self._hosted[-1].listeners.append(lambda _: self._begin())
        status = self._status = serve(self._hosted, on_failure=self._note_failure)
        with contextlib.suppress(OSError):
            self._connect().send(self._answer())
        return status

    def _note_failure(self, text: str) -> None:
        self._failure = text

    def _connect(self) -> Link:
        """Not before the application is imported, as gevent may replace the socket's class."""
        self._link = self._link or Link(socket.socket(fileno=self._descriptor))
        return self._link

    def _begin(self) -> None:
        limit, memory = self._hosted[0].settings.max_memory, resident_memory() or 0
        if limit and memory > bytes_in(limit):
            raise ConfigError(
                f"max_memory is {limit}, and a worker takes {memory / 2**20:.0f}M before it has "
                "done anything; raise it"
            )
        self._scraper = Scraper(self._hosted)
        self._converse()  # before any claim: it may be paused, and its death must be reportable
        threading.Thread(target=self._keep_conversing, name="looper-link", daemon=True).start()

    def _keep_conversing(self) -> None:
        while True:
            self._converse()

    def _converse(self) -> None:
        link = self._connect()
        try:
            for order in link.receive():
                self._obey(order)
            link.send(self._answer())
        except OSError:
            os.killpg(0, signal.SIGKILL)  # the supervisor has died, and no one could stop this

    def _obey(self, order: Order) -> None:
        if isinstance(order, Pause):
            self._hosted[order.target].pause(order.paused)
        elif isinstance(order, Stop):
            for each in self._hosted:
                each.control.stop()
        elif isinstance(order, StartScrape):
            # It waits for the database, and a child that does not answer is taken to be frozen.
            threading.Thread(target=self._scrape, args=[order.with_tables], daemon=True).start()
        else:
            self._shared.hear_of(order)

    def _scrape(self, with_tables: bool) -> None:
        assert self._scraper
        self._scrapes.append(self._scraper.scrape(with_tables=with_tables))

    def _answer(self) -> Answer:
        holder, signalled = supervision.own_name(), bool(signals.received)
        answer = Answer(holder, signalled=signalled, failure=self._failure, status=self._status)
        try:
            return self._with_standing(answer)
        except Exception as error:  # as from a function that gives a row's timeout
            log.error("status.failed", exception=error)
            return answer

    def _with_standing(self, answer: Answer) -> Answer:
        # The reports first: once they say that it is stopping, no row starts after the count.
        reports = [Report.loads(each.report().dumps()) for each in self._hosted]
        pairs = list(zip(self._hosted, reports, strict=True))
        plain = sum(each.control.active and "outage_seconds" not in r.details for each, r in pairs)
        wards = [ward.standing() for ward in self._shared.wards.copy()]
        return dataclasses.replace(
            answer,
            reports=reports,
            ready=all(each.ready for each in self._hosted),
            stalled=any(each.stuck(report.details) for each, report in pairs),
            # A plain loop that runs a worker has nothing in hand but that worker's rows.
            running=sum(each.running for each in wards) + (plain if len(pairs) > 1 else 0),
            unrecorded=any(each.unrecorded for each in wards),
            unwritten=[each.unwritten for each in wards if each.unwritten],
            inherited=min((each.inherited for each in wards), default=0),
            stacks={card: stack for each in wards for card, stack in each.stacks.items()},
            scrape=self._scrapes.pop() if self._scrapes else None,
        )
