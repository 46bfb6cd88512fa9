"""Take rows at once from a holder whose death is proved, with no wait for their lease."""

import math
import pickle
import time
from collections.abc import Callable
from typing import NamedTuple

from looper.db.dialects.base.ops import Room
from looper.db.transaction import Deadline, Transaction
from looper.db.types import Key
from looper.ledger.draft import Draft
from looper.ledger.entries import Entry, update_entries
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import RELEASED, Outcome
from looper.ledger.recover import evict, is_ours
from looper.ledger.sql import STOPPED
from looper.ledger.throttle import Throttle
from looper.ledger.write import Grant, write_outcomes
from looper.log.stand_in import add_caller
from looper.processes import supervision
from looper.processes.supervision import Death, Overrun

_LOOK_SECONDS, _AGAIN_SECONDS = 5, 0.2
_AT_ONCE = 10_000


class _Orphan(NamedTuple):
    """`fate` is how its attempt ended, if the supervisor knows."""

    token: int
    death: Death
    fate: Overrun | Outcome | None


class DeathWatch:
    """Owns when to look for dead holders: at the first claim, now and then, and on a report."""

    def __init__(self, ledger: Ledger, on_freed: Callable[[], None]) -> None:
        self._ledger, self._on_freed = ledger, on_freed
        self._throttle = Throttle(cheap=0.001, longest=60, samples=2, rest=500)
        self._last_death = 0

    def next_needed(self) -> float:
        return max(self._throttle.next_needed(), self._throttle.next_run(_LOOK_SECONDS))

    def look_if_due(self, deadline: Deadline) -> None:
        last_death = supervision.current.last_death if supervision.current else 0
        is_time = self._throttle.next_run(_LOOK_SECONDS) <= time.monotonic()
        if (is_time or last_death != self._last_death) and not self._ledger.transactor.borrowed:
            self.look(deadline)
            self._last_death = last_death

    def look(self, deadline: Deadline) -> bool:
        """Free their rows, but for those whose fate is known. Returns whether it found any."""
        began, ledger = time.monotonic(), self._ledger
        found = ledger.run(lambda tx: _free(ledger, tx), deadline)
        self._throttle.ran(began, time.monotonic(), ledger.clock.round_trip)
        if found:
            # Its last transaction may still have some locked, or be about to commit.
            self._throttle.want(time.monotonic() + _AGAIN_SECONDS)
            self._on_freed()
        return found


def take_ended(ledger: Ledger, tx: Transaction) -> tuple[Draft, dict[Key, Outcome]]:
    """Claim the dead's rows whose attempts have ended, so as to record them.

    Those that had finished come with their outcomes. Those for which the process was killed are
    doomed to fail, in the same attempt.
    """
    sql, draft, outcomes = ledger.sql, Draft(ledger.sql, Room(_AT_ONCE, math.inf)), {}
    orphans = {key: each for key, each in _orphans(ledger, tx).items() if each.fate}
    draft.more = bool(orphans)
    for entry in _lock(ledger, tx, orphans):
        draft.keys.append(entry.key)
        draft.attempts[entry.key] = entry.attempts
        if isinstance(fate := orphans[entry.key].fate, Overrun):
            draft.doomed[entry.key] = _error_of(fate)
        elif fate:
            outcomes[entry.key] = fate
    update_entries(sql, tx, draft.keys, sql.take, "1 = 1", draft.lease(ledger))
    draft.load(tx)
    return draft, outcomes


def _error_of(overrun: Overrun) -> TimeoutError:
    error = TimeoutError(overrun.reason)
    for frame in reversed(overrun.stack):
        add_caller(error, *frame)
    return error


def _free(ledger: Ledger, tx: Transaction) -> bool:
    orphans = {key: each for key, each in _orphans(ledger, tx).items() if not each.fate}
    charged, spared = [], {}
    for entry in _lock(ledger, tx, orphans):
        token, death, _ = orphans[entry.key]
        if death.overruns and entry.state not in STOPPED:
            spared[entry.key] = Grant(token)
        else:
            charged.append(entry)
    evict(ledger, tx, charged, "token IS NOT NULL")
    if spared:
        write_outcomes(ledger, tx, dict.fromkeys(spared, RELEASED), spared)
    return bool(orphans)


def _orphans(ledger: Ledger, tx: Transaction) -> dict[Key, _Orphan]:
    sql, orphans = ledger.sql, {}
    held = f"FROM {sql.ledger} _entry WHERE token IS NOT NULL"
    for (holder,) in tx.rows(f"SELECT DISTINCT holder {held} AND holder IS NOT NULL"):
        if death := supervision.death_of(holder):
            finished = {at: o for part in death.unwritten for at, o in pickle.loads(part).items()}
            query = f"SELECT {sql.entry_keys}, token {held} AND holder = :holder AND {is_ours(sql)}"
            for key, token in sql.keys.fold(tx.rows(query, ledger.window(tx) | {"holder": holder})):
                fate = finished.get((token, key)) or death.overrun_of(token, key)
                orphans[key] = _Orphan(token, death, fate)
    return orphans


def _lock(ledger: Ledger, tx: Transaction, orphans: dict[Key, _Orphan]) -> list[Entry]:
    """The entries of those that could be locked, and that no one else has dealt with."""
    locked = ledger.sql.ops.lock(tx, list(orphans)[:_AT_ONCE]) if orphans else []
    entries = ledger.entries(tx, locked).values() if locked else ()
    return [entry for entry in entries if entry.token == orphans[entry.key].token]
