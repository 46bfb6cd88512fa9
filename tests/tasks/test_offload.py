"""`offload`: what it stores, in whose transaction, and what it refuses."""

import enum
import functools
import threading
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from alembic.autogenerate import compare_metadata, produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import MetaData, create_engine, event, inspect, make_url, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from looper import (
    ConfigError,
    GiveUp,
    LooperError,
    TaskWorker,
    declare_tasks,
    offload,
    task,
    task_status,
    testing,
)
from tests.support import Base, Mailing, mailings

seen = []


@pytest.fixture(autouse=True)
def forget():
    seen.clear()


@task
def note(value=None, *, extra=None):
    if value == "give up":
        raise GiveUp("no such part")
    seen.append(value if extra is None else (value, extra))


@task
def other():
    seen.append("other")


def drain(db):
    return TaskWorker(db.url, tasks=[note, other]).drain()


def stored(db):
    if not inspect(db.engine).has_table("looper_tasks"):
        return []
    return db.column("SELECT id FROM looper_tasks ORDER BY id")


def test_a_call_is_stored_and_made_once_with_its_arguments(empty):
    value = {"text": "é😀\x00\ud800'\\%s:x", "numbers": [2**70, -0.5], "none": None, "yes": True}
    number = offload(empty.url, note, args=(value,), kwargs={"extra": (1, 2)})
    assert stored(empty) == [number] and seen == []
    assert task_status(empty.url, number).state == "due"
    assert drain(empty).delivered == 1
    assert drain(empty).delivered == 0
    assert seen == [(value, [1, 2])]
    status = task_status(empty.engine, number)
    assert (status.state, status.name) == ("done", f"{__name__}.note")
    assert abs(status.finished_at - datetime.now(UTC)) < timedelta(minutes=1)


def test_at_and_delay_hold_a_task_back(empty):
    hour = timedelta(hours=1)
    moment = datetime.now(ZoneInfo("America/New_York")) + hour
    timed = offload(empty.engine, note, at=moment)
    delayed = [offload(empty.engine, note, delay=delay) for delay in (3600, 3600.5, hour)]
    offload(empty.engine, note, args=("past",), at=moment - 2 * hour)
    drain(empty)
    assert seen == ["past"]
    assert task_status(empty.url, timed).run_at == moment
    for number in delayed:
        status = task_status(empty.url, number)
        assert status.state == "scheduled"
        assert abs(status.run_at - moment) < timedelta(minutes=1)
    assert testing.drain(TaskWorker(empty.url), now=moment + hour).delivered == 4


@pytest.mark.parametrize("handle", ["session", "scoped", "connection"])
def test_it_joins_the_transaction_even_when_it_has_to_create_the_table(db, handle):
    engine = create_engine(db.url, pool_size=1, max_overflow=0, pool_timeout=5)
    caller = {
        "session": lambda: Session(engine),
        "scoped": lambda: scoped_session(sessionmaker(engine)),
        "connection": engine.connect,
    }[handle]()
    for end in (caller.rollback, caller.commit):
        caller.execute(select(mailings)).all()
        caller.execute(mailings.insert().values(body="mine"))
        number = offload(caller, note)
        assert db.pending() == stored(db) == []
        end()
    caller.close()
    engine.dispose()
    assert stored(db) == [number] and len(db.pending()) == 1


def test_first_use_inside_a_transaction_that_has_read(db):
    with Session(db.engine) as session:
        session.scalars(select(Mailing)).all()
        number = offload(session, note, args=(1,), key="a")
        session.commit()
        assert offload(session, note, key="a") == number
        assert task_status(session, number).state == "due"


def test_a_sessionmaker_or_a_function_commits_at_once(empty):
    sources = [sessionmaker(empty.engine), lambda: Session(empty.engine), lambda: empty.engine]
    numbers = [offload(source, note) for source in sources]
    assert stored(empty) == numbers


def test_in_memory_sqlite_keeps_the_applications_transaction_open():
    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.execute(mailings.insert())
        offload(engine, note, args=(1,))
        assert testing.drain(TaskWorker(engine)).delivered == 1
        assert len(session.scalars(select(Mailing)).all()) == 1
        session.rollback()
        assert session.scalars(select(Mailing)).all() == []


