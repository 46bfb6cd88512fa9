"""Find the zone of times that are stored without one. It takes evidence, never a guess."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from sqlalchemy import ClauseElement, String, TypeDecorator

from looper import log
from looper.db.transaction import Transaction
from looper.db.types import UserColumn
from looper.errors import ConfigError
from looper.table.identity import is_time
from looper.table.reflect import ReflectedTable

_NAMED_ZONE = re.compile(r"(?:timezone\(|at time zone )'([^']+)'", re.I)
_PRESENT = re.compile(
    r"now|current_(timestamp|date)|curdate|sysdate|localtime|utc_|_timestamp\(", re.I
)
# It may be a delay, or a conversion to another zone.
_SHIFTED = re.compile(r"interval|convert_tz|add|\+|\d (hour|minute)", re.I)
_EXPRESSION = re.compile(r"current_|\w\(", re.I)
_SAYS_UTC = re.compile(r"(?i:(^|_)(utc|gmt)($|_))|[a-z](Utc|UTC|Gmt|GMT)")
_ODD_ZONE = timezone(timedelta(hours=3, minutes=7))


class UnknownZone(ConfigError):
    """Nothing shows which zone a column's times are in.

    Attributes:
        choices: The values of `timezone` to choose from, each with when it is the right one.
    """

    choices: Sequence[str] = ()


def zone_of(
    table: ReflectedTable, tx: Transaction, column: UserColumn, *, is_mark: bool = False
) -> tzinfo | None:
    """The zone of a column's times. None if it is unknown, and no value needs it.

    A mark seldom has a default, so the table's other times speak for it. They don't for a schedule,
    where a mistake would send rows at the wrong time.
    """
    times = table.dialect.time_column(table.column(column), column, UTC)
    if table.spec.zone is not None or not times.naive:
        return table.spec.zone
    if table.label == "looper_tasks":
        return UTC  # Looper's own, which an operator may look at by name
    local, session = local_zone(), _session_zone(table, tx)
    shown = _shown_by(table, column, local, session)
    shown_by = "its default"
    if shown is None and is_mark:
        shown = _shown_for_mark(table, column, local, session)
        shown_by = "the defaults of its other times"
    if shown is not None and shown is not UTC:
        log.info("table.timezone", table=table.label, timezone=_name(shown), shown_by=shown_by)
    if shown is not None:
        return shown
    if local is UTC and session is UTC:
        return UTC
    if not times.needs_zone(table.sampler(tx, column)):
        return None
    others = dict.fromkeys(_name(zone) for zone in (local, session) if zone is not UTC)
    choices = ['timezone="UTC"  if the application stores UTC']
    choices += [f'timezone="{name}"  if it stores local time' for name in others]
    error = UnknownZone(
        f"column {column.name!r} of {table.label!r} holds times without a zone, and nothing shows "
        "which is meant; a wrong guess would send rows hours off. Pass one of these to Outbox():"
        + "".join(f"\n  {choice}" for choice in choices)
    )
    error.choices = choices
    raise error


def zone_to_write(table: ReflectedTable, tx: Transaction, column: UserColumn) -> tzinfo | None:
    """For the time of delivery, where no schedule shows a zone. Doubt of it delays no row."""
    try:
        return zone_of(table, tx, column, is_mark=True)
    except UnknownZone as doubt:
        if not _copies_the_schedule(table, tx, column):
            _warn_once(table.label, column.name, ", or ".join(doubt.choices).replace("  ", " "))
        return None


def _copies_the_schedule(table: ReflectedTable, tx: Transaction, mark: UserColumn) -> bool:
    """With no values of its own to go by, it takes the schedule's form, which needs no zone."""
    times = table.dialect.time_column(table.column(mark), mark, UTC)
    if table.scheduled is None or times.spelling is None:
        return False
    return table.sampler(tx, mark)("v IS NOT NULL") is None


@functools.cache
def _warn_once(table: str, column: str, choices: str) -> None:
    log.warning(
        "table.timezone_assumed",
        table=table,
        fix=f"column {column!r} holds times without a zone, and nothing shows which is meant, "
        f"so Looper writes UTC there; give Outbox() {choices}",
    )


def local_zone() -> tzinfo | None:
    """This process's zone, or None if it has no name and its offset varies."""
    name = os.environ.get("TZ", "").lstrip(":") or os.path.realpath("/etc/localtime")
    offsets = [time.localtime(at).tm_gmtoff for at in _through_the_year()]
    return _zone_with(offsets, name.rpartition("zoneinfo/")[2])


