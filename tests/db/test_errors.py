"""An error is a row's fault only if the database works without that row. The rest are outages."""

import contextlib
import threading
import time

import pytest
from sqlalchemy.exc import DBAPIError

from looper import Backoff, GiveUp, LooperError, Outbox, Worker, current_claim
from tests.relay import Relay
from tests.support import Database, eventually, mailings, utc
from tests.table.support import Together, drain, refuse_mark, send_all, with_setting

servers = pytest.mark.only("postgresql", "mariadb")
FIVE = [1, 2, 3, 4, 5]


@contextlib.contextmanager
def read_only(db):
    """Sessions that begin inside the block can never write, as on a demoted primary."""
    if db.mysql:
        name = db.pick(mariadb="tx_read_only", mysql="transaction_read_only")
        change = f"SET GLOBAL {name} = {{}}"
    else:
        change = f"ALTER DATABASE {db.name} SET default_transaction_read_only = {{}}"
    db.server.admin(change.format("on"))
    try:
        yield
    finally:
        db.server.admin(change.format("off"))


def outlives(db, url, logs, outage):
    """Five rows finish inside `outage`. Once it is over they must be marked, and a sixth too."""
    db.add(5)
    begun, sent = threading.Event(), []

    def deliver(row):
        sent.append(row.id)
        begun.wait(30)

    with Worker(url, "mailings", deliver=deliver, concurrency=5, sleep=0.02).background():
        try:
            eventually(lambda: len(sent) == 5)
            with outage:
                begun.set()
                eventually(lambda: logs("database.unavailable") or logs("row.parked"))
                time.sleep(0.5)  # long enough for each mark to be tried, and tried again
        finally:
            begun.set()
        assert logs("row.") == []
        eventually(lambda: db.delivered() == FIVE)
        db.add()
        eventually(lambda: not db.pending())
    assert sorted(sent) == [*FIVE, 6]


@servers
def test_a_worker_goes_on_after_a_switchover(db, logs):
    @contextlib.contextmanager
    def switchover():
        with read_only(db):
            relay.drop()
            yield

    with Relay(db.url) as relay:
        outlives(db, relay.url, logs, switchover())


@servers
def test_an_idle_worker_goes_on_after_a_switchover(db, logs):
    db.add()
    with Relay(db.url) as relay, Worker(relay.url, "mailings", deliver=id, sleep=0.02).background():
        eventually(db.delivered)
        with db.engine.connect() as writable, read_only(db):
            relay.drop()
            writable.execute(mailings.insert().values(scheduled_at=utc(-60)))
            writable.commit()
            eventually(lambda: logs("database.unavailable"))
        eventually(lambda: db.delivered() == [1, 2])


@pytest.mark.only("mariadb")
@pytest.mark.parametrize("code", [9001, 9006, 1105])
def test_an_error_from_a_proxy_is_an_outage(db, logs, code):
    def refuse(request):
        # After a header of four bytes, 3 begins a query and 255 an error.
        if request[3:5] == b"\x00\x03":
            error = b"\xff" + code.to_bytes(2, "little") + b"#HY000no backend is reachable"
            return len(error).to_bytes(3, "little") + b"\x01" + error

    @contextlib.contextmanager
    def no_backend():
        relay.answer = refuse
        try:
            yield
        finally:
            relay.answer = lambda request: None

    with Relay(db.url) as relay:
        outlives(db, relay.url, logs, no_backend())


@pytest.mark.only("postgresql")
def test_a_refusal_of_every_update_is_an_outage(db, logs):
    @contextlib.contextmanager
    def frozen():
        db.execute(
            "CREATE FUNCTION frozen() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN RAISE 'closed for maintenance'; END $$"
        )
        db.execute("CREATE TRIGGER frozen BEFORE UPDATE ON mailings EXECUTE FUNCTION frozen()")
        try:
            yield
        finally:
            db.execute("DROP TRIGGER frozen ON mailings")

    outlives(db, db.url, logs, frozen())


@pytest.mark.only("sqlite")
def test_a_sqlite_file_that_cannot_be_written_for_a_while_is_an_outage(kind, tmp_path, logs):
    folder, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    folder.mkdir()
    db = Database(kind, f"sqlite:///{folder / 'app.db'}").create()

    # Root ignores a folder's mode. SQLite also calls a file read-only once it has been moved.
    @contextlib.contextmanager
    def unwritable():
        folder.rename(elsewhere)
        try:
            yield
        finally:
            elsewhere.rename(folder)

    outlives(db, db.url, logs, unwritable())
    db.engine.dispose()


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.parametrize("error", [0, 1], ids=["a disk error", "an internal error"])
def test_only_the_row_that_a_trigger_refuses_is_parked_whatever_the_code(db, error):
    db.add(5)
    refuse_mark(db, 3, db.pick(postgresql=["58030", "XX000"], mariadb=[1001, 1815])[error])
    outbox, rows = Outbox("mailings", lease=5), Together(5)
    counts = drain(Worker(db.url, outbox, deliver=rows.deliver, concurrency=5))
    assert (sorted(rows.sent), db.delivered()) == (FIVE, [1, 2, 4, 5])
    (failure,) = outbox.failed(db.engine)
    assert (failure.key, failure.parked, counts.parked) == (3, True, 1)
    assert "not this one" in failure.error


