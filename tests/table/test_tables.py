"""Tables as people have them."""

import enum
import math
import threading
import uuid
from datetime import date

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    Enum,
    Float,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    Numeric,
    String,
    Table,
    Uuid,
    create_engine,
    event,
    inspect,
    make_url,
    select,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from looper import Backoff, ConfigError, Flag, GiveUp, Outbox, Status, Worker, next_for_delivery
from looper.ledger import ledger
from tests import servers
from tests.support import LEDGER, Base, Time, UtcNow, deliver_all, eventually, keys, mailings, utc


def make(db, name, *columns, rows=(), at="scheduled_at", mark="delivered_at", **options):
    """A table with two time columns, whose rows are due in the order given."""
    times = Column(at, Time, server_default=UtcNow()), Column(mark, Time)
    table = Table(name, MetaData(), *columns, *times, **options)
    table.create(db.engine)
    if rows:
        db.execute(table.insert(), [{at: utc(n - 1000)} | row for n, row in enumerate(rows)])
    return table


def exercise(db, table, expected, filtered=0, **options):
    """Take the rows through a failure, a parking, a retry and a batch, in order."""
    outbox = Outbox(table, max_attempts=2, backoff=Backoff(first=0), **options)
    for _ in range(2):
        claims = next_for_delivery(db.engine, outbox, limit=10)
        assert keys(claims) == expected
        for claim in claims:
            claim.fail("no")
    assert {failure.key for failure in outbox.failed(db.engine)} == set(expected)
    assert outbox.retry(db.engine, *expected) == len(expected)
    assert deliver_all(db, outbox, limit=1) == expected
    assert outbox.status(db.engine) == Status(0, 0, 0, 0, 0, 0, filtered=filtered)


UUIDS = [uuid.UUID(int=n << 100) for n in (3, 1, 2)]
BINARY = LargeBinary().with_variant(mysql.VARBINARY(16), "mysql")
KEYS = {
    "bigint": ([BigInteger], [2**63 - 1, -5, 0]),
    "text": ([String(50)], ["b'; --", 'a"\\%s:x{,}', "Zoë 🎉", "007", "NULL"]),
    "uuid": ([Uuid], UUIDS),
    "binary": ([BINARY], [b"\xff\x00'", b"\x00", b"abc"]),
    "decimal": ([Numeric(10, 0)], [30, 10, 20]),
    "composite": ([Integer, String(9)], [(2, "a"), (1, "b"), (1, "a")]),
    "mixed": ([Uuid, BINARY, Date], [(u, b"\x00\xfe", date(2020, 1, 2)) for u in UUIDS]),
}


@pytest.mark.parametrize("form", KEYS)
def test_every_kind_of_key(empty, form):
    types, values = KEYS[form]
    columns = [
        Column(f"k{n}", t, primary_key=True, autoincrement=False) for n, t in enumerate(types)
    ]
    parts = [value if len(types) > 1 else [value] for value in values]
    rows = [{f"k{n}": part for n, part in enumerate(each)} for each in parts]
    table = make(empty, "things", *columns, rows=rows)
    exercise(empty, table, values)
    # Again by name, all at one time, so that the worker's cursor goes by key alone.
    empty.execute(table.update().values(delivered_at=None, scheduled_at=utc(-5)))
    assert Worker(empty.engine, "things", deliver=id).drain().delivered == len(values)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("numbered", [False, True])
