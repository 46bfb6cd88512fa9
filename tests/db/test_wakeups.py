"""Wake-ups shorten a sleep, and nothing depends on them."""

import time

import pytest
from sqlalchemy import make_url

from looper import Outbox, Worker
from looper.ledger import spelling
from tests.benchmarks.harness import fill, park
from tests.internals import target_of
from tests.support import eventually, utc

LISTENERS = "FROM pg_stat_activity WHERE query LIKE 'LISTEN%' AND datname = current_database()"


@pytest.fixture
def notifying(db):
    db.execute(target_of(Outbox("mailings"), db.engine).trigger_ddl())
    return db


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_insert_or_a_reschedule_wakes_a_listening_worker(notifying, driver):
    db, url = notifying, make_url(notifying.url).set(drivername=f"postgresql+{driver}")
    db.add(at=utc(3600))
    with Worker(url, "mailings", deliver=id, sleep=600).background():
        eventually(lambda: db.execute(f"SELECT 1 {LISTENERS}"))
        db.add()
        eventually(lambda: db.delivered() == [2])
        db.edit(1, scheduled_at=utc())
        eventually(lambda: not db.pending())


@pytest.mark.only("postgresql")
def test_a_listener_that_dies_comes_back_and_misses_nothing(notifying):
    db = notifying
    with Worker(db.url, "mailings", deliver=id, sleep=600).background():
        eventually(lambda: db.execute(f"SELECT pg_terminate_backend(pid) {LISTENERS}"))
        db.add()
        eventually(db.delivered)


@pytest.mark.only("sqlite")
def test_another_connections_write_wakes_a_worker_on_sqlite(db):
    with Worker(db.url, "mailings", deliver=id, sleep=600).background():
        for _ in range(2):
            time.sleep(0.1)
            db.add()
            eventually(lambda: not db.pending())


@pytest.mark.only("sqlite")
def test_a_write_just_after_a_slow_survey_is_not_slept_through(db, monkeypatch):
    survey, surveys = spelling.detect_time_format, []

    def slow_survey(*args):
        time.sleep(0.02)
        surveys.append(result := survey(*args))
        return result

    monkeypatch.setattr(spelling, "detect_time_format", slow_survey)
    with Worker(db.url, "mailings", deliver=id, sleep=600).background():
        eventually(lambda: surveys)
        db.add()
        eventually(db.delivered, 10)


def test_a_row_that_lands_behind_many_parked_ones_is_found(db):
    park(db, 20_000)
    outbox = Outbox("mailings", lease=3)
    with Worker(db.url, outbox, deliver=id, sleep=0.02).background():
        fill(db, 1)
        eventually(db.delivered)
        time.sleep(0.3)
        fill(db, 1, year=2018)
        eventually(lambda: len(db.delivered()) == 2)
