"""Why one row has not been delivered, in a sentence."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from looper.db.transaction import Transaction
from looper.db.types import Value
from looper.ledger import tokens
from looper.ledger.ledger import Ledger
from looper.ledger.schema import unpack_error
from looper.ledger.sql import State
from looper.processes import presence
from looper.reports.failures import headline
from looper.reports.keys import key_text, keys_for, stored_keys
from looper.reports.pauses import is_paused
from looper.reports.queue import Hold, Place
from looper.reports.rows import Standing, standings
from looper.reports.sample import MOST_ROWS
from looper.table.delivered import Clear
from looper.wording import one_line, relative, span

_RETRY_NOW = "Retry it to end that wait."
_RETRY_OR_DISCARD = "Mend the cause and retry it, or discard it."


@dataclass(frozen=True)
class Explanation:
    """How one row stands. As text, it is its sentence and its advice.

    Attributes:
        state: One that `Status` counts; or `delivered`, `missing`, or `other` for a flag's value
            that the outbox doesn't name.
        text: What is so, in a sentence.
        advice: What to do about it, if anything.
        error: The traceback of its last failed attempt, if it has one.
        can_retry: It is parked or discarded, or has a wait that `retry` would end.
    """

    state: str
    text: str
    advice: str = ""
    error: str | None = None
    can_retry: bool = False

    def __str__(self) -> str:
        return f"{self.text} {self.advice}".strip()


def missing(ledger: Ledger, text: str) -> Explanation:
    deleted = " A row is deleted once it has been delivered." if ledger.target.mark.deletes else ""
    hidden = ", and that no policy hides the row" if ledger.target.table.facts.hides_rows else ""
    advice = f"Check the key and the database, and that its transaction has committed{hidden}."
    return Explanation("missing", f"{ledger.label} has no row {text}.{deleted}", advice)


def explain_text(ledger: Ledger, tx: Transaction, text: str) -> Explanation:
    """For a key as it is typed."""
    found = keys_for(ledger, tx, [text])
    return explain(ledger, tx, found[text]) if found else missing(ledger, key_text(text))


def explain(ledger: Ledger, tx: Transaction, key: Value) -> Explanation:
    found = standings(ledger, tx, stored_keys(ledger, [key]))
    if not found:
        return missing(ledger, key_text(key))
    (row,) = found.values()
    return _Writer(ledger, tx, row).write()


class _Writer:
    """Has a method for each state, which returns the sentence and the advice."""

    def __init__(self, ledger: Ledger, tx: Transaction, row: Standing) -> None:
        self._ledger, self._tx, self._row = ledger, tx, row
        self._now = ledger.clock.now(tx, within=0)
        self._name = f"Row {key_text(ledger.public_key(row.key))}"
        self._error = unpack_error(row.error) if row.has_entry else None

    def write(self) -> Explanation:
        state = self._row.state(self._now)
        own = self._ledger.spec.explain_row(self._tx, self._row.key, state)
        rest, advice = own or getattr(self, f"_{state}")()
        waits = state in ("scheduled", "retrying", "parked", "discarded")
        if waits or (state == "due" and self._row.token is not None):
            advice += self._also_held()
        can_retry = self._is_postponed() if state == "scheduled" else waits
        return Explanation(state, one_line(f"{self._name} {rest}"), advice, self._error, can_retry)

    def _is_postponed(self) -> bool:
        row = self._row
        return bool(row.has_entry and row.until is not None and row.until > self._now)

    def _also_held(self) -> str:
        if is_paused(self._ledger, self._tx):
            return " Nothing runs until the outbox is resumed."
        hold = next(Place(self._ledger, self._tx, self._row).holds(), None)
        if hold is None or hold.limit or hold.seconds is None:
            return ""
        whose = "its group" if hold.of_group else "the outbox"
        return f" A handler has also put a hold on {whose}, for {span(hold.seconds)} more."

    def _at(self, instant: float) -> str:
        zone = self._ledger.target.zone or UTC
        try:
            moment = datetime.fromtimestamp(instant or math.inf, zone)  # 0 is for the unreadable
        except (OverflowError, ValueError, OSError):
            return "a time beyond the calendar"
        return f"{moment:%Y-%m-%d %H:%M:%S} {zone} ({relative(instant - self._now)})"

    def _cause(self) -> str:
        return f": {headline(self._error)[:300].rstrip('.')}" if self._error else ""

    def _delivered(self) -> tuple[str, str]:
        time, position = self._ledger.target.mark.time, self._row.delivered
        if time and position is not None and (instant := time.times.instant(position)):
            return f"was delivered at {self._at(instant)}.", ""
        if isinstance(self._ledger.spec.delivered, Clear):
            return "has no time, so it was delivered or never scheduled.", "Set one to send it."
        return "is marked as delivered; the table does not say when.", ""

    def _other(self) -> tuple[str, str]:
        return (
            f"has a {self._ledger.spec.mark} that is neither pending nor done.",
            "To have it delivered, set that to a pending value, or declare its value as one.",
        )

    def _filtered(self) -> tuple[str, str]:
        return (
            "is outside this outbox's `where`, or hidden by the Session's loader criteria.",
            "Unless it is another worker's, change the row or the `where`, and ask again.",
        )

    def _unscheduled(self) -> tuple[str, str]:
        return (
            f"is not scheduled: its {self._ledger.spec.scheduled_at} is NULL.",
            "Give it a time, or pass null_is_due=True if NULL means now.",
        )

    def _scheduled(self) -> tuple[str, str]:
        row, schedule = self._row, self._ledger.target.schedule
        if self._is_postponed():
            assert row.until
            return f"was postponed by its handler until {self._at(row.until)}.", _RETRY_NOW
        assert schedule
        advice = f"To send it sooner, change its {self._ledger.spec.scheduled_at}."
        return f"is due at {self._at(schedule.instant(row.position))}.", advice

    def _running(self) -> tuple[str, str]:
        row = self._row
        if row.token is None:
            return (
                f"is being sent by code other than Looper's, as its {self._ledger.spec.mark} says.",
                "If that has stopped, set it back to a pending value.",
            )
        claimed_at = tokens.made_at(row.token, self._now)
        since = f" since {self._at(claimed_at)}" if claimed_at else ""
        return (
            f"is held by {presence.shown(row.holder or '')}{since}, for attempt {row.attempts}.",
            "If that process is stuck, stop it, and the row will run again.",
        )

    def _retrying(self) -> tuple[str, str]:
        row = self._row
        assert row.attempts and row.until
        when = f"waits for attempt {row.attempts + 1} at {self._at(row.until)}"
        return f"{when}, after it failed with{self._cause()[1:] or ' no error'}.", _RETRY_NOW

    def _parked(self) -> tuple[str, str]:
        row = self._row
        if row.mark == State.FAILED and not row.has_entry:
            mark = self._ledger.spec.mark
            return f"is parked: its {mark} was set to failed by other code.", _RETRY_OR_DISCARD
        advice = _RETRY_OR_DISCARD
        if row.mark == State.UNKNOWN:
            advice = "If it was cancelled, discard it: a retry makes it pending, and sends it."
        return f"was parked after {row.attempts} attempt(s){self._cause()}.", advice

    def _discarded(self) -> tuple[str, str]:
        return "was discarded, and stays undelivered.", "Retry it to bring it back."

    def _due(self) -> tuple[str, str]:
        if self._row.token is not None:
            holder = presence.shown(self._row.holder or "")
            return (
                f"was held by {holder}, whose lease has run out.",
                "A worker will take it over; check that one is running.",
            )
        if self._row.due is None:
            column = self._ledger.spec.scheduled_at
            return f"has a {column} that can't be read as a time.", "Correct it."
        if is_paused(self._ledger, self._tx):
            return "is due, but the outbox is paused.", "Resume it."
        place = Place(self._ledger, self._tx, self._row)
        hold = next(place.holds(), None)
        if (not hold or hold.limit) and (blocker := place.blocker()) is not None:
            return self._behind(place, standings(self._ledger, self._tx, [blocker])[blocker])
        return self._held(place, hold) if hold else self._in_line(place)

    def _behind(self, place: Place, other: Standing) -> tuple[str, str]:
        name, state = key_text(self._ledger.public_key(other.key)), other.state(self._now)
        group = f" of its group ({place.group})" if place.group else ""
        words = {"scheduled": "postponed", "filtered": "not this worker's"}.get(state, state)
        advice = "It follows in its turn." if other.token else f"Retry or discard row {name}."
        if state == "filtered":
            advice = f"Ask why of row {name}."
        return f"is due, but in order behind row {name}{group}, which is {words}.", advice

    def _held(self, place: Place, hold: Hold) -> tuple[str, str]:
        whose = f"its group ({place.group})" if hold.of_group else "the outbox"
        if hold.limit is None:
            assert hold.seconds is not None
            until = self._at(self._now + hold.seconds)
            return f"is due, but a handler has postponed {whose} until {until}.", "Wait for that."
        named = f" {hold.limit.name!r}" if hold.limit.name else ""
        if hold.seconds is None:
            terms = f"of {hold.limit.running} running at once"
        else:
            terms = f"of {hold.limit.rate:g} in {hold.limit.per:g} s, for {span(hold.seconds)} more"
        return f"is due, but {whose} is at its limit{named} {terms}.", "Wait, or raise the limit."

    def _in_line(self, place: Place) -> tuple[str, str]:
        count, group = place.ahead(), f" in its group ({place.group})" if place.group else ""
        if not count:
            return f"is due, and next in line{group}.", "If it stays so, check that a worker runs."
        number = f"at least {count:,}" if count == MOST_ROWS else f"{count:,}"
        return (
            f"is due, with {number} row(s) ahead of it{group}.",
            "If that does not fall, check that a worker runs, or add one.",
        )
