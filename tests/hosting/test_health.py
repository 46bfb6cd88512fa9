"""status --check, the HTTP port, and systemd."""

import http.client
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.hosting.conftest import TICKER
from tests.servers import free_port
from tests.support import eventually

T, M = "app:Ticker", "mail:Mailer"
sqlite = pytest.mark.only("sqlite")


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def start(project, target, *words):
    port = free_port()
    project("start", target, "--health-port", port, *words)
    return port


def becomes(port, status):
    return eventually(lambda: (answer := get(port, "/healthz"))[0] == status and answer[1])


def stays_healthy(port, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert (answer := get(port, "/healthz"))[0] == 200, answer
        time.sleep(0.05)


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {s.labels.get("state", s.name): s.value for f in families for s in f.samples}


def amend(mailer, code):
    return mailer.write("mail.py", mailer.read("mail.py"), code)


@sqlite
def test_a_worker_is_healthy_while_idle_on_a_long_job_and_paused(mailer, db):
    amend(mailer, "Mailer.sleep = 30")
    port = start(mailer, M, "--stall-timeout", 1)
    stays_healthy(port, 1.5)
    mailer.hold()
    db.add(2, body="slow")
    mailer.says(mailer.log(M), "sending 2")
    stays_healthy(port, 1.5)
    mailer("pause", M)
    stays_healthy(port, 1.5)
    mailer("status", M, "--check")


def test_a_long_call_is_a_stall_only_past_stall_timeout(project):
    project.write("app.py", TICKER, "class Watched(Ticker): pass").hold()
    patient, strict = start(project, T), start(project, "app:Watched", "--stall-timeout", 0.5)
    assert "stalled" in becomes(strict, 503)
    assert "stalled" in project("status", "app:Watched", "--check", status=1)
    project("status", "app:Watched")
    assert get(patient, "/healthz")[0] == 200
    project.release()
    becomes(strict, 200)


def test_a_frozen_daemon_is_unhealthy_and_can_still_be_stopped(project):
    project("start", T)
    os.kill(project.status()["pid"], signal.SIGSTOP)
    assert "does not answer" in project("status", T, "--check", status=1)
    project("stop", T)
    assert project.events()[-1] == "stop one"


@sqlite
def test_a_handler_past_its_timeout_is_unhealthy_until_it_returns(mailer, db):
    db.add(body="slow")
    amend(mailer, "Mailer.timeout = 0.2").hold()
    port = start(mailer, M)
    assert "past the timeout" in becomes(port, 503)
    mailer("status", M, "--check", status=1)
    mailer.release()
    becomes(port, 200)


@pytest.mark.only("postgresql")
def test_a_long_outage_is_unhealthy(mailer, db):
    port = start(mailer, M, "--outage-timeout", 0.5)
    db.server.crash()
    try:
        assert "out of reach" in becomes(port, 503)
        assert "last error" in mailer("status", M, "--check", status=1)
        scraped = metrics(port)
        assert scraped["looper_healthy"] == 0 and "looper_lag_seconds" not in scraped
        assert "out of reach" in mailer("drain", M, "--outage-timeout", 0.2, status=1)
        [line] = mailer("table", "status", M, status=1).splitlines()
        assert "can't use the database" in line
    finally:
        db.server.start()
    becomes(port, 200)


def test_a_loopers_own_jobs_and_problems_are_shown(project):
    code = """
    from looper.control import control_of
    own = Ticker()
    jobs = [{"name": "nightly", "last_run": None, "next_run": time.time() + 7300}]
    control_of(own).details = lambda: {"jobs": jobs, "problems": ["nightly is late"]}
    """
    project.write("app.py", TICKER, code)("start", "app:own")
    output = project("status", "app:own", "--check", status=1)
    assert "nightly: last never, next in 2h" in output and "nightly is late" in output


def test_metrics(mailer, db):
    for body in ("hi", "hi", "hi", "bad", "hopeless"):
        db.add(body=body)
    amend(mailer, "Mailer.table = looper.Outbox('mailings', backoff=looper.Backoff(first=600))")
    port = start(mailer, M)
    eventually(lambda: len(db.delivered()) == 3 and metrics(port)["looper_failures_total"] == 2)
    mailer("pause", M)
    mailer.says(mailer.log(M), "loop.paused")
    db.add()
    found = eventually(lambda: (m := metrics(port)).get("due") == 1 and m)
    assert (found["looper_deliveries_total"], found["parked"], found["retrying"]) == (3, 1, 1)
    assert found["looper_duration_seconds_count"] == 5 and found["looper_duration_seconds_sum"] > 0
    assert 60 <= found["looper_lag_seconds"] < 600 and found["looper_paused"] == 1


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("options", [(), ("--processes", "2")])
def test_a_tables_pause_shows_in_status_health_and_metrics(mailer, options):
    port = start(mailer, M, *options)
    assert metrics(port)["looper_table_paused"] == 0
    mailer("table", "pause", M)
    eventually(lambda: metrics(port)["looper_table_paused"] == 1)
    assert "paused on every host" in mailer("status", M, "--check")
    assert get(port, "/healthz")[0] == 200 and "table_paused" in str(get(port, "/healthz")[1])


def test_the_port_is_on_loopback_and_needs_no_extra_for_health(project):
    code = """
    import sys; sys.modules["prometheus_client"] = None
    sys.addaudithook(lambda event, args: event == "socket.bind" and note(args[1][0]))
    class Other(Ticker): pass
    """
    port = start(project.write("app.py", TICKER, code), T)
    assert "127.0.0.1" in project.events()
    assert [get(port, path)[0] for path in ("/healthz", "/metrics", "/")] == [200, 501, 404]
    assert "can't listen" in project("start", "app:Other", "--health-port", port, status=1)


def test_systemd_hears_ready_then_the_watchdog_until_a_stall(project, launch):
    project.write(
        "app.py", TICKER, "print('importing')\nwhile os.path.exists('hold'): time.sleep(0.01)"
    )
    name = f"looper-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")

        def hear(seconds=20):
            systemd.settimeout(seconds)
            try:
                return systemd.recv(100).decode()
            except TimeoutError:
                return None

        project.hold()
        environment = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "200000"}
        run = launch("run", T, "--stall-timeout", 0.3, env=environment)
        run.says("importing")
        assert hear(0.2) is None
        project.release()
        assert [hear(), hear(), hear()] == ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]
        project.hold()
        eventually(lambda: hear(0.5) is None)
        run.terminate()
        eventually(lambda: hear() == "STOPPING=1")
        project.release()
        run.ends()


