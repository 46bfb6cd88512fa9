"""A short chaos run, and proof that its checker can fail."""

import pytest

from tests.chaos.run import Chaos, faults_for


@pytest.mark.timeout(300)
def test_no_promise_breaks_under_faults(db, tmp_path):
    chaos = Chaos(db, tmp_path, lease=5)  # other tests are taking their share of the machine
    kinds = faults_for(db.kind)
    broken, _repeats = chaos.run(rows=3000, faults=len(kinds), stretch=10)
    assert broken == []
    # After a promotion, `db` is the dead primary.
    assert len(chaos.db.delivered()) > 0.9 * len(chaos.bodies)
    assert sorted(chaos.inflicted.elements()) == sorted(kinds)
    assert chaos.db.column("SELECT id FROM mailings WHERE body = 'gone'")


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    ("sabotage", "kinds", "words"),
    [("fencing", ["freeze"], "had its effect"), ("renewal", ["edit"], "ran again with no cause")],
)
def test_the_checker_notices_sabotage(db, tmp_path, sabotage, kinds, words):
    chaos = Chaos(db, tmp_path, kinds=kinds, lease=1, sabotage=sabotage)
    broken, _repeats = chaos.run(rows=80, faults=8, slow=1, patience=6)
    assert any(words in each for each in broken), broken