def test_a_text_key_may_hold_a_nul(empty, numbered):
    texts = ["b\0x", "b", "b\0y", "\0", r"\u0000"]
    columns = [Column("name", String(9), primary_key=True)]
    columns += [Column("n", Integer, primary_key=True)] * numbered
    rows = [{"name": name} | ({"n": 1} if numbered else {}) for name in texts]
    table = make(empty, "things", *columns, rows=rows)
    exercise(empty, table, [(name, 1) for name in texts] if numbered else texts)
    empty.execute(table.update().values(delivered_at=None, scheduled_at=utc(-5)))
    assert Worker(empty.engine, "things", deliver=id).drain().delivered == len(texts)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("key", "suffix", "options"),
    [
        ("INT PRIMARY KEY", "", {}),
        ("INTEGER PRIMARY KEY", "WITHOUT ROWID", {}),
        ("INTEGER NOT NULL UNIQUE", "", {"key": "id"}),
    ],
)
def test_an_integer_key_may_hold_text_and_reals(empty, key, suffix, options):
    """As it does after a CSV file is imported with its heading, or with ids in hex."""
    empty.execute(
        f"CREATE TABLE things (id {key}, scheduled_at DATETIME, delivered_at DATETIME) {suffix}"
    )
    empty.execute("INSERT INTO things (id) VALUES (1), (1.5), ('12e4567'), (''), ('id')")
    empty.execute("UPDATE things SET scheduled_at = '2020-01-01 00:00:00Z'")
    exercise(empty, "things", [1, 1.5, math.inf, "", "id"], **options)
    empty.execute("UPDATE things SET delivered_at = NULL")
    assert Worker(empty.engine, Outbox("things", **options), deliver=id).drain().delivered == 5


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("numbered", [False, True])
def test_a_real_key_may_be_infinite(empty, numbered):
    columns = [Column("x", Float, primary_key=True)]
    columns += [Column("n", Integer, primary_key=True)] * numbered
    rows = [{"x": x} | ({"n": 1} if numbered else {}) for x in [0.1 + 0.2, math.inf, -math.inf]]
    make(empty, "things", *columns, rows=rows)
    assert Worker(empty.engine, "things", deliver=id).drain().delivered == len(rows)


@pytest.mark.only("sqlite")
def test_a_key_that_is_not_utf8_is_named_and_locks_no_one_out(empty):
    empty.execute("PRAGMA journal_mode = DELETE")
    make(empty, "things", Column("name", String(9), primary_key=True), rows=[{"name": "a"}])
    empty.execute("UPDATE things SET name = CAST(x'62ff' AS TEXT)")
    with pytest.raises(OperationalError, match="Could not decode to UTF-8") as still_held:
        next_for_delivery(empty.engine, "things")
    empty.execute("UPDATE things SET name = 'b'")
    assert still_held.tb and deliver_all(empty, Outbox("things")) == ["b"]


@pytest.mark.parametrize(
    ("name", "key", "at", "mark"),
    [
        ("Reminder", "id", "sendAt", "sentAt"),
        ("order", "key", "when", "end"),
        ("entry", "token", "held_until", "error"),
        ('odd "name" `50%`: x', "the id", "due:at", "100% done"),
        ("a_very_long_name_" * 3 + "that_ends_ok", "id", "scheduled_at", "delivered_at"),
    ],
    ids=["mixed case", "reserved", "the ledger's own", "punctuation", "long"],
)
def test_awkward_names(empty, name, key, at, mark):
    id_column = Column(key, Integer, primary_key=True)
    make(empty, name, id_column, rows=[{key: 2}, {key: 1}], at=at, mark=mark)
    exercise(empty, name, [2, 1], scheduled_at=at, delivered_at=mark)


def test_another_schema(db, tmp_path):
    schema = f"other_{uuid.uuid4().hex[:8]}"
    if db.kind == "sqlite":
        attach = f"ATTACH '{tmp_path / 'other.db'}' AS {schema}"
        event.listen(db.engine, "connect", lambda connection, _: connection.execute(attach))
        db.engine.dispose()
    else:
        db.execute(f"CREATE SCHEMA {schema}")
    db.add()
    make(db, "mailings", Column("id", Integer, primary_key=True), rows=[{"id": 7}], schema=schema)
    exercise(db, f"{schema}.mailings", [7])
    assert inspect(db.engine).has_table(LEDGER, schema) and db.pending() == [1]

    db.execute(f"UPDATE {schema}.mailings SET delivered_at = NULL")
    tenant = db.engine.execution_options(schema_translate_map={None: schema})
    table = Table("mailings", MetaData(), Column("id", Integer))
    assert keys(next_for_delivery(tenant, Outbox(table, where=table.c.id > 0))) == [7]


