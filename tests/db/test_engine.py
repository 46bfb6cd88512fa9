"""Looper's connections see what the application's see, and leave the application as it was."""

import contextlib
import contextvars
import re
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from sqlalchemy import Column, Integer, Text, TypeDecorator, create_engine, event, make_url, text
from sqlalchemy.orm import DeclarativeBase, Session, sessionmaker, with_loader_criteria

from looper import Counts, Outbox, Worker, current_claim, next_for_delivery
from looper.db.pool import OwnPool, _shared_by
from tests.relay import Relay
from tests.support import Mailing, Time, effects, eventually
from tests.table.support import (
    PAST,
    create,
    drain,
    engine_for,
    insert,
    marked,
    send_all,
    with_setting,
)

servers = pytest.mark.only("postgresql", "mariadb")
postgresql = pytest.mark.only("postgresql")


@pytest.fixture
def engine(db):
    """The application's engine. The test looks at the database through another."""
    with engine_for(db.url) as engine:
        yield engine


def listening(engine, hook, statement):
    """Run `statement` from one of SQLAlchemy's events. Returns what to pass as `db`."""
    if hook == "after_begin":
        sessions = sessionmaker(engine)
        event.listen(sessions, hook, lambda _s, _t, connection: connection.execute(text(statement)))
        return sessions
    if hook == "begin":
        event.listen(engine, hook, lambda connection: connection.exec_driver_sql(statement))
    else:
        event.listen(engine, hook, lambda driver, *_: driver.cursor().execute(statement))
    return engine


def by_worker(bind, table):
    bodies = []
    send_all(bind, table, lambda row: bodies.append(row.body))
    return bodies


def by_helper(bind, table):
    bodies = []
    for claim in next_for_delivery(bind, table, limit=10):
        with claim as row:
            bodies.append(row.body)
    return bodies


each_host = pytest.mark.parametrize("deliver", [by_worker, by_helper], ids=["worker", "helper"])
each_hook = pytest.mark.parametrize("hook", ["begin", "after_begin"])


@postgresql
@each_host
@each_hook
def test_a_search_path_set_for_each_transaction_chooses_the_table(db, engine, hook, deliver):
    db.add(body="public")
    db.execute("CREATE SCHEMA acme")
    db.execute("CREATE TABLE acme.mailings (LIKE mailings INCLUDING ALL)")
    db.execute("INSERT INTO acme.mailings (body, scheduled_at) VALUES ('acme', '2020-01-02')")
    bind = listening(engine, hook, "SET LOCAL search_path = acme")
    assert deliver(bind, "mailings") == ["acme"]
    assert (len(marked(db, "acme.mailings")), db.delivered()) == (1, [])


def tenants_url(db):
    """Put `mailings` under a policy, with a row for each of two tenants."""
    role = f"u{db.name}"
    db.add(recipient="other", body="theirs")
    db.add(recipient="acme", body="ours")
    for statement in (
        f"CREATE USER {role}",
        f"GRANT ALL ON SCHEMA public TO {role}",
        f"GRANT ALL ON mailings TO {role}",
        "ALTER TABLE mailings ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY tenant ON mailings USING (recipient = current_setting('app.tenant', true))",
    ):
        db.execute(statement)
    return make_url(db.url).set(username=role)


@postgresql
@each_hook
def test_row_level_security_shows_looper_the_tenants_rows(db, hook):
    with engine_for(tenants_url(db)) as engine:
        bind = listening(engine, hook, "SET LOCAL app.tenant = 'acme'")
        assert Outbox("mailings").status(bind).due == 1
        assert (by_worker(bind, "mailings"), db.delivered()) == (["ours"], [2])


@postgresql
@each_hook
def test_a_claims_session_has_the_tenant_too(db, hook):
    def write(row):
        current_claim().session.execute(text("UPDATE mailings SET body = 'sent'"))

    with engine_for(tenants_url(db)) as engine:
        bind = listening(engine, hook, "SET LOCAL app.tenant = 'acme'")
        assert send_all(bind, "mailings", write) == [2] == db.delivered()
    assert db.column("SELECT body FROM mailings ORDER BY id") == ["theirs", "sent"]


@postgresql
def test_a_row_that_is_hidden_from_the_claims_session_is_not_taken_for_deleted(db):
    def change_tenant(row):
        current_claim().session.execute(text("SET LOCAL app.tenant = 'other'"))

    with engine_for(tenants_url(db)) as engine:
        bind = listening(engine, "begin", "SET LOCAL app.tenant = 'acme'")
        assert send_all(bind, "mailings", change_tenant) == [2]
        (failure,) = Outbox("mailings").failed(bind)
    assert "policy hides the row" in failure.error


@servers
@pytest.mark.parametrize("hook", ["connect", "checkout", "begin", "after_begin"])
def test_a_variable_that_a_listener_sets_is_there_for_where(db, engine, hook):
    db.add(2)
    statement = db.pick(postgresql="SET app.wanted = 2", mariadb="SET @wanted = 2")
    variable = db.pick(
        postgresql="CAST(current_setting('app.wanted', true) AS int)", mariadb="@wanted"
    )
    bind = listening(engine, hook, statement)
    assert send_all(bind, Outbox("mailings", where=f"id = {variable}")) == [2] == db.delivered()


