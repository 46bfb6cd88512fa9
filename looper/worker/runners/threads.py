"""Slots for plain handlers: a thread each."""

import contextlib
import os
import queue
import threading

from looper.control import Control
from looper.delivery.attempt import Attempt, current
from looper.delivery.holder import Holder
from looper.worker.handler import Handler
from looper.worker.runners.base import Runner, Slot


class ThreadRunner(Runner):
    def __init__(self, count: int, handler: Handler, holder: Holder, control: Control) -> None:
        super().__init__(count, handler, holder, control)
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, args=(slot,), name=f"looper-slot-{n}", daemon=True)
            for n, slot in enumerate(self.slots, 1)
        ]
        for thread in self._threads:
            thread.start()

    def ring(self, count: int) -> None:
        for _ in range(min(count, len(self.slots) - self._bell.qsize())):
            self._bell.put(None)

    def join(self) -> None:
        for thread in self._threads:
            while thread.is_alive():
                self.ring(len(self.slots))
                thread.join(0.05)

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
                    self.variables.copy().run(self._run, slot, attempt)
                if attempt.lease.turns or attempt.lease.share:
                    self.pass_turn(slot, attempt)
                slot.finish()

    def _run(self, slot: Slot, attempt: Attempt) -> None:
        current.set(attempt)
        try:
            if attempt.error is None:
                if self.lazy:
                    attempt.open_session()
                slot.caller.call(attempt.row, self.control)
        except BaseException as error:
            if self.holder.pid != os.getpid():
                raise  # a child that the handler forked is on its way out
            return self.finish(attempt, error)
        return self.finish(attempt, None) if attempt.released else attempt.finish(None)
