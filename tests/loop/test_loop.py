"""The `Looper` mixin, in this process."""

import asyncio
import copy
import dataclasses
import signal
import threading
import time
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from looper import AGAIN, Backoff, ConfigError, Looper, run_all
from looper.control import Control
from tests.support import eventually


class Scripted(Looper):
    """Returns or raises each step in turn, then stops. Records its hooks."""

    def __init__(self, *steps, **options):
        self.steps, self.options, self.events = list(steps), options, []

    def work(self):
        self.events.append("work")
        if not self.steps:
            return self.stop()
        if isinstance(step := self.steps.pop(0), BaseException):
            raise step
        return step

    def run(self):
        self.loopme(self.work, **self.options)

    def on_start(self):
        self.events.append("start")

    def on_stop(self):
        self.events.append("stop")

    def on_error(self, error):
        self.events.append(error)


class Idle(Looper):
    calls = 0

    def work(self):
        self.calls += 1

    def run(self):
        self.loopme(self.work, sleep=3600)


@pytest.fixture
def waits(monkeypatch):
    """The loop's sleeps, recorded instead of slept."""
    recorded = []
    monkeypatch.setattr(Control, "rest", lambda self, seconds: recorded.append(seconds))
    return recorded


def test_only_again_skips_the_sleep(waits):
    looper = Scripted(AGAIN, True, AGAIN, 1, sleep=timedelta(minutes=1))
    looper.run()
    assert looper.events == ["start", *["work"] * 5, "stop"]
    assert waits == [60, 60, 60]


def test_failures_back_off_never_below_the_sleep_and_a_success_resets(waits, logs):
    error = ValueError("boom")
    backoff = Backoff(first=1, factor=3, cap=20, jitter=0)
    looper = Scripted(*[error] * 4, None, error, sleep=2, backoff=backoff)
    looper.run()
    assert waits == [2, 3, 9, 20, 2, 2, 2]
    assert looper.events.count(error) == 5
    assert "Traceback" in logs("loop.failed")[0] and "ValueError: boom" in logs("loop.failed")[0]


@given(st.integers(1, 10**9), st.floats(1, 1e6), st.floats(0, 1))
@settings(derandomize=True, database=None)
def test_backoff_never_overflows_or_passes_its_cap(failures, factor, jitter):
    delay = Backoff(first=2, factor=factor, cap=100, jitter=jitter).delay(failures)
    assert 2 * (1 - jitter) <= delay <= 100


def test_the_default_backoff_spreads_25_attempts_over_about_three_days():
    assert 2.5 < sum(Backoff().delay(n) for n in range(1, 25)) / 86400 < 3.3


def test_a_mistake_at_the_start_ends_the_loop_but_a_later_one_does_not(waits):
    with pytest.raises(ConfigError):
        Scripted(ConfigError("typo")).run()
    looper = Scripted(None, ConfigError("the table is being migrated"))
    looper.run()
    assert looper.events.count("work") == 3


def test_a_failing_error_hook_does_not_end_the_loop(waits, logs):
    looper = Scripted(ValueError())
    looper.on_error = lambda error: 1 / 0
    looper.run()
    assert looper.events.count("work") == 2 and logs("hook.failed")


def test_system_exit_passes_through_and_on_stop_still_runs():
    looper = Scripted(SystemExit(3))
    with pytest.raises(SystemExit):
        looper.run()
    assert looper.events[-1] == "stop"


def test_a_stop_before_the_start_counts_once():
    looper = Scripted()
    looper.stop()
    looper.run()
    assert "work" not in looper.events
    looper.run()
    assert "work" in looper.events


def test_it_mixes_into_a_frozen_dataclass_and_survives_a_copy():
    @dataclasses.dataclass(frozen=True)
    class Poller(Looper):
        url: str

    poller = Poller("x")
    poller.loopme(poller.stop)
    assert copy.deepcopy(poller) == poller and not poller.running


def test_wake_pause_and_resume_from_another_thread():
    events = []
    looper = Idle()
    looper.on_pause, looper.on_resume = lambda: events.append("p"), lambda: events.append("r")
    with looper.background():
        assert looper.running
        eventually(lambda: looper.calls == 1)
        looper.wake()
        eventually(lambda: looper.calls == 2)
        looper.pause()
        eventually(lambda: events == ["p"])
        looper.wake()
        time.sleep(0.05)
        assert looper.calls == 2
        looper.resume()
        eventually(lambda: looper.calls >= 3)
    assert events == ["p", "r"] and not looper.running


def test_on_stopping_runs_while_work_still_blocks_and_wait_ends_early():
    closed, results = threading.Event(), []

    class Consumer(Looper):
        on_stopping = closed.set

        def run(self):
            self.loopme(lambda: results.extend([self.wait(0), self.wait(3600), closed.wait(20)]))

    with Consumer().background():
        time.sleep(0.05)
    assert results == [True, False, True]


def test_async_work_and_hooks_share_one_event_loop():
    loops = []

    class Poller(Looper):
        async def on_start(self):
            loops.append(asyncio.get_running_loop())

        async def work(self):
            await self.on_start()
            return AGAIN if len(loops) < 4 else self.stop()

    poller = Poller()
    poller.loopme(poller.work)
    assert len(loops) == 4 and len(set(loops)) == 1


def test_background_raises_a_failed_start_in_the_caller():
    with pytest.raises(ConfigError, match="needs a run"), Looper().background():
        pytest.fail("the block ran")


def test_run_all_outlives_one_that_ends_and_stops_all_when_one_raises():
    idle, brief = Idle(), Scripted()

    class Late(Looper):
        def run(self):
            eventually(lambda: "stop" in brief.events and idle.calls)
            assert idle.running
            raise KeyError

    with pytest.raises(KeyError):
        run_all(idle, brief, Late())
    assert not idle.running


def test_signal_handlers_are_given_back():
    before, during = signal.getsignal(signal.SIGTERM), []
    looper = Looper()
    for signals in (True, False):
        looper.loopme(lambda: (during.append(signal.getsignal(15)), looper.stop()), signals=signals)
    assert during[0] != before and during[1] == before == signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("work", "options", "words"),
    [
        (None, {}, "must be a function"),
        (lambda: (yield), {}, "yield"),
        (id, {"sleep": -1}, "sleep must be at least 0"),
        (id, {"sleep": "5"}, "seconds or a timedelta"),
        (id, {"sleep": float("nan")}, "sleep must be a number"),
        (id, {"backoff": 5}, "must be a Backoff"),
        (id, {"stop_timeout": True}, "stop_timeout"),
    ],
)
def test_nonsense_is_refused(work, options, words):
    with pytest.raises(ConfigError, match=words):
        Looper().loopme(work, **options)
