"""Take due rows, in one short transaction."""

import math
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from looper import log
from looper.errors import GiveUp
from looper.outbox import identity, instants
from looper.outbox.cursor import Cursor, Pace
from looper.outbox.dialects.base import Key
from looper.outbox.ledger import Entry, Ledger
from looper.outbox.link import Tx
from looper.outbox.outcomes import spec_for

# A row that was in hand at this many deaths in a row may be their cause. It is kept apart from
# other suspects, and its last attempt runs with nothing beside it.
SUSPECT = 2
DIED = "its process died, or was cut off from the database for longer than the lease"
_SORTED_AHEAD = 20_000
_STREAK, _STREAK_SECONDS = 32, 0.02


@dataclass
class Batch:
    """What one claim won."""

    limit: int
    bytes: float
    token: int = field(default_factory=lambda: secrets.randbits(63))
    keys: list[Key] = field(default_factory=list)
    rows: list[Any] = field(default_factory=list)  # an exception for one that can't be run
    attempts: dict[Key, int] = field(default_factory=dict)  # where not the first
    doomed: dict[Key, Exception] = field(default_factory=dict)
    alone: bool = False  # a suspect's last attempt

    @property
    def room(self) -> int:
        return self.limit - len(self.keys) if self.bytes > 0 else 0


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
        self._stock: deque[Any] = deque()  # candidates that were found ahead of need
        self._full_at = -math.inf  # when the last claim ended, if it got all that it asked for
        self._streak = 0
        self._from_top = False
        self._now = 0.0
        self.suspects: dict[Key, bool] = {}  # and whether the attempt would be its last

    def claim(
        self, limit: int, *, thorough: bool, max_bytes: float = math.inf, **options: Any
    ) -> Batch:
        """Claim up to `limit` rows. If `thorough`, none means that none is free anywhere."""

        def take(tx: Tx, batch: Batch) -> None:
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

        return self._transact(take, limit, max_bytes, options)

    def claim_suspect(self, **options: Any) -> Batch:
        """Claim the first of `suspects`, by itself."""
        with self._lock:
            keys = list(self.suspects)[:1]
            alone = any([self.suspects.pop(key) for key in keys])

        def take(tx: Tx, batch: Batch) -> None:
            batch.keys += self._revisit(tx, batch, keys, suspects=True)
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
                tried.append(batch := Batch(limit, size))
                take(tx, batch)
                self._full_at = -math.inf if batch.room else time.monotonic()
            if batch.keys:
                batch.rows = self._ledger.rows.load(tx, batch.keys)
            return batch

        batch = None
        try:
            batch = self._ledger.run(work, **options)
            return batch
        finally:
            if batch is None:
                with self._lock:
                    self._forget_place()
            for each in tried:
                if each is not batch and each.rows:
                    self._abandon(each)  # its commit may have landed, and the reply been lost

    def _forget_place(self) -> None:
        self._cursor.rewind()
        self._stock.clear()

    def _pass(self, tx: Tx, batch: Batch, *, rewind: bool, fresh: bool, survey: bool) -> None:
        ledger, cursor = self._ledger, self._cursor
        if survey and self._surveyed:
            self._check_spellings(tx)
        self._now = ledger.now(tx, within=0 if fresh else 0.1)
        params = ledger.window(tx, self._now) | ledger.lease(batch.token)
        self._from_top |= rewind
        if self._mixed:
            return self._pass_sorted(tx, batch, params, rewind)
        cursor.rewind() if rewind else cursor.resume()
        if rewind or self._streak <= _STREAK:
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
        sql, cursor = self._ledger.sql, self._cursor
        if not self._stock:
            ahead = _STREAK if self._streak > _STREAK and not sql.fused else 0
            started, scan = time.monotonic(), cursor.scan
            place = {"at": cursor.at} | ({} if cursor.key is None else sql.one(cursor.key))
            limits = {"limit": max(batch.room, ahead), "bytes": min(batch.bytes, 1e18)}
            self._stock += tx.rows(sql.fused.get(scan) or sql.peek[scan], params | place | limits)
            if scan == "top":
                self.top.ran(started)
        if not self._stock:
            return 0
        found = self._take(tx, batch, params, self._stock[0][-1] if sql.fused else None)
        at = len(sql.table.keys)
        previous = found[-2][at] if len(found) > 1 else cursor.at
        cursor.advance(found[-1][at], sql.keys_of(found[-1:])[0], previous)
        return len(found)

    def _take(self, tx: Tx, batch: Batch, params: dict[str, Any], won: int | None) -> list[Any]:
        """Claim as much of the stock as fits, and return it. `won` counts any already inserted."""
        sql, stock = self._ledger.sql, self._stock
        found, size = [], len(sql.table.keys) + 1
        for _ in range(min(batch.room, len(stock))):
            found.append(row := stock.popleft())
            batch.bytes -= row[size]
            if batch.bytes <= 0:
                break
        keys = sql.keys_of(found)
        if won is None:
            tx.write()
            won = tx.count(sql.insert, sql.many(keys, **params, unreadable=0))
        if won < len(keys):
            self._streak = 0  # with rivals about, a stock goes stale at once
            keys = self._revisit(tx, batch, keys, suspects=False)
        batch.keys += keys
        return found

    def _revisit(self, tx: Tx, batch: Batch, keys: list[Key], *, suspects: bool) -> list[Key]:
        """The long way, for rows that have an entry already. Returns those now in the batch."""
        ledger, sql = self._ledger, self._ledger.sql
        locked = ledger.lock(tx, keys)
        keys = [key for key in keys if key in locked and locked[key][0] and locked[key][1] != 0]
        entries = ledger.entries(tx, keys) if keys else {}
        if self._take_over(tx, entries):
            entries = ledger.entries(tx, keys)
        fresh, waiting = [], []
        for key in keys:
            entry = entries.get(key)
            if entry is None or (entry.token is None and _starts_afresh(entry)):
                fresh.append(key)
                continue
            if entry.token is None and entry.digest != entry.digest_now:
                ledger.note_edit(tx, key)
            if entry.token is None and entry.expired:
                if entry.deaths >= SUSPECT:
                    most = spec_for(ledger.spec, ledger.rows.load(tx, [key])[0]).max_attempts
                    if entry.deaths > SUSPECT and entry.attempts >= most:
                        batch.doomed[key] = GiveUp(f"{DIED}, {entry.deaths} times in a row")
                    elif not suspects:
                        self.suspects[key] = entry.attempts + 1 >= most
                        continue
                waiting.append(key)
                batch.attempts[key] = entry.attempts + (key not in batch.doomed)
        lease = ledger.lease(batch.token)
        if fresh:
            tx.count(sql.forget, sql.many(fresh))
            tx.count(sql.insert, sql.many(fresh, **lease, **ledger.window(tx), unreadable=1))
            for key in fresh:
                if (old := entries.get(key)) and not old.moved:
                    tx.count(sql.count_replacement, sql.one(key) | {"replaced": old.replaced + 1})
        if waiting:
            tx.count(sql.retake, sql.many(waiting, **lease))
        if fresh or waiting:
            entries = ledger.entries(tx, keys)
        earlier = set(batch.keys)
        won = [
            k for k in keys if k in entries and entries[k].token == batch.token and k not in earlier
        ]
        for key in won:
            if locked[key][1] is None:
                name = ledger.spec.scheduled_at
                batch.doomed[key] = GiveUp(f"its {name} can't be read as a time; correct it")
        return won

    def _take_over(self, tx: Tx, entries: dict[Key, Entry]) -> bool:
        """Flag entries that have expired, and free those whose grace has too."""
        ledger, sql = self._ledger, self._ledger.sql
        expired = {k: e for k, e in entries.items() if e.token is not None and e.expired}
        own = ledger.held() if expired else {}
        flag: list[Key] = []
        evict: dict[int, list[Key]] = defaultdict(list)
        for key, entry in expired.items():
            if entry.token not in own:
                (evict[entry.deaths] if entry.flagged else flag).append(key)
        if flag:
            tx.count(sql.flag, sql.many(flag, grace=ledger.grace))
            self.top.want(ledger.grace)
        for deaths, keys in evict.items():
            # Only a row that keeps killing its process is made to wait.
            delay = ledger.spec.backoff.delay(deaths - SUSPECT) if deaths > SUSPECT else 0
            if count := tx.count(sql.evict, sql.many(keys, delay=delay, error=DIED)):
                key = ledger.rows.public_key(keys[0])
                log.warning("rows.recovered", table=ledger.label, count=count, first_key=key)
        return bool(evict)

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
        """Find out whether the pending times sort as their instants do."""
        ledger, sql = self._ledger, self._ledger.sql
        assert sql.times
        started, spelling = time.monotonic(), sql.times.spelling
        rows = f"FROM {sql.table.name} WHERE {sql.pending} AND {sql.times.sql} IS NOT NULL"
        sample = tx.rows(
            f"SELECT {sql.times.sql}, {spelling} {rows} AND {sql.times.seconds} IS NOT NULL LIMIT 1"
        )
        # The ledger is asked only about the odd ones out.
        like, its = sample[0] if sample else (None, "none")
        odd = f"CASE WHEN {spelling} = :spelling THEN 1 = 0 ELSE {sql.free} END"
        params = {"spelling": its}
        if isinstance(like, str) and its is not None:  # the same test, at a quarter of the cost
            params["pattern"] = instants.pattern(like)
            odd = f"CASE WHEN {sql.times.sql} GLOB :pattern THEN 1 = 0 ELSE {odd} END"
        mixed = bool(tx.rows(f"SELECT 1 {rows} AND {odd} LIMIT 1", params))
        if like is not None:
            ledger.like = like
        if mixed != self._mixed:
            self._forget_place()
        self._mixed = mixed
        self._survey.ran(started)

    def _pass_sorted(self, tx: Tx, batch: Batch, params: dict[str, Any], rewind: bool) -> None:
        """No index has mixed spellings in order, so sort them, and keep a stock of the result."""
        if rewind or len(self._stock) < batch.room:
            started = time.monotonic()
            query = self._ledger.sql.peek["sorted"]
            self._stock = deque(tx.rows(query, params | {"limit": _SORTED_AHEAD}))
            self.top.ran(started)
        while batch.room and self._stock:
            self._take(tx, batch, params, None)

    def next_due(self, horizon: float, **options: Any) -> float:
        """Seconds until a claim may next find something, at most `horizon`."""
        ledger, sql = self._ledger, self._ledger.sql

        def look(tx: Tx) -> float:
            elapsed = ledger.now(tx) - self._now
            if self._from_top:
                self._from_top = False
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
        return max(0.0, min(delay, horizon, self.top.wanted_in()))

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


def _starts_afresh(entry: Entry) -> bool:
    # Ever less readily, or code that notes each failure in the row would have it run for ever.
    return entry.moved or (
        entry.replaced < identity.MOST_REPLACEMENTS
        and identity.replaced(entry.digest, entry.digest_now, suspicious=not entry.replaced)
    )
