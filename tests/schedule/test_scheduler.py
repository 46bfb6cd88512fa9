"""`Scheduler` without a database, and the arithmetic of ticks."""

import asyncio
import contextlib
import functools
import itertools
import re
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from looper import ConfigError, Scheduler, cron, every
from looper.control import control_of
from looper.schedule import job
from looper.schedule.timing import timing_of
from tests.support import eventually


def timing(*decorators):
    def method(self): ...

    for decorator in decorators:
        decorator(method)
    return timing_of(method)


def moment(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def jobs(scheduler):
    return {each["name"]: each for each in control_of(scheduler).details()["jobs"]}


@pytest.mark.parametrize(
    ("decorator", "expected"),
    [
        (every(15), "2030-01-15 10:20:45"),
        (every(0.1), "2030-01-15 10:20:30.1"),
        (every(timedelta(hours=6)), "2030-01-15 12:00"),
        (cron("@hourly"), "2030-01-15 11:00"),
        (cron("@daily"), "2030-01-16 00:00"),
        (cron("@midnight", timezone="Asia/Kolkata"), "2030-01-15 18:30"),
        (cron("@weekly"), "2030-01-20 00:00"),
        (cron("@monthly"), "2030-02-01 00:00"),
        (cron("@yearly"), "2031-01-01 00:00"),
        (cron("@annually"), "2031-01-01 00:00"),
        (cron("30 6 * * mon"), "2030-01-21 06:30"),
        (cron("0 0 29 2 *"), "2032-02-29 00:00"),
    ],
)
def test_the_next_tick(decorator, expected):
    assert timing(decorator).after(moment("2030-01-15 10:20:30")) == moment(expected)


def test_a_job_may_have_several_schedules():
    both = timing(cron("0 9 * * *"), cron("30 17 * * *"))
    assert both.after(moment("2030-01-15 10:00")) == moment("2030-01-15 17:30")
    assert both.after(moment("2030-01-15 17:30")) == moment("2030-01-16 09:00")


def test_an_interval_stays_on_its_grid_however_long_runs_take():
    interval = timing(every(0.7))
    first = tick = interval.after(moment("2030-01-01"))
    for _ in range(10_000):
        tick = interval.after(tick + timedelta(seconds=0.31))
    assert tick - first == timedelta(seconds=7000)


@pytest.mark.parametrize(
    "zone", ["Europe/Berlin", "America/New_York", "America/Santiago", "Australia/Lord_Howe"]
)
@pytest.mark.parametrize("at", ["0 0", "30 1", "0 2", "15 2", "0 3", "30 23"])
@pytest.mark.parametrize("minutes", [0, 40, 70])
def test_a_daily_job_runs_once_on_every_day_of_a_year(zone, at, minutes):
    daily, days = timing(cron(f"{at} * * *", timezone=zone)), []
    tick = moment("2030-01-01")
    for _ in range(366):
        tick = daily.after(tick + timedelta(minutes=minutes))
        days.append(tick.astimezone(ZoneInfo(zone)).toordinal())
    assert days == list(range(days[0], days[0] + 366))


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: cron("61 * * * *"), "bad minute"),
        (lambda: cron("0 0 31 2 *"), "bad day-of-month"),
        (lambda: cron("0 0 */31 2 1#2"), "no date matches"),
        (lambda: cron("* * * *"), "five fields"),
        (lambda: cron("0 0 3 * * *"), "five fields"),
        (lambda: cron("@reboot"), "@daily"),
        (lambda: cron(15), "@cron takes"),
        (lambda: cron("1," * 10_000), "@cron takes"),
        (lambda: cron("@daily", timezone="Mars/Base"), "Mars/Base"),
        (lambda: every(0), "at least"),
        (lambda: every(1e300), "at most"),
        (lambda: every("15"), "seconds or a timedelta"),
        (lambda: every(lambda self: None), "seconds or a timedelta"),
        (lambda: every(1, timeout=0), "timeout"),
        (lambda: every(1)(lambda self, other: None), "only self"),
        (lambda: every(1)(staticmethod(print)), "plain method"),
        (lambda: every(1)(lambda self: (yield)), "yield"),
        (lambda: type("Jobs", (Scheduler,), {"run": every(1)(lambda self: None)}), "rename"),
        (lambda: Scheduler().run(), "no jobs"),
    ],
)
def test_a_mistake_fails_at_definition(define, words):
    with pytest.raises(ConfigError, match=words):
        define()


