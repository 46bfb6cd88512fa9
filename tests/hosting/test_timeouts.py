"""Under a supervisor, a handler past its timeout is killed, and no other row pays for it."""

import os
import signal

import pytest

from looper import Outbox, Worker
from tests.hosting.family import W, is_alive
from tests.support import eventually

ONCE = "{'max_attempts': 1}"

# Rows that are meant to be slow have all the time they need.
TIMEOUT = "Jobs._timeouts = lambda self: lambda row: 1 if 'stuck' in row.body else 100"


def failures(db):
    return {each.key: each for each in Outbox("mailings").failed(db.engine)}


def test_stuck_handlers_are_killed_once_the_other_rows_have_finished(family, project, db):
    family.write(TIMEOUT, outbox=ONCE).start(processes=1)
    project.hold()
    family.add("slow", "stuck_asleep", "stuck_in_socket")
    spawned, worker = family.wait_for("spawned", 2), family.events("start")[0].pid
    eventually(lambda: family.log().count("handler.overdue") == 2)
    eventually(lambda: len(family.pids()) == 2)
    family.add("plain")  # its replacement does not wait
    assert family.wait_for("end", key=4)[0].pid != worker
    assert is_alive(worker) and family.status()["healthy"] and not failures(db)
    project.release()
    assert {each.detail for each in family.wait_for("parked", 2)} == {"TimeoutError"}
    assert not any(map(is_alive, [worker, *(each.pid for each in spawned)]))
    failed = eventually(lambda: len(found := failures(db)) == 2 and found)
    assert "in stuck_asleep" in failed[2].error and "ours.recv(1)" in failed[3].error
    assert "past its timeout of 1 s" in failed[2].error and failed[2].attempts == 1
    assert db.delivered() == [1, 4] and len(family.events("start")) == 4


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("how", ["stuck_with_gil", "stuck_spinning"])
def test_only_the_row_that_holds_the_gil_is_charged(family, project, db, how):
    family.write("Jobs.timeout = 3", outbox=ONCE).start(processes=1)
    project.write("not yet", "").hold()
    family.add("slow")  # it starts first, and so is late first
    family.wait_for("start")
    family.add(how)
    (spawned,) = family.wait_for("spawned")
    (project.path / "not yet").unlink()
    eventually(lambda: "process.killed" in family.log())
    project.release()
    assert family.wait_for("end", key=1)[0].detail == "1"
    failed = eventually(lambda: failures(db))
    assert list(failed) == [2] and f"in {how}" in failed[2].error and failed[2].parked
    assert not is_alive(spawned.pid)


@pytest.mark.only("postgresql")
def test_a_frozen_process_is_killed_before_its_lease_runs_out(family, db):
    family.write("Jobs.timeout = 100", outbox="{'max_attempts': 1, 'lease': 4}").start()
    family.add("stuck_spinning")
    family.wait_for("parked")
    failed = eventually(lambda: failures(db))
    assert "held the GIL" in failed[1].error and "in stuck_spinning" in failed[1].error
    assert len(family.events("start")) == 1


@pytest.mark.only("sqlite")
def test_a_timeout_is_retried_and_parked_like_any_failure(family, db):
    outbox = "{'max_attempts': 2, 'backoff': looper.Backoff(first=0.01, cap=0.01)}"
    overlap = """
        def begin(row, begin=begin):
            lock = open("lock", "w")
            import fcntl; fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            leaked.append(lock)
            begin(row)
    """
    family.write("Jobs.timeout = 0.3", overlap, outbox=outbox).start()
    family.add("stuck_asleep")
    family.wait_for("parked")
    assert [each.detail for each in family.events("start")] == ["1", "2"]
    assert [each.detail for each in family.events("failed")] == ["TimeoutError"]
    details = eventually(lambda: (found := family.status()["details"])["parked"] and found)
    assert details["failed"] == 1 and family.status()["healthy"]


@pytest.mark.only("sqlite")
def test_a_stop_ends_at_the_timeout_and_the_failure_is_recorded(family, project, db):
    family.write("Jobs.timeout = 2", outbox=ONCE).start(processes=1)
    family.add("stuck_asleep")
    family.wait_for("start")
    project("pause", W)
    family.add("plain")
    project("stop", W)
    assert "in stuck_asleep" in failures(db)[1].error and db.pending() == [1, 2]


@pytest.mark.only("sqlite")
def test_a_coroutine_is_killed_only_if_it_cannot_be_cancelled(family, project, db):
    coroutines = """
        async def deliver(self, row):
            begin(row)
            if row.body == "blocks":
                stuck_asleep()
            while row.body == "deaf":
                try:
                    await asyncio.sleep(1000)
                except asyncio.CancelledError:
                    pass
            while row.body == "waits" or (row.body == "slow" and os.path.exists("hold")):
                await asyncio.sleep(0.01)
            note("end", row.id, os.getpid(), looper.current_claim().attempt)

        Jobs.deliver, Jobs.timeout = deliver, 1
    """
    family.write(coroutines, outbox=ONCE).start(processes=1)
    first = family.pids()
    family.add("waits")
    family.wait_for("parked", key=1)
    assert family.pids() == first
    project("pause", W)
    project.hold()
    family.add("slow", "blocks")
    project("resume", W)
    family.wait_for("start", key=3)
    project.release()
    assert family.wait_for("end", key=2)[0].detail == "1"
    family.add("deaf")
    failed = eventually(lambda: len(found := failures(db)) == 3 and found)
    assert "in stuck_asleep" in failed[3].error and "await asyncio.sleep(1000)" in failed[4].error


