"""Write a draft as Python."""

from looper.db.types import Value
from looper.suggest.draft import Draft
from looper.table.delivered import Flag

_ORDER = ("key", "scheduled_at", "timezone", "null_is_due", "delivered", "delivered_at", "order_by")


def code_of(draft: Draft) -> str:
    delivered = draft.options.get("delivered")
    imported = "Outbox" if delivered is None else f"{type(delivered).__name__}, Outbox"
    lines = [f"from looper import {imported}", "", "table = Outbox(", f"    {draft.table!r},"]
    for option in sorted(draft.options, key=_ORDER.index):
        value = draft.options[option]
        written = _flag(value) if isinstance(value, Flag) else repr(value)
        comment = f"  # {draft.cautions[option]}" if option in draft.cautions else ""
        lines.append(f"    {option}={written},{comment}")
    return "\n".join([*lines, ")"])


def _flag(flag: Flag) -> str:
    arguments = [repr(flag.column)]
    if flag.done is not True:
        arguments += [f"pending={_one_or_list(flag.pending)}", f"done={flag.done!r}"]
    if flag.running:
        arguments.append(f"running={_one_or_list(flag.running)}")
    if flag.failed is not None:
        arguments.append(f"failed={flag.failed!r}")
    return f"Flag({', '.join(arguments)})"


def _one_or_list(values: tuple[Value, ...]) -> str:
    return repr(values[0] if len(values) == 1 else list(values))
