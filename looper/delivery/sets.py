"""Split finished rows into the sets that are written together. Pure."""

import itertools
from collections.abc import Iterator

from looper.db.types import Key
from looper.delivery.leases import Lease
from looper.ledger.outcome import Outcome

Work = dict[Lease, dict[Key, Outcome]]


def sets_of(work: Work, size: int) -> Iterator[Work]:
    """Split work into sets of at most `size` rows, each of one scope.

    A key that was lost and claimed again is in two leases. Those never share a set, or the old
    lease's outcome could pass under the new one's token.
    """
    part: Work = {}
    held: set[Key] = set()  # by the leases in `part`
    count = 0
    for lease, outcomes in work.items():
        if not lease.keys.issuperset(outcomes):  # it was let lapse
            outcomes = {key: outcome for key, outcome in outcomes.items() if key in lease.keys}
        for piece in _pieces(outcomes, size):
            other_scope = part and next(iter(part)).scope is not lease.scope
            if part and (
                other_scope or count + len(piece) > size or not held.isdisjoint(lease.keys)
            ):
                yield part
                part, held, count = {}, set(), 0
            part[lease] = piece
            if len(work) > 1 or len(piece) < len(outcomes):
                held |= lease.keys
            count += len(piece)
    if part:
        yield part


def _pieces(outcomes: dict[Key, Outcome], size: int) -> list[dict[Key, Outcome]]:
    if len(outcomes) <= size:
        return [outcomes] if outcomes else []
    items = iter(outcomes.items())
    return [dict(itertools.islice(items, size)) for _ in range(0, len(outcomes), size)]
