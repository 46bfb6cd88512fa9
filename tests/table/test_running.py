"""Send code that writes `running` only over `pending`, and returns if that changed no row."""

import pytest
from sqlalchemy import text

from looper import (
    Backoff,
    ClaimLost,
    Flag,
    GiveUp,
    Outbox,
    Postpone,
    Worker,
    current_claim,
    next_for_delivery,
)
from tests.support import eventually
from tests.table.support import create, insert, raising, send_all, update


@pytest.fixture
def mails(empty):
    create(empty, "mails", "{id}, status VARCHAR(9), revision INT")
    insert(empty, "mails", status="requeued", revision=0)
    return empty


def outbox(backoff=0, **options):
    flag = Flag("status", pending=["queued", "requeued"], running="sending", done="sent")
    options = {"backoff": Backoff(first=backoff), "lease": 1} | options
    return Outbox("mails", scheduled_at=None, delivered=flag, **options)


def statuses(db):
    return db.column("SELECT status FROM mails ORDER BY id")


def guarded(db, send):
    def deliver(row):
        take = "UPDATE mails SET status = 'sending' WHERE id = :id AND status LIKE '%queued'"
        with db.engine.begin() as connection:
            taken = connection.execute(text(take), {"id": row.id}).rowcount
        if taken:
            send(row)

    return deliver


def really_sent(db, box):
    """The keys that get past the guard, by the time every row is marked."""
    sent = []
    deliver = guarded(db, lambda row: sent.append(row.id))
    with Worker(db.engine, box, deliver=deliver, sleep=0.02).background():
        eventually(lambda: set(statuses(db)) == {"sent"})
    return sent


def on_update(db, *, sqlite, postgresql, mariadb):
    head = "CREATE TRIGGER changed BEFORE UPDATE ON mails FOR EACH ROW"
    if db.kind == "postgresql":
        db.execute(
            "CREATE FUNCTION changed() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {postgresql}; RETURN NEW; END $$"
        )
        db.execute(f"{head} EXECUTE FUNCTION changed()")
    elif db.mysql:
        db.execute(f"{head} {mariadb}")
    else:
        db.execute(f"CREATE TRIGGER changed AFTER UPDATE OF status ON mails BEGIN {sqlite}; END")


@pytest.mark.parametrize("earlier_attempts", [0, 1])
@pytest.mark.parametrize("ending", ["fails", "postpones", "releases"])
def test_a_row_that_is_to_run_again_is_pending_again(mails, ending, earlier_attempts):
    box = outbox(version="revision")
    for _ in range(earlier_attempts):
        next_for_delivery(mails.engine, box)[0].fail("down")
    with next_for_delivery(mails.engine, box)[0]:
        update(mails, "mails", 1, status="sending")
        if ending == "fails":
            current_claim().fail("down")
        elif ending == "postpones":
            raise Postpone(0)
        elif ending == "releases":
            current_claim().release()
    assert statuses(mails) == ["queued"]
    assert really_sent(mails, box) == [1]


def test_a_parked_row_is_pending_and_stays_parked(mails):
    send_all(mails.engine, outbox(), guarded(mails, raising(GiveUp, "no")))
    assert (statuses(mails), outbox().status(mails.engine).parked) == (["queued"], 1)
    assert send_all(mails.engine, outbox()) == []


@pytest.mark.parametrize("proved", [True, False])
def test_a_row_whose_process_died_is_pending_as_soon_as_it_is_recovered(mails, spawn, proved):
    script = """
        import os, sys
        from sqlalchemy import create_engine
        from looper import next_for_delivery
        from tests.table.test_running import outbox
        engine = create_engine(sys.argv[1])
        with next_for_delivery(engine, outbox())[0], engine.connect() as connection:
            connection.exec_driver_sql("UPDATE mails SET status = 'sending'")
            connection.commit()
            os._exit(0)
    """
    spawn(script, mails.url).ends()
    if not proved:
        mails.execute("UPDATE looper_mails_status SET holder = 'elsewhere:1'")
    # So many deaths make it wait, which shows what the recovery did before any claim.
    mails.execute("UPDATE looper_mails_status SET deaths = 3")
    with Worker(mails.engine, outbox(3600), deliver=id, sleep=0.02).background():
        eventually(lambda: statuses(mails) == ["queued"])
    mails.execute("UPDATE looper_mails_status SET held_until = 1")
    assert really_sent(mails, outbox()) == [1]