def test_testing_drain_runs_uncommitted_tasks_and_commits_nothing(db):
    with Session(db.engine) as session:
        session.add(Mailing())
        session.flush()
        number = offload(session, note, args=("inline",))
        assert testing.drain(TaskWorker(), db=session).delivered == 1
        assert task_status(session, number).state == "done"
        session.rollback()
    assert seen == ["inline"]
    assert db.pending() == stored(db) == []


def test_many_first_uses_at_once_with_one_key_leave_one_task(empty):
    start = threading.Barrier(6)

    def first_use(_):
        start.wait()
        return offload(empty.url, note, key="same")

    with ThreadPoolExecutor(6) as pool:
        numbers = set(pool.map(first_use, range(6)))
    assert list(numbers) == stored(empty) and len(numbers) == 1


def test_a_key_stands_for_pending_work_of_one_function(empty):
    first = offload(empty.url, note, args=(1,), key="part")
    assert offload(empty.url, note, args=(2,), key="part") == first
    for key in ("Part", "part ", "x" * 5000, 7):
        offload(empty.url, note, args=(key,), key=key)
    offload(empty.url, other, key="part")
    drain(empty)
    assert seen == [1, "Part", "part ", "x" * 5000, 7, "other"]
    second = offload(empty.url, note, args=(3,), key="part")
    assert second != first and offload(empty.url, note, key="part") == second
    assert task_status(empty.url, first).state == "done"


def test_a_parked_task_frees_its_key_and_stays_parked(empty):
    parked = offload(empty.url, note, args=("give up",), key=1)
    drain(empty)
    offload(empty.url, note, args=("again",), key=1)
    counts = drain(empty)
    assert (counts.delivered, counts.parked, seen) == (1, 0, ["again"])
    assert task_status(empty.url, parked).state == "parked"


@pytest.mark.only("postgresql", "mariadb")
def test_a_twin_waits_for_the_commit_and_an_old_snapshot_swallows_nothing(db):
    first = offload(db.url, note, args=(1,), key="k")
    with db.engine.connect() as connection:
        assert offload(connection, note, key="k") == first
        assert drain(db).delivered == 0
        connection.commit()
        connection.execute(text("SELECT * FROM looper_tasks")).all()
        assert drain(db).delivered == 1
        assert offload(connection, note, key="k") != first


def test_dropped_tables_come_back(empty):
    offload(empty.engine, note)
    declare_tasks(metadata := MetaData())
    metadata.drop_all(empty.engine)
    assert task_status(empty.engine, 1) is None
    assert stored(empty) == []
    assert [offload(empty.engine, note)] == stored(empty)


def test_the_largest_arguments_fit_every_database(empty):
    offload(empty.url, note, args=("x" * 999_900,))
    drain(empty)
    assert seen == ["x" * 999_900]


@pytest.mark.only("postgresql")
def test_the_tables_go_to_the_engines_schema(empty):
    empty.execute("CREATE SCHEMA b")
    translated = empty.engine.execution_options(schema_translate_map={None: "b"})
    number = offload(translated, note, args=("b",), key=1)
    assert offload(translated, note, key=1) == number
    assert TaskWorker(translated).drain().delivered == 1
    assert task_status(translated, number).state == "done"
    assert empty.column("SELECT id FROM b.looper_tasks") == [1] and stored(empty) == []