@pytest.mark.parametrize(
    ("expression", "remedy"),
    [
        ("*/90 * * * *", "@every(timedelta(minutes=90))"),
        ("5,0-59/61 * * * *", "@every(timedelta(minutes=61))"),
        ("0 */36 * * *", "@every(timedelta(hours=36))"),
        ("0 0 */45 * *", "@every(timedelta(days=45))"),
        ("0 0 * * */14", "@every(timedelta(days=14))"),
        ("0 0 1 */18 *", "run the job monthly"),
        ("0 24 * * *", "from 0 to 23"),
        ("0 0 * * SUNDAY", "SUN to SAT"),
        ("0 0 ? * MON", "write * in place of ?"),
    ],
)
def test_an_expression_that_cron_cannot_mean_is_refused_with_the_way_to_write_it(
    expression, remedy
):
    with pytest.raises(ConfigError, match=re.escape(remedy)):
        cron(expression)


@pytest.mark.parametrize(
    ("expression", "wrong", "right"),
    [
        ("0 9 * * {}", "SAT-SUN", "SAT,SUN"),
        ("0 9 * * {}", "fri-mon", "FRI,SAT,SUN,MON"),
        ("0 9 * * {}", "7-2", "SUN,MON,TUE"),
        ("0 {} * * *", "23-6", "23,0-6"),
        ("0 12,{} * * *", "21-6/2", "21,23,1,3,5"),
        ("{} * * * *", "50-10", "50-59,0-10"),
        ("0 0 {} * *", "28-1", "28-31,1"),
        ("0 0 1 {} *", "NOV-FEB", "NOV,DEC,JAN,FEB"),
    ],
)
def test_a_range_that_runs_backwards_is_refused_with_a_list_that_works(expression, wrong, right):
    with pytest.raises(ConfigError, match=f"write {right} in its place"):
        cron(expression.format(wrong))
    cron(expression.format(right))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("*/60 * * * *", "2030-01-15 11:00"),
        ("0 */24 * * *", "2030-01-16 00:00"),
        ("0 0 * * 6-7", "2030-01-19 00:00"),
        ("0 0 * * SUN-MON", "2030-01-20 00:00"),
        ("0 0 L * *", "2030-01-31 00:00"),
    ],
)
def test_a_step_or_a_range_may_reach_the_end_of_its_field(expression, expected):
    assert timing(cron(expression)).after(moment("2030-01-15 10:20")) == moment(expected)


def bare(method):
    def wrapper(self):
        return method(self)

    return wrapper


@pytest.mark.parametrize("above", [bare, staticmethod, classmethod, property])
@pytest.mark.parametrize("below", [bare, lambda method: method])
def test_a_decorator_that_hides_a_schedule_is_refused(above, below):
    with pytest.raises(ConfigError, match=r"would never run.*above its other decorators"):

        class Jobs(Scheduler):
            @every(1)
            def fine(self): ...

            @above
            @every(1)
            @below
            def hidden(self): ...


def test_a_schedule_is_not_lost_in_a_mixin_between_decorators_or_to_a_namesake():
    class Mixin:
        @bare
        @cron("@daily")
        def hidden(self): ...

    with pytest.raises(ConfigError, match=r"Mixin\.hidden would never run"):
        type("Jobs", (Mixin, Scheduler), {})
    with pytest.raises(ConfigError, match=r"Stacked\.job would never run"):

        class Stacked(Scheduler):
            @cron("0 9 * * *")
            @bare
            @cron("0 17 * * *")
            def job(self): ...

    with pytest.raises(ConfigError, match="give each job its own name"):

        class Twice(Scheduler):
            @every(1)
            def job(self): ...

            @every(2)
            def job(self): ...  # noqa: F811


