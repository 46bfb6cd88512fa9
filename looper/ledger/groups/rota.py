"""The groups that are thought to have due rows, in the order of their turns. Pure."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from looper.table.groups import Values

MOST = 4000


@dataclass(eq=False, slots=True)
class Group:
    """
    Attributes:
        not_before: When its hold or its rate next lets it start, by the monotonic clock.
        paced: That is its rate.
    """

    id: str
    values: Values
    not_before: float = 0
    paced: bool = False
    retry_went_last: bool = False


class Rota:
    """Owns a bounded number of them. Those that are left out are found again in their turn.

    Attributes:
        reach: The fewest groups to try at once. It grows while they turn out small.
    """

    def __init__(self) -> None:
        self._groups: OrderedDict[str, Group] = OrderedDict()
        self.reach = 1

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups.values())

    def __len__(self) -> int:
        return len(self._groups)

    @property
    def full(self) -> bool:
        return len(self._groups) >= MOST

    def add(self, groups: Iterable[Group]) -> int:
        """Returns how many were new."""
        before = len(self._groups)
        for group in groups:
            self._groups.setdefault(group.id, group)
        return len(self._groups) - before

    def first(self, count: int, wanted: Callable[[Group], bool]) -> list[Group]:
        return list(itertools.islice(filter(wanted, self), count))

    def make_room(self, now: float) -> None:
        """If it is full, drop the groups that wait for a time, or they would keep others out."""
        for group in [each for each in self if each.not_before > now] if self.full else ():
            self.drop(group)

    def note_yield(self, groups: int, rows: int, share: int) -> None:
        self.reach = 2 * groups if 2 * rows < share * groups else 1

    def served(self, group: Group) -> None:
        if self.full:
            self.drop(group)  # or groups that never run dry would keep the rest out
        elif group.id in self._groups:
            self._groups.move_to_end(group.id)

    def drop(self, group: Group) -> None:
        self._groups.pop(group.id, None)

    def clear(self) -> None:
        self._groups.clear()
