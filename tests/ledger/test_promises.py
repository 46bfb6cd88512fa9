"""The promises, one claim at a time: fencing, take-over, locks, and the application's edits."""

import contextlib
import enum
import gc
import itertools
import json
import threading
import time
import weakref

import pytest
from sqlalchemy import (
    JSON,
    Column,
    Enum,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    Uuid,
    create_engine,
    event,
    text,
)

from looper import (
    Backoff,
    ClaimLost,
    Counts,
    Flag,
    GiveUp,
    Limit,
    Outbox,
    Worker,
    next_for_delivery,
    threads,
)
from looper.db.dialects.sqlite.dialect import SQLite
from looper.db.dialects.sqlite.drivers import in_transaction
from looper.db.errors import Busy
from looper.ledger.draft import Demand
from looper.ledger.schema import ERROR_LIMIT
from tests.internals import ledger_of, let_all_lapse, renew
from tests.support import LEDGER, Time, deliver_all, effects, eventually, keys, mailings, utc


@pytest.fixture
def rival(db):
    """Claims as another process would."""
    engine = create_engine(db.url)
    yield lambda table="mailings", limit=10: next_for_delivery(engine, table, limit=limit)
    engine.dispose()


def rob(db, rival, table="mailings"):
    """Let the lease and the grace run out, and take the rows over."""
    db.expire()
    assert not rival(table)
    db.expire()
    return rival(table)


@pytest.mark.parametrize("ending", ["mark", "session", "failure"])
def test_a_stale_holder_writes_nothing_and_is_told(db, rival, ending):
    db.add()
    (stale,) = next_for_delivery(db.engine, "mailings")
    with pytest.raises(ClaimLost), stale:
        (holder,) = rob(db, rival)
        if ending == "session":
            stale.session.execute(effects.insert().values(mailing_id=1))
        if ending == "failure":
            raise GiveUp("too late")
    assert (db.delivered(), db.effects(), holder.attempt) == ([], [], 2)
    with holder:
        pass
    assert db.delivered() == [1]


def test_a_stale_worker_logs_the_loss(db, rival, logs):
    db.add()
    taken = []
    worker = Worker(db.engine, "mailings", deliver=lambda row: taken.append(rob(db, rival)))
    assert worker.drain() == Counts()
    assert "key=1" in logs("claim.lost")[0] and db.delivered() == []


def test_a_claim_that_was_taken_over_while_it_waited_does_not_start(db, rival):
    db.add()
    stale = next_for_delivery(db.engine, "mailings")
    holder = rob(db, rival)
    time.sleep(0.11)
    assert (keys(stale), keys(holder), len(db.entries())) == ([], [1], 1)


def test_an_expired_lease_is_flagged_first_and_a_renewal_saves_it(db, rival):
    db.add()
    (claim,) = next_for_delivery(db.engine, "mailings")
    for _ in range(2):
        db.expire()
        assert not rival() and not rival() and db.entries()[0].flagged
        renew(claim)
    with claim:
        pass
    assert db.delivered() == [1]


def test_a_job_longer_than_the_lease_keeps_its_row(db, rival):
    db.add()
    outbox = Outbox("mailings", lease=1)
    with next_for_delivery(db.engine, outbox)[0]:
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            assert not rival(outbox)
            time.sleep(0.02)
    assert db.delivered() == [1]


@pytest.mark.only("sqlite")
def test_a_write_longer_than_the_lease_robs_no_one_and_costs_no_attempt(db):
    db.add()
    outbox, seen, done = Outbox("mailings", lease=1.5), [], threading.Event()

    def deliver(row):
        seen.append(row.id)
        done.wait(30)

    workers = [Worker(db.url, outbox, deliver=deliver, sleep=0.01) for _ in range(2)]
    with workers[0].background(), workers[1].background():
        eventually(lambda: seen)
        with db.engine.begin() as connection:
            connection.execute(effects.insert().values(mailing_id=1))
            time.sleep(2)
        eventually(lambda: db.entries()[0].held_until > time.time() + 0.6)
        with db.engine.begin() as connection:
            connection.execute(effects.insert().values(mailing_id=1))
            done.set()
            time.sleep(0.5)
    assert (seen, db.delivered(), db.entries()) == ([1], [1], [])


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    "options",
    [{}, {"group_by": "body"}, {"limit": Limit(running=9)}],
    ids=["plain", "groups", "limit"],
)
def test_a_holder_that_was_locked_out_for_all_of_its_grace_keeps_its_row(db, rival, options):
    db.add()
    outbox = Outbox("mailings", lease=1.5, **options)
    with next_for_delivery(db.engine, outbox)[0]:
        assert not rival(outbox)
        for _ in range(3):
            with db.engine.begin() as connection:
                flag = text(f"UPDATE {LEDGER} SET flagged = 1, held_until = :until")
                connection.execute(flag, {"until": time.time() + outbox.lease / 3})
                time.sleep(outbox.lease / 2)
            assert not rival(outbox)
    assert db.delivered() == [1]


