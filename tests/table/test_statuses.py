"""A status column with several pending values, a failed one, or a time beside it."""

import time
from datetime import timedelta

import pytest
from sqlalchemy import text

from looper import (
    Backoff,
    ConfigError,
    Flag,
    GiveUp,
    Outbox,
    Worker,
    current_claim,
    next_for_delivery,
)
from tests.support import eventually, utc
from tests.table.support import (
    FUTURE,
    LATER,
    PAST,
    create,
    drain,
    insert,
    raising,
    send_all,
    update,
)


@pytest.fixture
def mails(empty):
    create(empty, "mails", "{id}, status VARCHAR(9), sent_at BIGINT")
    for status in ("queued", "requeued", "draft"):
        insert(empty, "mails", status=status)
    return empty


def outbox(pending=("queued", "requeued"), **options):
    flag = Flag("status", pending=pending, running="sending", done="sent", failed="failed")
    options = {"backoff": Backoff(first=0), "max_attempts": 2, "lease": 1} | options
    return Outbox("mails", scheduled_at=None, delivered=flag, **options)


def statuses(db):
    return db.column("SELECT status FROM mails ORDER BY id")


def test_each_pending_value_is_delivered_and_the_time_is_set_with_the_status(mails):
    assert send_all(mails.engine, outbox(delivered_at="sent_at")) == [1, 2]
    assert statuses(mails) == ["sent", "sent", "draft"]
    *times, draft = mails.column("SELECT sent_at FROM mails ORDER BY id")
    assert draft is None and all(abs(each - time.time()) < 60 for each in times)


def test_the_status_alone_says_whether_a_row_is_pending(mails):
    update(mails, "mails", 1, sent_at=1_600_000_000)
    assert send_all(mails.engine, outbox(delivered_at="sent_at")) == [1, 2]


def test_failed_is_written_only_when_the_row_is_parked(mails):
    seen = []

    def deliver(row):
        seen.append(row.status)
        raise ValueError("bounced")

    send_all(mails.engine, outbox(), deliver)
    assert sorted(seen) == ["queued", "queued", "requeued", "requeued"]
    assert statuses(mails) == ["failed", "failed", "draft"]
    status = outbox().status(mails.engine)
    assert (status.parked, status.due, status.running) == (2, 0, 0)
    failures = outbox().failed(mails.engine)
    assert [(f.key, f.attempts, "bounced" in f.error) for f in failures] == [(1, 2, 1), (2, 2, 1)]


@pytest.mark.parametrize("how", ["button", "retry", "all"])
def test_a_failed_row_that_is_pending_again_starts_afresh(mails, how):
    send_all(mails.engine, outbox(), raising(GiveUp, "no"))
    if how == "button":
        mails.execute("UPDATE mails SET status = 'requeued' WHERE id < 3")
    else:
        keys = [] if how == "all" else [1, 2]
        assert outbox().retry(mails.engine, *keys, all=not keys) == 2
        assert statuses(mails)[:2] == ["queued", "queued"]
    assert (outbox().status(mails.engine).due, outbox().failed(mails.engine)) == (2, [])
    attempts = []
    send_all(mails.engine, outbox(), lambda row: attempts.append(current_claim().attempt))
    assert (attempts, statuses(mails)) == ([1, 1], ["sent", "sent", "draft"])


@pytest.mark.parametrize("how", ["swallows", "raises", "session"])
def test_a_handler_that_leaves_the_row_at_failed_has_parked_it(mails, logs, how):
    told = []

    class Mailer(Worker):
        def deliver(self, row):
            write = "UPDATE mails SET status = 'failed' WHERE id = 1"
            current_claim().session.execute(text(write)) if how == "session" else mails.execute(
                write
            )
            assert how != "raises", "bounced"

        def on_failure(self, row, error, parked):
            told.append(parked)

    box = outbox(where="id = 1")
    counts = drain(Mailer(mails.engine, box))
    assert (counts.parked, counts.delivered, statuses(mails)[0]) == (1, 0, "failed")
    (failure,) = box.failed(mails.engine)
    assert failure.parked and ("bounced" in failure.error) == (how == "raises")
    assert told[-1] and len(logs("row.parked")) == 1 and not logs("flag.unknown")


def test_a_row_whose_process_died_after_writing_failed_is_parked(mails, spawn):
    script = """
        import os, sys
        from sqlalchemy import create_engine
        from looper import next_for_delivery
        from tests.table.test_statuses import outbox
        engine = create_engine(sys.argv[1])
        with next_for_delivery(engine, outbox())[0], engine.begin() as connection:
            connection.exec_driver_sql("UPDATE mails SET status = 'failed' WHERE id = 1")
            connection.commit()
            os._exit(0)
    """
    spawn(script, mails.url).ends()
    sent = []
    with Worker(mails.engine, outbox(), deliver=lambda row: sent.append(row.id)).background():
        (failure,) = eventually(lambda: sent and outbox().failed(mails.engine))
    assert (sent, failure.key, failure.parked, "died" in failure.error) == ([2], 1, True, True)


