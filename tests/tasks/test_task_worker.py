"""`TaskWorker`: which tasks it runs, how they fail, and when they are deleted."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest

from looper import (
    Backoff,
    ConfigError,
    Outbox,
    Postpone,
    TaskWorker,
    current_claim,
    offload,
    task,
    task_status,
    testing,
)
from looper.control import control_of
from looper.tasks.schema import tasks
from tests.support import Mailing, effects, eventually, utc

AT_ONCE = Backoff(first=0)


@task
def nothing():
    pass


@task(max_attempts=1)
def hopeless():
    raise ValueError("no such part")


def test_each_task_has_its_own_attempts_and_backoff(empty):
    @task(max_attempts=3, backoff=AT_ONCE)
    def thrice():
        raise ValueError(f"attempt {current_claim().attempt}")

    @task(backoff=Backoff(first=1000, jitter=0))
    def patient():
        raise KeyError("later")

    @task
    def postponed():
        raise Postpone(500)

    failures = []

    class Alerting(TaskWorker):
        db = empty.url

        def on_failure(self, row, error, parked):
            failures.append((row.id, parked))

    numbers = [offload(empty.url, each) for each in (thrice, patient, hopeless, postponed)]
    Alerting().drain()
    three, waiting, once, later = (task_status(empty.url, number) for number in numbers)
    assert (three.state, three.attempts, three.run_at) == ("parked", 3, None)
    assert "Traceback" in three.error and three.error.endswith("ValueError: attempt 3")
    assert (waiting.state, waiting.attempts) == ("retrying", 1)
    assert 900 < (waiting.run_at - datetime.now(UTC)).total_seconds() <= 1000
    assert (once.state, once.attempts) == ("parked", 1)
    assert (later.state, later.error) == ("scheduled", None)
    assert [parked for number, parked in failures if number == three.id] == [False, False, True]
    assert Outbox("looper_tasks", timezone="UTC").retry(empty.url, once.id) == 1
    assert task_status(empty.url, once.id).state == "due"


def test_an_unknown_task_waits_untouched_for_a_worker_that_knows_it(empty):
    @task(name="Mixed.Case")
    def upper(): ...

    @task(name="mixed.case")
    def lower(): ...

    number = offload(empty.url, upper)
    offload(empty.url, lower)
    assert TaskWorker(empty.url, tasks=[]).drain().delivered == 0
    assert TaskWorker(empty.url, tasks=[lower]).drain().delivered == 1
    status = task_status(empty.url, number)
    assert (status.state, status.attempts) == ("due", 0)
    assert TaskWorker(empty.url).drain().delivered == 1


def test_a_row_can_neither_import_nor_block(empty, tmp_path):
    numbers = [offload(empty.url, nothing) for _ in range(3)]
    call = f'{{"args": ["{tmp_path}/made"], "kwargs": {{}}}}'
    edits = [{"name": "os.mkdir", "arguments": call}, {"arguments": "{"}]
    for number, values in zip(numbers, edits, strict=False):
        empty.execute(tasks.update().where(tasks.c.id == number).values(values))
    TaskWorker(empty.url).drain()
    assert [task_status(empty.url, n).state for n in numbers] == ["due", "parked", "done"]
    assert not (tmp_path / "made").exists()


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("mixed", [False, True])
def test_an_async_task_is_cancelled_at_its_own_timeout(empty, mixed):
    @task(timeout=0.05, max_attempts=1)
    async def stuck():
        await asyncio.Event().wait()

    @task(timeout=60)
    async def allowed():
        await asyncio.sleep(0.4)
        assert current_claim().attempt == 1

    @task(max_attempts=1)
    async def ordinary():
        await asyncio.Event().wait()

    known = [stuck, allowed, ordinary]
    numbers = [offload(empty.url, each) for each in known]
    TaskWorker(empty.url, tasks=known + [nothing] * mixed, timeout=0.2, concurrency=3).drain()
    first, second, third = (task_status(empty.url, number) for number in numbers)
    assert "timeout of 0.05 s" in first.error and "timeout of 0.2 s" in third.error
    assert second.state == "done"


def test_a_plain_task_past_its_timeout_keeps_its_row_and_is_reported(empty, logs):
    release = threading.Event()

    @task(timeout=0.05)
    def stuck():
        release.wait(30)

    # Started first, so that it is the worker which creates the tables.
    with TaskWorker(empty.url, sleep=0.05).background() as worker:
        number = offload(empty.url, stuck)
        eventually(lambda: logs("handler.overdue"))
        assert control_of(worker).details()["overdue"] == 1
        assert task_status(empty.url, number).state == "running"
        release.set()
    assert task_status(empty.url, number).state == "done"


def test_a_task_can_write_and_offload_in_the_transaction_that_finishes_it(db):
    @task(max_attempts=2, backoff=AT_ONCE)
    def first():
        claim = current_claim()
        claim.session.execute(effects.insert().values(mailing_id=claim.attempt))
        offload(claim.session, nothing)
        assert claim.attempt == 2

    offload(db.url, first)
    assert TaskWorker(db.url).drain().delivered == 2
    assert db.effects() == [2]


def test_a_refused_commit_spends_the_tasks_own_attempts(db):
    @task(max_attempts=1)
    def duplicate():
        current_claim().session.add(Mailing(id=1))

    db.add()
    number = offload(db.url, duplicate)
    TaskWorker(db.url).drain()
    assert task_status(db.url, number).state == "parked"


def test_only_tasks_that_finished_long_ago_are_pruned(empty):
    parked, recent, waiting = (offload(empty.url, each) for each in (hopeless, nothing, nothing))
    empty.execute(tasks.update().where(tasks.c.id == waiting).values(name="unknown"))
    TaskWorker(empty.url).drain()
    long_ago = utc(-8 * 86400).replace(tzinfo=UTC)
    old = dict.fromkeys(("created_at", "scheduled_at", "delivered_at"), long_ago)
    empty.execute(tasks.insert(), [old | {"name": "gone", "arguments": "{}"}] * 2500)
    left = lambda: empty.column("SELECT id FROM looper_tasks ORDER BY id")  # noqa: E731
    highest = left()[-1]
    TaskWorker(empty.url, keep=timedelta(days=9)).drain()
    assert len(left()) == 2503
    with TaskWorker(empty.url).background():
        eventually(lambda: left() == [parked, recent, waiting])
    assert task_status(empty.url, highest) is None
    assert offload(empty.url, nothing) > highest


def test_testing_drain_works_before_anything_was_offloaded(empty):
    with empty.engine.connect() as connection:
        assert testing.drain(TaskWorker(), db=connection).delivered == 0


SCRIPT = """
    import os, sys
    from looper import Backoff, TaskWorker, offload, task

    @task(max_attempts=3, backoff=Backoff(first=0))
    def fatal():
        os._exit(9)

    if __name__ == "__main__":
        if sys.argv[2:]:
            print(offload(sys.argv[1], fatal))
        else:
            TaskWorker(sys.argv[1], lease=0.5, sleep=0.05).run()
