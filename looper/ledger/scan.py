"""Find rows that have not been tried yet, in the user's table.

Held and parked rows sit at the head of each lane, so a scan from the top can be slow. A claim goes
on from the last row seen, and returns to the top as often as is cheap. It returns more often to the
first lane, where it finds rows of a higher level that have just come.
"""

import itertools
import time
from collections import deque

from looper.db.dialects.base.ops import Candidate, Page, Room, Scan, fitting
from looper.db.transaction import Transaction
from looper.db.types import Params
from looper.ledger.lanes import Lane, Lanes, Shape, last_passed_over, scan_of
from looper.ledger.ledger import Ledger
from looper.ledger.position import Position
from looper.ledger.returns import Pass, Returns
from looper.ledger.sql import Sql
from looper.ledger.throttle import Draining
from looper.table.groups import EVERY_GROUP, Pin

_SORTED_AHEAD = 20_000


class Scanner:
    """Owns the position in each lane, and the candidates that were read ahead of need.

    Attributes:
        exhausted: This claim has seen every free row.
    """

    def __init__(self, ledger: Ledger, draining: Draining, group: Pin = EVERY_GROUP) -> None:
        self._ledger, self._draining, self._group = ledger, draining, group
        self.returns = Returns(ledger.spec.lease / 2)
        self.exhausted = self._sorting = False
        self._lookahead: deque[Candidate] = deque()
        self._read_all = False  # the lookahead holds all that the scan has to give
        self._last_read: Lane | None = None
        self._pass = Pass(0)
        self.rewind()

    def rewind(self) -> None:
        self._positions: dict[Lane, Position] = {}
        self.returns.went_to_top = True
        self._restart()

    def _restart(self) -> None:
        self._lanes = Lanes(Lane(Shape.SORTED if self._sorting else Shape.UNCUT, group=self._group))
        self.returns.went_to_first_lane = True
        self._lookahead.clear()

    @property
    def has_read_ahead(self) -> bool:
        return bool(self._lookahead)

    @property
    def visited(self) -> list[Lane]:
        return list(self._lanes.visited)

    @property
    def has_lanes(self) -> bool:
        table = self._ledger.target.table
        return bool(table.ranks or table.spec.null_is_due) and not self._sorting

    def begin(self, *, from_top: bool, from_first_lane: bool, mixed: bool) -> None:
        """Start one pass of a claim. With `mixed`, no index has the times in order."""
        target, was_sorting = self._ledger.target, self._sorting
        worth_sorting = self.returns.top.costly or bool(target.table.ranks)
        self._sorting = mixed or (worth_sorting and not target.indexes.ordered)
        self.exhausted = self._read_all = False
        # Along a sequence, the first lane is behind all the rows in hand, just as the top is.
        from_first_lane &= not self._pass.followed_a_sequence
        self._pass = Pass(time.monotonic())
        if from_top or self._sorting != was_sorting:
            self.rewind()
        elif from_first_lane:
            self._restart()
        elif not (self._lanes.first.sorts or self._draining.lookahead):
            self._lookahead.clear()
        for position in self._positions.values():
            position.resume()

    def end(self, tx: Transaction, params: Params) -> None:
        """Finish the pass, and note what it cost."""
        spent = self._pass
        self.returns.charge(spent, time.monotonic())
        for lane in spent.slow if self.returns.top.costly else ():
            if self.exhausted or lane is not self._lanes.first:
                # Nothing more is free, so later polls can start behind the last row that is not.
                for row in last_passed_over(tx, self._ledger.sql, lane, params):
                    self._position(lane).advance([row, row])

    def claim_page(self, tx: Transaction, sql: Sql, params: Params, room: Room) -> Page:
        """Give entries to the next candidates, as far as there is room."""
        worthwhile = sql.ops.lookahead_pays and room.rows < self._draining.lookahead
        if self._lookahead or worthwhile or self._lane(tx, sql, room.rows).overflows(room.rows):
            candidates = fitting(self.head(tx, sql, params, room.rows), room)
            page = sql.ops.claim_candidates(tx, candidates, params)
            self.passed(page)
            return page
        began = time.monotonic()
        page = sql.ops.claim_page(tx, self._scan(sql), params | self._lane_params(), room)
        self._note_cost(began, found=bool(page.keys))
        has_more = room.rows == len(page.keys) < self._lanes.first.most
        self._read_all = not (has_more or page.trimmed)
        self._advance(page)
        return page

    def head(self, tx: Transaction, sql: Sql, params: Params, count: int) -> list[Candidate]:
        """Up to `count` of the next candidates, which stay the next until they are `passed`."""
        while not (self._lookahead or self.exhausted):
            lane = self._lane(tx, sql, count)
            limit = _SORTED_AHEAD if lane.sorts else max(count, self._draining.lookahead)
            began = time.monotonic()
            found = sql.ops.find(tx, self._scan(sql), params | self._lane_params(limit))
            self._note_cost(began, found=bool(found))
            singly = count == 1 < limit and len(found) <= self._draining.lookahead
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
        lane, cost = self._lanes.first, time.monotonic() - began - self._ledger.clock.round_trip
        self._pass.add_scan(lane, cost, from_top=self._position(lane).scan == "top", found=found)
