"""The ledger against a model of it, under any order of claims, outcomes, edits and time."""

import contextlib
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from looper import Backoff, GiveUp, Postpone
from looper.db.borrowed import BorrowedConnection
from looper.db.transaction import ORDINARY
from looper.delivery.outcome import outcome_of
from looper.ledger import renew, settle, write
from looper.ledger.claim import claim_batch
from looper.ledger.draft import Demand
from looper.ledger.ledger import Ledger
from looper.ledger.line import LineSearch
from looper.ledger.outcome import DELIVERED, RELEASED
from looper.ledger.recover import SUSPECT
from looper.ledger.write import Grant
from tests.chaos.shapes import Deleting, Plain, Statuses
from tests.ledger.model import (
    EXPIRY,
    GRACE,
    MAX_ATTEMPTS,
    WAIT,
    ClearedRow,
    Row,
    StatusRow,
    UntimedRow,
)
from tests.ledger.shapes import Clearing, Ordered

BACKOFF = Backoff(first=WAIT, factor=1, jitter=0)
ERRORS = {"fail": ValueError(), "postpone": Postpone(WAIT), "give up": GiveUp()}
SETTINGS = settings(
    stateful_step_count=40,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
picks = st.integers(0, 99)


@pytest.fixture(autouse=True)
def unhurried_claims(monkeypatch):
    """The model takes one claim to find everything, however busy the machine is."""
    monkeypatch.setattr("looper.ledger.search._PATIENCE", GRACE)


def stamp(at):
    return at and datetime.fromtimestamp(at, UTC).replace(tzinfo=None)


class Machine(RuleBasedStateMachine):
    def __init__(self, db, shape, model, ledger, clock):
        super().__init__()
        self.db, self.shape, self.model, self.ledger, self.clock = db, shape, model, ledger, clock
        self.rows, self.claims = {}, []

    @property
    def now(self):
        return self.clock[0]

    @initialize()
    def reset(self):
        self.db.execute("DELETE FROM mailings")
        self.db.execute(f"DELETE FROM {self.shape.ledger}")
        self.clock[0] = 1_900_000_000
        for _ in range(3):
            self.insert(0)

    @rule(offset=st.sampled_from([-5, 0, 15]))
    def insert(self, offset):
        key, at = len(self.rows) + 1, self.now + offset
        values = self.shape.new_row(key) | {"id": key, "body": "hi", "scheduled_at": stamp(at)}
        self.db.execute(self.shape.table.insert(), values)
        self.rows[key] = self.model(at, values.get("priority", 0))
        if "status" in values:
            self.rows[key].status = values["status"]

    @rule(steps=st.lists(st.sampled_from([3, 11, 21]), min_size=1, max_size=4))
    def time_passes(self, steps):
        for seconds in steps:
            self.clock[0] += seconds
            self.poll()

    @rule()
    def poll(self):
        """Claim everything, as a new process would."""
        search = LineSearch(self.ledger)
        batches = [claim_batch(search, Demand(100, thorough=True), abandon=id)]
        while search.suspects:
            batches.append(claim_batch(search, Demand(1, suspect=True), abandon=id))
        self.check_order([self.rows[key] for key in batches[0].keys])
        won = {key: batch for batch in batches for key in batch.keys}
        for key, row in self.rows.items():
            assert row.poll(self.now) == (key in won), (key, row)
            if key in won:
                batch, row.token = won[key], won[key].token
                doomed = row.deaths > SUSPECT and row.attempts > MAX_ATTEMPTS
                assert (key in batch.doomed) == doomed
                assert doomed or batch.attempts.get(key, 1) == row.attempts
                self.claims.append((key, batch.token, row.attempts))

    def check_order(self, rows):
        levels = [row.level for row in rows]
        assert levels == sorted(levels, reverse=True), rows
        # In a level that has new rows with no time, new rows and retries take turns.
        by_turns = {row.level for row in rows if row.is_fresh() and row.at is None}
        for fresh in (True, False):
            line = [row for row in rows if row.level not in by_turns or row.is_fresh() == fresh]
            assert line == sorted(line, key=self.model.place_in_line), (self.now, rows)

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def renew(self, pick):
        key, token, _ = self.claims[pick % len(self.claims)]
        self.ledger.run(lambda tx: renew.renew(self.ledger, {token: [key]}, tx))
        if (row := self.rows[key]).token == token:
            row.flagged, row.until = False, self.now + EXPIRY

    @precondition(lambda self: self.claims)
    @rule(pick=picks, how=st.sampled_from(["deliver", "deliver", "release", *ERRORS]))
    def settle(self, pick, how):
        key, token, attempt = self.claims.pop(pick % len(self.claims))
        outcome = {"deliver": DELIVERED, "release": RELEASED}.get(how)
        outcome = outcome or outcome_of(ERRORS[how], attempt, self.ledger, None)
        report = settle.settle(self.ledger, {key: outcome}, {key: Grant(token)}, ORDINARY)
        assert report.outage is None
        row = self.rows[key]
        assert (key in report.lost) == (row.token != token)
        if row.token == token:
            row.settle(how, self.now)

    @rule(pick=picks, offset=st.sampled_from([None, 0, 15]))
    def reschedule(self, pick, offset):
        key, at = pick % len(self.rows) + 1, None if offset is None else self.now + offset
        self.rows[key].reschedule(at)
        self.db.execute(self.shape.update(key, scheduled_at=stamp(at)))

    @rule(pick=picks)
    def application_marks(self, pick):
        self.rows[key := pick % len(self.rows) + 1].mark()
        self.db.execute(self.shape.mark(key))

    @invariant()
    def the_tables_match_the_model(self):
        marked = self.shape.delivered(self.db, self.rows, {})
        assert marked == {key for key, row in self.rows.items() if row.delivered}
        entries = self.db.execute(f"SELECT key_1, token, attempts FROM {self.shape.ledger}")
        assert set(entries) == {(k, r.token, r.attempts) for k, r in self.rows.items() if r.seen}


class StatusMachine(Machine):
    """The application writes the status too. Its send code may have lost its claim by then."""

    def write_status(self, key, status):
        self.rows[key].status = status
        self.db.execute(self.shape.update(key, status=status))

    def failed(self):
        return [key for key, row in self.rows.items() if row.status == "failed"]

    @precondition(lambda self: self.claims)
    @rule()
    def send_code_starts(self):
        for key, _, _ in self.claims:
            if self.rows[key].status in self.shape.waiting:
                self.write_status(key, "sending")

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def send_code_fails(self, pick):
        key, _, _ = self.claims[pick % len(self.claims)]
        if not self.rows[key].delivered:
            self.write_status(key, "failed")

    @precondition(failed)
    @rule(pick=picks, status=st.sampled_from(Statuses.waiting))
    def retry_button(self, pick, status):
        self.write_status(self.failed()[pick % len(self.failed())], status)

    @invariant()
    def the_statuses_match_the_model(self):
        rows = self.db.execute("SELECT id, status, delivered_at IS NOT NULL FROM mailings")
        assert set(rows) == {(key, row.status, row.delivered) for key, row in self.rows.items()}


# Each shape's table, machine, model of a row, and number of examples on each database.
SHAPES = {
    "plain": (Plain, Machine, Row, 60),
    "delete": (Deleting, Machine, Row, 10),
    "status": (Statuses, StatusMachine, StatusRow, 20),
    "clear": (Clearing, Machine, ClearedRow, 8),
    "ordered": (Ordered, Machine, UntimedRow, 8),
}


def run_machine(db, name, examples=None):
    shape_class, machine, model, usual = SHAPES[name]
    shape, clock = shape_class(db.kind), [0]
    shape.create(db)
    with contextlib.closing(BorrowedConnection(db.engine, lambda: float(clock[0]))) as link:
        ledger = Ledger(link, shape.outbox(lease=30, max_attempts=MAX_ATTEMPTS, backoff=BACKOFF))

        @seed(f"{name} on {db.kind}")  # so that each database adds examples of its own
        def new_machine():
            return machine(db, shape, model, ledger, clock)

        chosen = settings(SETTINGS, max_examples=examples or usual)
        run_state_machine_as_test(new_machine, settings=chosen)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_ledger_behaves_as_its_model(empty, shape):
    run_machine(empty, shape)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("broken", ["fencing", "renewal"])
def test_the_model_notices_sabotage(empty, monkeypatch, broken):
    if broken == "renewal":
        monkeypatch.setattr(renew, "renew", lambda *_: None)
    else:
        fenced = settle.settle

        def unfenced(ledger, outcomes, grants, deadline):
            holders = {entry.key_1: Grant(entry.token) for entry in empty.entries() if entry.token}
            return fenced(ledger, outcomes, grants | holders, deadline)

        monkeypatch.setattr(settle, "settle", unfenced)
    with pytest.raises((AssertionError, ExceptionGroup)):
        run_machine(empty, "plain")


@pytest.mark.only("sqlite")
def test_the_model_notices_a_running_row_that_loses_its_entry(empty, monkeypatch):
    monkeypatch.setattr(
        write._Plan, "_start_afresh", lambda plan, entry: plan._forgotten.append(entry.key)
    )
    with pytest.raises((AssertionError, ExceptionGroup)):
        run_machine(empty, "status", examples=400)  # it stops at the first that fails