@pytest.mark.only("postgresql")
def test_without_the_right_to_create_the_error_has_the_ddl(empty):
    user = f"u{empty.name}"
    empty.execute(f"CREATE ROLE {user} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    url = make_url(empty.url).set(username=user)
    with pytest.raises(ConfigError, match="can't create looper_tasks") as refusal:
        offload(url, note)
    empty.execute(str(refusal.value).partition("it:\n")[2])
    empty.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {user}")
    empty.execute(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {user}")
    offload(url, note)
    assert TaskWorker(url).drain().delivered == 1


@pytest.mark.parametrize("creator", ["alembic", "looper"])
def test_alembic_creates_the_tables_and_then_finds_nothing_to_change(empty, creator):
    metadata = MetaData()
    assert declare_tasks(metadata) is declare_tasks(metadata)
    if creator == "alembic":
        with empty.engine.begin() as connection:
            context = MigrationContext.configure(connection)
            operations = produce_migrations(context, metadata).upgrade_ops
            code = render_python_code(operations, migration_context=context)
            imports = "import sqlalchemy as sa\nfrom sqlalchemy.dialects import mysql\n"
            exec(f"{imports}if True:\n    {code}", {"op": Operations(context)})
        assert set(inspect(empty.engine).get_table_names()) == set(metadata.tables)
    assert offload(empty.url, note, key=1) == offload(empty.url, note, key=1)
    assert drain(empty).delivered == 1
    with empty.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


loop = []
loop.append(loop)
Colour = enum.StrEnum("Colour", "RED")
Level = enum.IntEnum("Level", "LOW")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"args": "path"}, r"args=\(value,\)"),
        ({"kwargs": [1]}, "must be a dict"),
        ({"args": (1, 2)}, "don't fit .*note: too many"),
        ({"kwargs": {"typo": 1}}, "unexpected keyword argument 'typo'"),
        ({"args": (b"x",)}, "no bytes"),
        ({"args": ([{"a": datetime.now()}],)}, "no datetime"),
        ({"args": (float("nan"),)}, "no nan"),
        ({"args": ({1: 2},)}, "int key"),
        ({"args": (Colour.RED,)}, r"no Colour; pass its \.value"),
        ({"kwargs": {"extra": [Level.LOW]}}, r"no Level; pass its \.value"),
        ({"args": ({Colour.RED: 1},)}, "Colour key"),
        ({"args": (Counter("ab"),)}, "no Counter; pass a plain dict"),
        ({"args": (namedtuple("Point", "x")(1),)}, "no Point; pass a plain tuple"),
        ({"args": (type("Safe", (str,), {})("<b>"),)}, "no Safe; pass a plain str"),
        ({"args": (type("Metres", (float,), {})(1),)}, "no Metres; pass a plain float"),
        ({"args": (chr(0xD83D) + chr(0xDE00),)}, "surrogates"),
        ({"args": (10**5000,)}, "digits"),
        ({"args": (loop,)}, "contain themselves"),
        ({"args": ("x" * 1_000_000,)}, "1,000,000 bytes"),
        ({"args": ("é" * 200_000,)}, "1,000,000 bytes"),
        ({"args": ([[[0] * 10_000] * 10_000] * 10_000,)}, "1,000,000 bytes"),
        ({"at": datetime(2030, 1, 1)}, "time zone"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "years"),
        ({"at": datetime.now(UTC), "delay": 1}, "not both"),
        ({"delay": "60"}, "delay must be"),
        ({"delay": 1e30}, "delay must be at most"),
        ({"key": object()}, "key must be"),
        ({"via": "cron"}, "via must be"),
    ],
)
def test_a_mistake_is_refused_before_the_database_is_touched(tmp_path, options, words):
    with pytest.raises(ConfigError, match=words):
        offload(f"sqlite:///{tmp_path}/app.db", note, **options)
    assert list(tmp_path.iterdir()) == []


def test_only_a_marked_function_can_be_offloaded():
    with pytest.raises(ConfigError, match="print is not a task"):
        offload("sqlite://", print)
    with pytest.raises(ConfigError, match="@task above"):
        offload("sqlite://", functools.wraps(note)(lambda: None))


def test_task_refuses_bad_definitions():
    def plain(): ...

    def generator():
        yield

    for words, define in {
        "max_attempts": lambda: task(max_attempts=0),
        "backoff": lambda: task(backoff=5),
        "timeout": lambda: task(timeout=-1),
        "by keyword": lambda: task("name"),
        "lambda": lambda: task(lambda: None),
        "yield": lambda: task(generator),
        "colon": lambda: task(name="schedule:Jobs.a")(plain),
        "belongs to": lambda: task(name=f"{__name__}.note")(plain),
    }.items():
        with pytest.raises(ConfigError, match=words):
            define()


