"""Find rows that have not been tried yet, in the user's table.

Held and parked rows sit at the head of each lane, so a scan from the top can be slow. A claim goes
on from the last row seen, and returns to the top as often as is cheap. It returns more often to the
first lane, where it finds rows of a higher level that have just come.
"""

import itertools
import time
from collections import deque
from dataclasses import dataclass, field

from looper.db.dialects.base.ops import Candidate, Page, Room, Scan, fitting
from looper.db.transaction import Transaction
from looper.db.types import Params
from looper.ledger.lanes import Lane, Lanes, Shape, condition_of, scan_of, scan_of_held
from looper.ledger.ledger import Ledger
from looper.ledger.position import Position
from looper.ledger.spelling import detect_time_format
from looper.ledger.sql import Sql
from looper.ledger.throttle import Streak, Throttle

_SORTED_AHEAD = 20_000
_CHEAP = 0.002
_SEQUENCE = 200


@dataclass
class _Pass:
    """What one pass of a claim has cost the database, in seconds.

    Attributes:
        at_top: On scans from the top of a lane.
        in_vain: On looking for lanes, and on other scans that found nothing.
        from_spans: How many rows it took from spans.
        slow: The lanes whose top was costly.
    """

    began: float
    at_top: float = 0
    in_vain: float = 0
    from_spans: int = 0
    slow: list[Lane] = field(default_factory=list)


