"""`via="at"`, against the real `at` and atd."""

import json
import os
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from sqlalchemy import create_engine, make_url

from looper import AtError, ConfigError, TaskWorker, cancel, offload, task, task_status
from looper.tasks.schema import outbox as tasks_outbox
from tests.support import eventually

# A spool and a pid file that no other atd or test shares, and no mail from the jobs.
PRIVATE = """
    set -e
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /var/spool/cron
    install -d -o daemon -g daemon -m 1770 /var/spool/cron/atjobs /var/spool/cron/atspool
    install -o daemon -g daemon -m 600 /dev/null /var/spool/cron/atjobs/.SEQ
    [ ! -e /usr/sbin/sendmail ] || mount --bind /bin/true /usr/sbin/sendmail
    echo ready
    exec cat
"""
WORK = """
import json, os, sys, time
from pathlib import Path
from looper import Backoff, current_claim, task

def note(value):
    line = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in ("self", os.getppid()))
    with open("notes", "a") as file:
        print(json.dumps([value, time.time(), os.environ.get("TZ"), line]), file=file)

@task
def plain(value=None):
    note(value)

@task(backoff=Backoff(first=1), max_attempts=3)
def flaky():
    note(current_claim().attempt)
    raise ValueError("again")

@task(backoff=Backoff(first=7200, jitter=0))
def patient():
    raise ValueError("later")

@task
def idle(): ...

@task
def fatal():
    note("dying")
    os._exit(9)
"""


class Machine:
    """A mount namespace, with the programs that run in it."""

    def __init__(self, spawn, folder):
        self.spawn, self.folder = spawn, folder
        holder = spawn(["unshare", "--mount", "sh", "-c", PRIVATE], stdin=subprocess.PIPE)
        holder.says("ready")
        self.enter = ["nsenter", "--mount", f"--target={holder.pid}", f"--wd={folder}"]
        (folder / "work.py").write_text(WORK)

    def run(self, *command, **options):
        return self.spawn([*self.enter, *command], **options)

    def start_atd(self):
        self.atd = self.run("/usr/sbin/atd", "-f")
        eventually(lambda: self.run("test", "-s", "/run/atd.pid").wait() == 0)

    def python(self, url, code, **options):
        imports = f"import datetime, work; from looper import *; db = {url!r}\n"
        (script := self.folder / "caller.py").write_text(imports + code)
        return self.run(sys.executable, script, **options)

    def offload(self, url, arguments, **options):
        code = f"print(offload(db, {arguments}, via='at'))"
        return int(self.python(url, code, **options).ends().split()[-1])

    def queue(self):
        """Each job's number and time. The time is None while it runs."""
        # atq fails if atd renames a job's file under it.
        while (atq := self.run("atq", "-o", "%s", env={"TZ": "UTC"})).wait(60):
            assert "Cannot stat" in atq.output, atq.output
        lines = atq.output.splitlines()
        return {n: None if q == "=" else int(at) for n, at, q, _ in map(str.split, lines)}

    def only_waiting_job(self):
        def find():
            jobs = self.queue()
            return len(jobs) == 1 and all(jobs.values()) and jobs.popitem()

        return eventually(find)

    def hurry(self, number):
        self.run("sh", "-c", f"at -c {number} > job && atrm {number} && at now < job").ends()

    def notes(self):
        path = self.folder / "notes"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def stopped(spawn, tmp_path):
    if not (shutil.which("at") and os.path.exists("/usr/sbin/atd")):
        pytest.skip("at is not installed")
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a private atd needs root, with the right to unshare mounts")
    return Machine(spawn, tmp_path)


@pytest.fixture
def machine(stopped):
    stopped.start_atd()
    return stopped


def reaches(db, number, state):
    eventually(lambda: getattr(task_status(db.url, number), "state", None) == state, 40)
    return task_status(db.url, number)


def test_a_task_runs_at_its_time_with_no_worker_and_no_shell_sees_it(empty, machine):
    url, hostile = empty.url, "$(touch pwned); `touch pwned`\nEND\ntouch pwned '\""
    if empty.kind == "postgresql":  # its server takes any password
        url = make_url(url).set(password=f"s3cret{hostile}").render_as_string(hide_password=False)
    asked = time.time()
    call = f"work.plain, args=[{hostile!r}], delay=2"
    number = machine.offload(url, call, env={"TZ": "America/Los_Angeles"})
    reaches(empty, number, "done")
    ((value, ran, zone, command_lines),) = machine.notes()
    assert (value, zone) == (hostile, "America/Los_Angeles") and ran >= asked + 2
    assert "at_job" in command_lines and "s3cret" not in command_lines
    assert not list(machine.folder.glob("pwned")) and not Path("/pwned").exists()
    eventually(lambda: not machine.queue())


@pytest.mark.only("sqlite")
def test_a_distant_task_is_queued_for_its_minute_in_any_zone(empty, machine):
    moment = datetime(2040, 11, 4, 9, 30, 45, tzinfo=UTC)  # Los Angeles has this hour twice
    call = f"work.plain, args=['private'], at={moment!r}"
    machine.offload(empty.url, call, env={"TZ": "America/Los_Angeles"})
    number, when = machine.only_waiting_job()
    assert when == moment.timestamp() - 45
    assert "private" not in machine.run("at", "-c", number).ends()


