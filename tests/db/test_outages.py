"""Databases that go away, and processes that die."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.exc import DBAPIError

from looper import Counts, Outbox, Worker, current_claim, next_for_delivery
from tests.internals import let_all_lapse
from tests.relay import Relay
from tests.support import LEDGER, deliver_all, effects, eventually

servers = pytest.mark.only("postgresql", "mariadb")


@pytest.fixture
def relay(db):
    relay = Relay(db.url)
    yield relay
    relay.close()


def on_commit_after(relay, words, action):
    """Call `action`, once, as the COMMIT that follows a statement with these words goes out."""
    state = []

    def watch(data):
        if not state and words in data:
            state.append("armed")
        elif state == ["armed"] and b"COMMIT" in data:
            state.append("done")
            return action()

    relay.on_send = watch
    return state


@servers
def test_an_unreachable_database_is_waited_for_and_reported_once(db, relay, logs):
    db.add()
    relay.refusing = True
    with Worker(relay.url, "mailings", deliver=id, sleep=0.01).background() as worker:
        time.sleep(0.3)
        assert worker.running
        relay.restore()
        eventually(db.delivered)
    assert (len(logs("database.unavailable")), len(logs("database.recovered"))) == (1, 1)


@servers
def test_a_restart_in_mid_delivery_delays_the_mark_and_nothing_else(db, logs):
    db.add(3)
    seen = []

    def deliver(row):
        seen.append((row.id, current_claim().attempt))
        if row.id == 2:
            db.server.crash()

    with Worker(db.url, "mailings", deliver=deliver, sleep=0.02).background():
        eventually(lambda: logs("database.unavailable"))
        db.server.start()
        eventually(lambda: not db.pending())
    assert seen == [(1, 1), (2, 1), (3, 1)]
    assert (len(logs("database.unavailable")), len(logs("database.recovered"))) == (1, 1)


@servers
@pytest.mark.parametrize("noticed", [True, False])
def test_a_holder_gets_the_whole_grace_once_its_rival_is_back_from_an_outage(db, relay, noticed):
    db.add()
    outbox = Outbox("mailings", lease=3)
    held = next_for_delivery(db.engine, outbox)
    let_all_lapse()
    db.expire()
    assert not next_for_delivery(relay.url, outbox)  # it flags the entry
    relay.refusing = True
    relay.drop()
    if noticed:
        with pytest.raises(DBAPIError):
            next_for_delivery(relay.url, outbox)
    time.sleep(1.2)
    relay.restore()
    assert not next_for_delivery(relay.url, outbox)
    assert eventually(lambda: next_for_delivery(relay.url, outbox))[0].key == held[0].key


def go_without(relay, outbox, seconds):
    """An outage, which a claim notices."""
    relay.refusing = True
    relay.drop()
    with pytest.raises(DBAPIError):
        next_for_delivery(relay.url, outbox)
    time.sleep(seconds)
    relay.restore()


@servers
def test_a_grace_that_a_long_outage_used_up_is_made_good(db, relay):
    db.add()
    outbox = Outbox("mailings", lease=1.5)
    held = next_for_delivery(db.engine, outbox)
    let_all_lapse()
    db.expire()
    assert not next_for_delivery(relay.url, outbox)  # it flags the entry
    go_without(relay, outbox, seconds=outbox.lease)
    back_at = time.monotonic()
    assert eventually(lambda: next_for_delivery(relay.url, outbox))[0].key == held[0].key
    assert time.monotonic() - back_at >= outbox.lease


@servers
def test_a_lease_that_ran_out_in_an_outage_lasts_a_whole_lease_from_its_end(db, relay):
    db.add()
    outbox = Outbox("mailings", lease=600)
    held = next_for_delivery(db.engine, outbox)
    let_all_lapse()
    assert not next_for_delivery(relay.url, outbox)
    go_without(relay, outbox, seconds=0)
    db.expire()
    assert not next_for_delivery(relay.url, outbox)
    # It is in the ledger, so that it binds rivals which knew nothing of the outage.
    [(flagged, until)] = db.execute(f"SELECT flagged, held_until FROM {LEDGER}")
    assert flagged and until - time.time() == pytest.approx(600, abs=60)
    db.expire()
    assert next_for_delivery(db.engine, outbox)[0].key == held[0].key


@servers
def test_connections_that_keep_dropping_do_not_put_off_a_takeover_for_ever(db, relay):
    def drop_and_claim():
        relay.drop()
        return next_for_delivery(relay.url, outbox)

    db.add()
    outbox = Outbox("mailings", lease=600)
    held = next_for_delivery(db.engine, outbox)
    let_all_lapse()
    for _ in range(2):  # its lease runs out, and then its grace
        assert not drop_and_claim()
        db.expire()
    assert drop_and_claim()[0].key == held[0].key


@servers
def test_a_connection_dropped_while_idle_goes_unnoticed(db, relay, logs):
    db.add(2)
    with next_for_delivery(relay.url, "mailings")[0]:
        relay.drop()
    assert db.delivered() == [1]
    relay.drop()
    assert next_for_delivery(relay.url, "mailings")[0].key == 2 and not logs("database")


@servers
@pytest.mark.parametrize("lost", ["claim", "mark", "session"])
def test_a_lost_reply_to_a_commit_repeats_nothing_and_strands_nothing(db, relay, logs, lost):
    db.add()
    seen = []

    def deliver(row):
        seen.append(current_claim().attempt)
        if lost == "session":
            current_claim().session.execute(effects.insert().values(mailing_id=row.id))
        if lost != "claim":
            states.append(on_commit_after(relay, b"DELETE", lambda: True))

    states = [on_commit_after(relay, b"looper_size", lambda: True)] if lost == "claim" else []
    Worker(relay.url, Outbox("mailings", lease=600), deliver=deliver).drain()
    assert states == [["armed", "done"]]
    assert (seen, db.delivered(), logs("claim.lost")) == ([1], [1], [])
    assert db.effects() == ([1] if lost == "session" else [])


@servers
def test_session_work_lost_in_an_outage_is_redone_with_no_attempt_spent(db, relay):
    db.add()
    seen = []

    def deliver(row):
        seen.append(current_claim().attempt)
        current_claim().session.execute(effects.insert().values(mailing_id=row.id))
        if len(seen) == 1:
            relay.drop()

    with Worker(relay.url, "mailings", deliver=deliver).background():
        eventually(db.delivered)
    assert (seen, db.effects()) == ([1, 1], [1])


@servers
def test_a_stop_during_the_claims_commit_strands_no_row(db, relay):
    db.add()
    worker = Worker(relay.url, "mailings", deliver=id)
    state = on_commit_after(relay, b"looper_size", worker.stop)
    assert worker.drain() == Counts()
    assert state == ["armed", "done"] and (db.pending(), db.entries()) == ([1], [])


@servers
@pytest.mark.parametrize("driver", ["usual", "other"])
def test_a_silent_connection_is_given_up_and_the_row_is_kept(db, relay, driver):
    url = relay.url
    if driver == "other":
        pytest.importorskip(db.pick(postgresql="psycopg2", mariadb="MySQLdb"))
        url = url.replace("+psycopg", "+psycopg2").replace("+pymysql", "+mysqldb")
    db.add()
    outbox = Outbox("mailings", lease=3)
    with next_for_delivery(url, outbox)[0]:
        relay.silence()
        relay.restore()
        until = db.entries()[0].held_until
        eventually(lambda: db.entries()[0].held_until > until)
    eventually(db.delivered)


@servers
@pytest.mark.parametrize("when", ["connecting", "polling"])
def test_a_worker_on_a_silent_connection_can_be_stopped(db, relay, spawn, when):
    script = """
        import sys
        from looper import Outbox, Worker
        Worker(sys.argv[1], Outbox("mailings", lease=3600), deliver=print, sleep=0.01).run()
    """
    db.add()
    if when == "connecting":
        relay.silence()
    process = spawn(script, relay.url)
    process.says("loop.started")
    if when == "polling":
        eventually(db.delivered)
        time.sleep(0.3)  # for the commit's reply: a stop rightly waits for a mark that is in doubt
        relay.silence()
    time.sleep(0.3)
    process.terminate()
    process.ends(timeout=15)


KILLER = """
    import os, sys
    from looper import Backoff, Outbox, Worker, next_for_delivery

    outbox = Outbox("mailings", lease=0.5, max_attempts=2, backoff=Backoff(first=0))

    def deliver(row):
        if row.body == "fatal":
            os.kill(os.getpid(), 9)

    if sys.argv[2] == "worker":
        Worker(sys.argv[1], outbox, deliver=deliver, concurrency=4, sleep=0.05).run()
    for claim in next_for_delivery(sys.argv[1], outbox, limit=20):
        with claim as row:
            deliver(row)