"""


@pytest.mark.only("sqlite")
def test_a_task_that_kills_its_process_is_parked_after_its_own_attempts(empty, spawn):
    offloader = spawn(SCRIPT, empty.url, "offload")
    number = int(offloader.ends().split()[-1])
    for _ in range(3):
        spawn(offloader.args[:3]).ends(9)
    survivor = spawn(offloader.args[:3])
    eventually(lambda: task_status(empty.url, number).state == "parked")
    assert survivor.poll() is None
    assert task_status(empty.url, number).name == "script0.fatal"


def test_a_worker_makes_a_new_sqlite_file(tmp_path):
    assert TaskWorker(f"sqlite:///{tmp_path}/new.db").drain().delivered == 0
    with pytest.raises(ConfigError, match="check the URL"):
        TaskWorker(f"sqlite:///{tmp_path}/no/such/folder.db").drain()


def test_bad_options_are_named():
    for words, options in {
        "keep": {"keep": -1},
        "list of @task": {"tasks": nothing},
        "not a task": {"tasks": [print]},
    }.items():
        with pytest.raises(ConfigError, match=words):
            TaskWorker("sqlite://", **options)
    with pytest.raises(ConfigError, match=r"@task\(max_attempts"):
        type("Tasks", (TaskWorker,), {"max_attempts": 3})()
    with pytest.raises(ConfigError, match="task_id"):
        task_status("sqlite://", "1")
