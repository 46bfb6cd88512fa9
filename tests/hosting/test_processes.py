"""A supervisor and its children are one daemon."""

import json
import os
import signal
import socket
import sys
import uuid

import pytest
from prometheus_client.parser import text_string_to_metric_families

from looper.errors import ConfigError
from looper.hosting.config.options import bytes_in, checked
from looper.hosting.config.settings import settings_for
from tests.hosting.conftest import TICKER
from tests.hosting.family import W, is_alive
from tests.hosting.test_health import get
from tests.servers import free_port
from tests.support import eventually

pytestmark = pytest.mark.only("sqlite")
T = "app:Ticker"


def test_the_verbs_treat_the_family_as_one_daemon(family, project, db):
    assert "started" in family.start("--log-format", "json")
    status, pids = family.status(), family.pids()
    assert status["healthy"] and len({status["pid"], *pids}) == 3
    project.hold()
    db.add(8, body="slow")
    assert {each.pid for each in family.wait_for("start", 8)} == set(pids)
    eventually(lambda: len(family.status()["details"]["running"]) == 8)
    assert f"process 2   running, pid {pids[1]}" in project("status", W)

    project("pause", W)
    family.add("plain")
    project.release()
    eventually(lambda: family.status()["details"]["delivered"] == 8)
    os.kill(pids[0], signal.SIGKILL)  # its replacement is paused too, and the counts are kept
    eventually(lambda: [p["state"] for p in family.status()["processes"]] == ["paused"] * 2)
    eventually(lambda: family.pids()[0] not in (None, pids[0]) and family.status()["healthy"])
    status = eventually(lambda: (s := family.status())["processes"][0]["state"] == "paused" and s)
    assert (status["state"], status["details"]["delivered"], db.pending()) == ("paused", 8, [9])
    project("resume", W)
    eventually(lambda: not db.pending())

    lines = [json.loads(line) for line in family.log().splitlines()]
    assert {line["process"] for line in lines if line["event"] == "loop.started"} == {1, 2}
    everyone = [status["pid"], *family.pids()]
    assert "stopped" in project("stop", W)
    eventually(lambda: not any(map(is_alive, everyone)))
    assert len(family.events("start")) == 9


def test_a_stop_waits_for_every_childs_rows(family, project, db, launch):
    run = launch("run", W, "--processes", 2)
    project.hold()
    db.add(8, body="slow")
    family.wait_for("start", 8)
    run.send_signal(signal.SIGINT)
    assert "is still finishing rows" in project("stop", W, "--timeout", 0.3, status=1)
    project.release()
    run.ends()
    assert not db.pending() and len(family.events("start")) == 8


def test_a_child_that_dies_during_a_stop_is_logged(family, project, db, launch):
    run = launch("run", W, "--processes", 1)
    project.hold()
    db.add(body="slow")
    (started,) = family.wait_for("start")
    run.terminate()
    eventually(lambda: "loop.stopping" in run.output)
    os.kill(started.pid, signal.SIGKILL)
    run.ends()
    assert "process.died" in run.output and "SIGKILL" in run.output


def test_metrics_add_up_and_show_each_child(family, db):
    own = """
        import prometheus_client
        prometheus_client.Gauge("own_pid", "The application's.").set(os.getpid())
    """
    family.write(own).start("--health-port", port := free_port())
    db.add(5)
    db.add(1, at=None, scheduled_at=None)

    def samples(name):
        families = text_string_to_metric_families(get(port, "/metrics")[1])
        return [s for each in families for s in each.samples if s.name == name]

    eventually(lambda: [s.value for s in samples("looper_deliveries_total")] == [5])
    assert sum(s.value for s in samples("looper_process_deliveries_total")) == 5
    assert {s.labels["state"]: s.value for s in samples("looper_rows")}["unscheduled"] == 1
    by_process = {s.labels["looper_process"]: s.value for s in samples("own_pid")}
    assert by_process == dict(zip("12", family.pids(), strict=True))
    assert get(port, "/healthz")[0] == 200