"""


@pytest.mark.parametrize("host", ["worker", "cron script"])
def test_a_row_that_kills_its_process_is_parked_and_its_neighbours_are_not(db, spawn, host):
    db.add(body="fatal")
    db.add(3)
    outbox = Outbox("mailings")

    def settled():
        return outbox.status(db.engine).parked and len(db.pending()) == 1

    for _ in range(30):
        process = spawn(KILLER, db.url, host)
        eventually(lambda p=process: p.poll() is not None or settled())
        if settled():
            break
    (failure,) = outbox.failed(db.engine)
    assert (failure.key, db.delivered()) == (1, [2, 3, 4]) and "process died" in failure.error


def test_a_forked_child_neither_gives_back_nor_disturbs_its_parents_claims(db, spawn):
    script = """
        import os, sys
        from looper import next_for_delivery

        claims = next_for_delivery(sys.argv[1], "mailings")
        if not os.fork():
            with next_for_delivery(sys.argv[1], "mailings")[0] as row:
                assert row.id == 2
            sys.exit()
        assert os.wait()[1] == 0
        with claims[0]:
            pass
    """
    db.add(2)
    assert "Error" not in spawn(script, db.url).ends()
    assert db.delivered() == [1, 2]


@pytest.mark.only("sqlite")
def test_a_child_of_multiprocessing_waits_for_its_mark_to_land(db, spawn):
    script = """
        import multiprocessing, sqlite3, sys, time
        from looper import next_for_delivery

        def job():
            with next_for_delivery(sys.argv[1], "mailings")[0]:
                started.set()
                locked.wait()
            returned.set()

        context = multiprocessing.get_context("fork")
        started, locked, returned = (context.Event() for _ in range(3))
        (child := context.Process(target=job)).start()
        started.wait()
        (application := sqlite3.connect(sys.argv[2])).execute("BEGIN IMMEDIATE")
        locked.set()
        returned.wait()
        time.sleep(0.2)
        application.commit()
        child.join()
    """
    db.add()
    spawn(script, db.url, db.name).ends()
    assert db.delivered() == [1]


@pytest.mark.only("postgresql")
def test_many_threads_share_a_few_connections(db):
    db.add(300)
    with ThreadPoolExecutor(40) as pool:
        shares = list(pool.map(lambda _: deliver_all(db, "mailings", limit=1), range(40)))
    assert sorted(key for share in shares for key in share) == list(range(1, 301))
    assert len(db.execute(f"SELECT 1 FROM pg_stat_activity WHERE datname = '{db.name}'")) <= 6
