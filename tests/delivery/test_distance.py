"""A database some milliseconds away: work goes by the set, so distance only delays it."""

import asyncio
import contextlib
import threading
import time

import pytest
from sqlalchemy import event
from sqlalchemy.ext.asyncio import create_async_engine

from looper import Backoff, GiveUp, Outbox, Postpone, Worker, next_for_delivery
from looper.db.transaction import Deadline
from looper.ledger.draft import Demand
from looper.ledger.renew import renew
from looper.worker.prefetch import Prefetch
from tests.benchmarks.harness import fill
from tests.internals import ledger_of
from tests.relay import Relay
from tests.support import LEDGER, deliver_all, eventually, keys, utc
from tests.table.support import (
    PAST,
    Together,
    create,
    drain,
    engine_for,
    insert,
    marked,
    raising,
    send_all,
)

servers = pytest.mark.only("postgresql", "mariadb")
LEASE = 3


@pytest.fixture
def relay(db):
    with Relay(db.url) as relay:
        yield relay


def lease_ends(db):
    """When the first lease ends, and the last."""
    return db.execute(f"SELECT min(held_until), max(held_until) FROM {LEDGER}")[0]


def test_a_distant_worker_whose_handler_scrubs_each_row_sends_each_once(empty):
    create(
        empty,
        "events",
        "{id}, payload TEXT, created_at {time}, scheduled_at {time}, delivered_at {time}",
    )
    insert(empty, "events", 40, payload='{"card": 4242}', created_at=PAST, scheduled_at=PAST)
    sent = []
    with contextlib.ExitStack() as stack:
        # SQLite has no network to delay.
        url = stack.enter_context(Relay(empty.url, delay=0.005)).url if empty.server else empty.url
        engine = stack.enter_context(engine_for(url))

        def deliver(row):
            sent.append((row.id, row.payload))
            with engine.begin() as connection:
                connection.exec_driver_sql(
                    f"UPDATE events SET payload = '{{}}' WHERE id = {row.id}"
                )

        drain(Worker(engine, Outbox("events", timezone="UTC"), deliver=deliver, concurrency=4))
    assert sorted(sent) == [(key, '{"card": 4242}') for key in range(1, 41)]
    assert len(marked(empty, "events")) == 40
    assert set(empty.column("SELECT payload FROM events")) == {"{}"}


@servers
def test_long_rows_that_arrived_one_by_one_keep_their_leases(db, relay):
    outbox, started, over = Outbox("mailings", lease=LEASE), [], threading.Event()

    async def deliver(row):
        started.append(row.id)
        while not over.is_set():
            await asyncio.sleep(0.1)

    def renewed_or_taken():
        return lease_ends(db)[0] > horizon or len(started) > 100

    rival = Worker(db.url, outbox, deliver=deliver, concurrency=100, sleep=0.1)
    with contextlib.ExitStack() as stack:
        worker = Worker(relay.url, outbox, deliver=deliver, concurrency=200, sleep=0.005)
        stack.enter_context(worker.background())
        stack.callback(over.set)
        for key in range(1, 101):  # each in a claim of its own
            db.add()
            eventually(lambda key=key: key in started)
        relay.delay = 0.02
        horizon = lease_ends(db)[1] + LEASE
        stack.enter_context(rival.background())
        stack.callback(over.set)
        eventually(renewed_or_taken)
        relay.delay = 0
    assert sorted(started) == list(range(1, 101)) == db.delivered()


HOLDER = """
    import sys, time
    from looper import Outbox, next_for_delivery

    outbox = Outbox("mailings", lease=float(sys.argv[3]))
    claims = []
    for _ in range(int(sys.argv[2])):
        claims += next_for_delivery(sys.argv[1], outbox)
        claims[-1].__enter__()
    print("holding")
    time.sleep(600)
"""


@servers
def test_renewal_takes_a_few_round_trips_however_many_claims_are_held(db, relay, spawn):
    count = 1000
    db.add(count)
    spawn(HOLDER, relay.url, count, 2 * LEASE).says("holding", 120)
    relay.delay = 0.02
    relay.round_trips = 0
    last = lease_ends(db)[1]
    eventually(lambda: lease_ends(db)[0] > last or relay.round_trips > 100)
    assert relay.round_trips <= 100
    assert db.column(f"SELECT count(DISTINCT token) FROM {LEDGER}") == [count]
    assert Outbox("mailings").status(db.engine).running == count


ENDINGS = {
    "failed": lambda row: OSError(f"no route for row {row.id}"),
    "parked": lambda row: GiveUp(f"no address for row {row.id}"),
    "postponed": lambda row: Postpone(3600 + row.id),
}


@servers
@pytest.mark.parametrize("ending", ENDINGS)
def test_rows_that_fail_together_are_recorded_together(db, relay, ending):
    def fail(row):
        if not before:
            before.append(relay.round_trips)
        raise ENDINGS[ending](row)

    db.add(700)
    before, rows = [], Together(700, fail)
    outbox = Outbox("mailings", backoff=Backoff(first=3600))
    counts = drain(Worker(relay.url, outbox, deliver=rows.deliver, concurrency=700))
    assert (len(rows.sent), getattr(counts, ending)) == (700, 700)
    assert relay.round_trips - before[0] < 700 / 4
    for failure in outbox.failed(db.engine):
        assert failure.error.rstrip().endswith(f"for row {failure.key}")