@pytest.mark.only("sqlite")
def test_a_dead_holders_row_goes_first_while_the_application_keeps_writing(db, rival):
    db.add(3)
    (held,), over = next_for_delivery(db.engine, "mailings", limit=1), threading.Event()
    let_all_lapse()

    def write():
        while not over.wait(0.005):
            with db.engine.begin() as connection:
                connection.execute(effects.insert().values(mailing_id=0))
                time.sleep(0.01)

    db.execute(f"UPDATE {LEDGER} SET flagged = 1, held_until = :now", {"now": time.time()})
    with threads.beside("writer", write, over):
        assert keys(rival(limit=1)) == [held.key]


@pytest.mark.only("sqlite")
def test_a_takeover_that_waits_for_a_busy_write_lock_holds_up_no_other_row(db, monkeypatch):
    def refuse_two_in_three(dialect, connection):
        if not in_transaction(connection) and next(tries) % 3:
            raise Busy("the application has the lock")
        begin_writing(dialect, connection)

    db.add(30)
    (held,), tries = next_for_delivery(db.engine, "mailings"), itertools.count()
    let_all_lapse()
    db.execute(f"UPDATE {LEDGER} SET flagged = 1, held_until = :now", {"now": time.time()})
    holder, claimed = held._attempt.holder, []
    # On a busy machine, a scan for expired entries would pass for costly, and some be left out.
    monkeypatch.setattr(holder.search.retries.throttle, "_cheap", 60)
    begin_writing = SQLite.begin_writing
    monkeypatch.setattr(SQLite, "begin_writing", refuse_two_in_three)
    for _ in range(40):
        with contextlib.suppress(Busy):
            claimed += holder.claim(Demand(1))[0].keys
    monkeypatch.undo()
    holder.close()
    assert claimed[:10] == [*range(2, 11), held.key]


@pytest.mark.only("sqlite")
def test_a_renewal_gets_through_a_stream_of_readers(db):
    db.add()
    over = threading.Event()

    def read():
        while not over.is_set():
            with db.engine.connect() as connection:
                connection.exec_driver_sql("BEGIN")
                connection.exec_driver_sql("SELECT * FROM mailings").all()
                time.sleep(0.1)

    with next_for_delivery(db.engine, Outbox("mailings", lease=3))[0]:
        readers = [threading.Timer(delay, read) for delay in (0, 0.05)]
        for reader in readers:
            reader.start()
        try:
            until = db.entries()[0].held_until
            eventually(lambda: db.entries()[0].held_until > until, 10)
        finally:
            over.set()
            for reader in readers:
                reader.join()


def test_a_late_renewal_cannot_unpark_a_row(db):
    db.add()
    (claim,) = next_for_delivery(db.engine, "mailings")
    claim.fail(GiveUp("no"))
    renew(claim)
    db.expire()
    assert Outbox("mailings").status(db.engine).parked == 1


@pytest.mark.only("postgresql", "mariadb")
def test_a_row_that_the_application_has_locked_is_passed_over(db):
    db.add(3)
    with db.engine.begin() as connection:
        connection.execute(text("SELECT 1 FROM mailings WHERE id = 1 FOR UPDATE"))
        assert deliver_all(db, "mailings", limit=1) == [2, 3]
    assert deliver_all(db, "mailings") == [1]