@postgresql
@each_host
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_connect_listener_need_not_commit(db, driver, deliver):
    db.add()
    with engine_for(make_url(db.url).set(drivername=f"postgresql+{driver}")) as engine:
        listening(engine, "connect", "SET statement_timeout = '1min'")
        assert (deliver(engine, "mailings"), db.delivered()) == (["hi"], [1])


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN IMMEDIATE"])
def test_a_listener_may_begin_sqlites_transactions_itself(db, begin):
    db.add(3)
    with engine_for(db.url, connect_args={"isolation_level": None}) as engine:
        listening(engine, "begin", begin)
        assert send_all(engine, "mailings") == [1, 2, 3] == db.delivered()


def hide_deleted(state):
    if state.is_select:
        state.statement = state.statement.options(
            with_loader_criteria(Mailing, Mailing.body != "deleted")
        )


@each_host
@pytest.mark.parametrize("scope", ["sessionmaker", "Session"])
def test_a_row_that_loader_criteria_hide_is_filtered_and_not_sent(db, engine, scope, deliver):
    for body in ("deleted", "kept", "deleted"):
        db.add(body=body)
    sessions = sessionmaker(engine)
    target = sessions if scope == "sessionmaker" else Session
    event.listen(target, "do_orm_execute", hide_deleted)
    try:
        assert (deliver(sessions, Mailing), db.delivered()) == (["kept"], [2])
        assert Outbox(Mailing).failed(sessions) == []
        status = Outbox(Mailing).status(sessions)
        assert (status.filtered, status.due, status.scheduled, status.parked) == (2, 0, 0, 0)
        db.edit(1, body="restored")
        assert deliver(sessions, Mailing) == ["restored"]
    finally:
        event.remove(target, "do_orm_execute", hide_deleted)


def test_a_worker_follows_criteria_that_change_and_fails_no_row_for_it(db, engine):
    db.add(body="kept")
    db.add(body="withdrawn")
    db.add(body="kept")
    hidden = ["deleted"]
    sessions = sessionmaker(engine)

    @event.listens_for(sessions, "do_orm_execute")
    def hide(state):
        criteria = with_loader_criteria(Mailing, Mailing.body.not_in(list(hidden)))
        state.statement = state.statement.options(criteria)

    def withdraw(row):
        hidden.append("withdrawn")

    assert send_all(sessions, Mailing, withdraw, rate=5) == [1, 3]
    assert (db.entries(), Outbox(Mailing).status(sessions).filtered) == ([], 1)


@postgresql
@pytest.mark.parametrize("source", ["engine", "execution option", "server"])
def test_looper_runs_at_read_committed_whatever_the_application_does(db, source):
    db.add(2)
    db.execute("CREATE TABLE levels (level text)")
    db.execute(
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO levels "
        "VALUES (current_setting('transaction_isolation')); RETURN NULL; END $$"
    )
    db.execute("CREATE TRIGGER note AFTER UPDATE ON mailings FOR EACH ROW EXECUTE FUNCTION note()")
    strict = {"isolation_level": "SERIALIZABLE"}
    options = {"engine": strict, "execution option": {"execution_options": strict}}.get(source, {})
    url = db.url if options else with_setting(db.url, "default_transaction_isolation=serializable")

    def deliver(row):
        if row.id == 2:
            current_claim().session.execute(effects.insert().values(mailing_id=2))

    with engine_for(url, **options) as engine:
        assert send_all(engine, "mailings", deliver) == [1, 2]
        assert db.column("SELECT level FROM levels") == ["read committed"] * 2
        with engine.connect() as connection:
            assert connection.scalar(text("SHOW transaction_isolation")) == "serializable"


secret = contextvars.ContextVar("secret")


class Sealed(TypeDecorator):
    impl = Text
    cache_ok = True

    def process_result_value(self, value, dialect):
        if (key := secret.get(None)) is None:
            raise RuntimeError("working outside of application context")
        return f"{value} opened with {key}"


class Vault(DeclarativeBase):
    pass


class SealedMailing(Vault):
    __tablename__ = "mailings"
    id = Column(Integer, primary_key=True)
    body = Column(Sealed)
    scheduled_at = Column(Time)
    delivered_at = Column(Time)


@contextlib.contextmanager
def application():
    token = secret.set("the key")
    try:
        yield
    finally:
        secret.reset(token)


@pytest.mark.parametrize("table", [SealedMailing, SealedMailing.__table__], ids=["orm", "core"])
def test_rows_are_decoded_inside_the_workers_context(db, table, handler):
    db.add(3)
    bodies = []
    deliver = handler(lambda row: bodies.append(row.body))
    drain(Worker(db.engine, Outbox(table, timezone="UTC"), deliver=deliver, context=application))
    assert (bodies, db.delivered()) == (["hi opened with the key"] * 3, [1, 2, 3])


