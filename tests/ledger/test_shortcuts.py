"""The shortcuts that make a drain fast give the same results as the long way."""

import enum
import sqlite3
import threading
import time
import tracemalloc
import uuid
from datetime import date
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import object_session
from sqlalchemy.orm.exc import DetachedInstanceError

from looper import Flag, Outbox, Worker, current_claim, next_for_delivery
from looper.db.dialects.base.ops import LedgerOps
from looper.db.pool import OwnPool
from looper.ledger.claim import claim_batch
from looper.ledger.draft import Demand
from looper.ledger.ledger import Ledger
from looper.ledger.line import LineSearch
from looper.worker import sizing
from tests.benchmarks.harness import fill
from tests.internals import finish_together, ledger_of
from tests.support import LEDGER, LazyMailing, Mailing, Time, eventually, mailings, utc


class Shouted(sa.TypeDecorator):
    impl, cache_ok = sa.Text, True

    def process_result_value(self, value, dialect):
        return value.upper()  # not safe for NULL, which the column never holds


COLUMNS = {
    "json": (sa.JSON, {"a": [1, None]}),
    "uuid": (sa.Uuid, uuid.UUID(int=7)),
    "money": (sa.Numeric(8, 2), Decimal("1.10")),
    "rounded": (sa.Numeric(8, 2, asdecimal=False), 1.5),
    "ratio": (sa.Double, 0.1),
    "flag": (sa.Boolean, True),
    "colour": (sa.Enum(enum.Enum("Colour", "red")), "red"),
    "data": (sa.LargeBinary, b"\0\xff"),
    "day": (sa.Date, date(2020, 2, 29)),
    "moment": (Time, utc()),
    "blank": (sa.Text, None),
}


@pytest.mark.parametrize("limit", [1, 100])
@pytest.mark.parametrize("reflected", [False, True], ids=["declared", "reflected"])
def test_rows_of_any_type_and_size_are_as_sqlalchemy_reads_them(empty, limit, reflected):
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("sent", sa.Integer, nullable=False, default=0),
        sa.Column("body", Shouted),
        *(sa.Column(name, kind) for name, (kind, _) in COLUMNS.items()),
    )
    sa.Index("due", table.c.sent, table.c.id)
    table.create(empty.engine)
    values = {name: value for name, (_, value) in COLUMNS.items()}
    sizes = [0, 10, 1990, 2000, 2001, 9000] * 10
    empty.execute(table.insert(), [values | {"body": "é" * size} for size in sizes])
    if reflected:
        table = sa.Table("t", sa.MetaData(), autoload_with=empty.engine)
    expected, seen = empty.execute(table.select().order_by(table.c.id)), []
    outbox = Outbox("t" if reflected else table, scheduled_at=None, delivered=Flag("sent"))
    while claims := next_for_delivery(empty.engine, outbox, limit=limit):
        for claim in claims:
            with claim as row:
                seen.append(row)
    assert [repr(row._asdict()) for row in seen] == [repr(row._asdict()) for row in expected]


def between_scan_and_claim(monkeypatch, action):
    def act_then_enter(ops, tx, rows, params):
        if params["token"] and actions:  # with none, it is only checking its rights
            actions.pop()()
        return enter(ops, tx, rows, params)

    enter, actions = LedgerOps.enter, [action]
    monkeypatch.setattr(LedgerOps, "enter", act_then_enter)


@pytest.mark.only("sqlite", "mariadb")
@pytest.mark.parametrize("body", ["edited", "", None])
def test_a_row_edited_between_the_scan_and_the_claim_is_sent_as_edited(db, monkeypatch, body):
    db.add(body="" if body is None else "first")
    between_scan_and_claim(monkeypatch, lambda: db.edit(1, body=body))
    with next_for_delivery(db.engine, "mailings")[0] as row:
        assert row.body == body


NOTES = Outbox("notes", scheduled_at=None, delivered=Flag("sent"), where="type = 1 AND value = 1")


def create_notes(db, keys, more="", ending=""):
    """Its columns have the names of those of `json_each`."""
    columns = "key TEXT PRIMARY KEY, id, type DEFAULT 1, value DEFAULT 1, sent INT DEFAULT 0"
    db.execute(f"CREATE TABLE notes ({columns}{more}) {ending}")
    db.execute("INSERT INTO notes (key, id) VALUES (:key, :key)", [{"key": key} for key in keys])


