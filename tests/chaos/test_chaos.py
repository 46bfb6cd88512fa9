"""Short chaos runs, and proof that their checker can fail."""

import pytest

from tests.chaos.check import Fault, Run, explain
from tests.chaos.run import FAMILY_FAULTS, Chaos, faults_for


def survive(db, folder, shape, rows, stretch):
    """Inflict each fault once."""
    # A long lease, as other tests are taking their share of the machine.
    chaos, kinds = Chaos(db, folder, shape=shape, lease=5), faults_for(db.kind)
    broken, _repeats = chaos.run(rows=rows, faults=len(kinds), stretch=stretch)
    assert broken == []
    assert len(chaos.delivered()) > 0.9 * len(chaos.bodies)
    assert sorted(chaos.inflicted.elements()) == sorted(kinds)
    return chaos


@pytest.mark.timeout(300)
def test_no_promise_breaks_under_faults(empty, tmp_path):
    chaos = survive(empty, tmp_path, "plain", rows=3000, stretch=10)
    # After a promotion, `empty` is the dead primary.
    assert chaos.db.column("SELECT id FROM mailings WHERE body = 'gone'")


@pytest.mark.timeout(300)
@pytest.mark.only("sqlite")
def test_no_promise_breaks_where_rows_are_deleted(empty, tmp_path):
    survive(empty, tmp_path, "delete", rows=1500, stretch=3)
    assert empty.column("SELECT id FROM mailings WHERE id < message_id"), "no key was used again"


@pytest.mark.timeout(300)
@pytest.mark.only("postgresql")
def test_no_promise_breaks_where_handlers_write_a_status(empty, tmp_path):
    chaos = survive(empty, tmp_path, "status", rows=1500, stretch=3)
    assert chaos.db.column("SELECT id FROM mailings WHERE status = 'failed'")


def with_only_a_family(db, folder, monkeypatch, kinds, **options):
    monkeypatch.setattr("tests.chaos.run.SEATS", [])
    monkeypatch.setattr("tests.chaos.run.BODIES", {"plain": 9, "effect": 1})
    monkeypatch.setattr(
        Chaos, "victim", lambda chaos: chaos.seats[0].busy.acquire() and chaos.seats[0]
    )
    chaos = Chaos(db, folder, kinds=kinds, lease=3, **options)
    return chaos, chaos.run(rows=400, faults=len(kinds), slow=0)[0]


@pytest.mark.only("postgresql")
def test_no_promise_breaks_when_a_supervisors_children_misbehave(empty, tmp_path, monkeypatch):
    chaos, broken = with_only_a_family(empty, tmp_path, monkeypatch, FAMILY_FAULTS)
    assert broken == [] and len(chaos.delivered()) == len(chaos.bodies)
    assert any(each.startswith("process.killed") for each in chaos.family_events())


@pytest.mark.parametrize(
    ("finished", "repeated", "is_excused"),
    [
        pytest.param(9.99, 13, True, id="finished just before the freeze"),
        pytest.param(7, 13, False, id="had time to be recorded"),
        pytest.param(9.99, 11, False, id="ran again before the kill"),
    ],
)
def test_the_checker_gives_a_frozen_child_no_time_to_record(finished, repeated, is_excused):
    first = Run(key=1, process=1, pid=1, start=5, group="", end=finished, result="ok")
    second = Run(key=1, process=2, pid=2, start=repeated, group="")
    death = Fault("crash", process=1, start=12.05, end=12.05, pid=1, frozen_at=10)
    assert bool(explain(first, second, "plain", None, [death])) is is_excused


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    ("shape", "sabotage", "kinds", "words"),
    [
        ("plain", "fencing", ["freeze"], "had its effect"),
        ("plain", "renewal", ["edit"], "ran again with no cause"),
        ("delete", "fencing", ["freeze"], "had its effect 2 times"),
    ],
)
def test_the_checker_notices_sabotage(empty, tmp_path, shape, sabotage, kinds, words):
    chaos = Chaos(empty, tmp_path, shape=shape, kinds=kinds, lease=1, sabotage=sabotage)
    broken, _repeats = chaos.run(rows=80, faults=8, slow=1, patience=6)
    assert any(words in each for each in broken), broken


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("shape", "sabotage", "words"),
    [
        ("delete", "failures", "no handler succeeded"),
        ("status", "entries", "is lost"),
        ("status", "parking", "is sending, but parked"),
    ],
)
def test_the_checker_notices_mishandled_failures(
    empty, tmp_path, monkeypatch, shape, sabotage, words
):
    monkeypatch.setattr("tests.chaos.run.BODIES", {"plain": 1, "poison": 1})
    chaos = Chaos(empty, tmp_path, shape=shape, kinds=[], sabotage=sabotage)
    broken, _repeats = chaos.run(rows=20, faults=1, slow=0, patience=5)
    assert any(words in each for each in broken), broken


@pytest.mark.timeout(300)
@pytest.mark.only("postgresql")
def test_no_group_overlaps_or_reorders_under_faults(empty, tmp_path):
    survive(empty, tmp_path, "in-order", rows=360, stretch=0)


@pytest.mark.timeout(300)
@pytest.mark.only("sqlite")
def test_no_limit_is_exceeded_under_faults(empty, tmp_path):
    survive(empty, tmp_path, "limited", rows=700, stretch=0)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("shape", "sabotage", "slow", "words"),
    [("limited", "limits", 1, "running at once"), ("in-order", "turns", 0, "went past another")],
)
def test_the_checker_notices_a_broken_gate(
    empty, tmp_path, monkeypatch, shape, sabotage, slow, words
):
    monkeypatch.setattr("tests.chaos.run.BODIES", {"plain": 9, "flaky": 1})
    chaos = Chaos(empty, tmp_path, shape=shape, kinds=[], lease=1, sabotage=sabotage)
    broken, _repeats = chaos.run(rows=60 if slow else 600, faults=1, slow=slow, patience=5)
    assert any(words in each for each in broken), broken
