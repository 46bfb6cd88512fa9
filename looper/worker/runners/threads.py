"""Slots for plain handlers: a thread each."""

import contextlib
import os
import queue
import sys
import threading
import traceback

from looper import log
from looper.control import Control
from looper.delivery.attempt import Attempt, current
from looper.delivery.holder import Holder
from looper.worker.handler import Handler
from looper.worker.runners.base import Runner, Slot

_SUPERVISE_SECONDS = 0.1


class ThreadRunner(Runner):
    def __init__(self, count: int, handler: Handler, holder: Holder, control: Control) -> None:
        super().__init__(count, handler, holder, control)
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._over = threading.Event()
        self._threads = [
            threading.Thread(target=self._serve, args=(slot,), name=f"looper-slot-{n}", daemon=True)
            for n, slot in enumerate(self.slots, 1)
        ]
        for thread in self._threads:
            thread.start()
        if handler.timeout is not None:
            threading.Thread(target=self._supervise, name="looper-timeout", daemon=True).start()

    def ring(self, count: int) -> None:
        for _ in range(min(count, len(self.slots) - self._bell.qsize())):
            self._bell.put(None)

    def join(self) -> None:
        for thread in self._threads:
            while thread.is_alive():
                self.ring(len(self.slots))
                thread.join(0.05)
        self._over.set()

    def _serve(self, slot: Slot) -> None:
        slot.thread, source = threading.get_ident(), self.handler.source
        with source.handler_thread() if source else contextlib.nullcontext():
            while not self.closing:
                attempt = self.next_attempt(slot)
                if attempt is None:
                    self._bell.get()
                    continue
                if (attempt.may_start(slot.started) or attempt.prepare()) and attempt.start():
                    slot.attempt = attempt
                    self.variables.copy().run(self._run, attempt)
                if attempt.lease.turns or attempt.lease.share:
                    self.pass_turn(slot, attempt)
                slot.finish()

    def _run(self, attempt: Attempt) -> None:
        current.set(attempt)
        try:
            if attempt.error is None:
                if self.lazy:
                    attempt.open_session()
                self.handler.call(attempt.row, self.control)
        except BaseException as error:
            if self.holder.pid != os.getpid():
                raise  # a child that the handler forked is on its way out
            return self.finish(attempt, error)
        return self.finish(attempt, None) if attempt.released else attempt.finish(None)

    def _supervise(self) -> None:
        """A thread can't be killed, so say where it is stuck. It keeps its row."""
        assert self.handler.timeout
        ledger = self.holder.ledger
        reported: dict[Slot, float] = {}
        while not self._over.wait(_SUPERVISE_SECONDS):
            for slot, attempt in self.overdue():
                frame = sys._current_frames().get(slot.thread or 0)
                if frame is not None and reported.get(slot) != slot.started:
                    reported[slot] = slot.started
                    log.error(
                        "handler.overdue",
                        table=ledger.label,
                        key=ledger.public_key(attempt.key),
                        timeout=self.handler.timeout(attempt.row),
                        exception=log.clean("".join(traceback.format_stack(frame))).rstrip(),
                    )
