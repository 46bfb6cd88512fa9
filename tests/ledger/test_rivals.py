"""Claims that race for the same rows, and scans that dead rows have made slow."""

import math
import threading
import time

import pytest
from sqlalchemy import event, insert

from looper import Outbox, next_for_delivery, threads
from looper.ledger import late
from looper.ledger.draft import Demand
from tests.support import keys, mailings, utc
from tests.table.support import engine_for


def holder_on(engine):
    (claim,) = next_for_delivery(engine, "mailings")
    with claim:
        return claim._attempt.holder


@pytest.mark.only("mariadb")
@pytest.mark.parametrize("taker", ["rival", "application"])
def test_a_claim_gives_way_to_a_rival_and_not_to_the_applications_locks(db, taker):
    def take_first(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT") and not taken:
            if taker == "rival":
                taken.extend(next_for_delivery(db.engine, "mailings", limit=10))
            else:
                lock = f"SELECT id FROM mailings WHERE id IN {tuple(range(2, 12))} FOR UPDATE"
                taken.extend(application.exec_driver_sql(lock))
            time.sleep(0.02)

    db.add(100)
    taken = []
    with engine_for(db.url) as engine, db.engine.connect() as application:
        holder = holder_on(engine)
        event.listen(engine, "before_cursor_execute", take_first)
        batch, _ = holder.claim(Demand(10))
        holder.close()
    assert len(taken) == 10
    expected = (True, []) if taker == "rival" else (False, list(range(12, 22)))
    assert (batch.gave_way, list(batch.keys)) == expected


@pytest.mark.only("mariadb")
def test_a_claim_does_not_give_way_to_the_one_that_it_overlaps(db):
    def commit_first(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT") and chosen.is_set():
            may_commit.set()
            first.result()
            time.sleep(0.02)

    def hold_up():
        chosen.set()
        may_commit.wait(20)

    db.add(100)
    chosen, may_commit = threading.Event(), threading.Event()
    with engine_for(db.url) as engine:
        holder = holder_on(engine)
        event.listen(engine, "before_cursor_execute", commit_first)
        first = threads.start("first", holder.claim, Demand(10, on_chosen=hold_up))
        chosen.wait(20)
        holder.search.rewind()
        batch, _ = holder.claim(Demand(10))
        holder.close()
    assert (batch.gave_way, list(batch.keys)) == (False, list(range(12, 22)))


@pytest.mark.only("mariadb")
def test_a_claim_keeps_the_rest_of_a_page_of_which_a_rival_took_some(db):
    def take_first(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT") and db.delivered() and not taken:
            taken.extend(next_for_delivery(db.engine, "mailings", limit=3))

    db.add(100)
    taken = []
    with engine_for(db.url) as engine:
        event.listen(engine, "before_cursor_execute", take_first)
        holder_on(engine)
        claims = next_for_delivery(engine, "mailings", limit=10)
        assert (keys(taken), keys(claims)[:7]) == ([2, 3, 4], list(range(5, 12)))
        assert not set(keys(taken)) & set(keys(claims))


def soon_returns_to_a_slow_top(db):
    db.add(2)
    outbox = Outbox("mailings", where="body <> 'other'")
    (first,) = next_for_delivery(db.engine, outbox)
    top = first._attempt.holder.search.top
    for _ in range(3):
        top.ran(time.monotonic() - 0.2, time.monotonic())
    assert len(next_for_delivery(db.engine, outbox, limit=5)) == 1
    needed_in = top.next_needed() - time.monotonic()
    assert needed_in <= 1 or needed_in == math.inf
    return needed_in <= 1


@pytest.mark.parametrize("passed_over", [0, 20])
def test_a_slow_top_is_soon_returned_to_unless_live_rows_make_it_slow(db, passed_over, monkeypatch):
    monkeypatch.setattr(late, "_CROWD", 10)
    for _ in range(passed_over):
        db.execute(insert(mailings).values(body="other", scheduled_at=utc(-100)))
    assert soon_returns_to_a_slow_top(db) == (not passed_over)


def test_a_top_that_delivered_rows_make_slow_is_not_soon_returned_to(empty):
    db = empty.create(indexed=False)
    db.execute("CREATE INDEX due ON mailings (scheduled_at)")
    assert not soon_returns_to_a_slow_top(db)


@pytest.mark.only("sqlite", "postgresql")
def test_rows_that_the_index_leaves_out_are_not_counted_as_slowing_the_top(empty, monkeypatch):
    """To count them, a claim would have to read the whole table."""
    monkeypatch.setattr(late, "_CROWD", 10)
    db = empty.create(indexed=False)
    db.execute(
        "CREATE INDEX due ON mailings (scheduled_at, id) "
        "WHERE delivered_at IS NULL AND body <> 'other'"
    )
    db.add(20, body="other")
    assert soon_returns_to_a_slow_top(db)
