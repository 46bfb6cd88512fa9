"""Split finished rows into the sets that are written together. Pure."""

import itertools
from collections.abc import Callable, Iterator

from looper.db.types import Key
from looper.delivery.leases import Lease
from looper.ledger.outcome import Outcome

Work = dict[Lease, dict[Key, Outcome]]


def sets_of(work: Work, size: Callable[[], int]) -> Iterator[Work]:
    """Split work into sets of at most `size()` rows, each of one scope.

    The size is asked for as the sets are taken. A backlog that began in sets of one would otherwise
    go on so to its end, which at a distance takes many minutes.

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
            overlaps = lease in part or not held.isdisjoint(lease.keys)
            if part and (other_scope or overlaps or count + len(piece) > size()):
                yield part
                part, held, count = {}, set(), 0
            part[lease] = piece
            if len(work) > 1:
                held |= lease.keys
            count += len(piece)
    if part:
        yield part


def _pieces(outcomes: dict[Key, Outcome], size: Callable[[], int]) -> Iterator[dict[Key, Outcome]]:
    if 0 < len(outcomes) <= size():
        yield outcomes
        return
    items = iter(outcomes.items())
    while piece := dict(itertools.islice(items, size())):
        yield piece