FRAMEWORKS = {
    "rails": {
        "sqlite": "id integer PRIMARY KEY AUTOINCREMENT NOT NULL, send_at datetime(6), "
        "sent_at datetime(6), created_at datetime(6) NOT NULL",
        "postgresql": "id bigserial PRIMARY KEY, send_at timestamp(6), sent_at timestamp(6), "
        "created_at timestamp(6) NOT NULL",
        "mariadb": "id bigint AUTO_INCREMENT PRIMARY KEY, send_at datetime(6), "
        "sent_at datetime(6), created_at datetime(6) NOT NULL",
    },
    "django": {
        "sqlite": "id integer NOT NULL PRIMARY KEY AUTOINCREMENT, send_at datetime NOT NULL, "
        "sent_at datetime NULL, created_at datetime NOT NULL",
        "postgresql": "id bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY, "
        "send_at timestamptz NOT NULL, sent_at timestamptz, created_at timestamptz NOT NULL",
        "mariadb": "id bigint AUTO_INCREMENT PRIMARY KEY, send_at datetime(6) NOT NULL, "
        "sent_at datetime(6) NULL, created_at datetime(6) NOT NULL",
    },
    "prisma": {
        "sqlite": "id TEXT NOT NULL PRIMARY KEY, send_at DATETIME NOT NULL, sent_at DATETIME, "
        "created_at DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP",
        "postgresql": "id TEXT PRIMARY KEY, send_at TIMESTAMP(3) NOT NULL, sent_at TIMESTAMP(3), "
        "created_at TIMESTAMP(3) NOT NULL DEFAULT CURRENT_TIMESTAMP",
        "mariadb": "id VARCHAR(191) COLLATE utf8mb4_unicode_ci PRIMARY KEY, "
        "send_at DATETIME(3) NOT NULL, sent_at DATETIME(3), created_at DATETIME(3) NOT NULL",
    },
}


@pytest.mark.parametrize("maker", FRAMEWORKS)
def test_tables_as_frameworks_make_them(empty, maker):
    empty.execute(f"CREATE TABLE reminders ({empty.pick(**FRAMEWORKS[maker])})")
    times = ["'2021-01-01 00:00:00'", "'2020-01-01 00:00:00'", "'2099-01-01 00:00:00'"]
    if (maker, empty.kind) == ("prisma", "sqlite"):
        times = [1609459200000, 1577836800000, 4070908800000]
    for n, at in enumerate(times, 1):
        empty.execute(f"INSERT INTO reminders VALUES ('{n}', {at}, NULL, {times[0]})")
    seen = []
    outbox = Outbox("reminders", scheduled_at="send_at", delivered_at="sent_at", timezone="UTC")
    Worker(empty.engine, outbox, deliver=lambda row: seen.append(int(row.id))).drain()
    assert seen == [2, 1]
    ((due, mark),) = empty.execute("SELECT send_at, sent_at FROM reminders WHERE id = '1'")
    assert type(mark) is type(due) and mark > due


@pytest.mark.only("postgresql", "mariadb")
def test_a_partitioned_table_whose_row_moves_to_another_partition_in_flight(empty):
    for statement in empty.pick(
        postgresql=[
            "CREATE TABLE t (id serial, scheduled_at timestamp, delivered_at timestamp, "
            "PRIMARY KEY (id, scheduled_at)) PARTITION BY RANGE (scheduled_at)",
            "CREATE TABLE t_old PARTITION OF t FOR VALUES FROM (MINVALUE) TO ('2021-01-01')",
            "CREATE TABLE t_new PARTITION OF t DEFAULT",
        ],
        mariadb=[
            "CREATE TABLE t (id int AUTO_INCREMENT, scheduled_at datetime, delivered_at datetime, "
            "PRIMARY KEY (id, scheduled_at)) PARTITION BY RANGE COLUMNS (scheduled_at) ("
            "PARTITION old VALUES LESS THAN ('2021-01-01'), "
            "PARTITION new VALUES LESS THAN (MAXVALUE))"
        ],
    ):
        empty.execute(statement)
    empty.execute("INSERT INTO t (scheduled_at) VALUES ('2022-01-01'), ('2020-01-01')")
    with next_for_delivery(empty.engine, Outbox("t", timezone="UTC"))[0] as row:
        assert row.id == 2
        empty.execute("UPDATE t SET scheduled_at = '2023-01-01' WHERE id = 2")
    exercise(empty, "t", [1], timezone="UTC")


def test_the_applications_trigger_fires_once_and_only_for_the_mark(db):
    audit = "INSERT INTO effects VALUES (NEW.id);"
    if db.kind == "postgresql":
        db.execute(
            "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {audit} RETURN NEW; END $$"
        )
    action = "EXECUTE FUNCTION audit()" if db.kind == "postgresql" else f"BEGIN {audit} END"
    db.execute(f"CREATE TRIGGER audit AFTER UPDATE ON mailings FOR EACH ROW {action}")
    db.add(3)
    exercise(db, "mailings", [1, 2, 3])
    assert db.effects() == [1, 2, 3]


