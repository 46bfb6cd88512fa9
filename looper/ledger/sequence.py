"""Rows that ran in order are recorded in order, so that a crash repeats only a run's end. Pure."""

from collections.abc import Collection, Iterable, Set

from looper.db.types import Key


class Succession:
    """The order of one claim's rows within their groups."""

    def __init__(self, unsettled: Set[Key]) -> None:
        self.before: dict[Key, Key] = {}
        self.after: dict[Key, Key] = {}
        self.unsettled = unsettled

    def left_out(self, keys: Collection[Key]) -> set[Key]:
        """The rows just before these, that are not among them and may not be recorded yet."""
        earlier = set(map(self.before.get, keys)).difference(keys)
        return {key for key in earlier if key in self.unsettled}

    def behind(self, keys: Iterable[Key]) -> set[Key]:
        found: set[Key] = set()
        for key in keys:
            while (key := self.after.get(key)) is not None and key not in found:
                found.add(key)
        return found
