"""What one row costs in round trips, and that the shortest ways keep the promises."""

import time

import pytest
from sqlalchemy import event, make_url

from looper import ClaimLost, Outbox, Worker, next_for_delivery
from looper.delivery.leases import FRESH_SECONDS
from tests.relay import Relay
from tests.support import LEDGER, eventually, mailings, utc
from tests.table.support import engine_for

pytestmark = pytest.mark.only("postgresql", "mariadb")
on_postgresql = pytest.mark.only("postgresql")


def least_round_trips(relay, action, times=6):
    """The least, as the first tries prepare statements and any may come with a chore."""
    counts = []
    for _ in range(times):
        step = action()
        before = relay.round_trips
        step()
        counts.append(relay.round_trips - before)
    return min(counts)


def marking(engine):
    (claim,) = next_for_delivery(engine, "mailings")
    claim.__enter__()
    return lambda: claim.__exit__(None, None, None)


def test_a_mark_takes_one_round_trip_on_postgresql_and_three_on_the_others(db):
    db.add(6)
    with Relay(db.url) as relay, engine_for(relay.url) as engine:
        assert least_round_trips(relay, lambda: marking(engine)) == db.pick(postgresql=1, mariadb=3)
    assert (db.pending(), db.entries()) == ([], [])


@on_postgresql
def test_so_it_does_with_psycopg2(db):
    db.add(6)
    with Relay(db.url) as relay:
        url = make_url(relay.url).set(drivername="postgresql+psycopg2")
        with engine_for(url) as engine:
            assert least_round_trips(relay, lambda: marking(engine)) == 1
    assert db.pending() == []


def test_reading_waiting_rows_again_takes_one_statement(db):
    def rereading():
        claims = next_for_delivery(engine, "mailings", limit=10)
        held.append(claims)
        time.sleep(FRESH_SECONDS)
        return claims[0].ready

    db.add(60)
    held = []
    with Relay(db.url) as relay, engine_for(relay.url) as engine:
        assert least_round_trips(relay, rereading) == db.pick(postgresql=3, mariadb=2)
        for claims in held:
            for claim in claims:
                claim.release()
        eventually(lambda: not db.entries())


@pytest.mark.parametrize("change", ["token", "time", "done", "gone"])
def test_one_rows_mark_writes_nothing_after_a_surprise(db, change):
    db.add()
    done_at = utc(-100).replace(microsecond=0)
    (claim,) = next_for_delivery(db.engine, "mailings")
    if change == "token":
        with pytest.raises(ClaimLost), claim:
            db.execute(f"UPDATE {LEDGER} SET token = token + 1")
        assert (db.pending(), len(db.entries())) == ([1], 1)
        return
    with claim:
        if change == "gone":
            db.execute("DELETE FROM mailings")
        else:
            db.edit(
                1, **{"scheduled_at": utc(100)} if change == "time" else {"delivered_at": done_at}
            )
    marks = {"time": [None], "done": [done_at], "gone": []}
    assert (db.column("SELECT delivered_at FROM mailings"), db.entries()) == (marks[change], [])


@on_postgresql
def test_a_mark_whose_reply_is_lost_counts_as_written(db):
    db.add()
    with Relay(db.url) as relay, engine_for(relay.url) as engine:
        with next_for_delivery(engine, "mailings")[0]:
            lost = []
            relay.on_send = lambda data: (
                b"looper_marked" in data and not lost and not lost.append(1)
            )
        eventually(lambda: not db.pending())
        assert lost and not db.entries()


@on_postgresql
@pytest.mark.parametrize("listener", [None, "begin", "before_cursor_execute"])
def test_one_rows_mark_runs_at_read_committed_and_with_what_listeners_set(db, listener):
    db.execute(f"ALTER DATABASE {db.name} SET default_transaction_isolation = 'serializable'")
    db.execute(
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.body = concat("
        "current_setting('transaction_isolation'), current_setting('app.who', true)); "
        "RETURN NEW; END $$"
    )
    db.execute("CREATE TRIGGER note BEFORE UPDATE ON mailings FOR EACH ROW EXECUTE FUNCTION note()")
    db.add(2)
    setting = "SET LOCAL app.who = '!'"
    with engine_for(db.url) as engine:
        if listener == "begin":
            event.listen(engine, listener, lambda c: c.connection.cursor().execute(setting))
        elif listener:
            event.listen(engine, listener, lambda _, cursor, *__: cursor.execute(setting))
        for _ in range(2):
            marking(engine)()
    assert set(db.column("SELECT body FROM mailings")) == {"read committed" + "!" * bool(listener)}


def test_a_distant_worker_does_not_send_a_row_that_was_cancelled_as_it_waited(db):
    def deliver(row):
        sent.append(row.id)
        if row.id > 300 and not cancelled:  # by now it has claimed ahead
            held = db.column(f"SELECT key_1 FROM {LEDGER}")
            cancelled.extend(key for key in held if key > row.id and key % 2)
            db.execute(mailings.delete().where(mailings.c.id.in_(cancelled)))
            time.sleep(2 * FRESH_SECONDS * bool(cancelled))

    db.add(1500)
    sent, cancelled = [], []
    with Relay(db.url, delay=0.01) as relay:
        Worker(relay.url, Outbox("mailings"), deliver=deliver).drain()
    assert cancelled and sorted(sent + cancelled) == list(range(1, 1501))