@pytest.mark.only("sqlite")
def test_a_batch_is_charged_as_a_whole_and_then_halved(family, db):
    batches = """
        def deliver_batch(self, rows):
            note("batch", len(rows), 0, looper.current_claim().attempt)
            for row in rows:
                act(row)

        Jobs.deliver_batch, Jobs.batch_size, Jobs.timeout = deliver_batch, 3, 0.5
    """
    outbox = (
        "{'max_attempts': 2, 'in_order': True, 'backoff': looper.Backoff(first=0.01, cap=0.01)}"
    )
    family.add("plain", "stuck_asleep", "plain")
    family.write(batches, outbox=outbox).start(processes=1)
    assert [each.key for each in family.wait_for("parked")] == [2]
    assert [(e.key, e.detail) for e in family.events("batch")] == [(3, "1"), (1, "2"), (1, "2")]
    assert db.delivered() == [1]


@pytest.mark.only("sqlite")
def test_a_tasks_own_timeout_is_hard(family, project, db):
    tasks = """
        @looper.task(timeout=0.3, max_attempts=1)
        def hang():
            stuck_with_gil()

        def tasks():
            worker = looper.TaskWorker(Jobs.db)
            if not os.path.exists("queued"):
                open("queued", "w").write(str(looper.offload(Jobs.db, hang)))
            return worker
    """
    family.write(tasks)
    project("start", "jobs:tasks", "--processes", 2)
    said = eventually(
        lambda: "timeout" in (s := project("table", "failed", "jobs:tasks", 1, status=None)) and s
    )
    assert "in stuck_with_gil" in said


@pytest.mark.only("postgresql")
def test_a_dead_childs_rows_run_again_without_waiting_for_the_lease(family, project, db):
    family.start(processes=1)
    project.hold()
    family.add("slow")
    (first,) = family.wait_for("start")
    os.kill(first.pid, signal.SIGKILL)
    assert family.wait_for("start", 2, key=1)[1].detail == "2"
    project.release()
    eventually(lambda: not db.pending())
    family.add("segfault")
    assert family.wait_for("end", key=2)[0].detail == "2"
    assert "SIGSEGV" in family.log()


@pytest.mark.only("sqlite")
def test_a_timeout_that_cannot_be_enforced_is_said_once(db, logs):
    async def cancellable(row):
        pass

    db.add(3)
    Worker(db.engine, "mailings", deliver=cancellable, timeout=5).drain()
    Worker(db.engine, "mailings", deliver=print).drain()
    assert not logs("timeout.unenforced")
    db.add(3)
    Worker(db.engine, "mailings", deliver=print, timeout=5).drain()
    (said,) = logs("timeout.unenforced")
    assert "--processes" in said


@pytest.mark.only("sqlite")
def test_a_late_handlers_lock_neither_delays_the_kill_nor_repeats_other_rows(family, project, db):
    locks = """
        def stuck_with_lock():
            from sqlalchemy import text
            looper.current_claim().session.execute(text("INSERT INTO effects VALUES (1)"))
            note("locked", 0, 0, 0)
            stuck_asleep()
    """
    project.hold()
    family.add("slow", "stuck_with_lock")
    family.write(TIMEOUT, locks, outbox=ONCE).start(processes=1)
    family.wait_for("locked")
    project.release()
    family.wait_for("parked", key=2)  # the lease is ten minutes
    eventually(lambda: db.delivered() == [1])
    assert len(family.events("start")) == 2 and db.effects() == []


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("how", ["stuck_asleep", "stuck_with_gil"])
def test_a_coroutines_thread_dies_before_its_row_fails(family, project, db, how):
    threads = """
        async def deliver(self, row):
            begin(row)
            await asyncio.to_thread(act, row)

        Jobs.deliver = deliver
    """
    family.write(threads, TIMEOUT, outbox=ONCE).start(processes=1)
    family.add(how)
    (spawned,) = family.wait_for("spawned")
    family.wait_for("parked")
    assert not is_alive(spawned.pid) and not is_alive(family.events("start")[0].pid)
    assert f"in {how}" in eventually(lambda: failures(db))[1].error


@pytest.mark.only("sqlite")
def test_a_timeout_is_one_still_if_the_application_has_term_and_stop_timeout(family, project, db):
    own = """
        import signal
        Jobs.on_start = lambda self: signal.signal(signal.SIGTERM, lambda *_: None)
        Jobs.stop_timeout = 0.5
    """
    project.hold()
    family.add("slow", "stuck_asleep")
    family.write(TIMEOUT, own, outbox=ONCE).start(processes=1)
    assert family.wait_for("parked", key=2)[0].detail == "TimeoutError"
    project.release()
    assert family.wait_for("end", key=1)[0].detail == "1"


@pytest.mark.only("sqlite")
def test_a_coroutine_that_blocks_past_its_timeout_is_logged(db, logs):
    async def blocks(row):
        eventually(lambda: logs("handler.overdue"))

    db.add()
    Worker(db.engine, "mailings", deliver=blocks, timeout=0.05).drain()
    assert "in blocks" in logs("handler.overdue")[0]
