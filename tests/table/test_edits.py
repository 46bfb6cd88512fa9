"""An edit never makes a row run again. Only a new row under the same key does."""

import itertools
from datetime import datetime, timedelta

import pytest
from sqlalchemy import Column, Integer, Text
from sqlalchemy.orm import DeclarativeBase, Session

from looper import Backoff, ConfigError, GiveUp, Outbox, Postpone, Worker, next_for_delivery
from tests.django.conftest import django_database
from tests.internals import let_all_lapse
from tests.support import Time
from tests.table.support import (
    FUTURE,
    LATER,
    PAST,
    create,
    drain,
    insert,
    marked,
    raising,
    send_all,
    update,
)

TEN = list(range(1, 11))
EVENTS = Outbox("events", timezone="UTC")


@pytest.fixture
def events(empty):
    create(
        empty,
        "events",
        "{id}, payload TEXT, created_at {time}, scheduled_at {time}, delivered_at {time}",
    )
    insert(empty, "events", 10, payload='{"card": 4242}', created_at=PAST, scheduled_at=PAST)
    return empty


def once(action):
    """Call `action` with the first row only."""
    calls = itertools.count()
    return lambda row: next(calls) or action(row)


def test_a_handler_that_scrubs_its_row_sends_it_once(events, handler):
    sent = []

    def deliver(row):
        sent.append(row.id)
        update(events, "events", row.id, payload="{}")

    counts = drain(Worker(events.engine, EVENTS, deliver=handler(deliver)))
    assert (sent, marked(events, "events"), counts.delivered) == (TEN, TEN, 10)


def test_a_row_scrubbed_inside_its_claim_is_marked(events):
    for claim in next_for_delivery(events.engine, EVENTS, limit=10):
        with claim as row:
            update(events, "events", row.id, payload="{}")
    assert marked(events, "events") == TEN


@pytest.mark.parametrize(
    "changes", [{"body": "sent"}, {"body": "sent", "recipient": "gone"}], ids=["some", "all"]
)
def test_overwritten_content_is_an_edit_in_a_table_with_no_creation_time(db, changes):
    db.add(10, at=datetime.fromisoformat(PAST))
    assert send_all(db.engine, "mailings", lambda row: db.edit(row.id, **changes)) == TEN
    assert db.delivered() == TEN


def test_a_row_whose_time_alone_moves_in_flight_is_sent_once(events):
    def move(row):
        update(events, "events", row.id, scheduled_at=LATER)

    assert send_all(events.engine, EVENTS, move) == TEN == marked(events, "events")


@pytest.mark.parametrize(
    "changes",
    [{"created_at": LATER}, {"scheduled_at": LATER, "payload": "another"}],
    ids=["creation time", "time and content"],
)
def test_a_new_row_under_the_key_of_one_in_flight_is_sent_too(events, changes):
    def replace(row):
        events.execute("DELETE FROM events WHERE id = 1")
        values = {"payload": row.payload, "created_at": PAST, "scheduled_at": PAST} | changes
        insert(events, "events", id=1, **values)

    assert sorted(send_all(events.engine, EVENTS, once(replace))) == [1, *TEN]
    assert marked(events, "events") == TEN


@pytest.mark.only("mariadb")
def test_a_creation_time_that_the_database_rewrites_is_not_one(empty):
    create(
        empty,
        "events",
        "{id}, tries INT, scheduled_at {time}, delivered_at {time}, created_at TIMESTAMP(6) "
        "NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6)",
    )
    insert(empty, "events", 10, tries=0, scheduled_at=PAST)
    sent = send_all(empty.engine, EVENTS, lambda row: update(empty, "events", row.id, tries=1))
    assert sent == TEN == marked(empty, "events")


def test_a_creation_time_that_the_orm_rewrites_is_not_one(empty):
    start = datetime.fromisoformat(PAST)
    ticks = (start + timedelta(seconds=n) for n in itertools.count())

    class Base(DeclarativeBase):
        pass

    class Event(Base):
        __tablename__ = "events"
        id = Column(Integer, primary_key=True)
        payload = Column(Text, default="hi")
        tries = Column(Integer, default=0)
        created_at = Column(Time, default=lambda: next(ticks), onupdate=lambda: next(ticks))
        scheduled_at = Column(Time, default=start)
        delivered_at = Column(Time)

    def save(row):
        with Session(empty.engine) as session, session.begin():
            session.get(Event, row.id).tries += 1

    Base.metadata.create_all(empty.engine)
    with Session(empty.engine) as session, session.begin():
        session.add_all(Event() for _ in TEN)
    assert send_all(empty.engine, Outbox(Event, timezone="UTC"), save) == TEN
    assert marked(empty, "events") == TEN


