"""Which rows, and in what order: the key, a priority, and columns that may want a `where`."""

from sqlalchemy import Integer, String, Table

from looper.suggest import mark, words
from looper.suggest.draft import Draft
from looper.suggest.sample import Field, Sample, has_time_type, is_boolean, is_read
from looper.table.columns import unique_keys


def declare_key(draft: Draft, table: Table) -> list[str]:
    """Returns the key's columns, if there is one."""
    if table.primary_key:
        return [column.name for column in table.primary_key]

    def is_nullable(names: list[str]) -> bool:
        return any(column.nullable for column in table.c if column.name in names)

    keys = sorted(unique_keys(table).values(), key=lambda names: (is_nullable(names), len(names)))
    if not keys:
        draft.obstacles.append(
            "It has no primary key and no unique index, so its rows can't be told apart; "
            "add one, such as an id column."
        )
        return []
    key = keys[0][0] if len(keys[0]) == 1 else keys[0]
    draft.decide("key", key, f"There is no primary key, and {key!r} has a unique index.")
    return keys[0]


def declare_order(draft: Draft, sample: Sample, key: list[str]) -> None:
    then = _declare_arrival(draft, sample, key)
    for field in sample.named(words.PRIORITY)[:1]:
        text = (
            "As text it sorts by the alphabet, which may not be its order. "
            if type(field.column.type).__name__ != "ENUM" and isinstance(field.column.type, String)
            else ""
        )
        draft.ask(
            "order_by",
            f"Nothing shows which way {field.name!r} runs, so it is ignored. {text}"
            "If one level means on hold, leave that out with where. Choose:",
            f"order_by={field.name + then!r},  # lowest first",
            f"order_by={field.name + ' desc' + then!r},  # highest first",
        )


def _declare_arrival(draft: Draft, sample: Sample, key: list[str]) -> str:
    """Rows with no time go by their key, which may be random. Returns what follows a priority."""
    numbered = all(isinstance(f.column.type, Integer) for f in sample.fields if f.name in key)
    if numbered or draft.options["scheduled_at"] is not None:
        return ""
    # `order_by` reads its text as SQL would.
    plain = [f for f in sample.named(words.CREATED) if f.is_time and f.name.isidentifier()]
    if not plain:
        draft.ask(
            "order_by",
            "The key is not a number, and there is no time of creation, so rows may not go in "
            "the order in which they were written. If that matters, add a sequence to order by.",
        )
        return ""
    name = plain[0].name
    draft.decide("order_by", name, f"The key is not a number, so {name!r} gives the order.")
    return f", {name}"


def ask_about_version(draft: Draft, sample: Sample) -> None:
    for field in sample.named(words.VERSION):
        if isinstance(field.column.type, Integer):
            return draft.ask(
                "version",
                f"If a row whose {field.name!r} changes while it is being delivered must run "
                "again, add:",
                f"version={field.name!r},",
            )


def ask_about_conditions(draft: Draft, sample: Sample) -> None:
    taken = [*filter(None, [mark.lease_of(sample)]), *sample.named(words.TAKEN)]
    for fields, meaning in (
        (taken, "another consumer has taken a row"),
        (sample.named(words.STOPPED), "a row has been given up or withdrawn"),
    ):
        for field in fields:
            _ask(draft, sample, field, meaning, _is_empty(field))
    for field in sample.named(words.EXPIRY):
        meaning = "a row is no longer wanted after that time, or is held until then"
        _ask(draft, sample, field, meaning, _is_unexpired(field))
    for field in sample.named(words.QUEUE) or _name_of_queue(sample):
        draft.ask(
            "where",
            f"{field.name!r} may name a queue. Rows of every queue would be delivered. For one:",
            f"where={field.sql + ' = ' + repr('...')!r},",
        )


def _name_of_queue(sample: Sample) -> list[Field]:
    is_queue = "queue" in words.split(sample.table.name)
    return [field for field in sample.fields if is_queue and field.name == "name"]


def _ask(draft: Draft, sample: Sample, field: Field, meaning: str, where: str | None) -> None:
    if draft.uses(field.name) or not is_read(field.column):
        return
    draft.ask(
        "where",
        f"{field.name!r} may mean that {meaning}. It is set in {len(field.filled)} of "
        f"{sample.size} sampled rows. Looper ignores it, so it probably wants a where.",
        *([f"where={where!r},"] if where else []),
    )


def _is_empty(field: Field) -> str | None:
    if is_boolean(field.column):
        return f"{field.sql} IS NOT TRUE"
    if field.column.nullable and 0 not in field.values:
        return f"{field.sql} IS NULL"
    return f"coalesce({field.sql}, 0) = 0" if isinstance(field.column.type, Integer) else None


def _is_unexpired(field: Field) -> str | None:
    """Only a time that has its zone compares rightly with the database's clock."""
    if has_time_type(field.column) and getattr(field.column.type, "timezone", False):
        return f"{field.sql} IS NULL OR {field.sql} > CURRENT_TIMESTAMP"
    return None