@servers
def test_marks_that_take_too_long_together_land_in_smaller_sets(db, logs):
    db.add(400)
    if db.mysql:
        db.execute("CREATE TRIGGER slow BEFORE UPDATE ON mailings FOR EACH ROW DO SLEEP(0.002)")
    else:
        db.execute(
            "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN PERFORM pg_sleep(0.002); RETURN NEW; END $$"
        )
        db.execute(
            "CREATE TRIGGER slow BEFORE UPDATE ON mailings FOR EACH ROW EXECUTE FUNCTION slow()"
        )
    limit = db.pick(
        postgresql="statement_timeout=400",
        mariadb="max_statement_time=0.4",
        mysql="max_execution_time=400",
    )
    rows = Together(400)
    outbox = Outbox("mailings", lease=10)
    drain(Worker(with_setting(db.url, limit), outbox, deliver=rows.deliver, concurrency=400))
    assert (len(rows.sent), len(db.delivered())) == (400, 400)
    assert logs("row.") + logs("rows.unrecorded") == []


@pytest.mark.only("postgresql")
def test_sets_grow_back_while_a_backlog_of_marks_is_written(db, monkeypatch):
    monkeypatch.setattr("looper.delivery.recorder._DOUBLING_SECONDS", 0.5)
    db.execute("CREATE TABLE sets (size bigint)")
    # It refuses the first two rows as a set, and takes as long as a distant database would.
    db.execute(
        "CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "IF (SELECT count(*) FROM marked WHERE id <= 2) = 2 THEN RAISE 'too many'; END IF; "
        "INSERT INTO sets SELECT count(*) FROM marked HAVING count(*) > 0; "
        "PERFORM pg_sleep(0.02); RETURN NULL; END $$"
    )
    db.execute(
        "CREATE TRIGGER tally AFTER UPDATE ON mailings REFERENCING NEW TABLE AS marked "
        "EXECUTE FUNCTION tally()"
    )
    db.add(2)
    with Worker(db.url, "mailings", deliver_batch=id, batch_size=600, sleep=0.01).background():
        eventually(lambda: not db.pending())
        assert db.column("SELECT size FROM sets") == [1, 1]
        db.add(600)
        eventually(lambda: not db.pending(), timeout=40)
    # At most 25 sets of each size: 1, 2, 4, 8 and 16.
    assert len(db.column("SELECT size FROM sets")) < 130


@pytest.mark.only("mariadb")
@pytest.mark.parametrize("count", [5, 300])
def test_every_outcome_lands_with_safe_updates_on(db, count):
    def deliver(row):
        if row.id == 2:
            raise GiveUp("no")
        if row.id == 3 and current_claim().attempt == 1:
            raise OSError("once")

    db.add(count)
    url = with_setting(db.url, "sql_safe_updates=1")
    outbox = Outbox("mailings", lease=5, backoff=Backoff(first=0))
    assert sorted(send_all(url, outbox, deliver)) == sorted([3, *range(1, count + 1)])
    assert (db.pending(), outbox.retry(url, 2)) == ([2], 1)
    assert (send_all(url, outbox), db.pending()) == ([2], [])


@contextlib.contextmanager
def stuck_marks(db):
    """An update of a mailing does not return until the block ends."""
    if db.mysql:
        db.execute(
            "CREATE TRIGGER stuck BEFORE UPDATE ON mailings FOR EACH ROW "
            "WHILE IS_USED_LOCK(DATABASE()) DO DO SLEEP(0.05); END WHILE"
        )
    else:
        db.execute(
            "CREATE FUNCTION stuck() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN WHILE NOT "
            "pg_try_advisory_xact_lock(7) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN NEW; END $$"
        )
        db.execute(
            "CREATE TRIGGER stuck BEFORE UPDATE ON mailings FOR EACH ROW EXECUTE FUNCTION stuck()"
        )
    with db.engine.connect() as connection:
        connection.exec_driver_sql(
            db.pick(postgresql="SELECT pg_advisory_lock(7)", mariadb="DO GET_LOCK(DATABASE(), 0)")
        )
        try:
            yield
        finally:
            connection.invalidate()


@servers
def test_looper_says_so_when_it_cuts_its_own_statement(db, logs):
    db.add()
    worker = Worker(db.url, Outbox("mailings", lease=1), deliver=id)
    with contextlib.ExitStack() as until_the_end, stuck_marks(db):
        until_the_end.enter_context(worker.background())
        (line, *_) = eventually(lambda: logs("database.unavailable"), 30)
    assert "Looper hung up" in line


def test_a_drain_raises_when_the_database_goes_on_refusing(db):
    db.add(2)

    def deliver(row):
        if row.id == 1:
            db.execute("ALTER TABLE mailings RENAME TO archive")

    with pytest.raises((LooperError, DBAPIError), match="mailings"):
        drain(Worker(db.url, Outbox("mailings", lease=1), deliver=deliver), 30)
