"""A short chaos run, and proof that its checker can fail."""

import pytest

from tests.chaos.run import Chaos


@pytest.mark.timeout(300)
def test_no_promise_breaks_under_faults(db, tmp_path):
    chaos = Chaos(db, tmp_path, lease=5)  # other tests are taking their share of the machine
    broken, _repeats = chaos.run(rows=5000, faults=10)
    assert broken == []
    assert len(db.delivered()) > 4500 and chaos.inflicted.total() == 10


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    ("sabotage", "kinds", "words"),
    [("fencing", ["freeze"], "had its effect"), ("renewal", ["edit"], "ran again with no cause")],
)
def test_the_checker_notices_sabotage(db, tmp_path, sabotage, kinds, words):
    chaos = Chaos(db, tmp_path, lease=1, sabotage=sabotage)
    broken, _repeats = chaos.run(rows=80, faults=8, kinds=kinds, slow=1, patience=6)
    assert any(words in each for each in broken), broken
