"""Keep each group to its share of the slots, while others have rows waiting.

Rows are claimed ahead before it is known that they are slow, so equal turns are not enough.
"""

import threading
from collections import Counter, defaultdict, deque
from typing import TypeAlias

from looper.db.types import Key, UserRow
from looper.delivery.leases import Lease

QueuedRow: TypeAlias = tuple[Lease, Key, UserRow]


class Shares:
    """Owns the count of each group's running calls, and the rows that wait for one to end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._deferred: dict[str, deque[QueuedRow]] = defaultdict(deque)
        self.deferred = 0

    def admit(self, row: QueuedRow) -> bool:
        """Count the row as running, or else keep it."""
        lease, key, _ = row
        group = lease.groups[key]
        with self._lock:
            if lease.share is None or self._running[group] < lease.share.even:
                self._running[group] += 1
                return True
            self._deferred[group].append(row)
            self.deferred += 1
            return False

    def spare(self) -> QueuedRow | None:
        """For a slot with nothing else to do: a row beyond its even share, counted as running."""
        with self._lock:
            for group in sorted(self._deferred, key=self._running.__getitem__):
                share = self._deferred[group][0][0].share
                if share is None or self._running[group] < share.most:
                    self._running[group] += 1
                    return self._pop(group)
        return None

    def leave(self, group: str) -> QueuedRow | None:
        """One of a group's calls has ended. Returns a row that was waiting for that."""
        with self._lock:
            self._running[group] -= 1
            if not self._running[group]:
                del self._running[group]
            return self._pop(group) if group in self._deferred else None

    def take(self, claimed_before: float) -> list[QueuedRow]:
        """Give up the rows that have waited since this time."""
        rows = []
        with self._lock:
            for group, waiting in list(self._deferred.items()):
                while waiting and waiting[0][0].claimed_at < claimed_before:
                    rows.append(self._pop(group))
        return rows

    def _pop(self, group: str) -> QueuedRow:
        row = self._deferred[group].popleft()
        self.deferred -= 1
        if not self._deferred[group]:
            del self._deferred[group]
        return row
