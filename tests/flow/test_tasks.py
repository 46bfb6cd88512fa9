"""Tasks with priorities, groups and limits."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import inspect

from looper import ConfigError, Limit, TaskWorker, offload, task, testing
from looper.worker.settings import inspect_table
from tests.flow.support import Record
from tests.support import eventually
from tests.table.support import drain

ran = []


@task
def note(text):
    ran.append(text)


@pytest.fixture(autouse=True)
def forget():
    ran.clear()


def test_a_higher_priority_goes_first(empty, logs):
    for name, priority in {"low": -1, "plain": 0, "high": 5}.items():
        offload(empty.engine, note, args=[name], priority=priority)
    drain(TaskWorker(empty.engine, tasks=[note]))
    assert (ran, logs("table.unindexed")) == (["high", "plain", "low"], [])


def test_a_running_worker_takes_up_groups_when_a_task_has_one(empty, logs):
    offload(empty.engine, note, args=["plain"])
    with TaskWorker(empty.engine, tasks=[note], sleep=0.02).background():
        eventually(lambda: ran)
        assert "looper_flow" not in inspect(empty.engine).get_table_names()
        offload(empty.engine, note, args=["first"], group=1)
        eventually(
            lambda: len(ran) == 2 and "looper_flow" in inspect(empty.engine).get_table_names()
        )
        # All are due beforehand, or a claim that read the clock among them would see only some.
        past = datetime.now(UTC) - timedelta(minutes=1)
        with empty.engine.begin() as connection:
            for n, group in enumerate(["big"] * 50 + ["small"]):
                offload(connection, note, args=[group], group=group, at=past + timedelta(seconds=n))
        eventually(lambda: len(ran) == 53)
    assert ran.index("small") < 6 and logs("table.unindexed") == []


def test_a_task_worker_takes_the_limits(empty):
    record = Record(0.03)

    @task(name="visit")
    def visit(tenant):
        record(type("Row", (), {"tenant": tenant}))

    for tenant in "aaaabbbbcccc":
        offload(empty.engine, visit, args=[tenant], group=tenant)
    limits = {"limit": Limit(running=2), "group_limit": Limit(running=1)}
    drain(TaskWorker(empty.engine, tasks=[visit], concurrency=9, **limits))
    assert record.most == {"all": 2, "a": 1, "b": 1, "c": 1} and len(record.rows) == 12


def test_priorities_and_groups_work_in_a_tests_transaction(empty):
    with empty.engine.connect() as connection:
        for name, priority in [("a1", 0), ("a2", 1), ("b1", 0)]:
            offload(connection, note, args=[name], group=name[0], priority=priority)
        testing.drain(TaskWorker(tasks=[note]), db=connection)
    assert ran == ["a2", "b1", "a1"]


@pytest.mark.parametrize("options", [{"priority": "high"}, {"group": 1.5}, {"group": "x" * 201}])
def test_a_bad_priority_or_group_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        offload("sqlite:///app.db", note, args=[time.ctime()], **options)


def test_in_order_no_task_overtakes_one_that_its_worker_does_not_know(empty):
    first = task(name="first")(lambda: ran.append("first"))
    offload(empty.engine, first, group=1)
    for group in (1, 2):
        offload(empty.engine, note, args=[group], group=group, priority=-1)
    drain(older := TaskWorker(empty.engine, tasks=[note], in_order=True))
    drain(TaskWorker(empty.engine, tasks=[note, first], in_order=True))
    assert ran == [2, "first", 1]
    fresh = TaskWorker(older.db, tasks=[note], in_order=True)
    assert inspect_table(fresh, lambda ledger, tx: ledger.target.index_ddl(only_missing=True)) == ""
