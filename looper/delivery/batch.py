"""Several rows on their way through one call of a handler."""

from collections.abc import Iterable, Iterator, Sequence

from looper.db.types import UserRow
from looper.delivery.attempt import Attempt, Ending
from looper.delivery.outcome import outcome_of, steering
from looper.errors import LooperError, Postpone
from looper.ledger.outcome import DELIVERED, RELEASED


class Batch(Attempt):
    """Owns the session, and what is said of all its rows. Each member has what is said of one."""

    def __init__(self, members: list[Attempt]) -> None:
        self.holder, self.lease = members[0].holder, members[0].lease
        self._keep(members)

    @classmethod
    def first_of(cls, attempts: Iterable[Attempt], size: int) -> "Batch":
        """The first rows that belong together.

        So that one bad row can't take the others with it, each retry is in a batch half the size of
        the last, and a last attempt is alone.
        """
        first = next(rest := iter(attempts))
        number, members = first.number, [first]
        last = 1 < number >= first.holder.ledger.spec.max_attempts
        size = 1 if last else size >> min(number - 1, 32)
        for each in rest:
            if len(members) >= size or each.number != number or each.error is not None:
                break
            members.append(each)
        return cls(members)

    @property
    def members(self) -> Sequence[Attempt]:
        return self._members

    def member_for(self, row: UserRow) -> Attempt:
        if (member := self._by_row.get(id(row))) is None:
            raise LooperError("current_claim(row) takes one of the rows that the batch was given")
        return member

    def is_fresh(self, now: float) -> bool:
        return all(each.is_fresh(now) for each in self._members)

    def refresh(self) -> bool:
        return self._keep([each for each in self._members if each.refresh()])

    def start(self) -> bool:
        return self._keep([each for each in self._members if each.start()])

    def give_back(self) -> None:
        for each in self._members:
            each.give_back()

    def ends_plainly(self) -> bool:
        return False

    def _keep(self, members: list[Attempt]) -> bool:
        if members:
            self._members, self.key = members, members[0].key
            self.row = [each.row for each in members]
            self._by_row = {id(each.row): each for each in members}
        return bool(members)

    def _endings(self, error: BaseException | None) -> list[Ending]:
        # One outcome for all, so that they wait equally long, and come back together.
        ledger, endings = self.holder.ledger, []
        shared = RELEASED if self.released else DELIVERED
        if error is not None:
            shared = outcome_of(error, self.number, ledger, self._members[0].row)
        for each in self._members:
            own, each.error = steering(each.error), None
            own = Postpone(0) if each.released else own
            if own is None:
                endings.append(Ending(each, shared, error))
            else:
                endings.append(Ending(each, outcome_of(own, each.number, ledger, each.row), own))
        return endings

    def _is_edited(self) -> bool:
        return any(each._is_edited() for each in self._members)


def batch_from(first: Attempt, size: int) -> Attempt:
    """A worker's batch: a row, and those in turn behind it. One that won't run stays by itself."""

    def in_turn() -> Iterator[Attempt]:
        key, turns = first.key, first.lease.turns
        yield first
        while turns and (key := turns.after.get(key)) is not None:
            yield Attempt(first.holder, first.lease, key, turns.rows[key])

    return Batch.first_of(in_turn(), size) if size and first.error is None else first
