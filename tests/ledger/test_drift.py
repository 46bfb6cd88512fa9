"""The ledger follows its table, and is no other table's."""

import pytest

from looper import GiveUp, Outbox, Worker, next_for_delivery
from tests.support import eventually
from tests.table.support import PAST, create, insert, marked, raising, send_all

EVENTS = Outbox("events", timezone="UTC", lease=5)
WIDENINGS = {
    "integer": ("INT", 7, "BIGINT", 3_000_000_000),
    "text": ("VARCHAR(8)", "abcdefgh", "VARCHAR(40)", "abcdefgh-and-a-good-deal-more"),
}


def alter_key(db, kind):
    verb = db.pick(postgresql="ALTER id TYPE", mariadb="MODIFY id")
    db.execute(f"ALTER TABLE events {verb} {kind}")


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.parametrize("key", WIDENINGS)
def test_a_key_widened_under_a_running_worker_is_followed(empty, key):
    narrow, small, wide, large = WIDENINGS[key]
    create(
        empty, "events", f"id {narrow} PRIMARY KEY, scheduled_at {{time}}, delivered_at {{time}}"
    )
    insert(empty, "events", id=small, scheduled_at=PAST)
    sent = []
    with Worker(
        empty.url, EVENTS, deliver=lambda row: sent.append(row.id), sleep=0.02
    ).background():
        eventually(lambda: marked(empty, "events"))
        alter_key(empty, wide)
        insert(empty, "events", id=large, scheduled_at=PAST)
        eventually(lambda: marked(empty, "events") == [small, large])
    assert sent == [small, large]


@pytest.mark.only("postgresql", "mariadb")
def test_a_key_widened_between_two_calls_of_the_helper_is_followed(empty):
    create(empty, "events", "id INT PRIMARY KEY, scheduled_at {time}, delivered_at {time}")
    assert next_for_delivery(empty.engine, EVENTS) == []
    alter_key(empty, "BIGINT")
    insert(empty, "events", id=3_000_000_000, scheduled_at=PAST)
    with eventually(lambda: next_for_delivery(empty.engine, EVENTS))[0] as row:
        assert row.id == 3_000_000_000
    assert marked(empty, "events") == [3_000_000_000]


@pytest.mark.parametrize("order", [1, -1], ids=["invoice first", "reminder first"])
def test_two_tables_whose_ledgers_would_have_one_name_are_kept_apart(empty, order):
    pairs = [("invoice", "reminder_sent_at"), ("invoice_reminder", "sent_at")][::order]
    for name, mark in pairs:
        create(empty, name, f"{{id}}, scheduled_at {{time}}, {mark} {{time}}")
    first, second = (Outbox(name, delivered_at=mark, timezone="UTC") for name, mark in pairs)
    insert(empty, first.table, 3, scheduled_at=PAST)
    insert(empty, second.table, 2, scheduled_at=PAST)

    def park_the_second(row):
        if row.id == 2:
            raise GiveUp("the second table's")

    assert send_all(empty.engine, first, raising(GiveUp, "the first table's")) == [1, 2, 3]
    assert second.failed(empty.engine) == []
    assert send_all(empty.engine, second, park_the_second) == [1, 2]
    for outbox, parked, words in ((first, [1, 2, 3], "first"), (second, [2], "second")):
        assert send_all(empty.engine, outbox) == []
        failures = outbox.failed(empty.engine)
        assert sorted(failure.key for failure in failures) == parked
        assert all(f"the {words} table's" in failure.error.splitlines()[-1] for failure in failures)


def test_an_index_created_under_a_running_worker_is_noticed(empty, logs):
    db = empty.create(indexed=False)
    db.add()
    with Worker(db.url, "mailings", deliver=id, sleep=0.05).background():
        eventually(db.delivered)
        assert logs("ledger.reopened") == []
        if db.mysql:
            db.execute("CREATE INDEX due ON mailings (delivered_at, scheduled_at, id)")
        else:
            db.execute("CREATE INDEX due ON mailings (scheduled_at, id) WHERE delivered_at IS NULL")
        eventually(lambda: logs("ledger.reopened"))
        db.add()
        eventually(lambda: not db.pending())
    assert len(logs("ledger.reopened")) == 1


def test_a_rival_column_added_under_a_worker_makes_no_row_run_twice(empty):
    create(empty, "invoice", "{id}")
    create(empty, "invoice_reminder", "{id}, scheduled_at {time}, sent_at {time}")
    insert(empty, "invoice_reminder", 2, scheduled_at=PAST)
    outbox = Outbox("invoice_reminder", delivered_at="sent_at", timezone="UTC")
    with next_for_delivery(empty.engine, outbox)[0]:
        empty.execute("ALTER TABLE invoice ADD reminder_sent_at INT")
        assert send_all(empty.url, outbox) == [2]
    assert not next_for_delivery(empty.engine, outbox)
    assert empty.column("SELECT count(sent_at) FROM invoice_reminder") == [2]
