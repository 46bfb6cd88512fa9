"""The names in `where` mean the table's columns, whatever else a statement reads."""

import pytest

from looper import Limit, Outbox, Worker, current_claim, next_for_delivery
from tests.internals import let_all_lapse

LEDGERS_NAMES = ["attempts", "token", "error", "holder", "seen", "slots", "group_id", "key_1"]
OPTIONS = {
    "plain": {},
    "groups": {"group_by": "body"},
    "in order": {"group_by": "id", "in_order": True},
    "limit": {"limit": Limit(running=9)},
}


def fail_at_first(row):
    if current_claim().attempt == 1:
        raise OSError("down")


def go_through_failures_and_a_death(db, outbox):
    """Rows 2 and 3 match `where`, and row 1 does not."""
    worker = Worker(db.engine, outbox, deliver=fail_at_first)
    assert worker.drain().failed == 2
    assert outbox.status(db.engine).retrying == 2
    assert [outbox.explain(db.engine, key).state for key in (1, 2)] == ["filtered", "retrying"]
    db.expire()
    held = next_for_delivery(db.engine, outbox, limit=9)
    assert sorted(claim.key for claim in held) == [2, 3]
    let_all_lapse()
    for _ in range(2):  # the lease runs out, and then the grace
        db.expire()
        worker.drain()
    assert db.delivered() == [2, 3]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_where_may_name_a_column_that_the_ledger_has_too(db, options):
    for name in LEDGERS_NAMES:
        db.execute(f"ALTER TABLE mailings ADD COLUMN {name} INTEGER DEFAULT 7")
    db.add(3)
    db.execute("UPDATE mailings SET attempts = 8 WHERE id = 1")
    where = " AND ".join(f"{name} = 7" for name in LEDGERS_NAMES)
    go_through_failures_and_a_death(db, Outbox("mailings", where=where, **options))


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("name", ["rowid", "_ROWID_", "oid"])
def test_where_may_name_the_rowid(db, name):
    db.add(3)
    go_through_failures_and_a_death(db, Outbox("mailings", where=f"{name} > 1"))