@pytest.mark.only("sqlite")
def test_at_is_asked_again_for_each_retry(empty, machine):
    status = reaches(empty, machine.offload(empty.url, "work.flaky"), "parked")
    assert [note[0] for note in machine.notes()] == [1, 2, 3] and "again" in status.error
    eventually(lambda: not machine.queue())
    status = reaches(empty, machine.offload(empty.url, "work.patient"), "retrying")
    assert -1 < status.run_at.timestamp() - machine.only_waiting_job()[1] < 61


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("dismiss", [cancel, tasks_outbox.discard], ids=["cancel", "discard"])
def test_at_is_not_asked_again_for_a_task_that_will_not_run(empty, machine, dismiss):
    assert dismiss(empty.url, machine.offload(empty.url, "work.plain, delay=7200"))
    machine.hurry(machine.only_waiting_job()[0])
    eventually(lambda: not machine.queue())
    assert machine.notes() == []


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_the_job_waits_for_the_callers_transaction(db, machine, end):
    code = f"""
from sqlalchemy import create_engine, text
with create_engine(db).connect() as connection:
    connection.execute(text("INSERT INTO effects VALUES (1)"))
    print("task", offload(connection, work.plain, via="at"))
    input()
    connection.{end}()
"""
    caller = machine.python(db.url, code, stdin=subprocess.PIPE)
    caller.says("task 1")
    eventually(lambda: len(machine.queue()) == 2)  # the job has started, and queued its spare
    waiting = db.pick(
        postgresql="SELECT 1 FROM pg_locks WHERE NOT granted",
        mariadb="SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT%'",
        sqlite="SELECT 1",
    )
    eventually(lambda: db.execute(waiting))
    caller.communicate(b"\n")
    eventually(lambda: not machine.queue())
    assert len(machine.notes()) == (end == "commit")


@pytest.mark.only("sqlite")
def test_a_killed_job_leaves_a_spare_that_takes_over(empty, machine):
    machine.offload(empty.url, "work.fatal")
    eventually(machine.notes)
    spare, when = machine.only_waiting_job()
    assert 0 < when - time.time() <= 180
    empty.execute("UPDATE looper_looper_tasks_delivered_at SET held_until = 1, flagged = 1")
    machine.hurry(spare)
    eventually(lambda: len(machine.notes()) == 2)


@pytest.mark.only("sqlite")
def test_a_stopped_atd_is_an_error_and_the_task_runs_once_it_starts(empty, stopped):
    code = "offload(db, work.plain, via='at')"
    assert "task 1 is stored" in stopped.python(empty.url, code).ends(1)
    stopped.start_atd()
    reaches(empty, 1, "done")
    eventually(lambda: not stopped.queue())
    stopped.atd.kill()  # which leaves its pid file behind
    stopped.atd.wait()
    assert "atd is not running" in stopped.python(empty.url, code).ends(1)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("guard", ["if __name__ == '__main__':", ""])
def test_a_scripts_own_task_runs_only_if_the_script_can_be_imported(empty, machine, guard):
    code = f"@task\ndef own(): work.note('own')\n{guard}offload(db, own, via='at')"
    machine.python(empty.url, code).ends()
    status = reaches(empty, 1, "done" if guard else "retrying")
    if not guard:
        assert "if __name__" in status.error
        (machine.folder / "caller.py").write_text("from looper import task\n@task\ndef own(): ...")
        reaches(empty, 1, "done")
    eventually(lambda: not machine.queue())
    assert empty.column("SELECT id FROM looper_tasks") == [1]


@pytest.mark.only("sqlite")
def test_a_script_inside_a_package_is_imported_by_its_full_name(empty, machine):
    (machine.folder / "shop").mkdir()
    (machine.folder / "shop/__init__.py").touch()
    (machine.folder / "shop/jobs.py").write_text(
        "from looper import offload, task\n@task\ndef own(): ...\n"
        f"if __name__ == '__main__': offload({empty.url!r}, own, via='at')"
    )
    machine.run(sys.executable, "shop/jobs.py").ends()
    assert reaches(empty, 1, "done").name == "shop.jobs.own"


@task
def nothing():
    pass


@pytest.mark.only("sqlite")
def test_a_missing_at_is_an_error_and_a_worker_can_still_run_the_task(empty, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(AtError, match="not installed") as error:
        offload(empty.url, nothing, via="at")
    assert TaskWorker(empty.url).drain().delivered == 1
    assert task_status(empty.url, error.value.task_id).state == "done"


@pytest.mark.only("postgresql")
def test_a_database_that_the_job_could_not_reach_is_refused(empty, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    wrong = make_url(empty.url).set(database="absent")
    for engine in (create_engine(wrong, connect_args={"dbname": empty.name}), "sqlite://"):
        with pytest.raises(ConfigError, match="via='at' starts a process"):
            offload(engine, nothing, via="at")
    assert task_status(empty.url, 1) is None


@pytest.mark.only("sqlite")
def test_a_caller_whose_directory_was_deleted_still_gets_its_job_run(empty, machine):
    code = (
        "import os, sys; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')\n"
        "sys.path.append(''); print(offload(db, work.idle, via='at'))"
    )
    number = int(machine.python(empty.url, code).ends().split()[-1])
    eventually(lambda: task_status(empty.url, number).state == "done")
