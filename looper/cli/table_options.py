"""The options that describe a table as an `Outbox` does."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import click

from looper.cli.common import F, with_options
from looper.errors import ConfigError
from looper.hosting.config.options import flag

if TYPE_CHECKING:
    from looper.db.types import UserRow, Value
    from looper.outbox import Outbox
    from looper.table.delivered import Delivered
    from looper.table.limit import Limit

Given = str | bool | tuple[str, ...] | None  # the value of an option

DB_HELP = "The database. Or set LOOPER_DB, which keeps a password out of `ps`."
# Those with no metavar are switches.
_DESCRIBING = {
    "table": ("NAME", "The table, in place of a TARGET."),
    "db": ("URL", DB_HELP),
    "scheduled_at": ("COLUMN", "When a row is due (scheduled_at), or '' if there is none."),
    "null_is_due": (None, "A NULL time means now."),
    "delivered_at": ("COLUMN", "When it was delivered (delivered_at)."),
    "delete": (None, "A delivered row is deleted."),
    "clear": (None, "A delivered row's time is set to NULL."),
    "flag": ("COLUMN", "A flag or status column that marks a row."),
    "pending": ("VALUE", "The flag's value for a row that waits. Repeatable."),
    "done": ("VALUE", "The flag's value for a delivered row."),
    "running": ("VALUE", "The flag's value while your own code sends a row. Repeatable."),
    "failed": ("VALUE", "The flag's value for a parked row."),
    "order_by": ("COLUMNS", "The order of due rows, as in 'priority desc, id'."),
    "key": ("COLUMNS", "Those of a unique index, with commas, if there is no primary key."),
    "version": ("COLUMN", "The column whose change makes a row run again."),
    "group_by": ("COLUMNS", "Those that put rows in groups, with commas."),
    "in_order": (None, "A group's rows run one at a time, in order."),
    "outbox_limit": (
        "TERMS",
        "The outbox's limit, as in 'running=100, rate=14, per=1, name=mail'.",
    ),
    "group_limit": ("TERMS", "Each group's limit."),
    "where": ("SQL", "Only rows that match."),
    "timezone": ("ZONE", "The zone of times that are stored without one."),
}
_REPEATABLE = ("pending", "running", "order_by", "key", "group_by")
_CONSTANTS = {"NULL": None, "None": None, "True": True, "False": False}
_REMEDY_IN_PYTHON = re.compile(r"(Outbox|Flag|Delete|Clear)\(|Flag's|null_is_due|order_by|key=")
_AS_OPTIONS = (
    "here those are --scheduled-at COLUMN (or ''), --null-is-due, --delivered-at COLUMN, --delete, "
    "--clear, --flag COLUMN with --pending, --done, --running and --failed, --order-by COLUMNS, "
    "--key COLUMNS and --timezone ZONE"
)


def with_table(command: F) -> F:
    command = with_options("directory")(command)
    for name, (metavar, text) in reversed(_DESCRIBING.items()):
        if metavar is None:
            option = click.option(flag(name), is_flag=True, help=text)
        else:
            several = name in _REPEATABLE
            option = click.option(flag(name), metavar=metavar, multiple=several, help=text)
        command = option(command)
    return command


def database_url(given: str | None) -> str | None:
    return given or os.environ.get("LOOPER_DB")


def given(options: Mapping[str, Given]) -> dict[str, Given]:
    return {name: value for name, value in options.items() if value not in (None, False, ())}


def described(given: Mapping[str, "Value"]) -> tuple["Outbox[UserRow]", str]:
    """The outbox that the options describe, and its database."""
    from looper.outbox import Outbox

    db = database_url(given.get("db"))
    if not db or "table" not in given:
        raise click.UsageError("give both --db URL and --table NAME, or only a TARGET")
    outbox: Outbox[UserRow] = Outbox(
        given["table"],
        scheduled_at=given.get("scheduled_at", "scheduled_at") or None,
        null_is_due="null_is_due" in given,
        delivered_at=given.get("delivered_at"),
        delivered=_delivered(given),
        order_by=given.get("order_by"),
        key=[name.strip() for names in given.get("key", ()) for name in names.split(",")],
        where=given.get("where"),
        timezone=given.get("timezone"),
        version=given.get("version"),
        group_by=given.get("group_by"),
        in_order="in_order" in given,
        limit=_limit(given.get("outbox_limit")),
        group_limit=_limit(given.get("group_limit")),
    )
    return outbox, db


def in_own_terms(error: ConfigError) -> ConfigError:
    """Add the command's options to an error whose remedy is written in Python."""
    return ConfigError(f"{error}; {_AS_OPTIONS}") if _REMEDY_IN_PYTHON.search(str(error)) else error


def _delivered(given: Mapping[str, "Value"]) -> "Delivered | None":
    from looper.table.delivered import Clear, Delete, Flag

    if sum(name in given for name in ("flag", "delete", "clear")) > 1:
        raise click.UsageError("give only one of --flag, --delete and --clear")
    values = {n: list(map(_flag_value, given[n])) for n in ("pending", "running") if n in given}
    values |= {n: _flag_value(given[n]) for n in ("done", "failed") if n in given}
    if "flag" in given:
        return Flag(given["flag"], **values)
    if values:
        raise click.UsageError("--pending, --done, --running and --failed need --flag COLUMN")
    if "delete" in given:
        return Delete()
    return Clear() if "clear" in given else None


def _limit(text: str | None) -> "Limit | None":
    from looper.table.limit import Limit

    if text is None:
        return None
    kinds: dict[str, Callable[[str], Value]] = {
        "running": int,
        "rate": float,
        "per": float,
        "name": str,
    }
    try:
        pairs = (part.split("=", 1) for part in text.split(","))
        terms = {name.strip(): kinds[name.strip()](value.strip()) for name, value in pairs}
    except (KeyError, ValueError):
        raise click.UsageError(
            f"a limit is written as 'running=100, rate=14, per=1, name=mail', not {text!r}"
        ) from None
    return Limit(**terms)


def _flag_value(text: str) -> "Value":
    if re.fullmatch(r"0|-?[1-9]\d*", text):
        return int(text)
    if quoted := re.fullmatch(r"'(.*)'", text):
        return quoted[1]
    return _CONSTANTS.get(text, text)
