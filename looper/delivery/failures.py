"""Log each distinct failure whole, and count its repeats."""

import functools
import threading
import time
from collections import Counter
from dataclasses import dataclass

from looper import log
from looper.db.types import Value
from looper.ledger.outcome import Kind, Outcome

_COUNT_SECONDS = 10
_FORGET_SECONDS = 300
# A message may hold something of each row's own, such as an address.
_MESSAGES_FOR_EACH_PLACE = 10
_MOST_REMEMBERED = 1000


@dataclass
class _Repeats:
    summary: str
    last_at: float
    count: int = 0
    first_key: Value = None


class FailureLog:
    """Owns the errors that were seen lately."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._seen: dict[tuple[Kind, str, str | None], _Repeats] = {}
        self._messages: Counter[tuple[Kind, str]] = Counter()
        self._counted_at = time.monotonic()

    def report(
        self,
        key: Value,
        outcome: Outcome,
        error: BaseException | None = None,
        *,
        as_warning: bool = False,
    ) -> None:
        """Log an outcome, if it is a failure."""
        if outcome.kind not in (Kind.FAILED, Kind.PARKED) or self._is_repeat(key, outcome):
            return
        retry = {"retry_in": round(outcome.delay, 1)} if outcome.kind is Kind.FAILED else {}
        (log.warning if as_warning else log.error)(
            f"row.{outcome.kind}",
            table=self._table,
            key=key,
            attempt=outcome.attempts,
            **retry,
            exception=outcome.error if error is None else error,
        )

    def _is_repeat(self, key: Value, outcome: Outcome) -> bool:
        earlier, _, summary = (outcome.error or "").rpartition("\n")
        place = (outcome.kind, _frames_in(earlier) + summary.partition(":")[0])
        with self._lock:
            message = outcome.error
            if (*place, message) not in self._seen:
                if self._messages[place] < _MESSAGES_FOR_EACH_PLACE:
                    self._messages[place] += 1
                    self._seen[(*place, message)] = _Repeats(summary, time.monotonic())
                    return False
                message = None
            repeats = self._seen.setdefault((*place, message), _Repeats(summary, 0))
            repeats.first_key = repeats.first_key if repeats.count else key
            repeats.count += 1
            repeats.last_at = time.monotonic()
        return True

    def log_counts(self, *, now: bool = False) -> None:
        """Log the repeats, every few seconds or `now`."""
        moment = time.monotonic()
        if not self._seen or not (now or moment - self._counted_at > _COUNT_SECONDS):
            return
        with self._lock:
            self._counted_at = moment
            due = [(kind, vars(r).copy()) for (kind, _, _), r in self._seen.items() if r.count]
            for repeats in self._seen.values():
                repeats.count = 0
            self._forget_old(moment)
        for kind, each in due:
            log.error(
                "rows.failed",
                table=self._table,
                count=each["count"],
                parked=kind is Kind.PARKED,
                first_key=each["first_key"],
                error=each["summary"],
            )

    def _forget_old(self, now: float) -> None:
        recent = {k: r for k, r in self._seen.items() if now - r.last_at < _FORGET_SECONDS}
        self._seen = recent if len(recent) < _MOST_REMEMBERED else {}
        self._messages = Counter((kind, place) for kind, place, _ in self._seen)


@functools.lru_cache(maxsize=_MESSAGES_FOR_EACH_PLACE)
def _frames_in(trace: str) -> str:
    return "\n".join(line for line in trace.splitlines() if line.startswith("  File "))
