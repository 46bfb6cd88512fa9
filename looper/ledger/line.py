"""Fill a claim from one line, which merges the table's new rows with the ledger's due entries."""

import math
import time
from collections import deque

from looper.db.dialects.base.ops import Candidate, Oversize, Page, fitting
from looper.db.transaction import Transaction
from looper.db.types import Key, Params
from looper.ledger import idle
from looper.ledger.draft import Demand, Draft
from looper.ledger.existing import Taken, claim_contested, claim_existing
from looper.ledger.late import LateRows
from looper.ledger.ledger import Ledger
from looper.ledger.scan import Scanner
from looper.ledger.search import Search
from looper.ledger.throttle import Draining, Throttle

_OVERLAPPING = 2  # claims before this one that may have yet to commit
_LOCK_PAUSES = (0.002, 0.01, 0.03, 0.06)
_MOST_WASTED, _LOSS_ROUND_TRIPS = 0.01, 6


class LineSearch(Search):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._draining = Draining()
        self._scanner = Scanner(ledger, self._draining)
        self._late = LateRows(ledger, self._scanner)
        self._tokens: deque[int] = deque(maxlen=_OVERLAPPING)

    def _fill(self, tx: Transaction, draft: Draft, demand: Demand) -> None:
        draft.earlier_tokens = tuple(self._tokens)
        self._tokens.append(draft.token)
        self._draining.claim_begins(time.monotonic(), self.ledger.clock.distance)
        exact = self._pass(tx, draft, exact=False)
        if demand.thorough and not (exact or draft.keys or draft.cut_short):
            self._pass(tx, draft, exact=True)
        if demand.thorough and not self.suspects:
            self._outwait_locks(tx, draft)
        self._late.after_claim(tx, draft)
        self._draining.claim_ends(time.monotonic(), filled=not draft.room.rows)

    def _pass(self, tx: Transaction, draft: Draft, *, exact: bool) -> bool:
        """Returns whether it looked everywhere, which it does if `exact` or if that is cheap."""
        ledger, scanner = self.ledger, self._scanner
        floor, now = self._draining.floor, math.inf if exact else time.monotonic()
        from_top = exact or self.starts_from_top
        # A part of the floor, so that a row of a higher level starts within all of it.
        restart = scanner.has_lanes and scanner.returns.first_lane.next_run(floor / 5) <= now
        with_retries = self.retries.throttle.next_run(floor) <= now
        with_spelling = self.spelling.check(tx, now, floor)
        with_clock = exact or not self._draining.begun
        self._now = ledger.clock.now(tx, within=0 if with_clock else max(floor, 1))
        params = ledger.window(tx, self._now) | draft.lease(ledger)
        if with_retries:
            draft.locked_others |= self.retries.scan(tx, draft.sql, params)
        scanner.begin(from_top=from_top, from_first_lane=restart, mixed=self.spelling.mixed)
        try:
            while draft.room.rows and self._step(tx, draft, params, with_retries):
                pass
        except Oversize:
            if not draft.keys:
                raise
        scanner.end(tx, params)
        return from_top and with_retries and with_spelling and with_clock

    def _step(self, tx: Transaction, draft: Draft, params: Params, just_scanned: bool) -> bool:
        """Claim one page. Returns whether there may be more."""
        scanner, before, began = self._scanner, len(draft.keys), time.monotonic()
        due = self.retries.head(draft.room.rows)
        if (scanner.exhausted and not due) or self._must_commit(draft):
            return False
        if due:
            page, outrun = self._claim_with_retries(tx, draft, params, due)
        else:
            page = scanner.claim_page(tx, draft.sql, params, draft.room)
            outrun = self._add(tx, draft, page, page.keys).outrun
        draft.locked_others |= outrun
        if len(draft.keys) - before < len(page.keys) / 2:
            self._note_loss(draft, time.monotonic() - began, to_a_rival=outrun)
        if len(draft.keys) == before:
            scanner.won_nothing(page)
            if due and (outrun or not just_scanned):
                self.retries.forget()  # rivals have taken these, and so most of the rest
                draft.cut_short |= outrun
        return True

    def _note_loss(self, draft: Draft, seconds: float, *, to_a_rival: bool) -> None:
        """Where scans take no locks, rivals find the same rows, and a race only slows them."""
        draft.wasted += seconds - _LOSS_ROUND_TRIPS * self.ledger.clock.distance
        if to_a_rival and draft.wasted > _MOST_WASTED:
            draft.gave_way = draft.cut_short = True

    def _claim_with_retries(
        self, tx: Transaction, draft: Draft, params: Params, due: list[Candidate]
    ) -> tuple[Page, bool]:
        """Returns the page of new rows, and whether a rival got to any row first."""
        room = draft.room
        turns = self.retries.in_line(tx, due, self._scanner.head(tx, draft.sql, params, room.rows))
        turns = turns[: len(fitting([turn.candidate for turn in turns], room))]
        retried = [turn.candidate for turn in turns if turn.is_retry]
        new = [turn.candidate for turn in turns if not turn.is_retry]
        page = draft.sql.ops.claim_candidates(tx, new, params)
        self._scanner.passed(page)
        self.retries.passed(turns)
        draft.size += sum(each.size for each in retried)
        taken = self._add(tx, draft, page, [turn.candidate.key for turn in turns])
        # A retry that has lost its entry has been delivered by a rival.
        return page, taken.outrun or any(each.key in taken.unentered for each in retried)

    def _add(self, tx: Transaction, draft: Draft, page: Page, keys: list[Key]) -> Taken:
        """Add the rows to the claim. Unless all got new entries, look at each one's entry."""
        draft.size += page.size
        taken = Taken(keys)
        if page.won < len(page.keys):
            self._draining.end()  # with rivals about, what was read ahead goes stale at once
            taken = claim_contested(self.ledger, tx, draft, keys, self.suspects)
        elif page.won < len(keys):
            taken = claim_existing(self.ledger, tx, draft, keys, self.suspects)
        elif page.rows is not None:
            draft.add_rows(page.rows)
        draft.keys += taken.won
        return taken

    def _outwait_locks(self, tx: Transaction, draft: Draft) -> None:
        """Give a free row that is locked a moment: it may only be another outbox's claim."""
        for pause in _LOCK_PAUSES:
            if draft.keys or draft.cut_short or self.top.costly:
                return
            window = self.ledger.window(tx, self._now)
            if not idle.has_free_row(tx, draft.sql, self._scanner.visited, window):
                return
            time.sleep(pause)
            self._pass(tx, draft, exact=True)

    def _seconds_to_next(self, tx: Transaction, horizon: float) -> float:
        scanner, mixed = self._scanner, self.spelling.mixed
        if scanner.has_lanes and scanner.returns.first_lane.costly:
            return horizon
        return idle.seconds_to_next(self.ledger, tx, scanner.visited, self._now, horizon, mixed)

    @property
    def top(self) -> Throttle:
        return self._scanner.returns.top

    @property
    def starts_from_top(self) -> bool:
        # Later, if that would throw away what was read ahead.
        floor = self._draining.floor * (2 if self._scanner.has_read_ahead else 1)
        return self.top.next_run(floor) <= time.monotonic()

    def rewind(self) -> None:
        with self.lock:
            super().rewind()
            self._scanner.rewind()

    def _throttles(self) -> list[Throttle]:
        lanes = [self._scanner.returns.first_lane] if self._scanner.has_lanes else []
        return super()._throttles() + lanes
