"""A token is random, but for the second in which it was made: an entry has no column for that."""

import secrets
import time

_RANDOM_BITS = 31  # two claims need differ only if they are of one row, in one second
_LONGEST_HOLD = 30 * 86400


def new_token() -> int:
    return (int(time.time()) % 2**32) << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)


def made_at(token: int, now: float) -> float | None:
    """By its maker's clock. None if it shows no likely time, as one from version 0.1 doesn't."""
    moment = token >> _RANDOM_BITS
    return min(moment, now) if -60 < now - moment < _LONGEST_HOLD else None
