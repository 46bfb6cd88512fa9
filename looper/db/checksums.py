"""Compare lists of checksums, each written with commas. NULL and empty values have 0."""


def overwritten(then: str, now: str) -> bool:
    """Whether some value was replaced by another, and not only filled in or emptied."""
    if then == now:
        return False
    pairs = zip(then.split(","), now.split(","), strict=False)
    return any(old != new and "0" not in (old, new) for old, new in pairs)
