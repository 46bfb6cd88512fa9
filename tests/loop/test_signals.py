"""Stopping, with real processes and real signals."""

import signal
import time

import pytest

SLEEPER = """
    from looper import Looper, run_all
    import sys

    class Sleeper(Looper):
        def run(self):
            self.loopme(lambda: print("worked"), sleep=3600)

    run_all(Sleeper(), Sleeper()) if sys.argv[1:] else Sleeper().run()
    print("returned")
"""
BUSY = """
    import os, sys, time
    from looper import Looper

    def work():
        print("began")
        while not os.path.exists("go"):
            time.sleep(0.01)
        print("finished")

    Looper().loopme(work, stop_timeout=float(sys.argv[1]))
"""


@pytest.mark.parametrize("args", [[], ["run_all"]], ids=["one", "several"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_ends_a_sleep(spawn, name, args):
    process = spawn(SLEEPER, *args, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    process.says("worked")
    process.send_signal(getattr(signal, name))
    assert "returned" in process.ends()


def test_int_stops_a_background_job_that_began_with_it_ignored(spawn):
    process = spawn(SLEEPER, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    process.says("worked")
    process.send_signal(signal.SIGINT)
    process.ends()


def test_the_call_in_hand_is_finished_even_if_the_signal_is_echoed(spawn, tmp_path):
    process = spawn(BUSY, 60)
    process.says("began")
    process.terminate()
    process.send_signal(signal.SIGINT)
    process.says("loop.stopping")
    (tmp_path / "go").touch()
    assert "finished" in process.ends()


def test_a_later_second_signal_ends_the_process(spawn):
    process = spawn(BUSY, 60)
    process.says("began")
    process.terminate()
    process.says("loop.stopping")
    time.sleep(1.1)
    process.terminate()
    assert "second signal" in process.ends(128 + signal.SIGTERM)


def test_stop_timeout_ends_the_process(spawn):
    process = spawn(BUSY, 0.1)
    process.says("began")
    process.terminate()
    assert "stop_timeout of 0.1 s ran out" in process.ends(1)


def test_requests_are_safe_inside_a_signal_handler(spawn):
    script = """
        import signal
        from looper import Looper

        looper, calls = Looper(), []

        def pester(*_):
            looper.pause(), looper.resume(), looper.wake()
            if len(calls) > 2000:
                looper.stop()

        signal.signal(signal.SIGALRM, pester)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        looper.loopme(lambda: calls.append(1), sleep=3600)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    spawn(script).ends()


@pytest.mark.parametrize("args", [[], ["run_all"]], ids=["one", "several"])
def test_a_signal_that_does_not_interrupt_the_main_threads_wait_is_still_heard(spawn, args):
    elsewhere = """
    import signal, threading
    threading.Timer(1, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
    """
    assert "returned" in spawn(elsewhere.rstrip(" ") + SLEEPER, *args).ends(timeout=15)


DRAIN = """
    import os, signal, sys, time
    from looper import Worker

    if sys.argv[2] == "own":
        signal.signal(signal.SIGTERM, lambda *_: print("the program's handler"))

    def deliver(row):
        os.kill(os.getpid(), signal.SIGTERM)
        while worker.running:
            time.sleep(0.01)
        print("finished")

    worker = Worker(sys.argv[1], "mailings", deliver=deliver)
    worker.drain()
    print("went on")
"""


@pytest.mark.only("sqlite")
def test_term_in_a_drain_reaches_the_programs_handler_once_the_row_is_done(spawn, db):
    db.add()
    output = spawn(DRAIN, db.url, "own").ends()
    assert output.index("finished") < output.index("program's handler") < output.index("went on")
    assert db.delivered() == [1]


@pytest.mark.only("sqlite")
def test_term_in_a_drain_ends_a_program_that_has_no_handler(spawn, db):
    db.add()
    assert "went on" not in spawn(DRAIN, db.url, "none").ends(-signal.SIGTERM)
    assert db.delivered() == [1]