@servers
@pytest.mark.parametrize("rival_is_done", [False, True])
def test_a_claim_does_not_plod_through_retries_that_a_rival_has_taken(db, rival_is_done):
    outbox = Outbox("mailings", backoff=Backoff(first=600))
    db.add(300)
    send_all(db.engine, outbox, raising(ValueError))
    db.expire()
    statements, rivals = [], []

    def outrun(_connection, _cursor, statement, *_):
        if "ORDER BY looper_at" in "".join(statements[-1:]) and not rivals:
            take = deliver_all if rival_is_done else lambda *_: claim(db.engine, limit=300)
            rivals.extend(take(db, outbox))
        statements.append(statement)

    def claim(engine, limit):
        return next_for_delivery(engine, outbox, limit=limit)

    with engine_for(db.url) as engine:
        event.listen(engine, "before_cursor_execute", outrun)
        assert (claim(engine, limit=1), len(rivals)) == ([], 300)
    assert len(statements) < 100


@servers
def test_a_renewal_of_most_of_the_ledger_does_not_wait_for_anothers_entry(db):
    db.add(400)
    outbox = Outbox("mailings", lease=600)
    ours = next_for_delivery(db.engine, outbox, limit=300)
    theirs = next_for_delivery(db.engine, outbox, limit=100)
    ledger = ledger_of(ours[0])
    with db.engine.connect() as cut_off:
        cut_off.exec_driver_sql(f"DELETE FROM {LEDGER} WHERE key_1 = {theirs[0].key}")
        held = {token: own for token, own in ledger.held().items() if len(own) == 300}
        renewed = ledger.run(lambda tx: renew(ledger, held, tx), Deadline(lock_wait=0))
    assert sorted(renewed) == keys(ours)


@servers
def test_a_claim_that_always_loses_commits_before_long(db):
    """Its locks would else keep the winner's rows from being marked."""
    db.add(200)
    db.add(at=utc(-1))
    outbox, rivals, transactions = Outbox("mailings", lease=3), [], []

    def outrun(_connection, _cursor, statement, *_):
        is_insert = statement.startswith("INSERT") and "looper_mailings" in statement
        if transactions and is_insert and len(rivals) < 30:
            rivals.extend(next_for_delivery(db.engine, outbox))
            transactions[-1] += 1
            time.sleep(0.05)

    with engine_for(db.url) as engine:
        event.listen(engine, "before_cursor_execute", outrun)
        event.listen(engine, "begin", lambda _: transactions and transactions.append(0))
        next_for_delivery(db.engine, outbox)[0].release()
        # With a retry due, PostgreSQL too finds rows before it locks them.
        (*others, last) = next_for_delivery(engine, outbox, limit=201)
        last.fail(Postpone(0))
        for other in others:
            other.release()
        time.sleep(0.1)
        transactions.append(0)
        assert len(keys(next_for_delivery(engine, outbox))) == 1
    assert rivals and max(transactions) < 10


@servers
def test_the_distance_is_measured_afresh_when_a_farther_server_takes_over(db, relay):
    db.add()
    with engine_for(relay.url) as engine:
        with (claim := next_for_delivery(engine, "mailings")[0]):
            ledger = ledger_of(claim)
        relay.delay = 0.01
        relay.drop()
        ledger.run(lambda tx: ledger.clock.now(tx, within=0))
        assert ledger.clock.distance >= 2 * relay.delay


@pytest.mark.only("postgresql")
def test_a_claim_begins_before_its_turn_but_does_not_keep_its_connection_for_long(db, relay):
    db.add(4)
    relay.delay = 0.002
    waiting = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = :name AND state LIKE 'idle in%'"
    )
    with engine_for(relay.url) as engine:
        with (claim := next_for_delivery(engine, "mailings", limit=1)[0]):
            holder = claim._attempt.holder
        prefetch = Prefetch(holder, on_arrival=bool)
        with holder.search.lock:  # so the first claim can't choose its rows, nor even begin
            prefetch.start(Demand(2), early=True)
            prefetch.start(Demand(2), early=True)
            for count in (1, 0):
                eventually(lambda n=count: db.execute(waiting, {"name": db.name}) == [(n,)])
        assert [list(prefetch.take()[0].keys) for _ in range(2)] == [[2, 3], [4]]
        prefetch.close()
        holder.close()


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_distant_worker_at_full_speed_sends_each_row_once(db, relay, driver):
    fill(db, 12_000)
    relay.delay, seen = 0.002, []
    url = relay.url.replace("psycopg", driver)
    engine = create_async_engine(url) if driver == "asyncpg" else url

    async def deliver(row):
        seen.append(row.id)

    Worker(engine, Outbox("mailings", lease=LEASE), deliver=deliver).drain()
    assert sorted(seen) == list(range(1, 12_001)) and not db.pending()
