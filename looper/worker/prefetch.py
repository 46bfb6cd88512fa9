"""At full speed, one claim reads its rows and commits while the next looks for more."""

import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace

from looper.delivery.holder import Holder, QueuedRow
from looper.ledger.draft import ClaimedBatch, Demand
from looper.threads import ThreadPool

Claimed = tuple[ClaimedBatch, list[QueuedRow]]
DEPTH = 2


class Prefetch:
    """Owns the claims that run on other threads, until their rows are taken."""

    def __init__(self, holder: Holder, on_arrival: Callable[[], None]) -> None:
        self._holder, self._on_arrival = holder, on_arrival
        self._threads = ThreadPool("looper-claim", DEPTH)
        self._claims: dict[futures.Future[Claimed], int] = {}  # with the rows that each asked for
        self._chosen = threading.Event()  # the latest claim has chosen its rows
        self._chosen.set()

    def __len__(self) -> int:
        return len(self._claims)

    def start(self, demand: Demand) -> None:
        before, self._chosen = self._chosen, threading.Event()
        demand = replace(demand, on_chosen=self._chosen.set)
        claim = self._threads.submit(self._claim, demand, before, list(self._claims))
        self._claims[claim] = demand.rows
        claim.add_done_callback(lambda _: self._on_arrival())

    def _claim(
        self, demand: Demand, before: threading.Event, earlier: list[futures.Future[Claimed]]
    ) -> Claimed:
        try:
            self._holder.search.prepare(demand.deadline)  # while there is nothing else to do
            before.wait()  # or the later batch could get the older rows
            if self._holder.search.starts_from_top:
                futures.wait(earlier)  # from the top, it would race with them for their own rows
            return self._holder.claim(demand)
        finally:
            demand.on_chosen()

    def take(self) -> Claimed:
        """Wait for the oldest claim."""
        return self._pop().result()

    def _pop(self) -> futures.Future[Claimed]:
        del self._claims[oldest := next(iter(self._claims))]
        return oldest

    @property
    def is_ready(self) -> bool:
        """Whether `take` would return at once."""
        return bool(self._claims) and next(iter(self._claims)).done()

    def coming(self) -> int:
        """How many rows the claims have asked for."""
        return sum(self._claims.values())

    def arrived(self) -> int:
        """How many rows are held, and have yet to be taken."""
        results = (each.result() for each in self._claims if each.done() and not each.exception())
        return sum(len(rows) for _, rows in results)

    def give_back(self) -> None:
        while self._claims:
            claim = self._pop()
            _, rows = (None, []) if claim.exception() else claim.result()
            for lease, key, _ in rows:
                self._holder.give_back(lease, key)

    def close(self) -> None:
        self._threads.close()
