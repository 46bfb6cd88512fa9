"""A limit on how much of an outbox, or of each of its groups, may run."""

from dataclasses import dataclass

from looper import options
from looper.errors import ConfigError
from looper.options import Duration

_LONGEST_NAME = 60


@dataclass(frozen=True, init=False)
class Limit:
    """A limit that holds across all processes and hosts.

    Args:
        running: The most handler calls at once.
        rate: The most handler calls to start in any `per` seconds. They are evenly spread.
        per: A second, by default.
        name: Limits with one name are shared between the tables of a schema.
    """

    running: int | None
    rate: float | None
    per: float
    name: str | None

    def __init__(
        self,
        *,
        running: int | None = None,
        rate: float | None = None,
        per: Duration | None = None,
        name: str | None = None,
    ) -> None:
        if running is None and rate is None:
            raise ConfigError("Limit needs running=, rate= or both")
        if per is not None and rate is None:
            raise ConfigError("per is the period of a rate; pass rate= too")
        fits = isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME
        if not (name is None or fits):
            raise ConfigError(
                f"a Limit's name must be 1 to {_LONGEST_NAME} printable characters, not {name!r}"
            )
        vars(self).update(
            running=None if running is None else options.count("running", running, most=10**9),
            rate=None if rate is None else options.number("rate", rate, least=1e-6, most=1e9),
            per=1 if per is None else options.seconds("per", per, least=0.001),
            name=name,
        )

    @property
    def terms(self) -> str:
        parts = [] if self.running is None else [f"running={self.running}"]
        parts += [] if self.rate is None else [f"rate={self.rate:g}, per={self.per:g}"]
        return ", ".join(parts)


def checked_limit(option: str, limit: object) -> Limit | None:
    if not isinstance(limit, Limit | None):
        raise ConfigError(f"{option} takes Limit(running=..., rate=...), not {limit!r}")
    return limit