def send_notes(db):
    sent = []
    while claims := next_for_delivery(db.engine, NOTES, limit=100):
        for claim in claims:
            with claim as row:
                sent.append((claim.key, row.id, claim.attempt))
    assert not db.execute("SELECT 1 FROM notes WHERE NOT sent")
    return sent


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    "options",
    [{}, {"ending": "WITHOUT ROWID"}, {"more": ", _rowid_ DEFAULT 1"}],
    ids=["rowid", "none", "hidden"],
)
@pytest.mark.parametrize("blob", [False, True], ids=["text", "with a blob"])
def test_each_key_gets_its_own_row_whatever_the_rowids(empty, options, blob):
    keys = ["b", '"\\', "10", "é", "2", "", "a.b"]
    create_notes(empty, [b"\0"] * blob + keys, **options)
    assert send_notes(empty) == [(key, key, 1) for key in sorted(keys) + [b"\0"] * blob]


@pytest.mark.only("sqlite")
def test_a_rowid_that_is_reused_between_the_scan_and_the_claim_misleads_no_one(empty, monkeypatch):
    def replace_the_last():
        empty.execute("DELETE FROM notes WHERE key = 'b'")
        empty.execute("INSERT INTO notes (key, id) VALUES ('c', 'c')")
        assert empty.column("SELECT rowid FROM notes WHERE key = 'c'") == [2]

    create_notes(empty, "ab")
    between_scan_and_claim(monkeypatch, replace_the_last)
    assert send_notes(empty) == [("a", "a", 1), ("c", "c", 1)]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("chosen", [None, 0])
def test_a_large_claim_spaces_out_checkpoints_unless_the_application_has_chosen(db, chosen):
    def setting(engine):
        with engine.connect() as connection:
            return connection.scalar(sa.text("PRAGMA wal_autocheckpoint"))

    db.add(1000)
    engine = sa.create_engine(db.url)
    if chosen is not None:
        pragma = f"PRAGMA wal_autocheckpoint = {chosen}"
        sa.event.listen(engine, "connect", lambda driver, _: driver.execute(pragma))
    before, claims = setting(engine), next_for_delivery(engine, "mailings", limit=1000)
    own = ledger_of(claims[0]).run(lambda tx: tx.scalar("PRAGMA wal_autocheckpoint"))
    assert own > before if chosen is None else own == chosen
    assert setting(engine) == before


def test_each_delivery_sees_what_the_last_one_wrote(db):
    db.add(200, body="0")
    seen = []
    while claims := next_for_delivery(db.engine, "mailings"):
        with claims[0] as row:
            seen.append(int(row.body))
            db.edit(row.id + 1, body=str(row.id))
    assert seen == list(range(200))


@pytest.mark.only("postgresql")
def test_an_edit_by_a_transaction_older_than_the_claim_is_noticed(db):
    db.add()
    with db.engine.connect() as app:
        app.execute(sa.select(sa.func.txid_current()))
        db.add(at=utc(60))  # so that a newer transaction has ended
        with next_for_delivery(db.engine, "mailings")[0]:
            app.execute(mailings.update().values(scheduled_at=utc(60)))
            app.commit()
    assert (db.pending(), db.entries()) == ([1, 2], [])


@pytest.mark.only("postgresql")
def test_a_role_with_rights_on_columns_alone_causes_no_errors(db):
    role = f"u{db.name}"
    Worker(db.engine, "mailings", deliver=id).drain()
    db.execute(f"CREATE USER {role}")
    columns = ", ".join(mailings.c.keys())
    db.execute(f"GRANT SELECT ({columns}), UPDATE (delivered_at) ON mailings TO {role}")
    db.execute(f"GRANT ALL ON {LEDGER} TO {role}")
    db.add(10)
    before = len((db.server.home / "log").read_text())
    url = sa.make_url(db.url).set(username=role)
    assert Worker(url, "mailings", deliver=id).drain().delivered == 10
    assert "denied" not in (db.server.home / "log").read_text()[before:]


def test_a_large_row_among_small_ones_arrives_whole(db):
    db.add(2000)
    for key in (large := range(1100, 2000, 100)):
        db.edit(key, body="x" * 60_000)
    sizes = {}
    Worker(db.engine, "mailings", deliver=lambda r: sizes.update({r.id: len(r.body)})).drain()
    assert sizes == {key: 60_000 if key in large else 2 for key in range(1, 2001)}


@pytest.mark.only("postgresql")
def test_a_batch_claimed_ahead_is_run_though_a_handler_slows_down(db):
    fill(db, rows := 30_000)

    def deliver(row):
        if row.id == 15_000:
            time.sleep(0.05)  # for the next batch to arrive, and too short to be handed back

    with Worker(db.engine, "mailings", deliver=deliver).background():
        eventually(lambda: len(db.delivered()) == rows)


