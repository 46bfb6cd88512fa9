"""`Scheduler` with a database: many hosts, crashes and downtime."""

import contextlib
import itertools
import json
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event, inspect, make_url
from sqlalchemy.orm import sessionmaker

from looper import Scheduler, TaskWorker, cron, current_claim, every
from looper.tasks.schema import tasks
from tests.schedule.test_scheduler import jobs
from tests.support import effects, eventually

HOST = """
    import os, sys, time
    from looper import Scheduler, every

    def note(*words):
        with open("runs", "a") as file:
            print(*words, file=file)

    class Jobs(Scheduler):
        db = sys.argv[1]
        lease = 2

        @every(0.2)
        def quick(self):
            note("quick", int(time.time() * 1e6) // 200_000)

        @every(0.1)
        def slow(self):
            note("slow", os.getpid())
            while os.path.exists("hold"):
                time.sleep(0.01)
            time.sleep(0.25)
            note("slow", "ended")

    Jobs().run()
"""


@pytest.fixture
def runs(tmp_path):
    (path := tmp_path / "runs").touch()
    return lambda job: [line.split()[1] for line in path.read_text().splitlines() if job in line]


def stop_and_check_ticks(hosts, runs):
    for host in hosts:
        host.terminate()
    for host in hosts:
        assert "[error]" not in host.ends()
    assert all(int(a) < int(b) for a, b in itertools.pairwise(runs("quick")))
    assert set(runs("slow")[1::2]) == {"ended"} and "ended" not in runs("slow")[::2]


def test_across_hosts_each_tick_runs_once_and_no_job_overlaps_itself(empty, spawn, runs):
    hosts = [spawn(HOST, empty.url) for _ in range(3)]
    for host in hosts:
        host.says("loop.started")
    before = len(runs("quick"))
    eventually(lambda: len(runs("quick")) > before + 12 and len(runs("slow")) > 6)
    stop_and_check_ticks(hosts, runs)
    assert len(empty.execute("SELECT id FROM looper_tasks WHERE key_lock IS NOT NULL")) == 2


def test_a_tick_survives_the_death_of_its_host(empty, spawn, runs, tmp_path):
    (tmp_path / "hold").touch()
    first = spawn(HOST, empty.url)
    eventually(lambda: runs("slow"))
    tick = "SELECT scheduled_at FROM looper_tasks WHERE name = 'schedule:Jobs.slow'"
    interrupted = empty.column(tick)
    second = spawn(HOST, empty.url)
    first.kill()
    eventually(lambda: runs("slow") == [str(first.pid), str(second.pid)])
    assert empty.column(tick) == interrupted


class Yearly(Scheduler):
    calls = 0

    @cron("@yearly")
    def report(self):
        self.calls += 1


def new_year():
    return datetime(datetime.now(UTC).year + 1, 1, 1, tzinfo=UTC).timestamp()


def settle(scheduler, next_run):
    """Run until the job waits for `next_run`, and return what is reported of it."""
    with scheduler.background():
        eventually(lambda: jobs(scheduler)["report"]["next_run"] == next_run)
    return jobs(scheduler)["report"]


@pytest.mark.parametrize("moved_on", [True, False])
def test_after_downtime_one_missed_tick_runs(empty, moved_on):
    first = Yearly(empty.url)
    assert settle(first, new_year())["last_run"] is None and first.calls == 0
    long_ago = datetime.now(UTC) - timedelta(days=2000)
    finished = None if moved_on else long_ago
    empty.execute(tasks.update().values(scheduled_at=long_ago, delivered_at=finished))
    assert TaskWorker(empty.url, keep=0).drain().delivered == 0
    second, third = Yearly(empty.url), Yearly(empty.url)
    with second.background():
        eventually(lambda: second.calls)
    assert abs(settle(third, new_year())["last_run"] - time.time()) < 60
    assert (second.calls, third.calls) == (1, 0)


def test_a_changed_schedule_takes_effect_at_the_next_start(empty):
    class Often(Scheduler):
        name = "Yearly"

        @every(0.05)
        def report(self):
            self.stop()

    settle(Yearly(empty.url), new_year())
    with Often(empty.url).background() as often:
        eventually(lambda: not often.running)
    empty.execute(
        tasks.update().values(
            scheduled_at=datetime.now(UTC) + timedelta(hours=1), delivered_at=None
        )
    )
    assert settle(Yearly(empty.url), new_year())["last_run"] is None
    assert len(empty.execute(tasks.select())) == 1


def test_a_tick_planned_on_a_clock_that_was_far_ahead_is_pulled_back(empty):
    with Yearly(empty.url).background() as scheduler:
        eventually(lambda: jobs(scheduler)["report"]["next_run"])
        planned = eventually(lambda: empty.column("SELECT scheduled_at FROM looper_tasks"))
        empty.execute(tasks.update().values(scheduled_at=datetime(2900, 1, 1, tzinfo=UTC)))
        scheduler.wake()
        eventually(lambda: empty.column("SELECT scheduled_at FROM looper_tasks") == planned)
    assert scheduler.calls == 0


