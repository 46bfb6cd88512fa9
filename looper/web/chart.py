"""The geometry of a small line chart. The template draws it."""

from collections.abc import Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 300, 80
_LEAST_SECONDS = 60


class Chart(NamedTuple):
    lines: list[str]  # each as an SVG `points`
    top: float
    seconds: float


def chart(times: Sequence[float], *series: Sequence[float | None]) -> Chart:
    """The latest value is at the right edge."""
    seconds = max(times[-1] - times[0], _LEAST_SECONDS)
    top = max((value for values in series for value in values if value), default=1)

    def line(values: Sequence[float | None]) -> str:
        points = [
            f"{WIDTH * (1 - (times[-1] - at) / seconds):.1f},{HEIGHT * (1 - value / top):.1f}"
            for at, value in zip(times, values, strict=True)
            if value is not None
        ]
        return " ".join(points + points[-1:])  # so that a single point shows

    return Chart(list(map(line, series)), top, seconds)