def test_a_creation_time_that_django_rewrites_is_not_one(empty, spawn):
    script = """
        import ast, sys
        import django
        from django.conf import settings

        settings.configure(DATABASES={"default": ast.literal_eval(sys.argv[1])}, USE_TZ=True)
        django.setup()

        from django.db import connection, models
        from django.utils import timezone
        from looper import Worker
        from looper.django import database, outbox

        class Event(models.Model):
            id = models.AutoField(primary_key=True)
            tries = models.IntegerField(default=0)
            created_at = models.DateTimeField(auto_now=True)
            scheduled_at = models.DateTimeField(default=timezone.now)
            delivered_at = models.DateTimeField(null=True)

            class Meta:
                app_label = "shop"
                db_table = "events"

        def deliver(event):
            sent.append(event.pk)
            event.tries += 1
            event.save()

        with connection.schema_editor() as editor:
            editor.create_model(Event)
        for _ in range(3):
            Event.objects.create(scheduled_at="2020-01-02 03:04:05.678901Z")
        sent = []
        Worker(database(), outbox(Event), deliver=deliver).drain()
        print("sent", sent)
    """
    assert "sent [1, 2, 3]\n" in spawn(script, repr(django_database(empty))).ends()
    assert marked(empty, "events") == [1, 2, 3]


