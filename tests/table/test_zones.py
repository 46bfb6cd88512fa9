"""A time without a zone is read by what was declared or what the column shows, never by a guess.

The servers are at +05:30. A process has one zone, so each case runs in a process of its own.
"""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from looper import ConfigError, Outbox, next_for_delivery
from tests.table.support import PAST, create, insert, marked, send_all, with_setting

NEW_YORK = "America/New_York"
DRAIN = """
    import sys
    from looper import ConfigError, Outbox, Worker

    options = {"timezone": sys.argv[2]} if sys.argv[2:] else {}
    try:
        Worker(sys.argv[1], Outbox("alarms", **options), deliver=id).drain()
    except ConfigError as error:
        print("refused:", error)
"""


def at_utc(db):
    """The URL, with sessions at UTC."""
    setting = db.pick(postgresql="timezone=UTC", mariadb="time_zone='+00:00'")
    return with_setting(db.url, setting) if setting else db.url


def set_alarms(db, zone, spell=lambda time: f"{time:%Y-%m-%d %H:%M:%S}"):
    """Alarm 1 was due ten minutes ago, and alarm 2 is due in ten, on the clocks of `zone`."""
    for minutes in (-10, 10):
        time = (datetime.now(UTC) + timedelta(minutes=minutes)).astimezone(ZoneInfo(zone))
        insert(db, "alarms", scheduled_at=spell(time))


@pytest.fixture
def alarms(empty):
    create(empty, "alarms", "{id}, scheduled_at {time}, delivered_at {time}")
    return empty


def test_a_default_of_the_current_time_shows_the_sessions_zone(empty, spawn):
    time = "DATETIME" if empty.kind != "postgresql" else "timestamp"
    create(
        empty,
        "alarms",
        f"{{id}}, scheduled_at {time} DEFAULT CURRENT_TIMESTAMP, delivered_at {time}",
    )
    set_alarms(empty, "UTC" if empty.kind == "sqlite" else "Asia/Kolkata")
    insert(empty, "alarms", id=3)
    assert "refused" not in spawn(DRAIN, empty.url, env={"TZ": NEW_YORK}).ends()
    assert marked(empty, "alarms") == [1, 3]


@pytest.mark.only("postgresql", "mariadb")
def test_a_default_of_the_time_at_utc_shows_utc(empty):
    default = empty.pick(postgresql="now() AT TIME ZONE 'utc'", mariadb="UTC_TIMESTAMP()")
    create(
        empty, "alarms", f"{{id}}, scheduled_at {{time}} DEFAULT ({default}), delivered_at {{time}}"
    )
    set_alarms(empty, "UTC")
    assert send_all(empty.url, "alarms") == [1]


@pytest.mark.only("postgresql", "mariadb")
def test_a_declared_zone_outranks_the_columns_default(empty):
    default = "CURRENT_TIMESTAMP(6)"
    create(
        empty, "alarms", f"{{id}}, scheduled_at {{time}} DEFAULT {default}, delivered_at {{time}}"
    )
    set_alarms(empty, NEW_YORK)
    assert send_all(empty.url, Outbox("alarms", timezone=NEW_YORK)) == [1]


@pytest.mark.parametrize(
    ("default", "zone"), [("datetime.now", NEW_YORK), ("datetime.utcnow", "UTC")]
)
def test_an_orm_default_shows_the_zone(alarms, spawn, default, zone):
    script = f"""
        import sys
        from datetime import datetime
        from sqlalchemy import Column, DateTime, Integer
        from sqlalchemy.orm import declarative_base
        from looper import Worker

        class Alarm(declarative_base()):
            __tablename__ = "alarms"
            id = Column(Integer, primary_key=True)
            scheduled_at = Column(DateTime, default={default})
            delivered_at = Column(DateTime)

        Worker(sys.argv[1], Alarm, deliver=id).drain()
    """
    set_alarms(alarms, zone)
    spawn(script, alarms.url, env={"TZ": NEW_YORK}).ends()
    assert marked(alarms, "alarms") == [1]


@pytest.mark.only("sqlite")
def test_offsets_in_the_text_need_no_zone(alarms, spawn):
    set_alarms(alarms, NEW_YORK, datetime.isoformat)
    assert "refused" not in spawn(DRAIN, alarms.url, env={"TZ": NEW_YORK}).ends()
    assert marked(alarms, "alarms") == [1]


def test_with_no_evidence_and_everything_at_utc_it_is_utc(alarms, spawn):
    set_alarms(alarms, "UTC")
    assert "refused" not in spawn(DRAIN, at_utc(alarms), env={"TZ": "UTC"}).ends()
    assert marked(alarms, "alarms") == [1]


def test_with_no_evidence_in_a_local_process_both_remedies_are_given(alarms, spawn):
    set_alarms(alarms, NEW_YORK)
    output = spawn(DRAIN, at_utc(alarms), env={"TZ": NEW_YORK}).ends()
    assert marked(alarms, "alarms") == []
    assert 'timezone="UTC"' in output and f'timezone="{NEW_YORK}"' in output
    spawn(DRAIN, at_utc(alarms), NEW_YORK, env={"TZ": NEW_YORK}).ends()
    assert marked(alarms, "alarms") == [1]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("zone", ["Europe/London", "Atlantic/Azores"])
def test_a_zone_that_is_at_utc_for_part_of_the_year_is_not_utc(alarms, spawn, zone):
    set_alarms(alarms, zone)
    assert f'timezone="{zone}"' in spawn(DRAIN, alarms.url, env={"TZ": zone}).ends()
    assert marked(alarms, "alarms") == []


