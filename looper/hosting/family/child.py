"""One worker process, as its supervisor holds it."""

import contextlib
import dataclasses
import fcntl
import functools
import math
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Literal

assert sys.platform != "win32"

from looper import log
from looper.hosting.config.options import bytes_in
from looper.hosting.config.program import Program
from looper.hosting.config.settings import Settings
from looper.hosting.family import threads
from looper.hosting.family.link import Answer, Link, Order, Stop
from looper.hosting.family.member import Membership
from looper.hosting.family.timekeeper import Sight, Timekeeper, Verdict
from looper.hosting.health.scrapes import Scrape
from looper.hosting.process import errands
from looper.processes import board
from looper.processes.supervision import Overrun, Stack

_LOOK_SECONDS, _ASK_SECONDS, _DUMP_SECONDS = 0.05, 0.25, 0.3
_EXIT_SECONDS = 5  # for `atexit` and the application's threads, once a run has ended

Retirement = Literal["stop", "timeout", "memory"]


class Child:
    """Owns the process and its group. One thread talks to it, and another watches it.

    Attributes:
        answer: Its latest.
        silence: For how long it has not answered, since it first did.
        retiring: Why it was told to stop, if it was.
        overruns: The calls for which it was killed.
        status: Its exit status, once it has ended and all that it said has been heard.
    """

    def __init__(
        self,
        targets: Sequence[Settings],
        program: Program,
        orders: Iterable[Order],
        on_change: Callable[[], None],
    ) -> None:
        self.number, self._on_change = targets[0].child, on_change
        self._max_memory = targets[0].max_memory
        self.answer, self.silence, self.born = Answer(), 0.0, time.monotonic()
        self.scrape: Scrape | None = None
        self.retiring: Retirement | None = None
        self.overruns: list[Overrun] = []
        self.status: int | None = None
        self._verdict, self._dumped, self._ended_at = Verdict(), dict[int, Stack](), math.inf
        self._lock = threading.Lock()
        self._orders: queue.SimpleQueue[Order | threading.Event] = queue.SimpleQueue()
        for order in orders:
            self._orders.put(order)
        with contextlib.ExitStack() as files:
            self._start(targets, program, files)
            self._files = files.pop_all()
        self._talker = threading.Thread(target=self._talk, name="looper-talk", daemon=True)
        self._talker.start()
        threading.Thread(target=self._watch, name="looper-watch", daemon=True).start()

    def tell(self, *orders: Order) -> threading.Event:
        """Returns an event that is set once it has obeyed, and answered."""
        answered = threading.Event()
        for each in (*orders, answered):
            self._orders.put(each)
        return answered

    def retire(self, why: Retirement) -> None:
        """Have it finish its rows and exit. Only once, as a second signal would end it at once."""
        with self._lock:
            if self.retiring:
                return
            self.retiring = why
        if why != "stop":
            log.warning("process.retiring", process=self.number, pid=self.pid, cause=why)
        if not self.answer.signalled:
            self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)
        self.tell(Stop())
        self._on_change()

    def _start(
        self, targets: Sequence[Settings], program: Program, files: contextlib.ExitStack
    ) -> None:
        self._board, self._stacks = files.enter_context(_memory()), files.enter_context(_memory())
        ours, theirs = socket.socketpair()
        self._link = files.enter_context(contextlib.closing(Link(ours)))
        lifeline, held = os.pipe()
        files.callback(os.close, held)
        with theirs, open(lifeline, "rb"):
            kept = theirs.fileno(), self._board.fileno(), self._stacks.fileno(), lifeline
            self._process = errands.start(Membership(targets, program, *kept), keep=kept)
            self.pid = self._process.pid
            _kill_when_cut(lifeline, self.pid)

    def _talk(self) -> None:
        items: list[Order | threading.Event] = []
        with contextlib.suppress(OSError):
            while True:
                items += [self._orders.get() for _ in range(self._orders.qsize())]
                with contextlib.suppress(OSError):  # it may have gone, and left a last answer
                    self._link.send([i for i in items if not isinstance(i, threading.Event)])
                before, self.answer = self.answer, self._link.receive()
                self.silence, self.scrape = 0, self.answer.scrape or self.scrape
                if (before.ready, before.inherited) != (self.answer.ready, self.answer.inherited):
                    self._on_change()
                for item in items:
                    if isinstance(item, threading.Event):
                        item.set()
                items = []
                with contextlib.suppress(queue.Empty):
                    wait = _ASK_SECONDS if self.answer.ready else _LOOK_SECONDS
                    items.append(self._orders.get(timeout=wait))

    def _watch(self) -> None:
        timekeeper = Timekeeper(functools.partial(threads.watch, self.pid))
        try:
            looked_at = time.monotonic()
            while self._process.poll() is None:
                time.sleep(_LOOK_SECONDS)
                now = time.monotonic()
                # Time in which this process did not run either, as in a suspend, shows nothing.
                self.silence += min(now - looked_at, _ASK_SECONDS) if self.answer.holder else 0
                looked_at = now
                self._look(timekeeper, now)
        finally:
            self._clear_up()

    def _look(self, timekeeper: Timekeeper, now: float) -> None:
        answer = self.answer
        calls, lease = board.read(self._board.fileno())
        if any(call.deadline < now for call in calls) and not self._orders.qsize():
            self.tell()  # for an answer at once
        self._verdict = verdict = timekeeper.judge(Sight(now, calls, lease, self.silence, answer))
        if verdict.kill:
            self._dumped = self._last_stacks() if verdict.frozen else {}
            self._kill()
        elif verdict.culprits:
            self.retire("timeout")
        elif answer.status is not None:
            self._see_off(now)
        elif self._max_memory and answer.ready and answer.memory > bytes_in(self._max_memory):
            self.retire("memory")

    def _see_off(self, now: float) -> None:
        """A thread of the application's can keep it from exiting, and so from being replaced."""
        self._ended_at = min(self._ended_at, now)
        is_wanted_back = self.retiring or self.answer.signalled or self.answer.status
        if is_wanted_back and self.retiring != "stop" and now - self._ended_at > _EXIT_SECONDS:
            log.warning("process.killed", process=self.number, pid=self.pid, cause="lingering")
            self._kill()

    def _kill(self) -> None:
        errands.kill_group(self._process)
        self._process.wait()

    def _note_overruns(self) -> None:
        """However it died. Its own `stop_timeout` may have come first."""
        verdict, file = self._verdict, self._board.fileno()
        # A call may have ended at the last moment.
        left = {(call.card, call.deadline) for call in board.read(file)[0]}
        for call in verdict.culprits:
            if (call.card, call.deadline) in left:
                said, dumped = self.answer.stacks.get(call.card), self._dumped.get(call.thread)
                stack = said or dumped if call.place == board.Place.AWAITING else dumped or said
                keys = board.read_keys(file, call)
                self.overruns.append(Overrun(call.token, keys, _reason(call, verdict), stack or ()))
        if verdict.kill or self.overruns:
            log.error(
                "process.killed",
                process=self.number,
                pid=self.pid,
                cause="frozen" if verdict.lapsing else "timeout",
                exception=_listed([each.stack for each in self.overruns] or self._dumped.values()),
            )

    def _last_stacks(self) -> dict[int, Stack]:
        self._process.send_signal(threads.LAST_WORDS)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_DUMP_SECONDS)
        self._stacks.seek(0)
        return threads.read_stacks(self._stacks.read())

    def _clear_up(self) -> None:
        if self._process.poll() != 0:
            # Its rows will run again, so nothing of them may be left.
            errands.kill_group(self._process)
        status = self._process.wait()
        self.tell()
        self._talker.join(1)
        if status == 0 and self.answer.status is None:
            errands.kill_group(self._process)  # a library called exit(0), in the middle of the run
        self._note_overruns()
        self._files.close()
        self.status = status if self.answer.status is None else self.answer.status
        self._on_change()


def child_settings(settings: Settings, number: int) -> Settings:
    """The supervisor has the port, and has changed user."""
    own = {"source": None, "health_port": None, "user": None, "group": None}
    return dataclasses.replace(settings, child=number).with_values(own)


def _memory() -> IO[bytes]:
    # A full disk can't fail a write to it. Some builds for Linux lack it, such as conda-forge's.
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("looper"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _kill_when_cut(lifeline: int, group: int) -> None:
    """Have the kernel kill the group once this process is gone. A frozen child can't see to it."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _reason(call: board.Call, verdict: Verdict) -> str:
    if verdict.lapsing:
        return (
            "the handler held the GIL for so long that its lease could not be renewed, "
            "and its process was killed; if it needs that long, raise lease"
        )
    return f"the handler ran past its timeout of {call.timeout:g} s, and its process was killed"


def _listed(stacks: Iterable[Stack]) -> str:
    texts = (
        "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in stack)
        for stack in stacks
    )
    return log.clean("\n\n".join(dict.fromkeys(texts)))