def test_an_override_keeps_its_jobs_schedule_and_none_removes_it():
    overridden = threading.Event()

    class Base(Scheduler):
        @every(0.02)
        def kept(self): ...

        @every(0.02)
        def removed(self): ...

    class Jobs(Base):
        removed = None

        def kept(self):
            overridden.set()

    with Jobs().background() as scheduler:
        assert overridden.wait(20)
        assert list(jobs(scheduler)) == ["kept"]


def test_a_job_runs_through_its_other_decorators():
    calls = set()

    def noted(method):
        @functools.wraps(method)
        def wrapper(self):
            calls.add(method(self))

        return wrapper

    class Jobs(Scheduler):
        @noted
        @every(0.02)
        def under(self):
            return "under"

        @every(0.02)
        @bare
        @noted
        def over(self):
            return "over"

    with Jobs().background():
        eventually(lambda: calls == {"under", "over"})


@pytest.fixture(params=["without db", "with db"])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/app.db" if request.param == "with db" else None


def test_a_slow_or_failing_job_delays_no_other_and_never_overlaps_itself(url, logs):
    release, calls, errors = threading.Event(), [], []

    class Jobs(Scheduler):
        @every(0.05, timeout=0.05)
        def slow(self):
            calls.append("slow")
            release.wait(30)

        @every(0.05)
        def failing(self):
            raise ValueError("broken")

        @every(0.05, timeout=0.01)
        async def stuck(self):
            await asyncio.Event().wait()

        @every(0.05)
        async def quick(self):
            calls.append("quick")

        def on_error(self, error):
            errors.append(str(error))

    with Jobs(url).background() as scheduler:
        details = control_of(scheduler).details
        eventually(lambda: calls.count("quick") > 5 and errors.count("broken") > 5)
        eventually(lambda: details()["problems"] == ["job slow ran past its timeout of 0.05 s"])
        assert calls.count("slow") == 1 and "slow" in details()["running"]
        assert jobs(scheduler)["failing"]["error"] == "ValueError: broken"
        assert "job stuck ran past its timeout of 0.01 s" in errors
        release.set()
        eventually(lambda: calls.count("slow") > 1)
    assert any("job='failing'" in line and "Traceback" in line for line in logs("job.failed"))


def test_an_exit_or_a_cancellation_fails_that_run_only(url):
    errors = []

    class Jobs(Scheduler):
        @every(0.05)
        def exits(self):
            sys.exit(0)

        @every(0.05)
        async def exits_async(self):
            sys.exit(0)

        @every(0.05)
        def interrupted(self):
            raise KeyboardInterrupt

        @every(0.05)
        async def cancels_itself(self):
            asyncio.current_task().cancel()
            await asyncio.sleep(30)

        @every(0.05)
        async def awaits_a_cancelled_task(self):
            (other := asyncio.create_task(asyncio.sleep(30))).cancel()
            await other

        async def on_error(self, error):
            errors.append(error)
            raise asyncio.CancelledError

    def failures(name):
        return sum(f"job {name} ended with" in str(error) for error in errors)

    with Jobs(url).background() as scheduler:
        eventually(lambda: all(failures(name) > 2 for name in jobs(scheduler)))
        assert scheduler.running and jobs(scheduler)["exits"]["error"] == "SystemExit: 0"
    causes = {type(error.__cause__) for error in errors}
    assert causes == {SystemExit, KeyboardInterrupt, asyncio.CancelledError}


def test_on_error_may_end_the_run_with_its_own_status(url):
    class Jobs(Scheduler):
        @every(0.05)
        def failing(self):
            raise ValueError

        def on_error(self, error):
            sys.exit(3)

    with pytest.raises(SystemExit, match="3"), Jobs(url).background() as scheduler:
        eventually(lambda: not scheduler.running)


