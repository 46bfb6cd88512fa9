"""Where each group's next rows come from: its head, its retries, or a scan of its own."""

import itertools
import time
from collections import deque
from collections.abc import Collection, Sequence

from looper.db.dialects.base.flow import GroupPage
from looper.db.dialects.base.ops import Candidate, Page
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Key, Params
from looper.ledger.groups import order
from looper.ledger.groups.heads import Heads
from looper.ledger.groups.rota import Group
from looper.ledger.ledger import Ledger
from looper.ledger.retries import Retries, in_line
from looper.ledger.scan import Scanner
from looper.ledger.sql import Sql
from looper.ledger.throttle import Draining, Throttle
from looper.table.marks import NEVER

_SLOW_SECONDS, _SLOW_SECONDS_A_ROW = 0.005, 0.00002
_DEEP, _MOST_DEEP = 1000, 32


class GroupRetries(Retries):
    """Owns the due entries of each group."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.due: dict[str, deque[Candidate]] = {}
        self.groups: list[Group] = []  # for the rota to take

    def _keep(self, rows: Sequence[DriverRow]) -> None:
        self.due, self.groups = {}, []
        for key, position, size, group, *values in rows:
            if group not in self.due:
                self.due[group] = deque()
                self.groups.append(Group(group, tuple(values)))
            self.due[group].append(Candidate(key, position, size))

    def forget(self) -> None:
        super().forget()
        self.due = {}


class Sources:
    """Owns a scanner for each *deep* group: one with many waiting rows ahead of its free ones."""

    def __init__(self, ledger: Ledger, retries: GroupRetries) -> None:
        self._ledger, self.retries = ledger, retries
        self._heads: dict[tuple[bool, bool], Heads] = {}
        self._deep: dict[str, Scanner | None] = {}
        self._counts = Throttle(cheap=0.001, longest=600, samples=1, rest=20)
        self._scanned: dict[str, list[Candidate]] = {}
        self.exact = self.mixed = False

    def next_rows(
        self, tx: Transaction, sql: Sql, groups: Sequence[Group], count: int, window: Params
    ) -> dict[Group, list[Candidate]]:
        """Up to `count` for each group, in order. They stay the next until they are `passed`."""
        new = self._from_heads(
            tx, sql, [g for g in groups if g.id not in self._deep], count, window
        )
        if self._ledger.spec.in_order:
            unfinished = order.unfinished(tx, sql, [group.id for group in groups], window)
            new |= {group: [candidate] for group, candidate in unfinished.items()}
            return {group: new.get(group.id, []) for group in groups}
        deep = [group for group in groups if group.id in self._deep]
        self._scanned = {group.id: self._scan(tx, sql, group, count, window) for group in deep}
        return self._with_retries(tx, groups, new | self._scanned, count)

    def claim_at_once(
        self, tx: Transaction, sql: Sql, groups: Sequence[Group], count: int, params: Params
    ) -> GroupPage | None:
        """The short way, for groups that have only new rows, and where the database has one."""
        # In order, a row that its handler left at `running` may be ahead of the pending ones.
        may_be_unfinished = self._ledger.spec.in_order and sql.target.mark.running != NEVER
        if may_be_unfinished or any(map(self.has_more, groups)):
            return None
        began = time.monotonic()
        if page := self._heads_for(sql).claim(tx, groups, count, params):
            self._note_cost(tx, sql, began, len(page.keys))
        return page

    def passed(self, group: Group, keys: Collection[Key]) -> None:
        """Move past the rows that have been tried."""
        due = self.retries.due.get(group.id, deque())
        while due and due[0].key in keys:
            due.popleft()
        if scanner := self._deep.get(group.id):
            found = self._scanned.pop(group.id, [])
            tried = list(itertools.takewhile(lambda each: each.key in keys, found))
            scanner.passed(Page([each.key for each in tried], tried[-2:], 0, 0))

    def has_more(self, group: Group) -> bool:
        """Whether it may have rows beyond a run that came out short."""
        return group.id in self._deep or bool(self.retries.due.get(group.id))

    def rewind(self) -> None:
        for scanner in filter(None, self._deep.values()):
            scanner.rewind()

    def _from_heads(
        self, tx: Transaction, sql: Sql, groups: Sequence[Group], count: int, window: Params
    ) -> dict[str, list[Candidate]]:
        began = time.monotonic()
        found = self._heads_for(sql).read(tx, groups, count, window)
        self._note_cost(tx, sql, began, sum(map(len, found.values())))
        return found

    def _heads_for(self, sql: Sql) -> Heads:
        if (which := (sql.bare, self.mixed)) not in self._heads:
            # A test's ledger may be a temporary table, which some servers open once in a query.
            by_index = sql.target.indexes.ordered and not self._ledger.transactor.borrowed
            self._heads[which] = Heads(sql, mixed=self.mixed, by_index=by_index)
        return self._heads[which]

    def _note_cost(self, tx: Transaction, sql: Sql, began: float, rows: int) -> None:
        cost = time.monotonic() - began - self._ledger.clock.round_trip
        slow = cost > _SLOW_SECONDS + _SLOW_SECONDS_A_ROW * rows
        if slow and not self._ledger.spec.in_order and self._counts.next_run(1) <= began:
            self._find_deep(tx, sql)

    def _find_deep(self, tx: Transaction, sql: Sql) -> None:
        began = time.monotonic()
        rows = tx.rows(
            f"SELECT group_id FROM {sql.ledger} WHERE token IS NULL GROUP BY group_id "
            f"HAVING count(*) > {_DEEP} ORDER BY count(*) DESC LIMIT {_MOST_DEEP}"
        )
        self._deep = {group: self._deep.get(group) for (group,) in rows}
        self._counts.ran(began, time.monotonic(), self._ledger.clock.round_trip)

    def _scan(
        self, tx: Transaction, sql: Sql, group: Group, count: int, window: Params
    ) -> list[Candidate]:
        pin = sql.target.table.grouping.pin(group.values)
        scanner = self._deep[group.id] or Scanner(self._ledger, Draining(), pin)
        self._deep[group.id], returns, now = scanner, scanner.returns, time.monotonic()
        scanner.begin(
            from_top=self.exact or returns.top.next_run() <= now,
            from_first_lane=scanner.has_lanes and returns.first_lane.next_run() <= now,
            mixed=self.mixed,
        )
        found = scanner.head(tx, sql, window, count)
        scanner.end(tx, window)
        return found

    def _with_retries(
        self, tx: Transaction, groups: Sequence[Group], new: dict[str, list[Candidate]], count: int
    ) -> dict[Group, list[Candidate]]:
        retries, schedule = self.retries, self._ledger.target.schedule
        runs = {group: new.get(group.id, []) for group in groups}
        due = {g: list(itertools.islice(d, count)) for g in groups if (d := retries.due.get(g.id))}
        keys = [each.key for group, some in due.items() for each in (*some, *runs[group])]
        places = retries.places(tx, keys) if keys else {}
        for group, some in due.items():
            firsts = runs[group]
            timed = schedule and all(each.position is not None for each in firsts)
            instant = schedule.instant if schedule and timed and firsts else None
            turns = in_line(some, firsts, instant, group.retry_went_last, places)
            run = {turn.candidate.key: turn.candidate for turn in turns}
            if len(firsts) < count and group.id not in self._deep:  # no new row can come between
                run |= {each.key: each for each in some if each.key not in run}
            group.retry_went_last = turns[0].is_retry
            runs[group] = list(run.values())[:count]
        return runs
