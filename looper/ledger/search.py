"""Fill one claim, from the table's new rows and the ledger's due entries."""

import contextlib
import math
import threading
import time

from looper.db.dialects.base.ops import Oversize, Page, fitting
from looper.db.transaction import Deadline, Transaction
from looper.db.types import Key, Params
from looper.ledger.draft import Draft
from looper.ledger.existing import Suspects, claim_existing
from looper.ledger.ledger import Ledger
from looper.ledger.recover import sweep
from looper.ledger.retries import Retries
from looper.ledger.scan import Scanner
from looper.ledger.throttle import Streak, Throttle

_LOCK_PAUSES = (0.002, 0.01, 0.03, 0.06)
_PATIENCE, _PATIENCE_ROUND_TRIPS = 0.1, 10


class Search:
    """Owns what one process remembers between claims. Hold `lock` to fill a claim."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.lock = threading.RLock()
        self.suspects: Suspects = {}
        self._streak = Streak()
        self.scanner = Scanner(ledger, self._streak)
        self.retries = Retries(ledger)
        self._sql = ledger.sql
        self._now = 0.0  # the database's time, at the last pass
        self._sweep_at = self._commit_by = -math.inf

    def fill(self, tx: Transaction, draft: Draft, *, thorough: bool) -> None:
        """Claim as many rows as there is room for.

        If `thorough`, none means that none is free, unless the claim was cut short.
        """
        if self._sql is not self.ledger.sql:
            self._sql = self.ledger.sql
            self.rewind()
        self._streak.claim_begins(time.monotonic())
        patience = _PATIENCE + _PATIENCE_ROUND_TRIPS * self.ledger.clock.round_trip
        self._commit_by = time.monotonic() + min(patience, self.ledger.grace / 2)
        exact = self._pass(tx, draft, exact=False)
        if thorough and not (exact or draft.keys or draft.cut_short):
            self._pass(tx, draft, exact=True)
        if thorough and not self.suspects:
            self._outwait_locks(tx, draft)
        self._streak.claim_ends(time.monotonic(), filled=not draft.room.rows)

    def _pass(self, tx: Transaction, draft: Draft, *, exact: bool) -> bool:
        """Returns whether it looked everywhere, which it does if `exact` or if that is cheap."""
        ledger, scanner = self.ledger, self.scanner
        floor, now = self._streak.floor, math.inf if exact else time.monotonic()
        # Later, if that would throw away what was read ahead.
        from_top = scanner.top.next_run(2 * floor if scanner.has_read_ahead else floor) <= now
        # Half the floor, so that a row of a higher level starts within all of it.
        from_first_lane = scanner.has_lanes and scanner.first_lane.next_run(floor / 2) <= now
        with_retries = self.retries.throttle.next_run(floor) <= now
        with_spelling = not scanner.spellings_vary or scanner.spelling.next_run(floor) <= now
        with_clock = exact or not self._streak.begun
        if with_spelling and scanner.spellings_vary:
            scanner.check_spelling(tx)
        self._now = ledger.clock.now(tx, within=0 if with_clock else 0.1)
        params = ledger.window(tx, self._now) | ledger.lease(draft.token)
        if with_retries:
            draft.recovering |= self.retries.scan(tx, draft.sql, params)
        scanner.begin(from_top=from_top, from_first_lane=from_first_lane)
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
        scanner, room, before = self.scanner, draft.room, len(draft.keys)
        due = self.retries.head(room.rows)
        if scanner.exhausted and not due:
            return False
        if draft.holds_locks and time.monotonic() > self._commit_by:
            # Until the commit, others' marks and renewals wait, and its own leases run down.
            draft.cut_short = True
            return False
        if due:
            turns = self.retries.in_line(tx, due, scanner.head(tx, draft.sql, params, room.rows))
            turns = turns[: len(fitting([turn.candidate for turn in turns], room))]
            new = [turn.candidate for turn in turns if not turn.is_retry]
            page = draft.sql.ops.claim_candidates(tx, new, params)
            scanner.passed(page)
            self.retries.passed(turns)
            draft.size += sum(turn.candidate.size for turn in turns if turn.is_retry)
            self._add(tx, draft, page, [turn.candidate.key for turn in turns])
            # A retry that has lost its entry has been delivered by a rival.
            draft.outrun |= any(t.is_retry and t.candidate.key in draft.unentered for t in turns)
        else:
            page = scanner.claim_page(tx, draft.sql, params, room)
            self._add(tx, draft, page, page.keys)
        if len(draft.keys) == before:
            scanner.won_nothing(page)
            if due and (draft.outrun or not just_scanned):
                self.retries.forget()  # rivals have taken these, and so most of the rest
                draft.cut_short |= draft.outrun
        return True

    def _add(self, tx: Transaction, draft: Draft, page: Page, keys: list[Key]) -> None:
        """Add the rows to the claim. Unless all got new entries, look at each one's entry."""
        draft.size += page.size
        if page.won < len(page.keys):
            self._streak.end()  # with rivals about, what was read ahead goes stale at once
        if page.won < len(keys):
            keys = claim_existing(self.ledger, tx, draft, keys, self.suspects)
        elif page.rows is not None and len(draft.rows) == len(draft.keys):
            with contextlib.suppress(Exception):  # the load will find the row that is at fault
                draft.rows += draft.sql.target.rows.decode(page.rows)
        draft.keys += keys

    def _outwait_locks(self, tx: Transaction, draft: Draft) -> None:
        """Give a free row that is locked a moment: it may only be another outbox's claim."""
        for pause in _LOCK_PAUSES:
            params = self.ledger.window(tx, self._now)
            over = draft.keys or draft.cut_short
            if over or not self.scanner.sees_free_row(tx, draft.sql, params):
                return
            time.sleep(pause)
            self._pass(tx, draft, exact=True)

    def rewind(self) -> None:
        """Have the next claim start from the top."""
        with self.lock:
            self.scanner.rewind()
            self.retries.forget()

    def expect(self, delay: float) -> None:
        """A row that this process let go of will be free after `delay`."""
        at = time.monotonic() + delay
        self.retries.throttle.want(at)
        if delay <= 0:
            self.scanner.top.want(at)  # it may have no entry left

    def note_write(self) -> None:
        """For a watcher that sees every write: between writes, a second look finds nothing new."""
        for throttle in self._throttles():
            throttle.note_write(time.monotonic())

    def _throttles(self) -> list[Throttle]:
        scanner = self.scanner
        throttles = [scanner.top, self.retries.throttle]
        throttles += [scanner.spelling] if scanner.spellings_vary else []
        return throttles + ([scanner.first_lane] if scanner.has_lanes else [])

    def next_due(self, horizon: float, deadline: Deadline) -> float:
        """Seconds until a claim may next find something, at most `horizon`."""

        def look(tx: Transaction) -> float:
            self.retries.look_ahead(tx, self._now)
            elapsed = self.ledger.clock.now(tx) - self._now
            return time.monotonic() + self.scanner.seconds_to_next(tx, self._now, horizon) - elapsed

        soonest = min(
            self.ledger.run(look, deadline), *(t.next_needed() for t in self._throttles())
        )
        return max(0.0, min(soonest - time.monotonic(), horizon))

    def tidy(self, deadline: Deadline) -> None:
        """Sweep the ledger, if it is time to."""
        started = time.monotonic()
        if started >= self._sweep_at:
            self._sweep_at = started + 60
            more = self.ledger.run(lambda tx: sweep(self.ledger, tx), deadline)
            cost = time.monotonic() - started
            self._sweep_at = started + (10 * cost if more else 60 + 500 * cost)