def test_what_a_job_returns_undone_is_awaited_or_reported():
    sent = threading.Event()

    async def send():
        sent.set()

    class Jobs(Scheduler):
        @every(0.02)
        async def forgot_await(self):
            return send()

        @every(0.02)
        @bare
        def generator(self):
            yield

    with Jobs().background() as scheduler:
        assert sent.wait(20)
        assert "never ran" in eventually(lambda: jobs(scheduler)["generator"]["error"])


def test_hooks_pause_context_and_a_stop_that_waits(url):
    events, started = [], threading.Event()

    @contextlib.contextmanager
    def around():
        events.append("enter")
        yield

    class Jobs(Scheduler):
        context = around

        @every(0.02)
        def work(self):
            started.set()
            self.wait(30)
            events.append("ended")

    for hook in ("on_start", "on_pause", "on_resume", "on_stop"):
        setattr(Jobs, hook, lambda self, hook=hook: events.append(hook))
    scheduler = Jobs(url)
    scheduler.pause()
    with scheduler.background():
        eventually(lambda: "on_pause" in events)
        scheduler.resume()
        assert started.wait(20)
    assert events == ["on_start", "on_pause", "on_resume", "enter", "ended", "on_stop"]


def test_a_clock_jump_causes_neither_a_flood_nor_a_stall(monkeypatch):
    clock, calls = [moment("2030-01-15 02:59:50")], []
    fake = SimpleNamespace(time=lambda: clock[0].timestamp(), monotonic=time.monotonic)
    monkeypatch.setattr(job, "time", fake)

    class Jobs(Scheduler):
        @every(15)
        def often(self):
            calls.append("often")

        @cron("0 3 * * *")
        def daily(self):
            calls.append("daily")

    def jump(to, often, daily):
        """Returns the jobs that ran before they settled on these next runs."""
        calls.clear()
        clock[0], control = moment(to), control_of(scheduler)
        for _ in range(2):  # so that one whole turn has seen the new time
            polled = control.last_poll
            eventually(lambda: scheduler.wake() or control.last_poll != polled)  # noqa: B023
        wanted = [moment(often).timestamp(), moment(daily).timestamp()]
        eventually(lambda: [each["next_run"] for each in jobs(scheduler).values()] == wanted)
        eventually(lambda: not any(t.name.startswith("looper-job") for t in threading.enumerate()))
        return sorted(calls)

    with Jobs().background() as scheduler:
        eventually(lambda: jobs(scheduler)["daily"]["next_run"])
        both = ["daily", "often"]
        assert jump("2030-01-15 03:00:00", "2030-01-15 03:00:15", "2030-01-16 03:00") == both
        assert jump("2030-01-15 02:59:58", "2030-01-15 03:00:15", "2030-01-16 03:00") == []
        assert jump("2030-01-15 02:00:00", "2030-01-15 02:00:15", "2030-01-16 03:00") == []
        assert jump("2031-06-01 12:00:00", "2031-06-01 12:00:15", "2031-06-02 03:00") == both
        assert jump("2030-01-15 12:00:00", "2030-01-15 12:00:15", "2030-01-16 03:00") == []
        clock[0] = moment("2030-01-20 12:00")  # as after a suspend: nothing wakes the loop
        eventually(lambda: sorted(calls) == both)


def test_no_tick_runs_twice_or_early():
    times = []

    class Jobs(Scheduler):
        @every(0.05)
        def tick(self):
            times.append(int(time.time() * 1e6) // 50_000)

    with Jobs().background():
        eventually(lambda: len(times) > 10)
    assert all(a < b for a, b in itertools.pairwise(times))


def test_without_a_db_sqlalchemy_is_not_even_imported(spawn):
    script = """
        import os, signal, sys
        from looper import Scheduler, cron, every

        class Jobs(Scheduler):
            @cron("@daily", timezone="Europe/Berlin")
            def daily(self): ...

            @every(0.05)
            def tick(self):
                os.kill(os.getpid(), signal.SIGTERM)

        Jobs().run()
        print("imported:", {"sqlalchemy", "sqlite3"} & set(sys.modules))
    """
    assert "imported: set()" in spawn(script).ends()