def test_systemd_hears_from_the_supervisor_alone(family, project, launch):
    family.write("note('heard', 0, 0, os.environ.get('NOTIFY_SOCKET'))")
    assert "--processes 2 --max-memory 1G" in project(
        "unit", W, "--processes", 2, "--max-memory", "1G"
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{(name := uuid.uuid4().hex)}")
        systemd.settimeout(30)
        environment = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "400000"}
        run = launch("run", W, "--processes", 2, env=environment)
        eventually(lambda: systemd.recv(100) == b"READY=1")
        assert [each.detail for each in family.events("heard")] == ["None", "None"]
        assert systemd.recv(100) == b"WATCHDOG=1"
        run.terminate()
        eventually(lambda: systemd.recv(100) == b"STOPPING=1")
    run.ends()


def test_killing_the_supervisor_leaves_no_orphan(family, db):
    family.start()
    family.add("stuck_with_gil")
    orphans = [family.wait_for("spawned")[0].pid, *family.pids()]
    os.kill(family.status()["pid"], signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, orphans)))
    db.edit(1, body="plain")
    family.start(processes=1)
    assert family.wait_for("end")[0].detail == "2"  # long before its lease has run out


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise ValueError('bad code')", "ValueError: bad code"),
        ("Jobs.table = 'missing'", "missing"),
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("open('only once', 'x')", "FileExistsError"),
    ],
)
def test_children_that_cannot_start_fail_the_start(family, project, code, words):
    family.write("note('born', 0, os.getpid(), 0)", code)
    assert words in project("start", W, "--processes", 2, status=1)
    assert not any(is_alive(each.pid) for each in family.events("born"))
    assert family.status()["state"] == "stopped"


def test_children_that_keep_dying_are_restarted_with_backoff(family, project):
    family.write("if os.path.exists('broken'): os._exit(7)").start(processes=1)
    project.write("broken", "")
    os.kill(family.pids()[0], signal.SIGKILL)
    eventually(lambda: "restart_in=1.0" in family.log())
    assert "keeps dying" in (said := project("status", W, "--check", status=1))
    assert "exit status 7" in said and "restart_in=0.5" in family.log()
    (project.path / "broken").unlink()
    family.add("plain")
    family.wait_for("end")


def test_a_child_past_max_memory_finishes_its_rows_and_is_replaced(family, project, db):
    family.start("--max-memory", "150M", processes=1)
    project.hold()
    family.add("slow")
    (first,) = family.wait_for("start")
    db.add(8, body="leak")
    eventually(lambda: "process.retiring" in family.log())
    db.add(20, body="brief")
    assert is_alive(first.pid) and family.status()["healthy"]
    project.release()
    eventually(lambda: not db.pending())
    assert sorted(each.key for each in family.events("start")) == list(range(1, 30))
    assert family.events("end", 1)[0].pid == first.pid != family.events("end", 29)[0].pid
    assert family.status()["processes"][0]["restarts"] == 1


def test_a_limit_below_the_workers_own_size_fails_the_start(family, project):
    assert "before it has done anything" in project("start", W, "--max-memory", "5M", status=1)


@pytest.mark.only("postgresql")
def test_a_restart_under_load_has_no_duplicate(family, project, db):
    family.start()
    before = family.pids()
    db.add(3000, body="brief")
    family.wait_for("start", 100)
    project("restart", W)
    db.add(100, body="brief")
    eventually(lambda: not db.pending(), 60)
    starts = family.events("start")
    assert sorted(each.key for each in starts) == list(range(1, 3101))
    assert len(family.pids()) == 2 and {each.pid for each in starts} > set(before)


@pytest.mark.parametrize("options", [(), ("--processes", 1)])
def test_a_restart_into_broken_code_leaves_the_old_daemon(project, options):
    project("start", T, *options)
    pid = project.status()["pid"]
    project.write("app.py", TICKER, "import no_such_module")
    said = project("restart", T, status=1)
    assert "is left running" in said and "No module named 'no_such_module'" in said
    assert (project.status()["pid"], project.events()) == (pid, ["start one"])


