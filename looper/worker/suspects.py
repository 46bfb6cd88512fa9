"""Rows that may have killed their process run one at a time, and at last with nothing beside."""

from collections.abc import Callable
from dataclasses import replace

from looper.delivery.holder import Holder
from looper.delivery.leases import Lease
from looper.ledger.draft import ClaimedBatch, Demand


class Isolation:
    """Owns the one suspect that is running."""

    def __init__(self, holder: Holder, hand_out: Callable[[ClaimedBatch, Lease], object]) -> None:
        self._holder, self._hand_out = holder, hand_out
        self._lease: Lease | None = None
        self._alone = False

    @property
    def _running(self) -> bool:
        return self._lease is not None and bool(self._lease.keys)

    @property
    def bars_others(self) -> bool:
        return self._alone and self._running

    @property
    def has_next(self) -> bool:
        return bool(self._holder.search.suspects) and not self._running

    def start_next(self, demand: Demand, *, busy: bool) -> bool:
        """False if it has to wait for the slots to empty."""
        is_last_attempt = next(iter(self._holder.search.suspects.values()))
        if is_last_attempt and busy:
            return False
        batch, lease = self._holder.claim(replace(demand, rows=1, suspect=True))
        self._hand_out(batch, lease)
        self._lease, self._alone = lease, batch.alone
        return True