CHANGES = {
    "dropped column": "ALTER TABLE letters DROP COLUMN subject",
    "added column": "ALTER TABLE letters ADD COLUMN footer VARCHAR(20) DEFAULT 'bye'",
    "renamed column": "ALTER TABLE letters RENAME COLUMN subject TO subject_note",
    "scrubbed column": "UPDATE letters SET body = 'removed'",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_parked_and_waiting_rows_leaves_them_as_they_are(empty, change):
    def fail(row):
        raise GiveUp("no such address") if row.id <= 40 else OSError("try later")

    create(
        empty, "letters", "{id}, subject TEXT, body TEXT, scheduled_at {time}, delivered_at {time}"
    )
    insert(empty, "letters", 50, subject="hello", body="private", scheduled_at=PAST)
    outbox = Outbox("letters", timezone="UTC", backoff=Backoff(first=3600))
    assert len(send_all(empty.engine, outbox, fail)) == 50
    empty.execute(CHANGES[change])
    assert send_all(empty.engine, outbox) == []
    status = outbox.status(empty.engine)
    assert (status.parked, status.retrying, status.due) == (40, 10, 0)


@pytest.mark.parametrize("column", ["scheduled_at", "created_at"])
def test_a_parked_row_starts_afresh_with_a_new_time(events, column):
    send_all(events.engine, EVENTS, raising(GiveUp, "no"))
    update(events, "events", 3, **{column: LATER})
    (claim,) = next_for_delivery(events.engine, EVENTS, limit=10)
    assert (claim.key, claim.attempt) == (3, 1)
    claim.release()


class TestVersion:
    @pytest.fixture
    def pages(self, empty):
        create(
            empty,
            "pages",
            "{id}, body TEXT, revision INT, created_at {time}, scheduled_at {time}, "
            "delivered_at {time}",
        )
        insert(empty, "pages", body="a", revision=1, created_at=PAST, scheduled_at=PAST)
        return empty

    def test_a_row_runs_again_for_each_bump_in_flight(self, pages):
        seen = []

        def bump(row):
            seen.append(row.revision)
            if row.revision < 6:
                update(pages, "pages", 1, revision=row.revision + 1)

        send_all(pages.engine, Outbox("pages", version="revision", timezone="UTC"), bump)
        assert (seen, marked(pages, "pages")) == ([1, 2, 3, 4, 5, 6], [1])

    @pytest.mark.parametrize("error", [Postpone(3600), GiveUp(), ValueError()], ids=repr)
    def test_a_bump_by_an_attempt_that_fails_does_not_end_its_wait(self, pages, error):
        def bump_and_fail(row):
            update(pages, "pages", 1, revision=row.revision + 1)
            if row.revision < 5:
                raise error

        outbox = Outbox("pages", version="revision", timezone="UTC", max_attempts=1)
        assert send_all(pages.engine, outbox, bump_and_fail) == [1]

    def test_a_bump_before_a_death_does_not_cancel_the_attempt(self, pages):
        outbox = Outbox("pages", version="revision", timezone="UTC")
        with next_for_delivery(pages.engine, outbox)[0]:
            update(pages, "pages", 1, revision=2)
            let_all_lapse()
        for _ in range(2):  # the lease, and then the grace
            pages.execute("UPDATE looper_pages_delivered_at SET held_until = 0")
            claims = next_for_delivery(pages.engine, outbox)
        assert [claim.attempt for claim in claims] == [2]

    def test_no_other_change_makes_it_run_again(self, pages):
        def rewrite(row):
            update(pages, "pages", 1, body="b", created_at=LATER, scheduled_at=FUTURE)

        outbox = Outbox("pages", version="revision", timezone="UTC")
        assert send_all(pages.engine, outbox, rewrite) == [1] == marked(pages, "pages")

    def test_a_row_can_move_itself_on(self, pages):
        outbox = Outbox("pages", version="scheduled_at", timezone="UTC")
        move = once(lambda row: update(pages, "pages", 1, scheduled_at=LATER))
        assert send_all(pages.engine, outbox, move) == [1, 1]
        assert marked(pages, "pages") == [1]

    @pytest.mark.parametrize(
        ("changes", "sent"),
        [
            ({"revision": 2}, [1]),
            ({"scheduled_at": LATER}, [1]),
            ({"body": "b", "created_at": LATER}, []),
        ],
        ids=["version", "schedule", "anything else"],
    )
    def test_what_starts_a_parked_row_afresh(self, pages, changes, sent):
        outbox = Outbox("pages", version="revision", timezone="UTC")
        assert send_all(pages.engine, outbox, raising(GiveUp, "no")) == [1]
        update(pages, "pages", 1, **changes)
        assert send_all(pages.engine, outbox) == sent

    def test_a_column_that_is_not_there_is_refused(self, pages):
        with pytest.raises(ConfigError, match="revision"):
            send_all(pages.engine, Outbox("pages", version="edition", timezone="UTC"))


@pytest.mark.only("sqlite")
class TestKeysThatSQLiteMayReuse:
    """Without AUTOINCREMENT, a new row takes the key of a deleted highest one."""

    TIMELESS = Outbox("notes", scheduled_at=None, timezone="UTC")

    def make(self, db, times=None, key="{id}"):
        """Three notes, whose `scheduled_at` is `times` if they have one."""
        column = ", scheduled_at {time}" if times else ""
        create(db, "notes", f"{key}, subject TEXT, body TEXT, delivered_at {{time}}{column}")
        insert(db, "notes", 3, subject="s", body="b", **({"scheduled_at": times} if times else {}))
        return Outbox("notes", timezone="UTC") if times else self.TIMELESS

    def scrub(self, db):
        return lambda row: update(db, "notes", row.id, subject="", body="scrubbed")

    @pytest.mark.parametrize("times", [None, "2020-01-02 03:04:05"], ids=["no time", "seconds"])
    def test_the_highest_row_is_parked_if_it_is_overwritten_in_flight(self, empty, times):
        outbox = self.make(empty, times)
        assert send_all(empty.engine, outbox, self.scrub(empty)) == [1, 2, 3]
        assert marked(empty, "notes") == [1, 2]
        (failure,) = outbox.failed(empty.engine)
        assert (failure.key, failure.parked) == (3, True)
        assert "AUTOINCREMENT" in failure.error and "version=" in failure.error
        assert send_all(empty.engine, outbox) == []

    def test_a_higher_key_that_came_later_proves_nothing(self, empty):
        def replace(row):
            if row.id == 3:
                empty.execute("DELETE FROM notes WHERE id = 3")
                insert(empty, "notes", 2, subject="new", body="new")

        outbox = self.make(empty)
        assert send_all(empty.engine, outbox, replace) == [1, 2, 3, 4]
        assert marked(empty, "notes") == [1, 2, 4]
        assert [(each.key, each.parked) for each in outbox.failed(empty.engine)] == [(3, True)]

    @pytest.mark.parametrize(
        "shape",
        [{"key": "id INTEGER PRIMARY KEY AUTOINCREMENT"}, {"times": PAST}],
        ids=["autoincrement", "fractions"],
    )
    def test_a_table_that_can_tell_has_every_row_marked(self, empty, shape):
        outbox = self.make(empty, **shape)
        assert send_all(empty.engine, outbox, self.scrub(empty)) == [1, 2, 3]
        assert marked(empty, "notes") == [1, 2, 3]

    @pytest.mark.parametrize(
        ("overwritten", "sent"),
        # The last is just what emptying the table and adding three notes would leave.
        [("1, 2", []), ("3", [3]), ("1, 2, 3", [1, 2, 3])],
    )
    def test_with_no_time_a_parked_row_starts_afresh_unless_a_higher_one_is_intact(
        self, empty, overwritten, sent
    ):
        outbox = self.make(empty)
        send_all(empty.engine, outbox, raising(GiveUp, "no"))
        empty.execute(f"UPDATE notes SET body = 'another' WHERE id IN ({overwritten})")
        assert send_all(empty.engine, outbox) == sent

    def test_with_whole_seconds_a_parked_row_stays_parked(self, empty):
        outbox = self.make(empty, "2020-01-02 03:04:05")
        send_all(empty.engine, outbox, raising(GiveUp, "no"))
        empty.execute("UPDATE notes SET body = 'another'")
        assert send_all(empty.engine, outbox) == []

    @pytest.mark.parametrize("change", ["DROP COLUMN subject", "ADD COLUMN ps TEXT DEFAULT 'x'"])
    def test_a_column_added_or_dropped_starts_nothing_afresh(self, empty, change):
        outbox = self.make(empty)
        send_all(empty.engine, outbox, raising(GiveUp, "no"))
        empty.execute(f"ALTER TABLE notes {change}")
        assert send_all(empty.engine, outbox) == []
        assert outbox.status(empty.engine).parked == 3