@pytest.mark.only("sqlite")
def test_a_restart_that_would_lack_a_zone_leaves_the_old_daemon(mailer, db):
    db.execute("CREATE TABLE alarms (id INT PRIMARY KEY, scheduled_at DATETIME, delivered_at TEXT)")
    mailer.env["TZ"] = "America/New_York"
    mailer("start", "mail:Mailer")
    pid = mailer.status("mail:Mailer")["pid"]
    mailer.write("mail.py", mailer.read("mail.py"), "Mailer.table = 'alarms'")
    said = mailer("restart", "mail:Mailer", status=1)
    assert "is left running" in said and 'timezone="America/New_York"' in said
    assert mailer.status("mail:Mailer")["pid"] == pid


@pytest.mark.only("sqlite")
def test_a_restart_does_not_need_a_table_that_is_made_at_the_start(mailer, db):
    mailer("start", "mail:Mailer")
    later = """
        import sqlalchemy
        class Mailer(Mailer):
            table = "later"
            def run(self):
                with sqlalchemy.create_engine(self.db).begin() as connection:
                    connection.exec_driver_sql(
                        "CREATE TABLE later (id INT PRIMARY KEY, scheduled_at, delivered_at)"
                    )
                super().run()
    """
    mailer.write("mail.py", mailer.read("mail.py"), later)("restart", "mail:Mailer")


def test_a_module_that_takes_a_port_can_still_be_restarted(project):
    listen = f"import socket; own = socket.create_server(('127.0.0.1', {free_port()}))"
    project.write("app.py", TICKER, listen)("start", T)
    project("restart", T)
    assert project.events() == ["start one", "stop one", "start one"]


def test_only_work_that_is_shared_can_have_several_processes(project, db):
    assert "each copy would do all" in project("run", T, "--processes", 2, status=1)
    scheduler = """
        import looper
        class Local(looper.Scheduler):
            @looper.every(60)
            def job(self): pass
    """
    project.write("jobs.py", scheduler, f"class Shared(Local): db = {db.url!r}")
    assert "each copy would do all" in project("start", "jobs:Local", "--processes", 2, status=1)
    project("start", "jobs:Shared", "--processes", 2)
    assert "job " in project("status", "jobs:Shared", "--check")


def test_a_script_that_ends_by_itself_ends_the_family(family, project, db):
    family.write("Jobs.run = Jobs.drain", "looper.main(Jobs)")
    db.add(50)
    project("--processes", 2, command=[sys.executable, "jobs.py"])
    assert not db.pending() and len(family.events("start")) == 50


def test_the_options_can_be_in_pyproject(project):
    table = f'[tool.looper.daemons.t]\ntarget = "{T}"\nprocesses = 3\nmax-memory = "1.5 GiB"'
    project.write("pyproject.toml", table)
    settings = settings_for("t", {"directory": str(project.path)})
    assert (settings.processes, bytes_in(settings.max_memory)) == (3, 3 << 29)
    with pytest.raises(ConfigError, match="processes is not available on Windows"):
        settings.refuse_what_windows_lacks()


@pytest.mark.parametrize(
    ("name", "value"),
    [("processes", v) for v in (0, -1, 1.5, "two", True, 1000)]
    + [("max_memory", v) for v in (500, "500", "0M", "-1G", "lots", "1e3M")],
)
def test_a_value_that_could_be_misread_is_refused(name, value):
    with pytest.raises(ConfigError, match=name):
        checked({name: value})


@pytest.mark.only("sqlite")
def test_a_child_that_exits_with_0_in_a_row_or_lingers_is_replaced(family, db):
    unruly = """
        import threading

        def act(row, act=act):
            if row.body == "exits" and looper.current_claim().attempt == 1:
                ctypes.CDLL(None).exit(0)
            if row.body == "lingers":
                threading.Thread(target=stuck_asleep, daemon=False).start()
                os.kill(os.getpid(), 15)
    """
    family.write(unruly).start(processes=1)
    family.add("exits")
    assert family.wait_for("end", key=1)[0].detail == "2"
    family.add("lingers")
    (lingering,) = family.wait_for("end", key=2)
    eventually(lambda: not is_alive(lingering.pid))
    family.add("plain")
    family.wait_for("end", key=3)
