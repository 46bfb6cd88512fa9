"""The changelog's steps for Alembic, from ledgers of 0.1, for a role that may run no DDL."""

import re

import pytest
import sqlalchemy
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.operations.ops import DropTableOp
from sqlalchemy import MetaData, inspect, make_url

from looper import ConfigError, Outbox
from tests.table.support import FUTURE, PAST, create, insert, send_all, with_setting

pytestmark = pytest.mark.only("postgresql", "mariadb")

PARK = """
    import sys
    from sqlalchemy import MetaData, create_engine
    from looper import GiveUp, Outbox, next_for_delivery

    url, table, mark = sys.argv[1:]
    outbox, metadata, engine = Outbox(table, delivered_at=mark), MetaData(), create_engine(url)
    metadata.reflect(engine, only=[table])
    outbox.ledger(metadata).create(engine, checkfirst=True)
    with next_for_delivery(url, outbox)[0]:
        raise GiveUp("no such address")
"""


def autogenerate(db, *outboxes):
    """Run the migration that Alembic writes, less any table that it would drop."""
    metadata = MetaData()
    metadata.reflect(db.engine, only=[outbox.table for outbox in outboxes])
    for outbox in outboxes:
        outbox.ledger(metadata)
    with db.engine.begin() as connection:
        context = MigrationContext.configure(connection)
        steps = produce_migrations(context, metadata).upgrade_ops
        steps.ops = [step for step in steps.ops if not isinstance(step, DropTableOp)]
        names = {"op": Operations(context), "sa": sqlalchemy, **vars(sqlalchemy.dialects)}
        exec(f"if True:\n    {render_python_code(steps)}", names)


def plain_role(db):
    """The URL of an account that may read and write the tables that there are now."""
    role = f"u{db.name}"
    account = f"{role}@'127.0.0.1'" if db.mysql else role
    db.execute(f"CREATE USER {account}")
    if db.mysql:
        db.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {db.name}.* TO {account}")
    else:
        db.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        db.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    return make_url(db.url).set(username=role).render_as_string()


def parked(url, outbox):
    return [each.key for each in outbox.failed(url) if "no such address" in each.error]


def test_autogenerate_widens_the_key(empty, spawn_old):
    create(empty, "events", "id INT PRIMARY KEY, scheduled_at {time}, delivered_at {time}")
    insert(empty, "events", id=1, scheduled_at=PAST)
    spawn_old(PARK, empty.url, "events", "delivered_at").ends()
    verb = empty.pick(postgresql="ALTER id TYPE", mariadb="MODIFY id")
    empty.execute(f"ALTER TABLE events {verb} BIGINT")
    insert(empty, "events", id=3_000_000_000, scheduled_at=PAST)
    outbox, url = Outbox("events", timezone="UTC"), plain_role(empty)
    with pytest.raises(ConfigError, match="ALTER TABLE"):
        send_all(url, outbox)

    autogenerate(empty, outbox)
    assert (send_all(url, outbox), parked(url, outbox)) == ([3_000_000_000], [1])


@pytest.mark.only("mariadb")
def test_the_printed_ddl_stops_the_server_from_rewriting_a_key(empty, spawn_old):
    columns = "id INT, taken TIMESTAMP NOT NULL DEFAULT '2001-01-01', PRIMARY KEY (id, taken)"
    create(empty, "events", f"scheduled_at {{time}}, delivered_at {{time}}, {columns}")
    insert(empty, "events", id=1, scheduled_at=PAST)
    old_defaults = with_setting(empty.url, "explicit_defaults_for_timestamp=0")
    spawn_old(PARK.partition("    with next")[0], old_defaults, "events", "delivered_at").ends()
    # As a server that took the column for its own has it, whatever this one's habits.
    empty.execute(
        "ALTER TABLE looper_events_delivered_at MODIFY key_2 TIMESTAMP NOT NULL "
        "DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP"
    )
    outbox, url = Outbox("events", timezone="UTC"), plain_role(empty)
    with pytest.raises(ConfigError, match="ALTER TABLE") as raised:
        send_all(url, outbox)

    for statement in re.findall(r"^(ALTER TABLE[^;]*)", str(raised.value), re.MULTILINE):
        empty.execute(statement)
    assert len(send_all(url, outbox, lambda row: 1 / 0)) == 1
    assert [key[1].year for key in (each.key for each in outbox.failed(url))] == [2001]


def test_autogenerate_parts_two_outboxes_that_shared_a_ledger(empty, spawn_old):
    pairs = {"invoice": "reminder_sent_at", "invoice_reminder": "sent_at"}
    for first, (table, mark) in enumerate(pairs.items(), 1):
        create(empty, table, f"id INT PRIMARY KEY, scheduled_at {{time}}, {mark} {{time}}")
        for key in (1, 2, 3):  # 0.1 would sweep away an entry whose key only the other table has
            insert(empty, table, id=key, scheduled_at=PAST if key in (first, 3) else FUTURE)
        spawn_old(PARK, empty.url, table, mark).ends()
    outboxes = [Outbox(table, delivered_at=mark, timezone="UTC") for table, mark in pairs.items()]

    autogenerate(empty, *outboxes)
    url, shared = plain_role(empty), "looper_invoice_reminder_sent_at"
    assert [send_all(url, outbox) for outbox in outboxes] == [[3], [3]]
    assert empty.execute(f"SELECT * FROM {shared}") == []
    empty.execute(f"DROP TABLE {shared}")
    assert [parked(url, outbox) for outbox in outboxes] == [[1], [2]]
    assert len(inspect(empty.engine).get_table_names()) == 4
