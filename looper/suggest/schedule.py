"""Choose the column that says when a row is due, and what NULL and a bare time mean there."""

import time

from sqlalchemy import Integer

from looper.db.transaction import Transaction
from looper.db.types import UserRow
from looper.suggest import mark, words
from looper.suggest.draft import Draft
from looper.suggest.sample import Field, Sample, has_time_type
from looper.table import zones
from looper.table.delivered import Clear, Delete
from looper.table.reflect import ReflectedTable
from looper.table.spec import Spec

_WIDEST_OFFSET = 14 * 3600
_EXPLAINED = (
    *(*words.CREATED, *words.UPDATED, *words.DONE),
    *(*words.TAKEN, *words.STOPPED, *words.EXPIRY),
)


def declare(draft: Draft, sample: Sample) -> Field | None:
    chosen = next((field for field in sample.named(words.SCHEDULE) if field.is_time), None)
    if chosen is None:
        because = "No column of times is named as a schedule, so each row is due at once."
        draft.decide("scheduled_at", None, because)
        return None
    draft.decide("scheduled_at", chosen.name, f"{chosen.name!r} is named as a schedule.")
    empty = (None, 0)
    if unreadable := sum(v not in empty for v in chosen.values) - len(chosen.instants):
        draft.ask(
            "scheduled_at",
            f"In {unreadable} sampled rows, {chosen.name!r} does not look like a time. A row whose "
            "time Looper can't read is counted as due, but is parked until you correct it.",
        )
    return chosen


def ask_about_other_times(draft: Draft, sample: Sample, chosen: Field | None) -> None:
    for field in sample.fields:
        if not draft.uses(field.name) and (doubt := _doubt(field, chosen)):
            choices = [f"scheduled_at={field.name!r},"] if field.is_time else []
            text = f"{field.name!r} {doubt}. Rows would not wait for it."
            draft.ask("scheduled_at", text, *choices)


def _doubt(field: Field, chosen: Field | None) -> str | None:
    if words.fits(field.name, words.SCHEDULE):
        if field.is_time:
            return "is named as a schedule too"
        if words.sounds_like_a_time(field.name):
            return "is named as a schedule, but holds no times that Looper can read"
    if not field.is_time or words.fits(field.name, words.EXPIRY):
        return None
    if any(each > time.time() + _WIDEST_OFFSET for each in field.instants):
        return "holds times in the future"
    timely = has_time_type(field.column) or field.filled
    if chosen is None and timely and not words.fits(field.name, _EXPLAINED):
        return "holds times, and may be the schedule"
    return None


def declare_null(draft: Draft, sample: Sample, chosen: Field) -> None:
    if not chosen.column.nullable or isinstance(draft.options.get("delivered"), Clear):
        return
    _, done = mark.progress(draft, sample)
    untimed = sum(chosen.values[place] is None for place in done)
    # If none has a time, the application may have emptied it on delivery.
    if 0 < untimed < len(done):
        because = f"{untimed} delivered rows have no {chosen.name!r}, so NULL there means now."
        draft.decide("null_is_due", True, because)
    elif None in chosen.values or not sample.size:
        draft.ask(
            "null_is_due",
            f"Nothing shows what NULL means in {chosen.name!r}. As declared, such a row is never "
            "delivered. If it means now, add:",
            "null_is_due=True,",
        )


def declare_zone(draft: Draft, tx: Transaction) -> None:
    """Go by the evidence that a worker would. A mark's zone matters where a schedule has none."""
    for name in filter(None, map(draft.options.get, ("scheduled_at", "delivered_at"))):
        if words.says_utc(name):
            return draft.decide("timezone", "UTC", f"{name!r} is named as a time in UTC.")
        key = draft.options.get("key")
        spec: Spec[UserRow] = Spec(draft.table, scheduled_at=name, delivered=Delete(), key=key)
        table = ReflectedTable(spec, tx)
        assert table.scheduled is not None
        is_mark = name != draft.options.get("scheduled_at")
        try:
            zone = zones.zone_of(table, tx, table.scheduled, is_mark=is_mark)
        except zones.UnknownZone as error:
            return _ask_for_zone(draft, name, error)
        if zone is not None and not isinstance(table.scheduled.type, Integer):
            how, by = ("written", "the table's defaults") if is_mark else ("read", "its default")
            because = f"by {by}, or the clocks of this host and the database"
            return draft.evidence.append(f"{name!r} is {how} in {zone}, {because}.")


def _ask_for_zone(draft: Draft, name: str, refusal: zones.UnknownZone) -> None:
    draft.assume("timezone", "UTC", "undecided: see below")
    draft.ask(
        "timezone",
        f"{name!r} holds times without a zone, and nothing shows which is meant. "
        "The wrong one puts them hours off. Choose:",
        *(line.replace("  if ", ",  # if ") for line in refusal.choices),
    )