@pytest.mark.only("postgresql", "mariadb")
def test_a_row_locked_in_flight_holds_up_only_its_own_mark_and_leaves_its_entry_unlocked(db):
    db.add(3000)
    seen = []
    with db.engine.connect() as application:

        def deliver(row):
            seen.append(row.id)
            if row.id == 1500:
                application.execute(text("SELECT 1 FROM mailings WHERE id = 1500 FOR UPDATE"))

        with Worker(db.engine, "mailings", deliver=deliver).background():
            eventually(lambda: db.pending() == [1500])
            # As a claim does, holding the row. Were the entry locked first, this would deadlock.
            for _ in range(50):
                assert db.execute(f"SELECT 1 FROM {LEDGER} WHERE key_1 = 1500 FOR UPDATE NOWAIT")
                time.sleep(0.01)
            application.commit()
    assert sorted(seen) == db.delivered() == list(range(1, 3001))


@pytest.mark.only("postgresql", "mariadb")
def test_another_entry_being_locked_does_not_hold_up_a_mark(db):
    db.add(8)
    claims = next_for_delivery(db.engine, "mailings", limit=8)
    with db.engine.begin() as connection:
        connection.execute(text(f"SELECT 1 FROM {LEDGER} WHERE key_1 = 8 FOR UPDATE"))
        ledger = ledger_of(claims[0])
        ledger.run(lambda tx: ledger.sql.ops.delete_entries(tx, range(1, 8)))
    assert len(db.entries()) == 1


@pytest.mark.only("postgresql", "mariadb")
def test_a_claim_locks_only_the_rows_that_it_takes(empty):
    db = empty.create(indexed=False)

    class Meddler(TypeDecorator):
        """Runs while the claim's transaction is open."""

        impl, cache_ok = Text, True

        def process_result_value(self, value, dialect):
            assert len(db.execute("SELECT 1 FROM mailings FOR UPDATE SKIP LOCKED")) == 4
            db.add(at=utc(60))
            return "meddled"

    db.add(2, delivered_at=utc())
    db.add(3)
    table = Table("mailings", MetaData(), Column("id", Integer), Column("body", Meddler))
    with next_for_delivery(db.engine, table)[0] as row:
        assert row == (3, "meddled")


@pytest.mark.only("sqlite")
def test_an_engine_that_begins_its_own_transactions(db):
    @event.listens_for(db.engine, "connect")
    def take_control(connection, _):
        connection.isolation_level = None

    event.listen(db.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    db.engine.dispose()
    db.add(2)
    first, second = next_for_delivery(db.engine, "mailings", limit=2)
    with first:
        first.session.execute(effects.insert().values(mailing_id=1))
    with second:
        pass
    assert (db.delivered(), db.effects()) == ([1, 2], [1])


def test_a_mark_that_a_constraint_refuses_parks_that_row_alone(empty):
    empty.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, sent INT NOT NULL, CHECK (id <> 70 OR sent = 0))"
    )
    empty.execute(text("INSERT INTO t VALUES (:id, 0)"), [{"id": n} for n in range(100)])
    outbox, seen = Outbox("t", scheduled_at=None, delivered=Flag("sent")), []
    assert Worker(empty.engine, outbox, deliver=seen.append).drain() == Counts(99, parked=1)
    (failure,) = outbox.failed(empty.engine)
    assert (failure.key, len(seen)) == (70, 100) and "mark was refused" in failure.error


@pytest.mark.parametrize("edit", ["delete", "mark", "null", "now", "bookkeeping"])
def test_a_row_edited_in_flight_is_delivered_once(db, rival, edit):
    db.execute("ALTER TABLE mailings ADD COLUMN status VARCHAR(9) DEFAULT 'new'")
    db.execute("ALTER TABLE mailings ADD COLUMN receipt VARCHAR(9)")
    db.add()
    theirs = utc(-30)
    with next_for_delivery(db.engine, "mailings")[0]:
        {
            "delete": lambda: db.execute("DELETE FROM mailings"),
            "mark": lambda: db.edit(1, delivered_at=theirs),
            "null": lambda: db.edit(1, scheduled_at=None),
            "now": lambda: db.edit(1, scheduled_at=utc()),
            "bookkeeping": lambda: db.execute("UPDATE mailings SET status = 'ok', receipt = 'r1'"),
        }[edit]()
        assert not rival()
    assert (db.pending(), db.entries()) == ([], [])
    if edit == "mark":
        assert db.execute(mailings.select())[0].delivered_at == theirs