@pytest.mark.parametrize("folder", ["plain", '50% of $HOME\'s "stuff"'])
def test_the_unit_passes_systemd_analyze(project, folder):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    home = project.at(folder)
    unit = home("unit", T, "--log-file", "t.log", "--user", "nobody", "--group", "daemon")
    assert "Type=notify" in unit and "WatchdogSec=" in unit and "User=nobody" in unit
    assert f"WorkingDirectory={str(home.path).replace('%', '%%')}\n" in unit

    def verify(text):
        project.write("t.service", text)
        command = ["systemd-analyze", "verify", "--recursive-errors=no", "./t.service"]
        return subprocess.run(command, cwd=project.path, capture_output=True, text=True)

    assert (done := verify(unit)).returncode == 0, done.stderr
    assert verify(unit.replace("KillMode", "KilMode")).returncode != 0


@pytest.mark.parametrize("script", [False, True])
def test_the_units_command_runs_and_follows_the_current_link(project, spawn, script):
    release = project.at("releases/1")
    release.write("app.py", TICKER, "if __name__ == '__main__': looper.main(Ticker)")
    (current := project.path / "current").symlink_to(release.path)
    how = {"command": [sys.executable, "app.py"]} if script else {}
    unit = release("unit", *([] if script else [T]), env={"PWD": str(current)}, **how)
    values = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    assert values["WorkingDirectory"] == str(current) and "releases" not in unit
    spawn(values["ExecStart"].split(), cwd=current, env=project.env).says("tick")


def test_a_line_break_cannot_add_a_line_to_the_unit(project):
    assert "can't hold" in project.at("a\nExecStartPre=b")("unit", T, status=1)


@sqlite
def test_a_scheduler_and_a_task_worker_share_a_process_and_a_port(project, db, launch):
    code = f"""
    import looper

    @looper.task
    def hello():
        raise looper.GiveUp("no greeting")

    tasks = looper.TaskWorker({db.url!r})

    class Jobs(looper.Scheduler):
        db = {db.url!r}

        @looper.cron("0 3 1 1 *")
        def yearly(self):
            pass

        def on_start(self):
            looper.offload(self.db, hello)
    """
    port, both = free_port(), ["jobs:Jobs", "jobs:tasks"]
    project.write("jobs.py", code)
    launch("run", *both, "--health-port", port, "--stall-timeout", 2).says("row.parked")
    becomes(port, 200)
    stays_healthy(port, 3)
    assert "yearly: last never, next in" in project("status", "--check", *both)
    assert 'looper_rows{looper="jobs:tasks",state="parked"} 1.0' in get(port, "/metrics")[1]
    assert "no greeting" in project("table", "failed", "jobs:tasks")