@pytest.mark.parametrize("timed", [False, True], ids=["untimed", "timed"])
@pytest.mark.parametrize("flag_type", [Boolean, Integer])
def test_a_sent_flag(empty, flag_type, timed):
    values = [{"sent": v} for v in (flag_type().python_type(0), None, flag_type().python_type(1))]
    columns = Column("id", Integer, primary_key=True), Column("sent", flag_type)
    table = make(
        empty, "messages", *columns, rows=[*values, {"sent": None, "scheduled_at": utc(60)}]
    )
    if timed:
        assert deliver_all(empty, Outbox("messages", delivered=Flag("sent"))) == [1, 2]
    else:
        exercise(empty, "messages", [1, 2, 4], scheduled_at=None, delivered=Flag("sent"))
    assert empty.column(select(table.c.sent).order_by("id")) == [1, 1, 1, None if timed else 1]


class State(enum.Enum):
    new = 1
    billed = 2
    shipped = 3


@pytest.mark.parametrize("form", ["text", "enum by name", "python enum"])
def test_two_steps_of_a_status_column(empty, form):
    kind = String(9) if form == "text" else Enum(State)
    columns = Column("id", Integer, primary_key=True), Column("status", kind)
    table = make(empty, "orders", *columns, rows=[{"status": s} for s in ("new", "shipped", "new")])
    new, billed, shipped = State if form == "python enum" else State.__members__

    def step(pending, done):
        flag = Flag("status", pending=pending, done=done)
        return Outbox(
            table if form == "python enum" else "orders", scheduled_at=None, delivered=flag
        )

    with next_for_delivery(empty.engine, step(new, billed))[0]:
        raise GiveUp("card declined")
    assert deliver_all(empty, step(new, billed)) == [3]
    # Billed by hand: its failure at the first step is nothing to the second.
    empty.execute("UPDATE orders SET status = 'billed' WHERE id = 1")
    assert deliver_all(empty, step(billed, shipped)) == [1, 3]
    assert empty.column("SELECT DISTINCT status FROM orders") == ["shipped"]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ("1, '2020-01-01', ''", {}, "neither NULL nor a time"),
        ("NULL, '2020-01-01', NULL", {}, "key 'id' is NULL"),
        ("1, '2020-01-01', 'f'", {"delivered": Flag("delivered_at")}, "pending='f'"),
    ],
)
def test_values_that_would_never_be_due_are_named(empty, row, options, words):
    mark = "BOOLEAN" if options else "DATETIME"
    empty.execute(f"CREATE TABLE t (id SERIAL PRIMARY KEY, scheduled_at, delivered_at {mark})")
    empty.execute(f"INSERT INTO t VALUES ({row})")
    with pytest.raises(ConfigError, match=words):
        next_for_delivery(empty.engine, Outbox("t", timezone="UTC", **options))


def test_two_marks_and_different_filters_side_by_side(empty):
    columns = (
        Column("id", Integer, primary_key=True),
        Column("via", String(9)),
        Column("billed_at", Time),
    )
    table = make(empty, "notes", *columns, rows=[{"via": v} for v in ["50%: sms", "mail"] * 50])
    outboxes = {
        "sms": Outbox("notes", where="via = '50%: sms' OR via LIKE 'x%' -- a comment"),
        "mail": Outbox(table, where=table.c.via.startswith("ma")),
        "bill": Outbox("notes", delivered_at="billed_at"),
    }
    seen = {name: [] for name in outboxes}
    threads = [
        threading.Thread(target=Worker(empty.url, outbox, deliver=seen[name].append).drain)
        for name, outbox in outboxes.items()
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {name: sorted(row.id for row in rows) for name, rows in seen.items()} == {
        "sms": list(range(1, 101, 2)),
        "mail": list(range(2, 101, 2)),
        "bill": list(range(1, 101)),
    }


def test_an_orm_subclass_with_renamed_attributes_and_a_filter_on_a_relationship(empty):
    class Model(DeclarativeBase):
        pass

    class User(Model):
        __tablename__ = "users"
        id: Mapped[int] = mapped_column(primary_key=True)
        active: Mapped[bool]

    class Note(Model):
        __tablename__ = "notes"
        number: Mapped[int] = mapped_column("id", primary_key=True)
        kind = mapped_column(String(9))
        sent = mapped_column("sent_on", Time)
        user_id = mapped_column(ForeignKey("users.id"))
        user: Mapped[User] = relationship()
        __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "note"}  # noqa: RUF012

    class Sms(Note):
        __mapper_args__ = {"polymorphic_identity": "sms"}  # noqa: RUF012

    Model.metadata.create_all(empty.engine)
    empty.execute("INSERT INTO users VALUES (1, true), (2, false)")
    empty.execute(
        "INSERT INTO notes (id, kind, user_id) VALUES (1, 'note', 1), (2, 'sms', 2), (3, 'sms', 1)"
    )
    exercise(
        empty,
        Sms,
        [3],
        filtered=2,
        scheduled_at=None,
        delivered_at="sent",
        where=Sms.user.has(User.active),
    )


