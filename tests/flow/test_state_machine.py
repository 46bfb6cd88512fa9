"""Groups and limits against a model, under any order of claims, outcomes, edits and time."""

import contextlib

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test

from looper import Limit
from looper.db.borrowed import BorrowedConnection
from looper.db.dialects.base.ops import Candidate
from looper.ledger.admission import Capacity
from looper.ledger.claim import claim_batch
from looper.ledger.draft import Demand
from looper.ledger.flow.usage import Usage
from looper.ledger.groups import order
from looper.ledger.groups.heads import Heads
from looper.ledger.groups.search import GroupSearch
from looper.ledger.ledger import Ledger
from tests.chaos.shapes import Tenants
from tests.ledger.model import GRACE, MAX_ATTEMPTS, Row
from tests.ledger.test_state_machine import BACKOFF, SETTINGS, Machine, picks

RUNNING, IN_A_GROUP = 3, 2


class FlowMachine(Machine):
    """A row has a `group`, and a held one the group that it was `claimed_in`."""

    @rule(offset=st.sampled_from([-30, -5, 0, 15]))
    def insert(self, offset):
        super().insert(offset)
        key = len(self.rows)
        self.move(key - 1, [None, 1, 1, 2, 3][key % 5])

    @rule(pick=picks, group=st.sampled_from([None, 1, 2]))
    def move(self, pick, group):
        self.rows[key := pick % len(self.rows) + 1].group = group
        self.db.execute(self.shape.update(key, tenant=group))

    def is_wanted(self, row):
        return not row.delivered and row.is_due(self.now)

    def is_waiting(self, row):
        return not (row.token or row.is_fresh()) and row.until > self.now

    def calls(self):
        """The group of each call that may be under way."""
        rows = [(key, row) for key, row in self.rows.items() if row.token]
        live = [(k, r) for k, r in rows if r.until > self.now - GRACE or self.is_wanted(r)]
        in_order = self.ledger.spec.in_order
        return [g for _, g in {(r.token if in_order else k, r.claimed_in) for k, r in live}]

    def may_start(self, group):
        """The rows of a group that a claim could take, and how many of them."""
        rows = [(k, r) for k, r in self.rows.items() if r.group == group and self.is_wanted(r)]
        if not self.ledger.spec.in_order:
            free = [key for key, row in rows if not (row.token or self.is_waiting(row))]
            return free, IN_A_GROUP - self.calls().count(group)
        if group in self.calls() or any(self.is_waiting(row) for _, row in rows):
            return [], 0
        line = sorted(rows, key=lambda each: (each[1].at, each[0]))
        end = next((n for n, (_, row) in enumerate(line) if row.token), len(line))
        return [key for key, _ in line[:end]], end

    @rule()
    def poll(self):
        """Claim a few rows, as a new process would."""
        search, capacity = GroupSearch(self.ledger), Capacity(run=2)
        for row in filter(self.is_wanted, self.rows.values()):
            row.expire(self.now)
        won = self.check(claim_batch(search, Demand(4, thorough=True, capacity=capacity), id))
        while search.suspects:
            won += self.check(claim_batch(search, Demand(1, suspect=True, capacity=capacity), id))
        if not won and len(self.calls()) < RUNNING:  # so no slot has leaked
            for rows, count in map(self.may_start, {row.group for row in self.rows.values()}):
                assert not rows or count <= 0, self.rows

    def check(self, batch):
        before = len(self.calls())
        for group in {self.rows[key].group for key in batch.keys}:
            taken = [key for key in batch.keys if self.rows[key].group == group]
            rows, count = self.may_start(group)
            assert len(taken) <= count and set(taken) <= set(rows), (taken, self.rows)
            assert taken == rows[: len(taken)] or not self.ledger.spec.in_order
        for key in batch.keys:
            row = self.rows[key]
            assert row.poll(self.now)
            row.token, row.claimed_in = batch.token, row.group
            self.claims.append((key, batch.token, row.attempts))
        assert len(self.calls()) <= max(RUNNING, before)
        return len(batch.keys)


def run_machine(db, in_order, examples):
    shape, clock = Tenants(db.kind), [0]
    shape.create(db)
    options = {"in_order": True} if in_order else {"group_limit": Limit(running=IN_A_GROUP)}
    options |= {"limit": Limit(running=RUNNING), "max_attempts": MAX_ATTEMPTS, "backoff": BACKOFF}
    with contextlib.closing(BorrowedConnection(db.engine, lambda: float(clock[0]))) as link:
        ledger = Ledger(link, shape.outbox(**options))
        link.borrowed = False  # so that it goes by the index, as a worker does

        @seed(f"{in_order} on {db.kind}")
        def new_machine():
            return FlowMachine(db, shape, Row, ledger, clock)

        run_state_machine_as_test(new_machine, settings=settings(SETTINGS, max_examples=examples))


@pytest.mark.parametrize("in_order", [True, False])
def test_claims_are_as_the_model_allows(empty, in_order):
    run_machine(empty, in_order, examples=10)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("broken", ["limit", "order", "leak"])
def test_the_model_notices_sabotage(empty, monkeypatch, broken):
    if broken == "order":
        monkeypatch.setattr(order, "blocked", lambda *_: set())
        monkeypatch.setattr(Heads, "_run", lambda _, rows: [Candidate(*row[:3]) for row in rows])
    else:
        monkeypatch.setattr(Usage, "room", lambda *_: 99 if broken == "limit" else 0)
    with pytest.raises((AssertionError, ExceptionGroup)):
        run_machine(empty, broken == "order", examples=300)
