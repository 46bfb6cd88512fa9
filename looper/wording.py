"""Values as people read them, in the commands and on the page."""

from collections.abc import Sized


def span(seconds: float) -> str:
    """A duration in its two largest units."""
    whole = int(max(seconds, 0))
    for large, size, small, part in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        if whole >= size:
            return f"{whole // size}{large} {whole % size // part}{small}"
    return f"{whole}s"


def plain(value: object) -> str:
    if isinstance(value, bytes):
        return value.hex()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def one_line(value: object) -> str:
    return str(value).replace("\n", "\\n")


def and_more(items: Sized, shown: int) -> str:
    """What follows a list of which only so many are shown."""
    return f" and {len(items) - shown} more" if len(items) > shown else ""


def relative(seconds: float) -> str:
    """A time that is this far ahead."""
    return f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"