def test_without_an_index_it_works_and_says_once_what_to_run(empty, logs, monkeypatch):
    monkeypatch.setattr(ledger, "_advised", set())
    db = empty.create(indexed=False)
    db.add(3)
    for _ in range(2):
        Worker(db.engine, "mailings", deliver=id).drain()
    (advice,) = logs("table.unindexed")
    assert db.pending() == [] and inspect(db.engine).get_indexes("mailings") == []
    db.execute(advice.partition("run=")[2][1:-1])
    ledger._advised.clear()
    Worker(db.engine, "mailings", deliver=id).drain()
    assert len(logs("table.unindexed")) == 1


@pytest.mark.parametrize("first", ["alembic", "looper"])
def test_alembic_creates_the_ledger_and_leaves_it_be(empty, first):
    metadata = MetaData()
    for table in Base.metadata.tables.values():
        table.to_metadata(metadata).create(empty.engine)
    Outbox("mailings").ledger(metadata)
    if first == "alembic":
        with empty.engine.begin() as connection:
            context = MigrationContext.configure(connection)
            code = render_python_code(produce_migrations(context, metadata).upgrade_ops)
            exec(f"if True:\n    {code}", {"op": Operations(context), "sa": sqlalchemy})
        assert inspect(empty.engine).has_table(LEDGER)
    empty.add()
    exercise(empty, "mailings", [1])
    with empty.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


@pytest.mark.only("postgresql", "mariadb")
def test_a_role_that_may_not_create_tables_gets_the_ddl_and_then_works(db):
    role = f"u{db.name}"
    account = f"{role}@'127.0.0.1'" if db.mysql else role
    db.execute(f"CREATE USER {account}")
    db.execute(f"GRANT SELECT, UPDATE ON mailings TO {account}")
    if not db.mysql:
        db.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")  # as it is from version 15 on
    db.add()
    worker = Worker(make_url(db.url).set(username=role), "mailings", deliver=id)
    with pytest.raises(ConfigError, match="CREATE TABLE") as raised:
        worker.run()
    db.execute("CREATE" + str(raised.value).rpartition("\nCREATE")[2])
    with pytest.raises(ConfigError, match="denied"):
        worker.run()
    db.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {LEDGER} TO {account}")
    assert worker.drain().delivered == 1


def test_many_starting_at_once_make_one_ledger(db):
    db.add(8)
    together, counts = threading.Barrier(8), []

    def start():
        together.wait()
        counts.append(Worker(db.url, "mailings", deliver=id).drain().delivered)

    threads = [threading.Thread(target=start) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(counts), sum(counts)) == (8, 8)


def test_a_ledger_dropped_under_a_running_worker_is_made_again(db):
    db.add(3)
    seen = []

    def deliver(row):
        seen.append(row.id)
        if row.id == 1:
            db.execute(f"DROP TABLE {LEDGER}")

    with Worker(db.engine, "mailings", deliver=deliver).background():
        eventually(lambda: not db.pending())
    assert seen == [1, 2, 3]


def test_a_migration_under_a_running_worker(db):
    with Worker(db.engine, "mailings", deliver=id, sleep=0.05).background():
        db.add(3)
        eventually(lambda: not db.pending())
        db.execute("ALTER TABLE mailings DROP COLUMN recipient")
        db.execute("INSERT INTO mailings (scheduled_at) VALUES ('2020-01-01')")
        eventually(lambda: not db.pending())


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.parametrize("form", ["bigint", "text", "mixed"])
def test_the_other_driver(empty, form):
    module, driver = empty.pick(
        postgresql=("psycopg2", "postgresql+psycopg2"), mariadb=("MySQLdb", "mysql+mysqldb")
    )
    pytest.importorskip(module)
    empty.engine.dispose()
    empty.engine = create_engine(make_url(empty.url).set(drivername=driver))
    test_every_kind_of_key(empty, form)


