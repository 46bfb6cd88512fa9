"""A child that the application forks inherits nothing of the loop's."""

import signal

import pytest

ONCE = """
import asyncio, multiprocessing, os, signal, sys, time
from looper import Looper

fork = multiprocessing.get_context("fork")

class Once(Looper):
    def on_stop(self):
        print("on_stop")

    def run(self):
        self.loopme(lambda: (work(), self.stop()))

looper = Once()
"""


def test_a_child_can_be_terminated_however_soon(spawn):
    code = """
def work():
    for _ in range(20):
        child = fork.Process(target=time.sleep, args=[30])
        child.start()
        child.terminate()
        child.join(10)
        child.kill()
        assert child.exitcode == -signal.SIGTERM
    print("all ended")

looper.run()
"""
    assert "all ended" in spawn(ONCE + code).ends()


def test_a_pool_can_be_left_after_a_timeout(spawn):
    code = """
def work():
    with fork.Pool(1) as pool:
        pool.apply_async(time.sleep, [30]).wait(0.2)
        [child] = multiprocessing.active_children()
    print("exit code", child.exitcode)

looper.run()
"""
    assert f"exit code {-signal.SIGTERM}" in spawn(ONCE + code).ends()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_child_has_the_programs_own_handlers_and_mask(spawn, name):
    code = f"""
def own(*_): ...
signal.signal(signal.{name}, own)

def look():
    print(signal.getsignal(signal.{name}) is own, signal.pthread_sigmask(signal.SIG_BLOCK, []))

def work():
    (child := fork.Process(target=look)).start()
    child.join()
    look()

looper.run()
"""
    assert "True set()\nFalse set()\n" in spawn(ONCE + code).ends()


def test_a_child_that_exits_does_not_run_the_stop_hook(spawn):
    code = """
def work():
    if os.fork() == 0:
        sys.exit()
    os.wait()

looper.run()
"""
    output = spawn(ONCE + code).ends()
    assert output.count("on_stop") == output.count("loop.stopped") == 1


def test_a_child_gets_an_event_loop_of_its_own(spawn):
    code = """
async def greet():
    print("hello from the child")
    looper.stop()

def work():
    (child := fork.Process(target=looper.loopme, args=[greet])).start()
    child.join(10)
    child.kill()

looper.on_start = lambda: asyncio.sleep(0)
looper.run()
"""
    assert "hello from the child" in spawn(ONCE + code).ends()
