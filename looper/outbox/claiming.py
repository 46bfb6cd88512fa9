"""Take due rows, in one short transaction."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from looper.outbox import samples
from looper.outbox.batch import Batch
from looper.outbox.cursor import Cursor, Pace
from looper.outbox.dialects.base import Key
from looper.outbox.ledger import Ledger
from looper.outbox.link import Tx
from looper.outbox.revisit import revisit
from looper.outbox.taking import Undecodable, carry, take_carried, take_stock

_SORTED_AHEAD = 20_000
_STREAK, _STREAK_SECONDS = 32, 0.02


class Claimer:
    def __init__(self, ledger: Ledger, abandon: Callable[[Batch], None]) -> None:
        self._ledger, self._abandon = ledger, abandon
        self._lock = threading.Lock()
        self._cursor = Cursor(timed=ledger.sql.times is not None)
        # Within half the lease, so that every expiry is seen coming.
        self.top = Pace(cheap=0.002, longest=ledger.spec.lease / 2, samples=3)
        self._survey = Pace(cheap=0.0003, longest=600, samples=1)
        self._sweep_at = -math.inf
        self._mixed = False
        self._unordered = not ledger.sql.table.ordered()
        self._stock: deque[Any] = deque()  # candidates that were found ahead of need
        self._full_at = -math.inf  # when the last claim ended, if it got all that it asked for
        self._streak = 0
        self._ledger_unread = False
        self._now = 0.0
        self.suspects: dict[Key, bool] = {}  # and whether the attempt would be its last

    def claim(
        self,
        limit: int,
        *,
        thorough: bool,
        max_bytes: float = math.inf,
        on_found: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> Batch:
        """Claim up to `limit` rows. If `thorough`, none means that none is free anywhere.

        `on_found` is called once the rows are chosen, before they are loaded and committed.
        """

        decodable = True

        def take(tx: Tx, batch: Batch) -> None:
            batch.carry = decodable
            fresh = time.monotonic() - self._full_at > _STREAK_SECONDS
            self._streak = 0 if fresh else self._streak + 1
            # Someone who is draining a backlog row by row needn't start over for each.
            floor = _STREAK_SECONDS * 2 if self._streak > _STREAK else 0
            rewind, survey = self.top.left(floor) <= 0, self._survey.left(floor) <= 0
            self._pass(tx, batch, rewind=rewind, fresh=fresh, survey=survey)
            exact = rewind and fresh and (survey or not self._surveyed)
            if thorough and batch.room and not (exact or batch.keys):
                self._pass(tx, batch, rewind=True, fresh=True, survey=True)
            if thorough and not (batch.keys or self.suspects):
                self._outwait_locks(tx, batch)
            on_found()

        try:
            return self._transact(take, limit, max_bytes, options)
        except Undecodable:
            decodable = False  # so that each row can be read by itself
            return self._transact(take, limit, max_bytes, options)

    def claim_suspect(self, **options: Any) -> Batch:
        """Claim the first of `suspects`, by itself."""
        with self._lock:
            keys = list(self.suspects)[:1]
            alone = any([self.suspects.pop(key) for key in keys])

        def take(tx: Tx, batch: Batch) -> None:
            batch.keys += revisit(self._ledger, tx, batch, keys, None)
            batch.alone = alone

        return self._transact(take, 1, math.inf, options)

    def _transact(
        self, take: Callable[[Tx, Batch], None], limit: int, size: float, options: dict[str, Any]
    ) -> Batch:
        tried: list[Batch] = []

        def work(tx: Tx) -> Batch:
            # Not held over the load and the commit, which the next claim may overlap.
            with self._lock:
                if tried:
                    self._forget_place()
                tried.append(batch := Batch(self._ledger.rows, limit, size))
                take(tx, batch)
                self._full_at = -math.inf if batch.room else time.monotonic()
            if unread := batch.keys[len(batch.rows) :]:
                batch.rows += batch.source.load(tx, unread)
            batch.loaded = True
            return batch

        batch = None
        try:
            batch = self._ledger.run(work, **options)
            return batch
        finally:
            if batch is None:
                self.rewind()
            for each in tried:
                if each is not batch and each.loaded and each.keys:
                    self._abandon(each)  # its commit may have landed, and the reply been lost

    def rewind(self) -> None:
        """Have the next claim start from the top."""
        with self._lock:
            self._forget_place()

    def _forget_place(self) -> None:
        self._cursor.rewind()
        self._stock.clear()

    def _pass(self, tx: Tx, batch: Batch, *, rewind: bool, fresh: bool, survey: bool) -> None:
        ledger, cursor = self._ledger, self._cursor
        if survey and self._surveyed:
            self._check_spellings(tx)
        self._now = ledger.now(tx, within=0 if fresh else 0.1)
        batch.horizon = batch.horizon or ledger.horizon
        params = ledger.window(tx, self._now) | ledger.lease(batch.token)
        self._ledger_unread |= rewind
        if self._mixed or (self._unordered and self.top.costly):
            return self._pass_sorted(tx, batch, params, rewind)
        cursor.rewind() if rewind else cursor.resume()
        if rewind or self._unordered or self._streak <= _STREAK:
            self._stock.clear()
        while batch.room:
            room, before, stocked = batch.room, (cursor.at, cursor.key), bool(self._stock)
            found = self._page(tx, batch, params)
            stuck = found and before == (cursor.at, cursor.key) and batch.room == room
            if (found < room or stuck) and batch.room and not (stocked or cursor.finish_scan()):
                break
        if rewind and batch.room and self.top.costly:
            self._skip_held(tx, params)

    def _outwait_locks(self, tx: Tx, batch: Batch) -> None:
        """Give a free row that is locked a moment: it may only be another outbox's claim."""
        ledger = self._ledger
        if not ledger.sql.dialect.lock_rows or self.top.costly:
            return
        for pause in (0.002, 0.01, 0.03, 0.06):
            params = ledger.window(tx, self._now) | {"limit": 1}
            if batch.keys or not tx.rows(ledger.sql.peek["top"], params):
                return
            time.sleep(pause)
            self._pass(tx, batch, rewind=True, fresh=True, survey=False)

    def _page(self, tx: Tx, batch: Batch, params: dict[str, Any]) -> int:
        """Claim from the next candidates, and return how many there were."""
        sql, cursor, stock = self._ledger.sql, self._cursor, self._stock
        carrying = batch.carry and bool(batch.source.carrying.scans)
        if stock:
            found, won = take_stock(sql, tx, batch, params, stock)
        elif carrying and not batch.source.carrying.singly:
            version = sql.version and tx.scalar(sql.version)
            self._scan(tx, batch, params, batch.room, carrying=True)
            found, won = take_carried(sql, tx, batch, params, stock, version)
        else:
            limit = max(batch.room, _STREAK if self._streak > _STREAK else 0)
            self._scan(tx, batch, params, limit, carrying=carrying and batch.room == 1)
            found, won = take_stock(sql, tx, batch, params, stock)
        if not found:
            return 0
        self._add(tx, batch, found, won)
        at = len(sql.table.keys)
        previous = found[-2][at] if len(found) > 1 else cursor.at
        cursor.advance(found[-1][at], sql.keys_of(found[-1:])[0], previous)
        return len(found)

    def _scan(
        self, tx: Tx, batch: Batch, params: dict[str, Any], limit: int, *, carrying: bool
    ) -> None:
        """Stock the candidates that follow the cursor."""
        sql, cursor, started = self._ledger.sql, self._cursor, time.monotonic()
        params = params | {"at": cursor.at, "limit": limit}
        params |= {} if cursor.key is None else sql.one(cursor.key)
        scan = cursor.scan
        self._stock += (
            carry(sql, tx, batch, scan, params) if carrying else tx.rows(sql.peek[scan], params)
        )
        if scan == "top":
            self.top.ran(started)

    def _add(self, tx: Tx, batch: Batch, found: Sequence[Any], won: int) -> None:
        """Add the candidates to the batch. Unless all got new entries, look at each in turn."""
        keys = self._ledger.sql.keys_of(found)
        if won < len(keys):
            self._streak = 0  # with rivals about, a stock goes stale at once
            keys = revisit(self._ledger, tx, batch, keys, self.suspects)
            self._ledger_unread = True  # it may have granted a grace, whose end is worth waking for
        batch.keys += keys

    def _skip_held(self, tx: Tx, params: dict[str, Any]) -> None:
        """Nothing more is free, so later polls can start behind the last held or parked row."""
        sql = self._ledger.sql
        if last := tx.rows(sql.last_held, params):
            self._cursor.advance(last[0][-1], sql.keys_of(last)[0], last[0][-1])

    @property
    def _surveyed(self) -> bool:
        times = self._ledger.sql.times
        return bool(times and times.spelling)

    def _check_spellings(self, tx: Tx) -> None:
        started = time.monotonic()
        like, mixed = samples.survey(tx, self._ledger.sql)
        if like is not None:
            self._ledger.like = like
        if mixed != self._mixed:
            self._forget_place()
        self._mixed = mixed
        self._survey.ran(started)

    def _pass_sorted(self, tx: Tx, batch: Batch, params: dict[str, Any], rewind: bool) -> None:
        """No index has the rows in order, so sort them, and keep a stock of the result."""
        if rewind or len(self._stock) < batch.room:
            started = time.monotonic()
            query = self._ledger.sql.peek["sorted"]
            self._stock = deque(tx.rows(query, params | {"limit": _SORTED_AHEAD}))
            self.top.ran(started)
        while batch.room and self._stock:
            self._add(tx, batch, *take_stock(self._ledger.sql, tx, batch, params, self._stock))

    def next_due(self, horizon: float, **options: Any) -> float:
        """Seconds until a claim may next find something, at most `horizon`."""
        ledger, sql = self._ledger, self._ledger.sql

        def look(tx: Tx) -> float:
            elapsed = ledger.now(tx) - self._now
            if self._ledger_unread:
                self._ledger_unread = False
                query = f"SELECT min(held_until) FROM {sql.ledger} WHERE held_until > :since"
                if (until := tx.scalar(query, {"since": self._now})) is not None:
                    self.top.want(until - self._now - elapsed)
            if sql.times is None:
                return horizon
            times, params = sql.times, ledger.window(tx, self._now)
            params["high"] = ledger.window(tx, self._now + min(horizon, 86400))["high"]
            near = (
                f"{times.sql} >= {times.stored(':low')} AND {times.sql} <= {times.stored(':high')}"
            )
            query = (
                f"SELECT {times.seconds} FROM {sql.table.name} WHERE {sql.pending} "
                f"AND {sql.table.where} AND {'1 = 1' if self._mixed else near} "
                f"AND {times.seconds} > :reading "
                f"ORDER BY {'1' if self._mixed else times.sql} LIMIT 1"
            )
            soonest = tx.scalar(query, params)
            return horizon if soonest is None else float(soonest) - params["reading"] - elapsed

        started = time.monotonic()
        delay = ledger.run(look, **options) - (time.monotonic() - started)
        owed = min(self.top.owed_in(), self._survey.owed_in() if self._surveyed else math.inf)
        return max(0.0, min(delay, horizon, owed, self.top.wanted_in()))

    def note_write(self) -> None:
        """For a watcher that sees every write: between writes, a second look finds nothing new."""
        self.top.changed_at = self._survey.changed_at = time.monotonic()

    def tidy(self, **options: Any) -> None:
        """Sweep the ledger, if it is time to."""
        started = time.monotonic()
        if started >= self._sweep_at:
            self._sweep_at = started + 60
            more = self._ledger.run(self._ledger.sweep, **options)
            cost = time.monotonic() - started
            self._sweep_at = started + (10 * cost if more else 60 + 500 * cost)