class Scanner:
    """Owns the position in each lane, and the candidates that were read ahead of need.

    Attributes:
        top: Paces the returns to the top of every lane.
        first_lane: Paces the returns to the first lane.
        exhausted: This claim has seen every free row.
    """

    def __init__(self, ledger: Ledger, streak: Streak) -> None:
        self._ledger, self._streak = ledger, streak
        longest = ledger.spec.lease / 2
        self.top = Throttle(cheap=_CHEAP, longest=longest, samples=3)
        self.first_lane = Throttle(cheap=_CHEAP, longest=longest, samples=3, rest=10)
        self.spelling = Throttle(cheap=0.0003, longest=600, samples=1)
        self.mixed = False  # times are spelt in ways that no index has in order
        self.exhausted = self._sorting = False
        self._lookahead: deque[Candidate] = deque()
        self._read_all = False  # the lookahead holds all that the scan has to give
        self._last_read: Lane | None = None
        self._pass = _Pass(0)
        self.rewind()

    def rewind(self) -> None:
        self._positions: dict[Lane, Position] = {}
        self._rewound = True
        self._restart()

    def _restart(self) -> None:
        self._lanes = Lanes(Lane(Shape.SORTED if self._sorting else Shape.UNCUT))
        self._restarted = True
        self._lookahead.clear()

    @property
    def spellings_vary(self) -> bool:
        schedule = self._ledger.target.schedule
        return schedule is not None and schedule.spelling is not None

    @property
    def has_read_ahead(self) -> bool:
        return bool(self._lookahead)

    @property
    def has_lanes(self) -> bool:
        table = self._ledger.target.table
        return bool(table.ranks or table.spec.null_is_due) and not self._sorting

    def check_spelling(self, tx: Transaction) -> None:
        began = time.monotonic()
        self.mixed = detect_time_format(self._ledger, tx)
        self.spelling.ran(began, time.monotonic(), 2 * self._ledger.clock.round_trip)

    def begin(self, *, from_top: bool, from_first_lane: bool) -> None:
        """Start one pass of a claim."""
        target, was_sorting = self._ledger.target, self._sorting
        unordered = not target.indexes.ordered and (self.top.costly or bool(target.table.ranks))
        self._sorting = self.mixed or unordered
        self.exhausted = self._read_all = False
        # Along a sequence, the first lane is behind all the rows in hand, just as the top is.
        from_first_lane &= self._pass.from_spans < _SEQUENCE
        self._pass = _Pass(time.monotonic())
        if from_top or self._sorting != was_sorting:
            self.rewind()
        elif from_first_lane:
            self._restart()
        elif not (self._lanes.first.sorts or self._streak.lookahead):
            self._lookahead.clear()
        for position in self._positions.values():
            position.resume()

    def end(self, tx: Transaction, params: Params) -> None:
        """Finish the pass, and note what it cost."""
        if not (self._restarted or self._pass.slow):
            return
        spent, now = self._pass, time.monotonic()
        elapsed = now - spent.began
        if self._rewound:
            self.top.ran(spent.began, now, elapsed - spent.at_top - spent.in_vain)
        if self._restarted:
            self.first_lane.ran(spent.began, now, elapsed - spent.in_vain)
        self._rewound = self._restarted = False
        for lane in spent.slow if self.top.costly else ():
            if self.exhausted or lane is not self._lanes.first:
                self._skip_held(tx, lane, params)

    def claim_page(self, tx: Transaction, sql: Sql, params: Params, room: Room) -> Page:
        """Give entries to the next candidates, as far as there is room."""
        worthwhile = sql.ops.lookahead_pays and room.rows < self._streak.lookahead
        if self._lookahead or worthwhile or self._lane(tx, sql, room.rows).overflows(room.rows):
            candidates = fitting(self.head(tx, sql, params, room.rows), room)
            page = sql.ops.claim_candidates(tx, candidates, params)
            self.passed(page)
            return page
        began = time.monotonic()
        page = sql.ops.claim_page(tx, self._scan(sql), params | self._lane_params(), room)
        self._note_cost(began, found=bool(page.keys))
        self._read_all = len(page.keys) < room.rows and not page.trimmed
        self._advance(page)
        return page

    def head(self, tx: Transaction, sql: Sql, params: Params, count: int) -> list[Candidate]:
        """Up to `count` of the next candidates, which stay the next until they are `passed`."""
        while not (self._lookahead or self.exhausted):
            lane = self._lane(tx, sql, count)
            limit = _SORTED_AHEAD if lane.sorts else max(count, self._streak.lookahead)
            began = time.monotonic()
            found = sql.ops.find(tx, self._scan(sql), params | self._lane_params(limit))
            self._note_cost(began, found=bool(found))
            singly = count == 1 < limit and len(found) <= self._streak.lookahead
            self._lookahead += sql.ops.read_ahead(tx, found) if singly else found
            self._read_all = len(found) < limit
            if not found:
                self._end_scan()
        return list(itertools.islice(self._lookahead, count))

    def passed(self, page: Page) -> None:
        """Move past candidates that came from `head`."""
        for _ in page.keys:
            self._lookahead.popleft()
        if page.keys:
            self._advance(page)

    def won_nothing(self, page: Page) -> None:
        """Leave the lane if its next scan would only find the same locked rows again."""
        lane = self._lanes.first
        if not page.keys or self._lookahead or self._last_read is not lane or self.exhausted:
            return
        if lane.sorts or not self._position(lane).can_pass(page.tail[-1]):
            self.exhausted = not self._lanes.move_on()

    def _advance(self, page: Page) -> None:
        self._last_read = lane = self._lanes.first
        if page.keys:
            self._lanes.found_rows()
            if lane.sorts:
                self._pass.from_spans += len(page.keys)
            else:
                self._position(lane).advance(page.tail)
        if self._read_all and not self._lookahead:
            self._end_scan()

    def _end_scan(self) -> None:
        lane = self._lanes.first
        if lane.sorts or not self._position(lane).finish_scan():
            self.exhausted = not self._lanes.move_on()

    def _lane(self, tx: Transaction, sql: Sql, rows: int) -> Lane:
        lanes, began = self._lanes, time.monotonic()
        before = lanes.probes
        lane = lanes.reach(tx, sql, rows)
        if probes := lanes.probes - before:
            self._pass.in_vain += time.monotonic() - began - probes * self._ledger.clock.round_trip
        return lane

    def _position(self, lane: Lane) -> Position:
        if lane not in self._positions:
            self._positions[lane] = Position(timed=lane.shape is Shape.TIMED)
        return self._positions[lane]

    def _scan(self, sql: Sql) -> Scan:
        lane = self._lanes.first
        return scan_of(sql, lane, self._position(lane).scan)

    def _lane_params(self, limit: int = 0) -> Params:
        lane = self._lanes.first
        position = self._position(lane)
        key = {} if position.key is None else self._ledger.sql.keys.bind_one(position.key)
        return lane.params | key | {"at": position.at, "limit": limit}

    def _note_cost(self, began: float, *, found: bool) -> None:
        lane, spent = self._lanes.first, self._pass
        cost = time.monotonic() - began - self._ledger.clock.round_trip
        if (found or lane.shape is not Shape.SPAN) and self._position(lane).scan == "top":
            spent.at_top += cost
            if cost > _CHEAP and not lane.sorts:
                spent.slow.append(lane)
        elif not found:
            spent.in_vain += cost

    def _skip_held(self, tx: Transaction, lane: Lane, params: Params) -> None:
        """Nothing more is free, so later polls can start behind the last row that is not."""
        sql = self._ledger.sql
        scan = scan_of_held(sql, lane)
        rows = tx.rows(
            f"SELECT {sql.ops.select_keys}, {sql.position}, 0 FROM {sql.table} "
            f"WHERE {sql.pending} AND {scan.condition} ORDER BY {sql.ops.order_by(scan)} LIMIT 1",
            params | lane.params,
        )
        for row in sql.keys.fold(rows):
            self._position(lane).advance([Candidate(*row)] * 2)

    def sees_free_row(self, tx: Transaction, sql: Sql, params: Params) -> bool:
        """Whether the lanes just gone through have a free row, which must then be locked."""
        return not self.top.costly and any(
            sql.ops.find(tx, scan_of(sql, lane, "top"), params | lane.params | {"limit": 1})
            for lane in self._lanes.visited
        )

    def seconds_to_next(self, tx: Transaction, now: float, horizon: float) -> float:
        """How long after `now` the next row is scheduled, if that is within `horizon`."""
        ledger, schedule = self._ledger, self._ledger.target.schedule
        if schedule is None or (self.has_lanes and self.first_lane.costly):
            return horizon
        sql, params = ledger.sql, ledger.window(tx, now)
        params["high"] = ledger.window(tx, now + min(horizon, 86400))["high"]
        near = f"{schedule.sql} BETWEEN {schedule.stored(':low')} AND {schedule.stored(':high')}"
        waits = [horizon]
        for lane in [each for each in list(self._lanes.visited) if each.shape is not Shape.UNTIMED]:
            queries = [
                f"(SELECT {schedule.seconds} FROM {sql.table} WHERE {pending} AND {sql.where} "
                f"AND {condition_of(sql, lane)} AND {'1 = 1' if self.mixed else near} "
                f"AND {schedule.seconds} > :reading "
                f"ORDER BY {'1' if self.mixed else schedule.sql} LIMIT 1)"
                for pending in sql.ops.pending_ranges()
            ]
            (soonest,) = tx.rows(f"SELECT {', '.join(queries)}", params | lane.params)
            waits += [float(each) - params["reading"] for each in soonest if each is not None]
        return min(waits)
