"""`claim.session`, used in the ways that people use a Session."""

import contextlib

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.orm import Session, object_session

from looper import Counts, GiveUp, Outbox, Worker, current_claim, next_for_delivery
from tests.support import LazyMailing, Mailing, effects, mailings

EFFECT = effects.insert().values(mailing_id=1)


def commit_then_roll_back(session):
    session.execute(EFFECT)
    session.commit()
    try:
        session.execute(effects.insert().values(mailing_id=2))
        session.execute(mailings.insert().values(id=1))
    except IntegrityError:
        session.rollback()


def inside_a_savepoint(session):
    with session.begin_nested():
        session.execute(EFFECT)


def inside_begin(session):
    with session.begin():
        session.execute(EFFECT)


def inside_with(session):
    with session:
        session.execute(EFFECT)


def after_a_comment(session):
    session.execute(text("SELECT 1"))
    session.commit()
    session.execute(text("/* not plainly an insert */ INSERT INTO effects VALUES (1)"))


@pytest.mark.parametrize("succeeds", [True, False], ids=["delivered", "failed"])
@pytest.mark.parametrize(
    "write", [commit_then_roll_back, inside_a_savepoint, inside_begin, inside_with, after_a_comment]
)
def test_writes_commit_with_the_mark_or_not_at_all(db, write, succeeds):
    db.add()
    (claim,) = next_for_delivery(db.engine, Mailing)
    with claim:
        write(claim.session)
        if not succeeds:
            raise GiveUp
    assert db.effects() == db.delivered() == ([1] if succeeds else [])


@pytest.mark.only("sqlite")
def test_a_lazy_load_locks_no_writer_out(db):
    db.add()
    with next_for_delivery(db.engine, LazyMailing)[0] as mailing:
        assert mailing.body == "hi"
        with create_engine(db.url, connect_args={"timeout": 0}).begin() as other:
            other.execute(EFFECT)
    assert db.delivered() == [1]


def test_another_databases_outage_is_the_rows_failure(db, tmp_path):
    db.add()
    other = create_engine(f"sqlite:///{tmp_path}/no/such.db")
    assert Worker(db.engine, LazyMailing, deliver=lambda _: other.connect()).drain() == Counts(0, 1)


def test_a_row_put_in_the_applications_session_is_left_to_it(db):
    db.add()
    with Session(db.engine) as session:
        with next_for_delivery(session, Mailing)[0] as mailing:
            session.add(mailing)
            mailing.body = "edited"
        assert (db.delivered(), db.column("SELECT body FROM mailings")) == ([1], ["hi"])
        session.commit()
    assert (db.delivered(), db.column("SELECT body FROM mailings")) == ([1], ["edited"])


def test_a_lazy_row_can_be_expunged_before_its_session_has_done_anything(db):
    db.add()
    with next_for_delivery(db.engine, LazyMailing)[0] as mailing, Session(db.engine) as own:
        object_session(mailing).expunge(mailing)
        own.add(mailing)
        assert mailing.body == "hi"
    assert db.delivered() == [1]


def test_edits_to_a_row_that_was_deleted_in_flight_are_dropped_and_other_writes_kept(db):
    db.add()
    (claim,) = next_for_delivery(db.engine, Mailing)
    with claim as mailing:
        db.execute("DELETE FROM mailings")
        claim.session.execute(EFFECT)
        mailing.body = "edited"
    assert (db.effects(), db.entries()) == ([1], [])


@pytest.mark.only("postgresql", "mariadb")
def test_a_refused_value_is_not_quoted_in_the_error(db):
    db.add(2)
    secret = "private"

    def deliver(row):
        session = current_claim().session
        if row.id == 1:
            session.execute(text("UPDATE mailings SET scheduled_at = :at"), {"at": secret})
        with contextlib.suppress(DBAPIError):
            session.add(Mailing(id=secret))
            session.flush()

    assert Worker(db.engine, "mailings", deliver=deliver).drain() == Counts(failed=2)
    assert all(secret not in failure.error for failure in Outbox("mailings").failed(db.engine))