def _session_zone(table: ReflectedTable, tx: Transaction) -> tzinfo | None:
    session = table.dialect.catalog.session_zone(tx, _through_the_year())
    # A server may know its zone only by an abbreviation, and share it with this process.
    return _zone_with(session.offsets, session.name) or _zone_with(
        session.offsets, _name(local_zone())
    )


def _through_the_year() -> list[int]:
    today = int(time.time()) // 86400
    return [(today + days) * 86400 for days in range(0, 366, 7)]


def _zone_with(offsets: Sequence[int], name: str) -> tzinfo | None:
    """The zone that has these offsets through the year: the named one, or a fixed one."""
    if not any(offsets):
        return UTC
    with contextlib.suppress(KeyError, ValueError, OSError):
        named = ZoneInfo(name)
        shown = [datetime.fromtimestamp(at, named).utcoffset() for at in _through_the_year()]
        if shown == [timedelta(seconds=offset) for offset in offsets]:
            return named
    return timezone(timedelta(seconds=offsets[0])) if len(set(offsets)) == 1 else None


def _name(zone: tzinfo | None) -> str:
    return "Your/Zone" if zone is None else str(zone).removeprefix("UTC")


def _shown_by(
    table: ReflectedTable, column: UserColumn, local: tzinfo | None, session: tzinfo | None
) -> tzinfo | None:
    """The zone that the column's type or defaults write in, if they agree."""
    declared = table.as_declared(column)
    if declared is not None and _converts_to_utc(table, declared):
        return UTC
    zones = [_zone_of_sql(str(getattr(column.server_default, "arg", "")), local, session)]
    default = None if declared is None else getattr(declared.default, "arg", None)
    if isinstance(default, ClauseElement):
        sql = default.compile(table.dialect.engine, compile_kwargs={"literal_binds": True})
        zones.append(_zone_of_sql(str(sql), local, session))
    elif callable(default):
        zones.append(_zone_of_function(table, default, local, session))
    found = {zone for zone in zones if zone is not None}
    return found.pop() if len(found) == 1 else None


def _shown_for_mark(
    table: ReflectedTable, mark: UserColumn, local: tzinfo | None, session: tzinfo | None
) -> tzinfo | None:
    """UTC if its name says so, and else the zone of the table's other times, if they agree."""
    if _SAYS_UTC.search(mark.name):
        return UTC
    others = [column for column in table.real.c if _holds_naive_times(table, column)]
    found = {_shown_by(table, column, local, session) for column in others} - {None}
    return found.pop() if len(found) == 1 else None


def _holds_naive_times(table: ReflectedTable, column: UserColumn) -> bool:
    default = str(getattr(column.server_default, "arg", ""))
    # A default of 'unknown' has "now" in it too.
    as_text = isinstance(column.type, String) and _EXPRESSION.search(default)
    if not (is_time(column) or as_text):
        return False
    return table.dialect.time_column(table.column(column), column, UTC).naive


def _converts_to_utc(table: ReflectedTable, declared: UserColumn) -> bool:
    if not isinstance(declared.type, TypeDecorator):
        return False
    moment = datetime(2020, 1, 1, tzinfo=UTC)
    try:
        stored = declared.type.process_bind_param(
            moment.astimezone(_ODD_ZONE), table.dialect.engine.dialect
        )
    except Exception:
        return False
    return bool(stored == moment.replace(tzinfo=None))


def _zone_of_sql(sql: str, local: tzinfo | None, session: tzinfo | None) -> tzinfo | None:
    if not _PRESENT.search(sql) or _SHIFTED.search(_NAMED_ZONE.sub("", sql)):
        return None
    if named := {name for name in _NAMED_ZONE.findall(sql) if name.lower() != "utc"}:
        with contextlib.suppress(KeyError, ValueError, OSError):
            return ZoneInfo(named.pop()) if len(_NAMED_ZONE.findall(sql)) == 1 else None
        return None
    if "'localtime'" in sql.lower():
        return local
    if "utc" in sql.lower():
        return UTC
    return session


def _zone_of_function(
    table: ReflectedTable, default: object, local: tzinfo | None, session: tzinfo | None
) -> tzinfo | None:
    """Call an ORM default, and see which clock it reads."""
    try:
        moment = default(None)  # type: ignore[operator]
        wall = moment.replace(tzinfo=UTC).timestamp()
    except Exception:
        return None
    if moment.tzinfo is not None:
        return table.dialect.catalog.zone_of_aware_values(moment.tzinfo) or session
    name = getattr(default, "__name__", "")
    as_utc = abs(wall - time.time()) < 60
    as_local = abs(moment.timestamp() - time.time()) < 60
    if as_utc and as_local and local is not UTC:  # as in a London winter
        return {"utcnow": UTC, "now": local}.get(name)
    if as_utc:
        return UTC
    return local if as_local else None
