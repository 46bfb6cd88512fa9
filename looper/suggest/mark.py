"""Choose how a delivered row is told from one that waits."""

from looper.suggest import statuses, words
from looper.suggest.draft import Draft
from looper.suggest.sample import Field, Sample, is_read, is_set
from looper.table.delivered import Clear, Delete, Flag


def declare(draft: Draft, sample: Sample, schedule: Field | None) -> None:
    named = [field for field in sample.named(words.STATUS) if is_read(field.column)]
    states = [field for field in named if statuses.is_status(field)]
    understood = [field for field in states if statuses.is_understood(field)]
    done = [f for f in sample.named((*words.DONE, *words.NOT_DONE)) if f is not lease_of(sample)]
    flags = [(field, flag) for field in done if (flag := statuses.as_flag(field))]
    times = [field for field in done if _can_be_a_time_mark(field)]
    # A column such as `sent` may hold 0, 1 and 2.
    codes = [f for f in done if is_read(f.column) and _holds_codes(f)]
    if understood:
        statuses.declare_status(draft, understood[0])
    elif flags:
        _declare_flag(draft, *flags[0])
    elif times:
        _declare_time(draft, times[0])
    elif states or codes:
        statuses.declare_status(draft, (states or codes)[0])
    elif schedule is not None and None in schedule.values:
        _declare_clear(draft, schedule)
    else:
        _declare_delete(draft, sample, schedule)
    _add_time(draft, sample)
    _ask_about_others(draft, named, done)


def lease_of(sample: Sample) -> Field | None:
    """Symfony Messenger sets `delivered_at` when it takes a row, and deletes it when it is done."""
    if not sample.has("headers", "queue_name", "available_at", "delivered_at"):
        return None
    return next(field for field in sample.fields if field.name == "delivered_at")


def progress(draft: Draft, sample: Sample) -> tuple[list[int], list[int]]:
    """The places in the sample of the rows that wait, and of those that are marked as delivered."""
    flag = draft.flag
    name = flag.column if flag else draft.options.get("delivered_at")
    marks = next((field.values for field in sample.fields if field.name == name), None)
    if marks is None:
        return list(range(sample.size)), []
    waiting = [n for n, v in enumerate(marks) if (v in flag.pending if flag else not is_set(v))]
    done = [n for n, v in enumerate(marks) if (v == flag.done if flag else is_set(v))]
    return waiting, done


def _holds_codes(field: Field) -> bool:
    short = all(len(str(value)) <= 2 for value in field.filled)
    return short and statuses.is_status(field)


def _can_be_a_time_mark(field: Field) -> bool:
    default = str(getattr(field.column.server_default, "arg", "NULL")).strip("'(")
    starts_empty = default.upper().startswith(("NULL", "0"))
    can_be_empty = field.column.nullable or default.startswith("0") or 0 in field.values
    return field.is_time and words.fits(field.name, words.DONE) and starts_empty and can_be_empty


def _declare_flag(draft: Draft, field: Field, flag: Flag) -> None:
    draft.decide("delivered", flag, f"{field.name!r} is a flag, with {statuses.listed(field)}.")
    if None in field.values:
        taken = "taken to wait" if flag.pending[0] is False else "left alone"
        draft.ask(
            "delivered",
            f"Rows whose {field.name!r} is NULL are {taken}. They may be older than the column; "
            "check whether they have been delivered.",
        )


def _declare_time(draft: Draft, field: Field) -> None:
    draft.decide(
        "delivered_at",
        field.name,
        f"{field.name!r} is named as a time of delivery, and is set in {len(field.filled)} rows.",
    )
    if not field.filled:
        draft.ask(
            "delivered_at",
            f"No sampled row has a {field.name!r}, so only its name says that it is the mark. "
            "If the application deletes what it has delivered, pass this instead:",
            "delivered=Delete(),",
        )


def _declare_clear(draft: Draft, schedule: Field) -> None:
    draft.assume("delivered", Clear(), "only because no mark was found: it empties the time")
    draft.ask(
        "delivered",
        f"Clear() is suggested because no mark was found, and {schedule.name!r} is NULL in "
        f"{schedule.values.count(None)} sampled rows. It takes those for done, and sets the time "
        "of each delivered row to NULL. If NULL means now, and done means deleted, pass instead:",
        "delivered=Delete(), null_is_due=True,  # DELETES each row that it delivers",
    )


def _declare_delete(draft: Draft, sample: Sample, schedule: Field | None) -> None:
    draft.assume("delivered", Delete(), "only because no mark was found: it DELETES each row")
    if lease_of(sample):
        draft.evidence.append(
            "These are Symfony Messenger's columns, where 'delivered_at' is no mark: "
            "it is set when a consumer takes the row."
        )
    choices = ["delivered_at='column',", "delivered=Flag('column'),"]
    if schedule is not None and schedule.column.nullable:
        choices.append("delivered=Clear(),  # sets the row's time to NULL")
    draft.ask(
        "delivered",
        "Delete() is suggested only because no mark was found. It destroys each row that it "
        "delivers. Keep it only if the application deletes them too. If not, name a mark:",
        *choices,
    )


def _add_time(draft: Draft, sample: Sample) -> None:
    """Have a time written beside the flag, if the application's own rows show that it does so."""
    waiting, done = progress(draft, sample)
    if draft.flag is None or not done:
        return
    for field in sample.named((*words.DONE, *words.ENDED)):
        if not (field.is_time and field.column.nullable):
            continue
        timed = {place for place, value in enumerate(field.values) if is_set(value)}
        if timed.issuperset(done) and timed.isdisjoint(waiting):
            because = f"{field.name!r} is set in each delivered row, and in none that waits."
            return draft.decide("delivered_at", field.name, because)


def _ask_about_others(draft: Draft, named: list[Field], done: list[Field]) -> None:
    for field in named:
        if not draft.uses(field.name):
            values = statuses.listed(field) if statuses.is_status(field) else "many or long values"
            draft.ask(
                "where",
                f"{field.name!r} may be a status too, with {values}. Rows are delivered whatever "
                "it holds, unless you make it the Flag or test it in where.",
            )
    for field in done:
        if not draft.uses(field.name):
            draft.ask(
                "delivered",
                f"{field.name!r} is named like a mark too. Looper would neither read nor write it.",
            )
