"""A worker under a supervisor: it shows how it stands, and deals with the rows of the dead."""

import contextlib
import functools
import pickle
import queue
import threading
from collections.abc import Iterator

from looper.db.scope import Scope
from looper.db.transaction import Deadline
from looper.delivery.attempt import Attempt
from looper.ledger.dead import take_ended
from looper.processes.supervision import Standing, Supervision
from looper.threads import ThreadPool
from looper.worker.runners.base import Runner
from looper.worker.timed import TimedCaller

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 1


class Ward:
    """Owns a thread for the rows of the dead, as the loop may be paused and its slots busy."""

    def __init__(self, supervision: Supervision, runner: Runner, scope: Scope) -> None:
        self._supervision, self._runner, self._scope = supervision, runner, scope
        self._holder = runner.holder
        self._callers: list[TimedCaller] = []
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._failing = ThreadPool("looper-overrun", len(runner.slots))  # `on_failure` may hang
        self._inherited, self._over = 0, False
        self._deadline = Deadline(lock_wait=0.05, cancelled=lambda: self._over)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Enter this before any row is handed out."""
        runner, handler = self._runner, self._runner.handler
        slots = runner.slots if handler.timeout else []
        shape = len(slots), handler.batch_size or 1, self._holder.ledger.spec.lease
        work = functools.partial(runner.variables.copy().run, self._serve)
        thread = threading.Thread(target=work, name="looper-inherit", daemon=True)
        with self._supervision.board.cards(*shape) as cards:
            self._callers = [TimedCaller(handler, card) for card in cards]
            for slot, caller in zip(slots, self._callers, strict=True):
                slot.caller = caller
            self._supervision.wards.add(self)
            thread.start()
            try:
                yield
            finally:
                self._over = True
                self.notify()
                thread.join()
                self._failing.close()
                self._supervision.wards.discard(self)

    def notify(self) -> None:
        self._bell.put(None)

    def standing(self) -> Standing:
        started = sum(len(each.keys) - len(each.waiting) for each in self._holder.leases.all())
        running = sum(len(each.members) for slot in self._runner.slots if (each := slot.attempt))
        stacks = {c.card.id: stack for c in self._callers if (stack := c.stack_if_late())}
        # A late handler may have the very lock that these wait for.
        put_off = self._holder.recorder.put_off_outcomes() if self._runner.control.stopping else {}
        unwritten = pickle.dumps(put_off) if put_off else None
        unrecorded = started > running + len(put_off)
        return Standing(running, unrecorded, unwritten, self._inherited, stacks)

    def _serve(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._over:
            last_death = self._supervision.last_death
            if last_death == self._inherited:
                self._bell.get()
            elif self._inherit():
                self._inherited, pause = last_death, _SHORTEST_PAUSE
            else:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        self._holder.outage.passed("inherit")

    def _inherit(self) -> bool:
        """Returns whether nothing was left to do."""
        holder = self._holder
        try:
            # These first, so that in a group that is in order, nothing can start ahead of them.
            found = self._scope.run(self._record_ended)
            found |= self._scope.run(holder.search.deaths.look, self._deadline)
        except Exception as error:
            holder.outage.failed("inherit", error)
            return False
        holder.outage.passed("inherit")
        if found:
            self._runner.control.wake()
        return not found

    def _record_ended(self) -> bool:
        holder = self._holder
        take = functools.partial(take_ended, holder.ledger)
        draft, outcomes = holder.ledger.run(take, self._deadline)
        lease = holder.hold(draft.freeze())
        lease.has_holds = any(each.hold for each in outcomes.values())
        for key, row in zip(draft.keys, draft.rows, strict=True):
            attempt = Attempt(holder, lease, key, row)
            if attempt.start() and key not in outcomes:
                self._failing.submit(attempt.finish, None)
        holder.recorder.submit(lease, outcomes)
        return draft.more
