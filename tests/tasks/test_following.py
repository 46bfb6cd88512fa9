"""Results, `cancel` and `offload_many`."""

import random
import threading
import time

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from looper import (
    ConfigError,
    Counts,
    GiveUp,
    TaskWorker,
    cancel,
    current_claim,
    offload,
    offload_many,
    task,
    task_status,
)
from tests.support import eventually

ran, go_on = [], threading.Event()
BAD = {"set": {1}, "large": "x" * 1_000_000, "nan": float("nan")}


@task(keep_result=True)
def echo(value):
    return value


@task(keep_result=True)
async def echo_later(value):
    return value


@task(keep_result=True)
def returns_badly(kind):
    ran.append(kind)
    return BAD[kind]


@task(keep_result=True)
def writes(value):
    current_claim().session.execute(text("INSERT INTO effects VALUES (1)"))
    return value


@task
def step(name):
    ran.append(name)
    if name == "slow":
        go_on.wait(30)
    if name in ("fails", "gives up"):
        raise ValueError if name == "fails" else GiveUp
    return "not kept"


@pytest.fixture(autouse=True)
def afresh():
    ran.clear()
    go_on.clear()


def drain(db, *tasks):
    return TaskWorker(db.engine, tasks=tasks, concurrency=2).drain()


@pytest.mark.parametrize("function", [echo, echo_later, writes])
def test_a_result_is_stored_with_the_mark(db, function):
    values = [None, 0, False, "é'\\:x%s\0", {"a": [1.5, None]}, "x" * 999_900, *range(210)]
    values = values[:6] if function is writes else values
    ids = offload_many(db.engine, function, [(each,) for each in values])
    other = offload(db.engine, step, args=("plain",))
    assert task_status(db.engine, ids[-1]).result is None
    assert drain(db, function, step) == Counts(len(values) + 1)
    assert [task_status(db.engine, each).result for each in ids] == values
    assert task_status(db.engine, other).result is None


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("bad", BAD)
def test_a_result_that_cannot_be_kept_parks_the_task_after_one_run(db, bad):
    task_id = offload(db.engine, returns_badly, args=(bad,))
    assert drain(db, returns_badly) == Counts(parked=1) and ran == [bad]
    assert "the task returned, but its result" in task_status(db.engine, task_id).error


def test_only_a_task_that_waits_is_cancelled(db):
    names = ["done", "fails", "gives up"]
    done, retrying, parked = (offload(db.engine, step, args=(name,)) for name in names)
    drain(db, step)
    running = offload(db.engine, step, args=("slow",))
    later = offload(db.engine, step, args=("later",), delay=60, key="k")
    with TaskWorker(db.engine, tasks=[step]).background():
        eventually(lambda: "slow" in ran)
        assert not any(cancel(db.engine, each) for each in (done, parked, running, 999, -1))
        go_on.set()
    due = offload(db.engine, step, args=("due",))
    assert [cancel(db.engine, each) for each in (retrying, later, due, due)] == [1, 1, 1, 0]
    assert {task_status(db.engine, each).state for each in (retrying, later, due)} == {"cancelled"}
    assert drain(db, step) == Counts()
    assert db.column("SELECT key_1 FROM looper_looper_tasks_delivered_at") == [parked]
    assert offload(db.engine, step, args=("later",), key="k") != later


@pytest.mark.only("sqlite")
def test_each_cancel_runs_the_same_statements(db):
    ids, heard = offload_many(db.engine, step, [("a",), ("b",)]), []
    event.listen(db.engine, "before_cursor_execute", lambda *args: heard.append(args[2]))
    assert cancel(db.engine, ids[0])
    first = set(heard)
    assert cancel(db.engine, ids[1]) and set(heard) == first


@pytest.mark.only("sqlite")
def test_a_commit_that_is_refused_leaves_no_transaction_open_in_autocommit(tmp_path):
    url = f"sqlite:///{tmp_path}/tasks.db"
    engine = create_engine(url, isolation_level="AUTOCOMMIT", connect_args={"timeout": 0})
    with engine.connect() as writer, engine.connect() as reader:
        offload(writer, step, args=("a",))
        reader.exec_driver_sql("BEGIN")
        reader.exec_driver_sql("SELECT * FROM looper_tasks").all()
        with pytest.raises(DBAPIError, match="locked"):
            offload_many(writer, step, [("b",)])
        reader.exec_driver_sql("ROLLBACK")
        later = offload(writer, step, args=("c",))
        assert not writer.connection.driver_connection.in_transaction
        assert task_status(reader, later).state == "due"
    engine.dispose()