@pytest.mark.only("postgresql", "mariadb")
def test_with_no_evidence_in_a_local_session_both_remedies_are_given(alarms, spawn):
    set_alarms(alarms, "Asia/Kolkata")
    output = spawn(DRAIN, alarms.url, env={"TZ": "UTC"}).ends()
    zone = alarms.pick(postgresql="Asia/Kolkata", mariadb="+05:30")
    assert 'timezone="UTC"' in output and f'timezone="{zone}"' in output
    assert marked(alarms, "alarms") == []
    assert send_all(alarms.url, Outbox("alarms", timezone=zone)) == [1]


@pytest.mark.only("postgresql", "mariadb")
def test_the_helper_refuses_as_a_worker_does(alarms):
    set_alarms(alarms, "Asia/Kolkata")
    with pytest.raises(ConfigError, match='timezone="UTC"'):
        next_for_delivery(alarms.url, "alarms")


def test_a_mark_without_a_zone_is_no_cause_to_refuse(empty, spawn):
    create(empty, "alarms", "{id}, scheduled_at BIGINT, delivered_at {time}")
    insert(empty, "alarms", scheduled_at=1_600_000_000)
    output = spawn(DRAIN, empty.url, env={"TZ": NEW_YORK}).ends()
    assert "refused" not in output and marked(empty, "alarms") == [1]
    # SQLite's column takes a number, as the schedule has.
    assert ("table.timezone_assumed" in output) == (empty.kind != "sqlite")


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("base", ["timestamptz(3)", "timestamptz", "instant"])
def test_a_domain_over_a_time_with_a_zone_holds_instants(empty, base):
    empty.execute("CREATE DOMAIN instant AS timestamptz(3)")
    empty.execute(f"CREATE DOMAIN moment AS {base}")
    create(empty, "alarms", "{id}, scheduled_at moment, delivered_at moment")
    set_alarms(empty, "UTC", datetime.isoformat)
    assert send_all(empty.url, "alarms") == [1]
    assert empty.column(
        "SELECT id FROM alarms WHERE now() - delivered_at BETWEEN '-1 min' AND '5 min'"
    ) == [1]


def test_a_default_that_is_shifted_from_the_present_shows_no_zone(empty, spawn):
    default = empty.pick(
        sqlite="datetime('now', '+9 hours')",
        postgresql="now() + interval '9 hours'",
        mariadb="CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', '+09:00')",
    )
    create(
        empty, "alarms", f"{{id}}, scheduled_at {{time}} DEFAULT ({default}), delivered_at {{time}}"
    )
    assert 'timezone="UTC"' in spawn(DRAIN, empty.url, env={"TZ": NEW_YORK}).ends()


MARK = """
    import sys
    from looper import Outbox, Worker

    outbox = Outbox("alarms", scheduled_at=sys.argv[2] or None, delivered_at=sys.argv[3])
    for _ in range(2):
        Worker(sys.argv[1], outbox, deliver=id).drain()
"""


def local_default(db):
    """A default that writes the time in Kolkata, given a process that is there too."""
    return "(datetime('now', 'localtime'))" if db.kind == "sqlite" else "CURRENT_TIMESTAMP(6)"


def mark_in(db, spawn, zone, columns, schedule="", mark="sent_at"):
    """Deliver a row, check the zone of its mark, and return the log."""
    create(db, "alarms", f"{{id}}, due BIGINT, {mark} {{time}}, {columns}")
    insert(db, "alarms", due=1_600_000_000)
    insert(db, "alarms", **{mark: PAST})
    output = spawn(MARK, db.url, schedule, mark, env={"TZ": "Asia/Kolkata"}).ends()
    (written,) = db.column(f"SELECT {mark} FROM alarms WHERE id = 1")
    written = datetime.fromisoformat(str(written)).replace(tzinfo=ZoneInfo(zone))
    assert abs(datetime.now(UTC) - written) < timedelta(minutes=10)
    return output


@pytest.mark.parametrize("schedule", ["", "due"])
def test_a_mark_is_written_in_the_zone_of_the_tables_other_times(empty, spawn, schedule):
    columns = f"made {{time}} DEFAULT {local_default(empty)}"
    assert "timezone_assumed" not in mark_in(empty, spawn, "Asia/Kolkata", columns, schedule)


def test_a_mark_that_is_named_as_utc_stays_so(empty, spawn):
    mark_in(empty, spawn, "UTC", f"made {{time}} DEFAULT {local_default(empty)}", mark="sent_utc")


@pytest.mark.parametrize("evidence", ["none", "conflicting"])
def test_a_mark_whose_zone_is_in_doubt_is_written_in_utc_with_one_warning(empty, spawn, evidence):
    columns = "kind VARCHAR(9) DEFAULT 'unknown'"
    if evidence == "conflicting":
        utc = empty.pick(
            sqlite="CURRENT_TIMESTAMP",
            postgresql="now() AT TIME ZONE 'utc'",
            mariadb="UTC_TIMESTAMP()",
        )
        columns = f"made {{time}} DEFAULT {local_default(empty)}, seen {{time}} DEFAULT ({utc})"
    output = mark_in(empty, spawn, "UTC", columns)
    (line,) = [line for line in output.splitlines() if "table.timezone_assumed" in line]
    assert "sent_at" in line and 'timezone="Asia/Kolkata"' in line