def test_a_row_that_is_set_to_running_while_it_waits_is_sent(mails):
    next_for_delivery(mails.engine, outbox())[0].fail("down")
    update(mails, "mails", 1, status="sending")
    assert really_sent(mails, outbox()) == [1]


def test_a_stale_holders_failure_leaves_its_successors_flag_alone(mails):
    with pytest.raises(ClaimLost), next_for_delivery(mails.engine, outbox(lease=30))[0]:
        mails.execute("UPDATE looper_mails_status SET token = token + 1")
        update(mails, "mails", 1, status="sending")
        current_claim().fail("down")
    assert statuses(mails) == ["sending"]


def test_someone_elses_row_stays_at_running(mails):
    insert(mails, "mails", status="sending")
    send_all(mails.engine, outbox(3600), guarded(mails, raising(OSError)))
    assert statuses(mails) == ["queued", "sending"]


def test_a_version_that_loopers_own_write_changes_does_not_end_the_wait(mails):
    only_resets = "CASE WHEN NEW.status = 'queued' THEN 1 ELSE 0 END"
    on_update(
        mails,
        sqlite=f"UPDATE mails SET revision = revision + {only_resets}",
        postgresql=f"NEW.revision = OLD.revision + {only_resets}",
        mariadb=f"SET NEW.revision = OLD.revision + {only_resets}",
    )
    box = outbox(3600, version="revision")
    assert send_all(mails.engine, box, guarded(mails, raising(OSError))) == [1]
    assert mails.column("SELECT revision FROM mails") == [1]
    assert (send_all(mails.engine, box), box.status(mails.engine).retrying) == ([], 1)


def test_a_version_that_every_write_changes_does_not_have_a_row_sent_for_ever(mails):
    on_update(
        mails,
        sqlite="UPDATE mails SET revision = revision + 1",
        postgresql="NEW.revision = OLD.revision + 1",
        mariadb="SET NEW.revision = OLD.revision + 1",
    )
    assert really_sent(mails, outbox(version="revision")) == [1]


def test_a_handler_that_changes_the_version_as_it_takes_its_row_sends_it_once(mails):
    take = "UPDATE mails SET status = 'sending', revision = revision + 1 WHERE status <> 'sending'"
    sent = []

    def deliver(row):
        with mails.engine.begin() as connection:
            sent.extend([row.id] * connection.execute(text(take)).rowcount)

    with Worker(mails.engine, outbox(version="revision"), deliver=deliver, sleep=0.02).background():
        eventually(lambda: statuses(mails) == ["sent"] or len(sent) > 1)
    assert sent == [1]


def test_a_row_that_may_not_be_pending_again_is_retried_and_holds_up_no_other(mails, logs):
    insert(mails, "mails", 2, status="requeued")
    refused = "NEW.id = 2 AND NEW.status = 'queued'"
    on_update(
        mails,
        sqlite=f"SELECT RAISE(ABORT, 'no') WHERE {refused}",
        postgresql=f"IF {refused} THEN RAISE 'no'; END IF",
        mariadb=f"IF {refused} THEN SIGNAL SQLSTATE '45000'; END IF",
    )
    with pytest.raises(OSError), next_for_delivery(mails.engine, outbox(), limit=3):
        mails.execute("UPDATE mails SET status = 'sending'")
        raise OSError
    assert statuses(mails) == ["queued", "sending", "queued"]
    assert len(logs("flag.unreset")) == 1
    assert sorted(send_all(mails.engine, outbox())) == [1, 2, 3]