def test_a_row_moved_to_the_future_in_flight_stays_pending_for_that_time(db):
    db.add()
    with next_for_delivery(db.engine, "mailings")[0]:
        db.edit(1, scheduled_at=utc(0.5))
    assert (db.pending(), db.entries()) == ([1], [])
    assert eventually(lambda: next_for_delivery(db.engine, "mailings"))[0].attempt == 1


@pytest.mark.parametrize("error", [ValueError(), GiveUp()], ids=["waiting", "parked"])
def test_a_failed_row_that_is_rescheduled_starts_afresh(db, error):
    db.add()
    next_for_delivery(db.engine, "mailings")[0].fail(error)
    db.edit(1, scheduled_at=utc(-1))
    assert Outbox("mailings").failed(db.engine) == []
    assert next_for_delivery(db.engine, "mailings")[0].attempt == 1


@pytest.mark.parametrize("moment", ["in flight", "parked"])
def test_a_new_row_that_reuses_a_key_is_a_new_row(db, moment):
    db.add()

    def replace():
        db.execute("DELETE FROM mailings" if db.kind == "sqlite" else "TRUNCATE mailings")
        db.add(id=1, at=utc(-1), body="new")

    with next_for_delivery(db.engine, "mailings")[0]:
        if moment == "parked":
            raise GiveUp
        replace()
    if moment == "parked":
        replace()
    (claim,) = next_for_delivery(db.engine, "mailings")
    with claim as row:
        assert (row.body, claim.attempt) == ("new", 1)
    assert db.delivered() == [1]


def test_a_creation_time_tells_identical_rows_apart(empty):
    columns = (
        Column("id", Integer, primary_key=True),
        Column("created_at", Time),
        Column("sent", Integer),
    )
    (table := Table("t", MetaData(), *columns)).create(empty.engine)
    outbox = Outbox("t", scheduled_at=None, delivered=Flag("sent"))
    empty.execute(table.insert().values(id=1, created_at=utc(-5)))
    with next_for_delivery(empty.engine, outbox)[0]:
        empty.execute(table.delete())
        empty.execute(table.insert().values(id=1, created_at=utc()))
    assert deliver_all(empty, outbox) == [1]


def test_a_handler_that_rewrites_its_whole_row_from_outside_runs_once(db):
    db.add()
    seen = []

    def deliver(row):
        seen.append(row.id)
        db.edit(1, body=f"b{len(seen)}", recipient=f"r{len(seen)}")

    Worker(db.engine, "mailings", deliver=deliver).drain()
    assert (seen, db.delivered()) == ([1], [1])


def test_orphaned_entries_are_swept(db, rival):
    db.add(3)
    for claim in next_for_delivery(db.engine, "mailings", limit=3):
        claim.fail(GiveUp())
    db.execute("DELETE FROM mailings WHERE id = 1")
    db.edit(2, delivered_at=utc())
    assert not rival()
    assert [entry.key_1 for entry in db.entries()] == [3]


@pytest.mark.parametrize(
    "message", ["🎉", "a\0b", "\udc80", "é" * 2**20], ids=["emoji", "NUL", "surrogate", "huge"]
)
def test_any_error_text_is_stored_within_the_limit(db, message):
    db.add()
    if db.mysql:
        db.execute(f"ALTER DATABASE {db.name} CHARACTER SET latin1")
    outbox = Outbox("mailings", backoff=Backoff(first=0))
    next_for_delivery(db.engine, outbox)[0].fail(ValueError(f"<{message}>"))
    assert len(db.entries()[0].error.encode()) <= ERROR_LIMIT
    assert outbox.failed(db.engine)[0].error.startswith(
        "ValueError: <" + message[0].replace("\udc80", "")
    )
    assert next_for_delivery(db.engine, outbox)[0].attempt == 2