@pytest.mark.only("sqlite")
def test_a_tick_that_keeps_killing_its_process_is_skipped(empty, spawn):
    script = """
        import os, sys
        from looper import Scheduler, every
        from looper.schedule import shared

        shared.MAX_DEATHS = 2  # later deaths are followed by waits

        class Jobs(Scheduler):
            @every(0.05)
            def fatal(self):
                os._exit(9)

        Jobs(sys.argv[1], lease=0.5).run()
    """
    skipped = ["job.skipped" in spawn(script, empty.url).ends(9) for _ in range(3)]
    assert skipped == [False, False, True]  # and the third died of the tick after


def test_a_jobs_session_commits_only_if_the_job_succeeds(db):
    counter = itertools.count(1)

    class Jobs(Scheduler):
        @every(0.05)
        def write(self):
            number = next(counter)
            current_claim().session.execute(effects.insert().values(mailing_id=number))
            if number == 4:
                self.stop()
            assert number % 2 == 0

    Jobs(db.url).run()
    assert db.effects() == [2, 4]


@pytest.mark.parametrize("line", ["", "db = 'sqlite:///app.db'"])
def test_looper_status_shows_each_jobs_last_and_next_run(spawn, tmp_path, line):
    (tmp_path / "jobs.py").write_text(
        "from looper import Scheduler, cron, every\n"
        f"class Jobs(Scheduler):\n    {line}\n"
        "    @every(0.2)\n    def often(self): ...\n"
        "    @cron('@yearly')\n    def yearly(self): ...\n"
    )

    def looper(*words):
        state = {"LOOPER_STATE_DIR": str(tmp_path / "state")}
        return spawn([sys.executable, "-m", "looper"], *words, "jobs:Jobs", env=state)

    def shown():
        return {
            j["name"]: j for j in json.loads(looper("status", "--json").ends())["details"]["jobs"]
        }

    looper("start").ends()
    try:
        eventually(lambda: shown()["often"]["last_run"])
        often, yearly = shown().values()
        assert often["last_run"] < often["next_run"] < time.time() + 1
        assert (yearly["last_run"], yearly["next_run"]) == (None, new_year())
        assert "yearly: last never, next" in looper("status", "--check").ends()
    finally:
        looper("stop").ends()


def test_a_row_that_is_rewritten_at_each_tick_is_never_taken_for_another(empty, logs):
    attempts = []

    class Jobs(Scheduler):
        @every(0.05)
        def tick(self):
            attempts.append(current_claim().attempt)
            if len(attempts) == 2:  # as another host does when the clock has jumped
                empty.execute(tasks.update().values(scheduled_at=datetime.now(UTC)))

    with Jobs(empty.url).background():
        eventually(lambda: len(attempts) > 6)
    assert set(attempts) == {1}
    assert logs("row") == logs("claim") == []
    assert empty.column("SELECT id FROM looper_tasks") == [1]
    assert empty.column("SELECT error FROM looper_looper_tasks_delivered_at") == []


@pytest.mark.only("postgresql")
def test_a_sessions_listeners_choose_the_schema_inside_the_context(empty):
    empty.execute("CREATE SCHEMA tenant")
    sessions, here, depths = sessionmaker(empty.engine), threading.local(), []

    @contextlib.contextmanager
    def context():
        here.depth = getattr(here, "depth", 0) + 1
        try:
            yield
        finally:
            here.depth -= 1

    @event.listens_for(sessions, "after_begin")
    def choose(session, transaction, connection):
        assert here.depth
        connection.exec_driver_sql("SET LOCAL search_path = tenant")

    class Jobs(Scheduler):
        @every(0.05)
        def tick(self):
            depths.append(here.depth)

    with Jobs(sessions, context=context).background():
        eventually(lambda: len(depths) > 2)
    assert set(depths) == {1}
    assert empty.column("SELECT name FROM tenant.looper_tasks") == ["schedule:Jobs.tick"]
    assert inspect(empty.engine).get_table_names() == []


@pytest.mark.only("postgresql")
def test_a_db_function_is_asked_again_when_its_login_stops_working(empty):
    old, new, ticks = f"old{empty.name}", f"new{empty.name}", []
    empty.execute(f"CREATE ROLE {old} LOGIN SUPERUSER; CREATE ROLE {new} LOGIN SUPERUSER")
    user = old

    class Jobs(Scheduler):
        @every(0.05)
        def tick(self):
            ticks.append(1)

    with Jobs(lambda: make_url(empty.url).set(username=user)).background():
        eventually(lambda: ticks)
        user = new
        empty.execute(f"ALTER ROLE {old} NOLOGIN")
        empty.execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{old}'"
        )
        before = len(ticks)
        eventually(lambda: len(ticks) > before + 3)
