"""Find the zone of times that are stored without one. It takes evidence, never a guess."""

import contextlib
import os
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from sqlalchemy import ClauseElement, TypeDecorator

from looper import log
from looper.db.transaction import Transaction
from looper.db.types import UserColumn
from looper.errors import ConfigError
from looper.table.reflect import ReflectedTable

_NAMED_ZONE = re.compile(r"(?:timezone\(|at time zone )'([^']+)'", re.I)
_PRESENT = re.compile(
    r"now|current_(timestamp|date)|curdate|sysdate|localtime|utc_|_timestamp\(", re.I
)
# It may be a delay, or a conversion to another zone.
_SHIFTED = re.compile(r"interval|convert_tz|add|\+|\d (hour|minute)", re.I)
_ODD_ZONE = timezone(timedelta(hours=3, minutes=7))


def zone_of(table: ReflectedTable, tx: Transaction, column: UserColumn) -> tzinfo | None:
    """The zone of a schedule's times. None if it is unknown, and no value needs it."""
    times = table.dialect.time_column(table.column(column), column, UTC)
    if table.spec.zone is not None or not times.naive:
        return table.spec.zone
    if table.label == "looper_tasks":
        return UTC  # Looper's own, which an operator may look at by name
    local, session = local_zone(), _session_zone(table, tx)
    shown = _shown_by(table, column, local, session)
    if shown is not None and shown is not UTC:
        log.info("table.timezone", table=table.label, timezone=_name(shown), shown_by="its default")
    if shown is not None:
        return shown
    if local is UTC and session is UTC:
        return UTC
    if not times.needs_zone(table.sampler(tx, column)):
        return None
    others = dict.fromkeys(_name(zone) for zone in (local, session) if zone is not UTC)
    raise ConfigError(
        f"column {column.name!r} of {table.label!r} holds times without a zone, and nothing shows "
        "which is meant; a wrong guess would send rows hours off. Pass one of these to Outbox():\n"
        '  timezone="UTC"  if the application stores UTC'
        + "".join(f'\n  timezone="{name}"  if it stores local time' for name in others)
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