def test_the_applications_own_failures_are_shown_and_retried_only_by_key(mails):
    mails.execute("UPDATE mails SET status = 'failed' WHERE id > 1")
    assert outbox().status(mails.engine).parked == 2
    assert [each.key for each in outbox().failed(mails.engine)] == [2, 3]
    assert outbox().retry(mails.engine, 3, 9) == 1
    send_all(mails.engine, outbox(), raising(GiveUp, "no"))
    assert [(f.key, f.attempts) for f in outbox().failed(mails.engine)] == [(1, 1), (3, 1), (2, 0)]
    assert len(outbox().failed(mails.engine, limit=2)) == 2
    assert outbox().status(mails.engine).parked == 3
    assert outbox().retry(mails.engine, all=True) == 2
    assert statuses(mails) == ["queued", "failed", "queued"]
    status = outbox(where="id <> 2").status(mails.engine)
    assert (status.parked, status.filtered, status.due) == (0, 1, 2)


def test_a_row_that_may_not_be_set_to_failed_is_parked_all_the_same(empty):
    create(
        empty, "mails", "{id}, status VARCHAR(9), code INT, CHECK (status <> 'failed' OR code = 0)"
    )
    for code in (0, 1, 0):
        insert(empty, "mails", status="queued", code=code)
    assert send_all(empty.engine, outbox(), raising(GiveUp, "no")) == [1, 2, 3]
    assert statuses(empty) == ["failed", "queued", "failed"]
    assert (outbox().status(empty.engine).parked, send_all(empty.engine, outbox())) == (3, [])


def test_parked_rows_stay_parked_when_more_values_are_declared(mails):
    plain = Flag("status", pending="queued", done="sent")
    before = Outbox("mails", scheduled_at=None, delivered=plain)
    assert send_all(mails.engine, before, raising(GiveUp, "no")) == [1]
    assert send_all(mails.engine, outbox()) == [2]


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.parametrize("values", [{}, {"pending": 0, "done": 1}, {"pending": "0", "done": "1"}])
def test_an_enum_of_0_and_1_is_a_flag(empty, values):
    if not empty.mysql:
        empty.execute("CREATE TYPE bit01 AS ENUM ('0', '1')")
    create(empty, "mails", "{id}, status " + ("ENUM('0', '1')" if empty.mysql else "bit01"))
    for status in "010":
        insert(empty, "mails", status=status)
    box = Outbox("mails", scheduled_at=None, delivered=Flag("status", **values))
    assert (send_all(empty.engine, box), statuses(empty)) == ([1, 3], ["1", "1", "1"])


@pytest.mark.only("postgresql", "mariadb")
def test_a_value_that_the_column_is_too_narrow_for_is_refused_before_any_row_runs(mails):
    flag = Flag("status", pending="queued", done="sent", failed="undeliverable")
    with pytest.raises(ConfigError, match="over 9 characters"):
        send_all(mails.engine, Outbox("mails", scheduled_at=None, delivered=flag))


class TestARunningRowThatIsRescheduled:
    @pytest.fixture
    def box(self, empty):
        create(empty, "mails", "{id}, status VARCHAR(9), scheduled_at {time}")
        insert(empty, "mails", status="queued", scheduled_at=PAST)
        flag = Flag("status", pending="queued", running="sending", done="sent")
        return Outbox("mails", delivered=flag, timezone="UTC", backoff=Backoff(first=600))

    @pytest.mark.parametrize(
        ("at", "state"), [(None, "unscheduled"), (FUTURE, "scheduled"), (LATER, "due")]
    )
    @pytest.mark.parametrize("status", ["queued", "sending"])
    def test_after_a_failure_it_is_counted_by_its_new_time(self, empty, box, at, state, status):
        def fail(row):
            update(empty, "mails", 1, status="sending")
            raise ValueError

        send_all(empty.engine, box, fail)
        update(empty, "mails", 1, status=status, scheduled_at=at)
        counts = vars(box.status(empty.engine)) | {"lag": 0}
        assert {name: count for name, count in counts.items() if count} == {state: 1}

    def test_in_flight_it_queues_by_its_new_time(self, empty, box):
        with next_for_delivery(empty.engine, box)[0]:
            update(empty, "mails", 1, status="sending", scheduled_at=str(at := utc(1)))
        insert(empty, "mails", status="queued", scheduled_at=str(at - timedelta(seconds=0.1)))
        eventually(lambda: box.status(empty.engine).due == 2)
        assert send_all(empty.engine, box) == [2, 1]


def test_words_for_a_column_of_numbers_are_refused(empty):
    create(empty, "mails", "{id}, status INT")
    insert(empty, "mails", status=0)
    with pytest.raises(ConfigError, match="'status' holds numbers, not 'queued'"):
        send_all(empty.engine, outbox())


@pytest.mark.only("mariadb")
def test_values_that_the_column_cannot_tell_apart_are_refused(mails):
    with pytest.raises(ConfigError, match="ignores case"):
        send_all(mails.engine, outbox(pending="SENT"))
