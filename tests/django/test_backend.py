"""The backend for `django.tasks`, against what Django's own backends do. It needs Django 6."""

import sys
import textwrap

import pytest

from tests.support import eventually

BACKEND = "looper.django.tasks.Backend"
JOBS = """
import os, time
from django.tasks import task
from lab.models import Job, Owner
from looper import Postpone

ran = []

@task
def echo(*args, **kwargs):
    ran.append(args)
    return args, kwargs

@task(takes_context=True)
async def introspect(context):
    stored = await introspect.aget_result(context.task_result.id)
    return [context.attempt, stored.status, stored.attempts, await Owner.objects.acount()]

@task(takes_context=True)
def fails(context, how="raise", times=99):
    Owner.objects.create(name=how)
    if context.attempt <= times:
        if how == "kill":
            os.kill(os.getpid(), 9)
        if how == "hang":
            time.sleep(60)
        raise {"raise": ValueError("no"), "exit": SystemExit(3), "wait": Postpone(0)}[how]

@task
def orphans():
    Job.objects.create(owner_id=404)

@task
def returns_badly():
    return {1}
"""
PRELUDE = """
from django.tasks import TaskResultStatus as Status, default_task_backend, signals, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from looper.django.tasks import Backend, Worker
from looper.testing import drain
from jobs import *
import asyncio, pytest, sys

def fresh(result):
    result.refresh()
    return result
"""


@pytest.fixture
def run(script, settings, tmp_path):
    retried = {"BACKEND": BACKEND, "QUEUES": [], "OPTIONS": {"MAX_ATTEMPTS": 3}}
    settings(TASKS={"default": {"BACKEND": BACKEND, "QUEUES": ["default", "b"]}, "again": retried})
    (tmp_path / "jobs.py").write_text(JOBS)
    return lambda code: script(PRELUDE + textwrap.dedent(code))


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_task_goes_from_ready_to_successful_with_three_signals(run, settings, use_tz):
    settings(USE_TZ=use_tz)
    run("""
        heard = []
        def note(signal, sender, task_result, **_):
            stored = default_task_backend.get_result(task_result.id)
            heard.append((signal, sender, task_result.status, stored.status))
        order = [signals.task_enqueued, signals.task_started, signals.task_finished]
        for each in order:
            each.connect(note)

        before = timezone.now()
        result = echo.enqueue(1, (b"x",), key={2: None})
        assert (result.status, result.attempts, result.started_at) == (Status.READY, 0, None)
        stored = echo.get_result(result.id)
        assert (stored.task, stored.args, stored.backend) == (echo, [1, ["x"]], "default")
        assert abs(stored.enqueued_at - result.enqueued_at) < HOUR / 600
        assert Worker().drain() == Counts(1)
        assert fresh(result).return_value == [[1, ["x"]], {"key": {"2": None}}]
        assert before <= result.started_at == result.last_attempted_at <= result.finished_at
        assert (result.attempts, result.errors, result.is_finished) == (1, [], True)
        states = [Status.READY, Status.RUNNING, Status.SUCCESSFUL]
        assert heard == [(a, Backend, b, b) for a, b in zip(order, states)], heard

        result = asyncio.run(introspect.aenqueue())
        Worker().drain()
        assert asyncio.run(introspect.aget_result(result.id)).return_value == [1, "RUNNING", 1, 0]
    """).ends()


def test_a_failure_is_final_unless_retries_are_asked_for(run):
    output = run("""
        finished = []
        def note(task_result, **_):
            finished.append((task_result.id, task_result.status, sys.exception().__class__))
        signals.task_finished.connect(note)

        failed = [fails.enqueue(), fails.enqueue("exit"), returns_badly.enqueue()]
        waits = fails.enqueue("wait", 1)
        assert Worker().drain().parked == 3
        kinds = [ValueError, SystemExit, TypeError]
        assert [fresh(each).errors[0].exception_class for each in failed] == kinds
        assert finished[:3] == [(r.id, Status.FAILED, kind) for r, kind in zip(failed, kinds)]
        assert {(r.status, r.attempts, len(r.errors)) for r in failed} == {(Status.FAILED, 1, 1)}
        assert failed[0].errors[0].traceback.rstrip().endswith("ValueError: no")
        assert fresh(waits).errors == [] and waits.status != Status.FAILED

        class Again(Worker):
            backend = "again"

        again = fails.using(backend="again", queue_name="any")
        twice, always = again.enqueue("raise", 2), again.enqueue()
        drain(Again(), raise_errors=False)
        assert (fresh(twice).status, twice.attempts, twice.finished_at) == (Status.READY, 1, None)
        for hours in (1, 2):
            drain(Again(), now=timezone.now() + hours * HOUR, raise_errors=False)
        assert (fresh(twice).status, twice.attempts, len(twice.errors)) == (Status.SUCCESSFUL, 3, 2)
        assert twice.started_at < twice.last_attempted_at
        assert (fresh(always).status, len(always.errors)) == (Status.FAILED, 3)
        assert [each[0] for each in finished].count(always.id) == 1
    """).ends()
    assert "row.parked" in output