def test_repeated_offloads_leave_the_applications_pool_as_it_was(db):
    engine = create_engine(db.url, pool_size=1, max_overflow=0, pool_timeout=5)
    numbers = [offload(engine, note, args=(n,)) for n in range(4)]
    assert stored(db) == numbers
    with engine.connect() as connection:
        connection.execute(mailings.insert())
        connection.rollback()
    assert db.pending() == []
    assert abs(task_status(engine, numbers[-1]).run_at - datetime.now(UTC)) < timedelta(minutes=1)
    drain(db)
    assert seen == [0, 1, 2, 3]
    engine.dispose()


def test_an_engines_listeners_see_the_insert(empty):
    statements = []
    event.listen(empty.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    for _ in range(3):
        offload(empty.engine, note)
    assert sum(each.startswith("INSERT INTO looper_tasks") for each in statements) == 3


@pytest.mark.only("postgresql")
def test_a_connection_that_was_dropped_while_idle_is_replaced(empty, monkeypatch):
    monkeypatch.setattr("looper.tasks.direct._TRUSTED_SECONDS", 0)
    numbers = [offload(empty.url, note) for _ in range(2)]
    empty.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    assert [*numbers, offload(empty.url, note)] == stored(empty)


def test_a_disposed_engine_writes_to_the_file_that_is_there_now(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/app.db")
    assert [offload(engine, note) for _ in range(3)] == [1, 2, 3]
    engine.dispose()
    (tmp_path / "app.db").unlink()
    assert offload(engine, note) == 1


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("options", [{}, {"delay": 5}])
def test_the_callers_own_write_lock_is_named(db, options):
    engine = create_engine(db.url, connect_args={"timeout": 0.05})
    offload(engine, note)
    with engine.begin() as connection:
        connection.execute(mailings.insert())
        with pytest.raises(LooperError, match="pass its Session"):
            offload(engine, note, **options)
    assert stored(db) == [1]


@pytest.mark.only("postgresql", "mariadb")
def test_the_other_drivers(empty):
    pytest.importorskip(empty.pick(postgresql="psycopg2", mariadb="MySQLdb"))
    driver = empty.pick(postgresql="postgresql+psycopg2", mariadb=f"{empty.kind}+mysqldb")
    engine = create_engine(make_url(empty.url).set(drivername=driver))
    for options in ({}, {}, {"key": 1}, {"key": 1}, {"delay": 60}):
        last = offload(engine, note, **options)
    assert TaskWorker(engine).drain().delivered == 3
    assert task_status(engine, last).state == "scheduled"
    engine.dispose()


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("moment", ["begin", "checkout"])
def test_a_listener_that_selects_the_schema_is_obeyed(empty, moment):
    empty.execute("CREATE SCHEMA a")
    engine, select_schema = create_engine(empty.url), "SET LOCAL search_path = a"
    listeners = {
        "begin": lambda connection: connection.exec_driver_sql(select_schema),
        "checkout": lambda driver, *_: driver.execute(select_schema),
    }
    event.listen(engine, moment, listeners[moment])
    numbers = [offload(engine, note, **options) for options in ({}, {}, {"key": 1})]
    assert task_status(engine, numbers[0]).state == "due"
    engine.dispose()
    assert stored(empty) == []
    assert empty.column("SELECT id FROM a.looper_tasks ORDER BY id") == numbers


@pytest.mark.parametrize("listening", [False, True])
def test_a_refused_insert_does_not_show_the_arguments(empty, listening):
    if listening:
        event.listen(empty.engine, "before_cursor_execute", lambda *_: None)
    offload(empty.engine, note)
    empty.execute("CREATE UNIQUE INDEX one_each ON looper_tasks (name)")
    with Session(empty.engine) as session, pytest.raises(IntegrityError) as refusal:
        offload(session, note, args=("hunter2",))
    assert "hunter2" not in str(refusal.value)


def test_task_status_creates_no_sqlite_file(tmp_path):
    assert task_status(f"sqlite:///{tmp_path / 'app.db'}", 1) is None
    assert list(tmp_path.iterdir()) == []