def test_a_row_that_cannot_be_decoded_has_the_cause_in_its_error(db):
    db.add()
    outbox = Outbox(SealedMailing, timezone="UTC")
    assert send_all(db.engine, outbox) == []
    (failure,) = outbox.failed(db.engine)
    # The message may quote the row, so the place where it was raised will do instead.
    assert re.search("outside of application context|process_result_value", failure.error)


@pytest.fixture
def set_password(db):
    """A function that gives an account a new password. The server checks this account's."""
    account = "guarded@'127.0.0.1'" if db.mysql else "guarded"
    clause = "IDENTIFIED BY" if db.mysql else "PASSWORD"
    db.execute(f"CREATE USER {account}")
    if db.mysql:
        db.execute(f"GRANT ALL ON {db.name}.* TO {account}")
    else:
        db.execute("GRANT ALL ON SCHEMA public TO guarded")
        db.execute("GRANT ALL ON mailings TO guarded")
    yield lambda password: db.execute(f"ALTER USER {account} {clause} '{password}'")
    if not db.mysql:
        db.execute("DROP OWNED BY guarded")
    db.execute(f"DROP USER {account}")


@servers
def test_a_function_is_asked_again_for_a_password_that_has_changed(db, set_password):
    passwords = ["first"]
    set_password("first")
    db.add()
    with Relay(db.url) as relay:

        def url():
            return make_url(relay.url).set(username="guarded", password=passwords[-1])

        with Worker(url, "mailings", deliver=id, sleep=0.02).background():
            eventually(db.delivered)
            set_password("second")
            passwords.append("second")
            relay.drop()
            db.add()
            eventually(lambda: db.delivered() == [1, 2])


SQLITE_OPTIONS = {
    "declared types": {"detect_types": sqlite3.PARSE_DECLTYPES},
    "column names": {"detect_types": sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES},
}
if sys.version_info >= (3, 12):
    SQLITE_OPTIONS |= {"autocommit": {"autocommit": True}, "pep 249": {"autocommit": False}}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("options", SQLITE_OPTIONS)
@pytest.mark.filterwarnings("ignore:The default timestamp converter:DeprecationWarning")
def test_sqlites_driver_may_be_set_up_in_other_ways(empty, options):
    create(empty, "events", "{id}, scheduled_at TIMESTAMP, delivered_at TIMESTAMP")
    insert(empty, "events", 3, scheduled_at=PAST)
    outbox = Outbox("events", timezone="UTC")
    connect_args = SQLITE_OPTIONS[options]
    with engine_for(empty.url, connect_args=connect_args, native_datetime=True) as engine:
        with next_for_delivery(engine, outbox)[0]:
            # This would fail if Looper had kept the write lock.
            insert(empty, "events", scheduled_at=PAST)
        assert send_all(engine, outbox) == [2, 3, 4]
    assert marked(empty, "events") == [1, 2, 3, 4]


@postgresql
@pytest.mark.parametrize("digits", [1, 0, -3])
def test_a_server_that_rounds_floats_does_not_make_a_worker_lose_its_place(db, digits):
    # As a float, this time is rounded up: a scan that went on from there would pass its rows.
    db.execute(
        "INSERT INTO mailings (scheduled_at) SELECT :at FROM generate_series(1, 20000)",
        {"at": datetime(2020, 1, 2, 3, 4, 5, 678906)},
    )
    url = with_setting(db.url, f"extra_float_digits={digits}")
    sent = []
    with Worker(url, "mailings", deliver=lambda row: sent.append(row.id), sleep=600).background():
        eventually(lambda: len(sent) >= 20_000)
    assert sent == list(range(1, 20_001))


@pytest.mark.only("sqlite")
def test_a_row_that_a_converter_of_the_driver_refuses_fails_alone(db, logs, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "AMOUNT", int)
    db.execute("ALTER TABLE mailings ADD total amount DEFAULT 1")
    db.add(3)
    db.execute("UPDATE mailings SET total = 'private' WHERE id = 2")
    engine = create_engine(db.url, connect_args={"detect_types": sqlite3.PARSE_DECLTYPES})
    assert Worker(engine, "mailings", deliver=id).drain() == Counts(2, failed=1)
    (failure,) = Outbox("mailings").failed(db.engine)
    assert failure.key == 2 and "column 'total'" in failure.error
    assert "private" not in "".join([failure.error, *logs()])


@pytest.mark.only("sqlite")
def test_one_who_waits_for_the_connection_gets_it_before_its_user_does_again(db):
    def hold_until_another_waits(tx):
        others.submit(pool.run, lambda tx: order.append("waiter"))
        eventually(_shared_by(db.engine).room._door.locked)

    pool, order = OwnPool(db.engine, 30), []
    with ThreadPoolExecutor(1) as others:
        pool.run(hold_until_another_waits)
        pool.run(lambda tx: order.append("user"))
    assert order == ["waiter", "user"]