def test_priorities_queues_and_deferral(run):
    run("""
        for priority in (0, -100, 100, 5):
            echo.using(priority=priority).enqueue(priority)
        later = echo.using(run_after=timezone.now() + HOUR, priority=7, queue_name="b")
        assert echo.get_result(later.enqueue("later").id).task == later
        echo.using(queue_name="b").enqueue("b")
        echo.using(backend="again").enqueue("another backend's")

        class OneQueue(Worker):
            queues = ["default"]

        OneQueue().drain()
        assert ran == [(100,), (5,), (0,), (-100,)]
        Worker().drain()
        assert ran[4:] == [("b",)] and TaskWorker(database()).drain() == Counts()
        drain(Worker(), now=timezone.now() + 2 * HOUR)
        assert ran[5:] == [("later",)]
    """).ends()


def test_a_task_joins_atomic_and_a_worker_can_be_atomic(run):
    run("""
        with transaction.atomic():
            dropped = echo.enqueue()
            assert fresh(dropped).status == Status.READY
            transaction.set_rollback(True)
        with pytest.raises(TaskResultDoesNotExist):
            dropped.refresh()
        with transaction.atomic():
            bad, good = fails.enqueue(), fails.enqueue("good", 0)
        assert Worker(atomic=True).drain() == Counts(1, parked=1)
        assert [owner.name for owner in Owner.objects.all()] == ["good"]
        assert fresh(good).status == Status.SUCCESSFUL
        assert fresh(bad).errors[0].exception_class is ValueError
    """).ends()


@pytest.mark.only("sqlite", "postgresql")
def test_a_commit_that_is_refused_is_the_tasks_error(run):
    run("""
        result = orphans.enqueue()
        assert Worker(atomic=True).drain() == Counts(parked=1)
        assert fresh(result).status == Status.FAILED
        assert "IntegrityError" in result.errors[0].traceback
    """).ends()


@pytest.mark.only("sqlite")
def test_what_is_not_there_or_not_valid(run):
    run("""
        for unknown in ("1", "abc", "", "-1", "9" * 30, "²"):
            with pytest.raises(TaskResultDoesNotExist):
                echo.get_result(unknown)
        result = echo.enqueue()
        with pytest.raises(TaskResultMismatch):
            fails.get_result(result.id)
        with pytest.raises(TaskResultDoesNotExist):
            task_backends["again"].get_result(result.id)
        with pytest.raises(InvalidTask):
            echo.using(backend="again", queue_name="q" * 200)
        with pytest.raises(TypeError):
            echo.enqueue(object())
        assert "1,000,000 bytes" in refusal(lambda: echo.enqueue("x" * 10**6))
        assert "MAX_ATTEMPTS" in refusal(lambda: Backend("x", {"OPTIONS": {"RETRIES": 1}}))

        import jobs
        task, jobs.echo = jobs.echo, print  # as for a worker with older code
        assert Worker().drain() == Counts(failed=1)
        jobs.echo = task
        assert fresh(result).status == Status.READY
    """).ends()


def test_a_task_outlives_its_workers_death_with_tasks_as_the_only_setting(run, spawn):
    run("fails.enqueue('kill', 1)").ends()
    command = [sys.executable, "-m", "looper", "drain", "looper.django.tasks:Worker"]
    spawn(command, env={"DJANGO_SETTINGS_MODULE": "settings"}).ends(-9)
    spawn(command, env={"DJANGO_SETTINGS_MODULE": "settings"}).ends()
    run("""
        result = fails.get_result("1")
        assert (result.status, result.attempts, len(set(result.worker_ids))) == ("SUCCESSFUL", 2, 2)
    """).ends()


@pytest.mark.only("postgresql")
def test_the_command_has_processes_and_a_hard_timeout(run, settings, spawn, empty):
    settings(INSTALLED_APPS=["lab", "looper.django"])
    run("[fails.using(queue_name=q).enqueue('hang') for q in ('b', 'default')]").ends()
    command = [sys.executable, "-m", "django", "looper_worker", "--settings=settings"]
    worker = spawn(command, "--queue=b", "--processes=2", "--task-timeout=0.5")
    parked = "SELECT key_1 FROM looper_looper_tasks_delivered_at WHERE held_until > 1e11"
    eventually(lambda: empty.column(parked), 40)
    worker.terminate()
    worker.ends()
    run("""
        killed, other = fails.get_result("1"), fails.get_result("2")
        assert (killed.status, other.status, other.attempts) == (Status.FAILED, Status.READY, 0)
        assert "timeout" in killed.errors[0].traceback
    """).ends()


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("integrations", ["[]", "[LoggingIntegration(event_level=40)]"])
def test_sentry_gets_one_event_for_a_failed_task(run, integrations):
    run(f"""
        import sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        events = []

        class ToList(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                events.extend(filter(None, [envelope.get_event()]))

        sentry_sdk.init("http://key@127.0.0.1/1", transport=ToList, integrations={integrations})
        fails.enqueue()
        Worker().drain()
        assert [event["exception"]["values"][0]["type"] for event in events] == ["ValueError"]
        frames = events[0]["exception"]["values"][0]["stacktrace"]["frames"]
        assert frames[-1]["function"] == "fails" and not any(f.get("vars") for f in frames)
    """).ends()