def test_a_cancel_that_is_rolled_back_leaves_the_task_to_run(db):
    task_id = offload(db.engine, step, args=("a",))
    with Session(db.engine) as session:
        assert cancel(session, task_id)
    assert drain(db, step) == Counts(1)


@pytest.mark.only("postgresql", "mariadb")
def test_a_cancel_from_an_old_snapshot_does_not_miss_the_claim(db):
    task_id = offload(db.engine, step, args=("slow",))
    with db.engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        assert task_status(connection, task_id).state == "due"
        with TaskWorker(db.engine, tasks=[step]).background():
            eventually(lambda: ran)
            if db.mysql:
                assert not cancel(connection, task_id)
            else:
                with pytest.raises(DBAPIError, match="could not serialize"):
                    cancel(connection, task_id)
            connection.rollback()
            go_on.set()
    assert task_status(db.engine, task_id).state == "done"


def test_in_a_race_a_task_either_runs_or_is_cancelled(db):
    cancelled, chance = [], random.Random(1)
    offload(db.engine, step, args=(-1,))
    with TaskWorker(db.engine, tasks=[step], sleep=0.003).background():
        for number in range(150):
            task_id = offload(db.engine, step, args=(number,))
            time.sleep(chance.random() ** 3 / 50)
            cancelled += [number] * cancel(db.engine, task_id)
        eventually(lambda: len(ran) + len(cancelled) > 150)
    assert sorted(ran + cancelled) == list(range(-1, 150)) and cancelled and len(ran) > 1


def test_many_calls_get_their_ids_in_order(db):
    if db.mysql:
        step_up = "SET auto_increment_increment = 3"
        event.listen(db.engine, "connect", lambda each, _: each.cursor().execute(step_up))
        db.engine.dispose()
    calls = ({"name": n} if n % 2 else (n,) for n in range(10_000))
    ids = offload_many(db.engine, step, calls, delay=60, priority=2, group="g")
    stored = db.execute("SELECT id, arguments, priority, group_name FROM looper_tasks ORDER BY id")
    assert [row.id for row in stored] == ids and len(ids) == 10_000
    assert all(str(n) in row.arguments and row[2:] == (2, "g") for n, row in enumerate(stored))
    assert task_status(db.engine, ids[-1]).state == "scheduled"
    assert offload_many(db.engine, step, []) == []


def test_many_calls_are_stored_all_or_none_even_under_autocommit(db):
    offload(db.engine, step, args=(0,))
    refuse = {
        "sqlite": "CREATE TRIGGER no BEFORE INSERT ON looper_tasks "
        "WHEN new.arguments LIKE '%last%' BEGIN SELECT RAISE(ABORT, 'no'); END"
    }
    check = "ALTER TABLE looper_tasks ADD CONSTRAINT no_last CHECK (arguments NOT LIKE '%last%')"
    db.execute(refuse.get(db.kind, check))
    engine = create_engine(db.url, isolation_level="AUTOCOMMIT")
    with pytest.raises(DBAPIError) as refused:
        offload_many(engine, step, [("private" * 100_000,)] * 8 + [("last",)])
    with engine.connect() as connection, pytest.raises(DBAPIError):
        offload_many(connection, step, [("x" * 700_000,)] * 8 + [("last",)])
    engine.dispose()
    assert len(db.column("SELECT id FROM looper_tasks")) == 1 and "private" not in str(
        refused.value
    )


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([(1,), 2], r"calls\[1\]: args must be a tuple"),
        ([(1,), (1, 2)], r"calls\[1\]: the arguments don't fit"),
        ("abc", "calls must be a list"),
        (iter(lambda: (1,), None), "at most 100,000 calls"),
    ],
)
def test_a_bad_call_among_many_is_named(db, calls, words):
    with pytest.raises(ConfigError, match=words):
        offload_many(db.engine, step, calls)
