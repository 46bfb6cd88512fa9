"""Read the values of a status column, or of a flag."""

from collections.abc import Sequence

from sqlalchemy import Integer

from looper.db.types import Value
from looper.suggest import words
from looper.suggest.draft import Blank, Draft
from looper.suggest.sample import Field, is_boolean
from looper.table.delivered import Flag

_MOST_VALUES = 12
_LONGEST_VALUE = 40
_NO_AND_YES = (("0", "1"), ("N", "Y"), ("n", "y"), ("f", "t"), ("no", "yes"), ("false", "true"))


def is_status(field: Field) -> bool:
    """Whether it has a few short values. Any others may be private, and are never shown."""
    tally = field.tally
    few = len(tally) <= _MOST_VALUES and all(len(str(value)) <= _LONGEST_VALUE for value in tally)
    return few and not field.is_time


def is_understood(field: Field) -> bool:
    return bool(_among(field, words.PENDING_VALUES) or _among(field, words.DONE))


def listed(field: Field, values: Sequence[Value] | None = None) -> str:
    """Values, each with how many of the sampled rows have it."""
    tally = field.tally
    shown = [f"{value!r} ({tally[value]})" for value in (tally if values is None else values)]
    return ", ".join(shown) or "no values yet"


def declare_status(draft: Draft, field: Field) -> None:
    pending, done = _among(field, words.PENDING_VALUES), _among(field, words.DONE)
    running, failed = _among(field, words.RUNNING_VALUES), _among(field, words.FAILED_VALUES)
    flag = Flag(
        field.name,
        pending=pending or Blank.PENDING,
        done=done[0] if done else Blank.DONE,
        running=running,
        failed=failed[0] if failed else None,
    )
    draft.decide("delivered", flag, f"{field.name!r} is a status, with {listed(field)}.")
    if draft.blanks:
        names = " and ".join(blank.name for blank in draft.blanks)
        draft.cautions["delivered"] = f"fill in {names}"
        meanings = " and which ".join(f"means {blank.name.lower()}" for blank in draft.blanks)
        draft.ask(
            "delivered",
            f"Nothing shows which value of {field.name!r} {meanings}. "
            f"Look in the application's code, and fill in {names}.",
        )
    if len(pending) > 1:
        draft.ask(
            "delivered",
            f"All of {listed(field, pending)} are taken to mean that a row waits to be delivered. "
            "Leave out any that is an earlier step.",
        )
    if len(done) > 1:
        draft.ask(
            "delivered",
            f"Any of {listed(field, done)} may mean done. Looper would write {done[0]!r}.",
        )
    known = (*pending, *done, *running, *failed[:1])
    if pending and (others := [value for value in field.tally if value not in known]):
        draft.ask(
            "delivered",
            f"Rows whose {field.name!r} is {listed(field, others)} are left alone. "
            "Add any that waits to be delivered to pending.",
        )


def as_flag(field: Field) -> Flag | None:
    """The mark that a column of yes and no makes, or None if it holds anything else."""
    values = set(field.tally) - {None}
    numeric = is_boolean(field.column) or isinstance(field.column.type, Integer)
    if field.is_time or not (values or numeric):
        return None
    for no, yes in ((False, True), *_NO_AND_YES):
        if values <= {no, yes}:
            if words.fits(field.name, words.NOT_DONE):
                return Flag(field.name, pending=yes, done=no)
            return Flag(field.name, pending=no, done=yes)
    return None


def _among(field: Field, meanings: Sequence[str]) -> list[str]:
    """The column's values that are one of these words, those in use first."""
    tally = field.tally
    spelt = {value: "".join(words.split(value)) for value in tally if isinstance(value, str)}
    found = [value for value in spelt if spelt[value] in meanings]
    return sorted(found, key=lambda value: (not tally[value], meanings.index(spelt[value])))
