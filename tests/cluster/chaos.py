"""A chaos run in which each worker has a host, and the faults come one after another."""

import itertools
import re
import threading
import time
from collections import Counter

from sqlalchemy import make_url
from sqlalchemy.exc import DBAPIError, IntegrityError

from tests.chaos.check import read_runs
from tests.chaos.run import Chaos
from tests.chaos.seat import Seat
from tests.cluster.network import SERVICE, partition

STYLES = ["threads", "async", "helper", "threads"]
CALM_SECONDS = 2  # before each fault
_BURST, _BURST_SECONDS = 100, 0.7
_HANDLER_SECONDS = 0.04  # at most. Long enough that calls which must not overlap would
_NO_TIME = 1e-9


class ClusterChaos(Chaos):
    """A subclass has the servers, and a method for each fault in its `plan`.

    Attributes:
        writable: The databases that the application writes to, in turn.
        complaints: Broken promises that the record of the handlers would not show.
        found: Figures to print.
    """

    plan = ("flood", "edit", "lock", "kill", "cut off worker")

    def __init__(self, network, writable, folder, **options):
        super().__init__(writable[0], folder, kinds=["own writes"], **options)
        self.writable, self.turns = writable, itertools.count()
        self.inserting = threading.Lock()
        self.hosts = [network.add_host() for _ in STYLES]
        self.complaints, self.found = [], {}

    def take_seats(self):
        self.route()
        url = make_url(self.db.url).set(host=SERVICE, query={}).render_as_string()
        for style, host in zip(STYLES, self.hosts, strict=True):
            with host.entered():
                self.seats.append(Seat(self, style, url, None))

    def feed_and_inflict(self, pool, rows, faults, slow):
        """Rows come at a steady rate, for as long as the `faults` take."""
        feeding = pool.submit(self.keep_feeding, slow)
        for kind in faults:
            self.calm(None)
            getattr(self, kind.replace(" ", "_"))(self.chance.choice(self.seats))
            self.inflicted[kind] += 1
        self.calm(None)
        return [feeding]

    def keep_feeding(self, slow):
        while not self.fed.wait(_BURST_SECONDS):
            self.feed(_BURST, slow, fatal=False)

    def insert(self, rows):
        timed = [(body, takes or self.chance.uniform(0, _HANDLER_SECONDS)) for body, takes in rows]
        with self.inserting:  # so that the keys are in the order of the times
            super().insert(timed)

    def write(self, statement, params=None):
        """Try until a server confirms it."""
        deadline = time.monotonic() + 60
        for tries in itertools.count():
            try:
                with self.restarting:
                    db = self.writable[next(self.turns) % len(self.writable)]
                    return db.execute(statement, params)
            except DBAPIError as error:
                if tries and isinstance(error, IntegrityError):
                    return None  # an earlier try had landed
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def host_of(self, seat):
        return self.hosts[self.seats.index(seat)]

    def calm(self, _seat):
        time.sleep(CALM_SECONDS)

    def flood(self, _seat):
        """A backlog, for which all the workers compete."""
        self.insert([("plain", 0)] * 1000 if self.shape.flow else [("plain", _NO_TIME)] * 20_000)

    def cut_off_worker(self, seat):
        sides = [self.host_of(seat)], [node.host for node in self.nodes]
        with self.fault("long silence", seat), self.fault("lock"), partition(*sides):
            time.sleep(self.lease * 1.2)

    def starts(self, since, seats):
        """How many handlers these workers have started."""
        numbers = {seat.number for seat in seats}
        runs = itertools.chain.from_iterable(read_runs(self.folder).values())
        return sum(run.start > since and run.process in numbers for run in runs)

    def expect_work(self, since, seats, when):
        if not self.starts(since, seats):
            self.complaints.append(f"no row started {when}")

    def expect_no_work(self, since, seats, when):
        if count := self.starts(since, seats):
            self.complaints.append(f"{count} rows started {when}")

    def judge(self):
        broken, repeats = super().judge()
        return self.complaints + broken, repeats

    def figures(self):
        runs = itertools.chain.from_iterable(read_runs(self.folder).values())
        by_process = Counter(run.process for run in runs)
        logs = "".join(log.read_text(errors="replace") for log in self.folder.glob("log-*"))
        events = re.findall(r"\[(?:warning|error)\] ([a-z_.]+)", logs)
        return self.found | {
            "calls by each process": [count for _, count in sorted(by_process.items())],
            "warnings and errors": dict(Counter(events)),
        }
