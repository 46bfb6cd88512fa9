"""Find rows that have not been tried yet, in the user's table.

Held and parked rows sit at the head of the index, so a scan from the top can be slow. A claim goes
on from the last row seen, and returns to the top as often as is cheap.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence

from looper.db.dialects.base.ops import Candidate, Page, Room, fitting
from looper.db.transaction import Transaction
from looper.db.types import Key, Params, Value
from looper.ledger.ledger import Ledger
from looper.ledger.spelling import detect_time_format
from looper.ledger.sql import Sql
from looper.ledger.throttle import Streak, Throttle

_SORTED_AHEAD = 20_000


class Position:
    """The last row that was passed, and the name of the scan that goes on from it."""

    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self.scan = "top"
        self.at: Value = None
        self.key: Key = None

    def advance(self, tail: Sequence[Candidate]) -> None:
        """Move past these rows."""
        *before, last = tail
        if last.position is None:
            return  # a zero date, which the claim has parked
        previous = before[-1].position if before else self.at
        self.at, self.key = last.position, last.key
        # Among many rows of one time, only `at = :at AND key > :key` is sure to use an index.
        self.scan = "ties" if self.at == previous or not self._timed else "onward"

    def finish_scan(self) -> bool:
        """Note that the scan ran dry. Returns whether another one follows it."""
        if self.scan == "ties" and self._timed:
            self.scan = "later"
            return True
        return False

    def resume(self) -> None:
        """Start a claim. New rows may have arrived with the same time as the last."""
        if self.scan == "later":
            self.scan = "ties"


class Scanner:
    """Owns the position in the table, and the candidates that were read ahead of need.

    Attributes:
        exhausted: This claim has seen every free row.
    """

    def __init__(self, ledger: Ledger, streak: Streak) -> None:
        self._ledger, self._streak = ledger, streak
        self.top = Throttle(cheap=0.002, longest=ledger.spec.lease / 2, samples=3)
        self.spelling = Throttle(cheap=0.0003, longest=600, samples=1)
        self.mixed = False  # times are spelt in ways that no index has in order
        self.exhausted = False
        self._lookahead: deque[Candidate] = deque()
        self._read_all = False  # the lookahead holds all that the scan has to give
        self.rewind()

    def rewind(self) -> None:
        self._position = Position(timed=self._ledger.target.schedule is not None)
        self._lookahead.clear()

    @property
    def spellings_vary(self) -> bool:
        schedule = self._ledger.target.schedule
        return schedule is not None and schedule.spelling is not None

    def check_spelling(self, tx: Transaction) -> None:
        began = time.monotonic()
        mixed = detect_time_format(self._ledger, tx)
        if mixed != self.mixed:
            self.rewind()
        self.mixed = mixed
        self.spelling.ran(began, time.monotonic(), 2 * self._ledger.clock.round_trip)

    def begin(self, *, from_top: bool) -> None:
        """Start one pass of a claim."""
        self.exhausted = self._read_all = False
        self._sorting = self.mixed or (self.top.costly and not self._ledger.target.table.ordered)
        if from_top:
            self.rewind()
        elif not (self._sorting or self._streak.lookahead):
            self._lookahead.clear()
        self._position.resume()

    def claim_page(self, tx: Transaction, sql: Sql, params: Params, room: Room) -> Page:
        """Give entries to the next candidates, as far as there is room."""
        worthwhile = sql.ops.lookahead_pays and room.rows < self._streak.lookahead
        if self._sorting or self._lookahead or worthwhile:
            candidates = fitting(self.head(tx, sql, params, room.rows), room)
            page = sql.ops.claim_candidates(tx, candidates, params)
            self.passed(page)
            return page
        began, scan = time.monotonic(), self._position.scan
        page = sql.ops.claim_page(tx, sql.scans[scan], params | self._position_params(), room)
        self._note_cost(scan, began)
        self._read_all = len(page.keys) < room.rows
        self._advance(page)
        return page

    def head(self, tx: Transaction, sql: Sql, params: Params, count: int) -> list[Candidate]:
        """Up to `count` of the next candidates, which stay the next until they are `passed`."""
        while not (self._lookahead or self.exhausted):
            scan = "sorted" if self._sorting else self._position.scan
            limit = _SORTED_AHEAD if self._sorting else max(count, self._streak.lookahead)
            began = time.monotonic()
            found = sql.ops.find(tx, sql.scans[scan], params | self._position_params(limit=limit))
            self._note_cost(scan, began)
            singly = count == 1 < limit and not self._sorting
            self._lookahead += sql.ops.read_ahead(tx, found) if singly else found
            self._read_all = self._sorting or len(found) < limit
            if not found:
                self._end_scan()
        return list(itertools.islice(self._lookahead, count))

    def passed(self, page: Page) -> None:
        """Move past candidates that came from `head`."""
        for _ in page.keys:
            self._lookahead.popleft()
        if page.keys:
            self._advance(page)

    def _advance(self, page: Page) -> None:
        if page.keys and not self._sorting:
            self._position.advance(page.tail)
        if self._read_all and not self._lookahead:
            self._end_scan()

    def _end_scan(self) -> None:
        self.exhausted = self._sorting or not self._position.finish_scan()

    def _position_params(self, limit: int = 0) -> Params:
        position = self._position
        key = {} if position.key is None else self._ledger.sql.keys.bind_one(position.key)
        return key | {"at": position.at, "limit": limit}

    def _note_cost(self, scan: str, began: float) -> None:
        if scan in ("top", "sorted"):
            self.top.ran(began, time.monotonic(), self._ledger.clock.round_trip)

    def skip_held(self, tx: Transaction, params: Params) -> None:
        """Nothing more is free, so later polls can start behind the last held or parked row."""
        sql, schedule = self._ledger.sql, self._ledger.target.schedule
        if self._sorting or not self.top.costly:
            return
        order = [schedule.sql, *sql.key_columns] if schedule else sql.key_columns
        rows = tx.rows(
            f"SELECT {sql.ops.select_keys}, {sql.position}, 0 FROM {sql.table} "
            f"WHERE {sql.pending} AND {sql.reached} AND {sql.of_entry('1')} = 1 "
            f"ORDER BY {', '.join(f'{column} DESC' for column in order)} LIMIT 1",
            params,
        )
        for row in sql.keys.fold(rows):
            self._position.advance([Candidate(*row)] * 2)

    def seconds_to_next(self, tx: Transaction, now: float, horizon: float) -> float:
        """How long after `now` the next row is scheduled, if that is within `horizon`."""
        ledger, schedule = self._ledger, self._ledger.target.schedule
        if schedule is None:
            return horizon
        sql, params = ledger.sql, ledger.window(tx, now)
        params["high"] = ledger.window(tx, now + min(horizon, 86400))["high"]
        near = f"{schedule.sql} BETWEEN {schedule.stored(':low')} AND {schedule.stored(':high')}"
        queries = [
            f"(SELECT {schedule.seconds} FROM {sql.table} WHERE {pending} AND {sql.where} "
            f"AND {'1 = 1' if self.mixed else near} AND {schedule.seconds} > :reading "
            f"ORDER BY {'1' if self.mixed else schedule.sql} LIMIT 1)"
            for pending in sql.ops.pending_ranges()
        ]
        (soonest,) = tx.rows(f"SELECT {', '.join(queries)}", params)
        waits = [float(each) - params["reading"] for each in soonest if each is not None]
        return min(waits, default=horizon)