def test_rows_that_go_stale_in_many_slots_do_not_get_a_thread_each(db):
    db.add(1000)
    seen, threads = [], []

    async def deliver(row):
        if not seen:
            time.sleep(0.2)  # blocks the event loop, past the time that the others stay fresh
        seen.append(row.id)
        threads.append(sum(t.name.startswith("looper-aside") for t in threading.enumerate()))

    Worker(db.engine, "mailings", deliver=deliver, concurrency=500).drain()
    assert sorted(seen) == list(range(1, 1001)) and max(threads) < 50


@pytest.mark.only("postgresql", "mariadb")
def test_a_whole_batch_that_is_locked_in_flight_holds_up_no_other_row(db):
    fill(db, rows := 20_000)
    app, locked = db.engine.connect(), []
    app.execution_options(isolation_level="READ COMMITTED")

    def deliver(row):
        if 10_000 < row.id <= 10_500 + 2 * sizing.BATCH:
            app.exec_driver_sql(f"SELECT 1 FROM mailings WHERE id = {row.id} FOR UPDATE")
            locked.append(row.id)

    with Worker(db.engine, "mailings", deliver=deliver).background(), app:
        # Counted by the server, as fetching the keys so often would starve the worker.
        count = "SELECT count(delivered_at) FROM mailings"
        eventually(lambda: db.column(count) == [rows - 500 - 2 * sizing.BATCH], 60)
        assert db.pending() == sorted(locked)
    assert not db.pending()


def test_a_lazy_row_has_its_session_only_while_it_is_delivered(db, handler):
    db.add(4)
    rows, bodies = [], []

    def deliver(row):
        rows.append(row)
        if row.id == 2:
            bodies.append(row.body)
        if row.id == 3:
            object_session(row).delete(row)
        if row.id == 4:
            assert object_session(row) is current_claim().session

    assert Worker(db.engine, LazyMailing, deliver=handler(deliver)).drain().delivered == 4
    assert (bodies, db.delivered(), db.pending()) == (["hi"], [1, 2, 4], [])
    assert [object_session(row) for row in rows] == [None] * 4
    with pytest.raises(DetachedInstanceError):
        rows[0].body  # noqa: B018


def test_a_session_that_the_handler_kept_is_closed_all_the_same(db):
    db.add()
    kept = []
    Worker(db.engine, LazyMailing, deliver=lambda r: kept.extend([r, object_session(r)])).drain()
    with pytest.raises(DetachedInstanceError):
        kept[0].body  # noqa: B018


@pytest.mark.parametrize("model", [Mailing, LazyMailing])
def test_a_rollback_undoes_an_edit_made_before_the_session_was_used(db, model):
    db.add()
    with (claim := next_for_delivery(db.engine, model)[0]) as row:
        row.recipient = "edited"
        claim.session.rollback()
    assert (db.delivered(), db.column("SELECT recipient FROM mailings")) == ([1], ["a@example.com"])


@pytest.mark.parametrize("columns", [1, 10])
def test_a_scan_that_meets_large_rows_reads_little_more_than_a_batch(db, columns):
    names = [f"text_{n}" for n in range(columns)]
    for name in names:
        db.execute(f"ALTER TABLE mailings ADD {name} TEXT")
    fill(db, 1000)
    db.execute(f"UPDATE mailings SET {', '.join(f'{n} = :v' for n in names)}", {"v": "x" * 7000})
    pool = OwnPool(db.engine, 30)
    search = LineSearch(Ledger(pool, Outbox("mailings")))
    tracemalloc.start()
    try:
        batch = claim_batch(search, Demand(1000, 4e6, thorough=True), abandon=id)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        pool.close()
    assert peak < 6e6 and {row[-1] for row in batch.rows} == {"x" * 7000}


@pytest.mark.only("sqlite")
def test_the_sqlite_drivers_own_converters_apply(db, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "REFERENCE", lambda raw: uuid.UUID(raw.decode()))
    db.execute("ALTER TABLE mailings ADD ref REFERENCE")
    db.add()
    db.execute(f"UPDATE mailings SET ref = '{(ref := uuid.uuid4())}'")
    table = sa.Table("mailings", sa.MetaData(), sa.Column("id"), sa.Column("ref"))
    engine = sa.create_engine(db.url, connect_args={"detect_types": sqlite3.PARSE_DECLTYPES})
    with next_for_delivery(engine, table)[0] as row:
        assert row.ref == ref


@pytest.mark.parametrize("gaps", [0, 3, 40])
def test_a_set_of_nearly_consecutive_keys_marks_none_between_them(db, gaps):
    db.add(400)
    apart = list(range(7, 7 + 9 * gaps, 9))
    claims = {claim.key: claim for claim in next_for_delivery(db.engine, "mailings", limit=400)}
    finished = [key for key in claims if key not in apart and key < 400]
    finish_together(claims[key] for key in finished)
    assert db.delivered() == finished
    assert [entry.key_1 for entry in db.entries()] == [*apart, 400]