@pytest.mark.only("postgresql")
def test_pgbouncer_in_transaction_mode(db, pgbouncer):
    db.add(3000)
    url = make_url(db.url).set(port=pgbouncer)
    seen = []
    assert Worker(url, mailings, deliver=seen.append, concurrency=4).drain().delivered == 3000
    assert len(seen) == 3000
    # With one server connection, anything that Looper had left on it would show here.
    engine = create_engine(url)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SHOW enable_seqscan").scalar() == "on"
        assert not connection.exec_driver_sql("SELECT * FROM pg_prepared_statements").all()
    engine.dispose()


@pytest.fixture
def pgbouncer(db):
    try:
        program = servers.program("pgbouncer")
    except servers.NotInstalled as error:
        pytest.skip(str(error))
    port, home = servers.free_port(), db.server.home
    (home / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={db.server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
    )
    process = db.server.spawn(program, "pgbouncer.ini")
    eventually(lambda: servers.listening(port))
    yield port
    process.kill()
    process.wait()


MORE_KEYS = {
    "postgresql": {
        "mood": ["'sad'", "'glad'"],
        "number": ["1", "2"],
        "char(8)": ["'a'", "'b'"],
        "timestamptz(3)": ["now()", "now() + '1 s'"],
    },
    "mariadb": {
        "bigint unsigned": ["1", "18446744073709551615"],
        "enum('b', 'a')": ["'a'", "'b'"],
        "char(5) charset latin1": ["'é'", "'B '"],
        "timestamp(3)": ["now()", "now() + interval 1 second"],
    },
    "sqlite": {"UUID": ["'a-1'", "'b-2'"], "DATETIME": ["'2020-01-01T00:00Z'", "'2020-01-02'"]},
}


def test_keys_of_each_databases_own_types(empty):
    if empty.kind == "postgresql":
        empty.execute("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN number AS int")
    for n, (key_type, values) in enumerate(empty.pick(**MORE_KEYS).items()):
        empty.execute(f"CREATE TABLE t{n} (id {key_type} PRIMARY KEY, sent INT)")
        empty.execute(f"INSERT INTO t{n} (id) VALUES ({'), ('.join(values)})")
        options = {"scheduled_at": None, "delivered": Flag("sent")}
        found = keys(next_for_delivery(empty.engine, Outbox(f"t{n}", **options), limit=9))
        eventually(lambda n=n: not empty.execute(f"SELECT 1 FROM looper_t{n}_sent"))
        assert len(found) == 2
        exercise(empty, f"t{n}", found, **options)


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("base", ["timestamptz", "timestamp"])
def test_a_time_column_whose_type_is_a_domain(empty, base):
    empty.execute(f"CREATE DOMAIN moment AS {base}")
    empty.execute("CREATE TABLE t (id int PRIMARY KEY, scheduled_at moment, delivered_at moment)")
    empty.execute(f"INSERT INTO t VALUES (1, '{utc(-60)}Z'), (2, '{utc(60)}Z')")
    assert deliver_all(empty, Outbox("t", timezone="UTC")) == [1]


@pytest.mark.only("postgresql")
def test_a_generated_uuid_beside_the_time_is_the_whole_key(empty):
    empty.execute(
        "CREATE TABLE t (id uuid DEFAULT CAST(md5(CAST(random() AS text)) AS uuid), "
        "scheduled_at timestamptz DEFAULT now(),"
        " delivered_at timestamptz, PRIMARY KEY (id, scheduled_at))"
    )
    empty.execute("INSERT INTO t DEFAULT VALUES")
    with next_for_delivery(empty.engine, "t")[0]:
        empty.execute("UPDATE t SET scheduled_at = now()")
        assert not next_for_delivery(empty.engine, "t")


@pytest.mark.parametrize("mark_on", ["parent", "child"])
def test_joined_inheritance(empty, mark_on):
    class Model(DeclarativeBase):
        pass

    class Parent(Model):
        __tablename__ = "parents"
        id: Mapped[int] = mapped_column(primary_key=True)
        if mark_on == "parent":
            delivered_at = mapped_column(Time)

    class Child(Parent):
        __tablename__ = "children"
        id = mapped_column(ForeignKey("parents.id"), primary_key=True)
        if mark_on == "child":
            delivered_at = mapped_column(Time)

    Model.metadata.create_all(empty.engine)
    empty.execute("INSERT INTO parents (id) VALUES (1), (2), (3)")
    empty.execute("INSERT INTO children (id) VALUES (2), (3)")
    exercise(empty, Child, [2, 3], filtered=int(mark_on == "parent"), scheduled_at=None)