@pytest.mark.parametrize("fault", ["json", "enum", "date"])
def test_a_row_that_cannot_be_decoded_fails_alone(db, logs, fault):
    kind = {"json": JSON, "enum": Enum(enum.Enum("Colour", "red")), "date": Time}[fault]
    good, bad = {"json": ("1", "{private"), "enum": ("red", "private")}.get(fault, (None, None))
    if fault == "date":
        good = "2020-01-01 00:00:00"
        bad = db.pick(sqlite="2020-02-30 private", postgresql="10000-01-01")
        if db.mysql:  # the drivers hand over a zero date as it is
            kind, bad = Enum(enum.Enum("Day", [good])), "private"
    stored = "TIMESTAMP" if (fault, db.kind) == ("date", "postgresql") else "TEXT"
    db.execute(f"ALTER TABLE mailings ADD COLUMN extra {stored}")
    db.add(50)
    db.execute(f"UPDATE mailings SET extra = '{good}'")
    db.execute(f"UPDATE mailings SET extra = '{bad}' WHERE id = 30")
    if (fault, db.kind) == ("json", "postgresql"):  # only JSON kept as text can be bad there

        class kind(TypeDecorator):
            impl, cache_ok = Text, True

            def process_result_value(self, value, dialect):
                return json.loads(value)

    table = Table("mailings", MetaData(), Column("id", Integer), Column("extra", kind))
    assert Worker(db.engine, table, deliver=id).drain() == Counts(49, failed=1)
    (failure,) = Outbox(table).failed(db.engine)
    assert failure.key == 30 and "column 'extra'" in failure.error
    assert "private" not in "".join(logs())


def test_a_failed_handlers_locals_are_freed_at_once(db):
    class Big:
        pass

    db.add(3)
    references = []

    def deliver(row):
        references.append(weakref.ref(big := Big()))
        raise ValueError(id(big))

    gc.disable()
    try:
        with Worker(db.engine, "mailings", deliver=deliver).background():
            eventually(lambda: Outbox("mailings").status(db.engine).retrying == 3)
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.only("sqlite")
def test_a_locked_database_is_not_charged_to_the_row(db):
    db.add()
    engine = create_engine(db.url, connect_args={"timeout": 0.01})
    (claim,) = next_for_delivery(engine, "mailings")
    with db.engine.begin() as application, pytest.raises(Exception, match="locked"), claim:
        application.execute(effects.insert().values(mailing_id=0))
        claim.session.execute(effects.insert().values(mailing_id=1))
    assert eventually(lambda: next_for_delivery(engine, "mailings"))[0].attempt == 1
    engine.dispose()


@pytest.mark.only("postgresql", "mariadb")
def test_a_trigger_with_an_error_code_of_its_own_parks_that_row_alone(db):
    db.add(4)
    if db.mysql:
        action = "IF NEW.id = 2 THEN SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = 30001; END IF"
    else:
        db.execute(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF NEW.id = 2 "
            "THEN RAISE insufficient_privilege; END IF; RETURN NEW; END $$"
        )
        action = "EXECUTE FUNCTION refuse()"
    db.execute(f"CREATE TRIGGER refuse BEFORE UPDATE ON mailings FOR EACH ROW {action}")
    assert Worker(db.engine, "mailings", deliver=id, concurrency=4).drain() == Counts(3, parked=1)


@pytest.mark.only("sqlite")
def test_a_key_that_cannot_be_decoded_fails_alone(empty):
    table = Table("t", MetaData(), Column("id", Uuid, primary_key=True), Column("sent", Integer))
    table.create(empty.engine)
    empty.execute(f"INSERT INTO t VALUES ('test-1', 0), ('{'a' * 32}', 0)")
    outbox = Outbox(table, scheduled_at=None, delivered=Flag("sent"))
    assert Worker(empty.engine, outbox, deliver=id, concurrency=2).drain() == Counts(1, 1)
    assert outbox.failed(empty.engine)[0].key == "test-1"


@pytest.mark.parametrize("noted_by", ["the handler", "the caller, afterwards"])
def test_noting_each_failure_in_the_row_does_not_cancel_the_backoff(db, noted_by):
    db.add()
    runs = 0
    while runs < 10 and (claims := next_for_delivery(db.engine, "mailings")):
        runs += 1
        with claims[0]:
            if noted_by == "the handler":
                db.edit(1, scheduled_at=utc(-1))
            claims[0].fail("no")
        if noted_by != "the handler":
            db.edit(1, body=f"failure {runs}")
    assert runs == 1
    assert Outbox("mailings").status(db.engine).retrying == 1


def test_a_row_whose_lease_ran_out_while_it_waited_is_renewed_before_it_starts(db, rival):
    db.add()
    (claim,) = next_for_delivery(db.engine, "mailings")
    db.expire()
    assert not rival()
    db.expire()  # as after a freeze: the next claimer would take it
    time.sleep(0.11)
    with claim:
        assert not rival()
    assert db.delivered() == [1]
