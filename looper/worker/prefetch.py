"""At full speed, one claim reads its rows and commits while the next looks for more."""

import contextlib
import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace

from looper.delivery.holder import Claimed, Holder
from looper.ledger.draft import Demand
from looper.threads import ThreadPool

_DEPTH = 2
_DISTANT_SECONDS, _EARLY_SECONDS = 0.001, 1
# Held by a claim that has begun its transaction before its turn. Several of those could take all
# the connections from the claims that they wait for.
_early = threading.Lock()


class _TooEarly(Exception):
    """The claim ahead is slow. Behind a pooler, it may be waiting for this very connection."""


class Prefetch:
    """Owns the claims that run on other threads, until their rows are taken."""

    def __init__(self, holder: Holder, on_arrival: Callable[[], None]) -> None:
        self._holder, self._on_arrival = holder, on_arrival
        self._depth = min(_DEPTH, holder.ledger.transactor.dialect.connections)
        self._threads = ThreadPool("looper-claim", self._depth)
        self._claims: dict[futures.Future[Claimed], int] = {}  # with the rows that each asked for
        self._chosen = threading.Event()  # the latest claim has chosen its rows
        self._chosen.set()

    def __len__(self) -> int:
        return len(self._claims)

    @property
    def has_room(self) -> bool:
        return len(self._claims) < self._depth

    def start(self, demand: Demand, *, early: bool) -> None:
        """With `early`, it may begin its transaction before its turn, if that saves time."""
        before, self._chosen = self._chosen, threading.Event()
        demand = replace(demand, on_chosen=self._chosen.set)
        early = early and self._begins_slowly
        claim = self._threads.submit(self._claim, demand, before, list(self._claims), early=early)
        self._claims[claim] = demand.rows
        claim.add_done_callback(lambda _: self._on_arrival())

    def _claim(
        self,
        demand: Demand,
        before: threading.Event,
        earlier: list[futures.Future[Claimed]],
        *,
        early: bool,
    ) -> Claimed:
        holder, waiting = self._holder, contextlib.ExitStack()

        def wait_for_turn(seconds: float | None = _EARLY_SECONDS) -> None:
            with waiting:
                if not before.wait(seconds):  # or the later batch could get the older rows
                    raise _TooEarly
                if holder.search.starts_from_top:
                    futures.wait(earlier)  # it would race with them for their own rows

        try:
            holder.search.prepare(demand.deadline)  # while there is nothing else to do
            if early and not before.is_set() and _early.acquire(blocking=False):
                waiting.callback(_early.release)
                with waiting, contextlib.suppress(_TooEarly):
                    return holder.claim(replace(demand, wait_for_turn=wait_for_turn))
            wait_for_turn(None)
            return holder.claim(demand)
        finally:
            demand.on_chosen()

    @property
    def _begins_slowly(self) -> bool:
        ledger = self._holder.ledger
        return ledger.transactor.dialect.slow_begin and ledger.clock.distance > _DISTANT_SECONDS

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
        return sum(len(batch.keys) for batch, _ in results)

    def give_back(self) -> None:
        while self._claims:
            if not (claim := self._pop()).exception():
                _, lease = claim.result()
                self._holder.give_back_waiting(lease)

    def close(self) -> None:
        self._threads.close()
