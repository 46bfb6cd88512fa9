"""The rows of a claim that go in turn: in order, or in batches."""

from collections.abc import Set

from looper.db.types import Key, UserRow
from looper.ledger.draft import ClaimedBatch
from looper.ledger.sequence import Succession


class Turns(Succession):
    """
    Attributes:
        rows: Those that are behind another.
        ended: Those whose outcome the helper has tried to record.
        handed_out: A worker's slots have the first of each group.
    """

    def __init__(self, batch: ClaimedBatch, unsettled: Set[Key]) -> None:
        super().__init__(unsettled)
        self.rows: dict[Key, UserRow] = {}
        self.ended: set[Key] = set()
        self.handed_out = False
        last: dict[str, Key] = {}
        groups = batch.admission.groups
        for key, row in batch.items():
            if (earlier := last.get(group := groups.get(key, ""))) is not None:
                self.after[earlier], self.before[key], self.rows[key] = key, earlier, row
            last[group] = key

    @classmethod
    def of(cls, batch: ClaimedBatch, unsettled: Set[Key]) -> "Turns | None":
        """None if no row is behind another."""
        turns = cls(batch, unsettled) if batch.admission.in_turn else None
        return turns if turns and turns.after else None

    def is_next(self, key: Key) -> bool:
        return key not in self.before or self.before[key] in self.ended
