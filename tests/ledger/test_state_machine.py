"""The ledger against a model of it, under any order of claims, outcomes, edits and time."""

import itertools
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from looper import Backoff, GiveUp, Outbox, Postpone
from looper.db.borrowed import BorrowedConnection
from looper.db.transaction import ORDINARY
from looper.delivery.outcome import outcome_of
from looper.ledger import renew, settle
from looper.ledger.claim import Demand, claim_batch
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import DELIVERED, RELEASED
from looper.ledger.recover import SUSPECT
from looper.ledger.search import Search
from looper.ledger.write import Grant
from tests.support import LEDGER, mailings

OUTBOX = Outbox("mailings", lease=30, max_attempts=3, backoff=Backoff(first=7, factor=1, jitter=0))
EXPIRY, GRACE, NEVER = 20, 10, float("inf")
ERRORS = {"fail": ValueError(), "postpone": Postpone(7), "give up": GiveUp()}
SETTINGS = settings(
    max_examples=60,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
picks = st.integers(0, 99)


@dataclass
class Row:
    at: int | None
    delivered: bool = False
    # What its entry should say. `seen` is None when it should have none.
    seen: int | None = None
    token: int | None = None
    until: float = 0
    flagged: bool = False
    attempts: int = 0
    deaths: int = 0

    def place_in_line(self):
        """A dead holder's rows go first. The others go by when they last became due."""
        if self.token or (self.deaths and self.seen == self.at):
            return 0
        return self.until if self.seen == self.at else self.at

    def forget(self):
        vars(self).update(vars(Row(self.at, self.delivered)))


def machine_for(db):
    clock = [0]
    link = BorrowedConnection(db.engine, lambda: float(clock[0]))
    ledger = Ledger(link, OUTBOX)

    def stamp(at):
        return at and datetime.fromtimestamp(at, UTC).replace(tzinfo=None)

    class Machine(RuleBasedStateMachine):
        @initialize()
        def reset(self):
            db.execute("DELETE FROM mailings")
            db.execute(f"DELETE FROM {LEDGER}")
            clock[0] = 1_900_000_000
            self.rows, self.claims, self.keys = {}, [], itertools.count(1)
            for _ in range(3):
                self.insert(0)

        @rule(offset=st.sampled_from([-5, 0, 15]))
        def insert(self, offset):
            self.rows[key := next(self.keys)] = Row(clock[0] + offset)
            db.add(id=key, at=stamp(clock[0] + offset))

        @rule(steps=st.lists(st.sampled_from([3, 11, 21]), min_size=1, max_size=4))
        def time_passes(self, steps):
            for seconds in steps:
                clock[0] += seconds
                self.poll()

        @rule()
        def poll(self):
            """Claim everything, as a new process would."""
            now, search = clock[0], Search(ledger)
            batches = [claim_batch(search, Demand(100, thorough=True), abandon=id)]
            while search.suspects:
                batches.append(claim_batch(search, Demand(1, suspect=True), abandon=id))
            places = {key: row.place_in_line() for key, row in self.rows.items()}
            won = {key: batch for batch in batches for key in batch.keys}
            for key, row in self.rows.items():
                assert self.expect_claim(row, now) == (key in won), (key, row)
                if key in won:
                    batch, row.token = won[key], won[key].token
                    assert (key in batch.doomed) == (row.deaths > SUSPECT and row.attempts > 3)
                    assert key in batch.doomed or batch.attempts.get(key, 1) == row.attempts
                    self.claims.append((key, batch.token, row.attempts))
            order = [places[key] for key in batches[0].keys]
            assert order == sorted(order)

        def expect_claim(self, row, now):
            if row.delivered or row.at is None or row.at > now:
                return False
            if row.token and row.until <= now and not row.flagged:
                row.flagged, row.until = True, now + GRACE
            elif row.token and row.until <= now:
                row.until = now + (7 if row.deaths > SUSPECT else 0)
                row.token, row.flagged, row.deaths = None, False, row.deaths + 1
            if not row.token and row.seen != row.at:
                row.forget()
            if row.token or row.until > now:
                return False
            row.seen, row.until, row.attempts = row.at, now + EXPIRY, row.attempts + 1
            return True

        @precondition(lambda self: self.claims)
        @rule(pick=picks)
        def renew(self, pick):
            key, token, _ = self.claims[pick % len(self.claims)]
            ledger.run(lambda tx: renew.renew(ledger, {token: [key]}, tx))
            if (row := self.rows[key]).token == token:
                row.flagged, row.until = False, clock[0] + EXPIRY

        @precondition(lambda self: self.claims)
        @rule(pick=picks, how=st.sampled_from(["deliver", "deliver", "release", *ERRORS]))
        def settle(self, pick, how):
            key, token, attempt = self.claims.pop(pick % len(self.claims))
            outcome = {"deliver": DELIVERED, "release": RELEASED}.get(how)
            outcome = outcome or outcome_of(ERRORS[how], attempt, ledger, None)
            report = settle.settle(ledger, {key: outcome}, {key: Grant(token)}, ORDINARY)
            assert report.outage is None
            row, now = self.rows[key], clock[0]
            assert (key in report.lost) == (row.token != token)
            if row.token != token:
                return
            row.token, row.flagged = None, False
            if how == "deliver":
                row.delivered |= row.at == row.seen or (row.at or 0) <= now
            if row.delivered or how == "deliver" or (how == "release" and attempt == 1):
                row.forget()
            elif how == "release":
                row.attempts, row.until = attempt - 1, now
            else:
                parked = how == "give up" or (how == "fail" and attempt >= 3)
                row.attempts -= how == "postpone"
                row.until, row.deaths = NEVER if parked else now + 7, 0
                row.seen = row.at or -1

        @rule(pick=picks, offset=st.sampled_from([None, 0, 15]))
        def reschedule(self, pick, offset):
            key = pick % len(self.rows) + 1
            self.rows[key].at = None if offset is None else clock[0] + offset
            db.edit(key, scheduled_at=stamp(self.rows[key].at))

        @rule(pick=picks)
        def application_marks(self, pick):
            self.rows[key := pick % len(self.rows) + 1].delivered = True
            db.edit(key, delivered_at=stamp(clock[0]))

        @invariant()
        def the_tables_match_the_model(self):
            marked = {row.id for row in db.execute(mailings.select()) if row.delivered_at}
            assert marked == {key for key, row in self.rows.items() if row.delivered}
            entries = {e.key_1: (e.token, e.attempts) for e in db.entries()}
            assert entries == {k: (r.token, r.attempts) for k, r in self.rows.items() if r.seen}

    return Machine, link


def test_the_ledger_behaves_as_its_model(db):
    machine, link = machine_for(db)
    try:
        run_state_machine_as_test(machine, settings=SETTINGS)
    finally:
        link.close()


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("broken", ["fencing", "renewal"])
def test_the_model_notices_sabotage(db, monkeypatch, broken):
    if broken == "renewal":
        monkeypatch.setattr(renew, "renew", lambda *_: None)
    else:
        fenced = settle.settle

        def unfenced(ledger, outcomes, grants, deadline):
            holders = {entry.key_1: Grant(entry.token) for entry in db.entries() if entry.token}
            return fenced(ledger, outcomes, grants | holders, deadline)

        monkeypatch.setattr(settle, "settle", unfenced)
    with pytest.raises((AssertionError, ExceptionGroup)):
        test_the_ledger_behaves_as_its_model(db)
