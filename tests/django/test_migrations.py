"""The changelog's steps for those who create the ledger in a Django migration."""

import pytest

MIGRATE = """
    from django.apps import apps
    from django.db import models
    from django.db.migrations import AlterField, CreateModel, Migration, RunSQL
    from django.db.migrations.state import ProjectState

    state = ProjectState.from_apps(apps)

    def migrate(*operations):
        global state
        migration = Migration("next", "lab")
        migration.operations = list(operations)
        with connection.schema_editor() as editor:
            state = migration.apply(state, editor)

    def model(name, mark):
        fields = [("id", models.IntegerField(primary_key=True))]
        fields += [(mark, models.DateTimeField(null=True))]
        return CreateModel(name, fields, options={"db_table": name})

    def box(name, mark):
        return outbox(state.apps.get_model("lab", name), scheduled_at=None, delivered_at=mark)

    def park(name, mark, key):
        state.apps.get_model("lab", name).objects.create(id=key)
        with next_for_delivery(database(), box(name, mark))[0]:
            raise GiveUp("no")

    def ledgers():
        return [name for name in connection.introspection.table_names() if "looper_" in name]
"""


@pytest.mark.only("postgresql", "mariadb")
def test_the_printed_ddl_widens_the_key_in_a_migration(script):
    script(
        MIGRATE
        + """
    migrate(model("events", "sent_at"))
    migrate(CreateLedger("events", scheduled_at=None, delivered_at="sent_at"))
    park("events", "sent_at", 1)
    migrate(AlterField("events", "id", models.BigIntegerField(primary_key=True)))
    state.apps.get_model("lab", "events").objects.create(id=3_000_000_000)

    role = "u" + connection.settings_dict["NAME"]
    account = role + "@'127.0.0.1'" if connection.vendor == "mysql" else role
    migrate(RunSQL(f"CREATE USER {account}"))
    for table in ("events", *ledgers()):
        migrate(RunSQL(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {account}"))
    connections.settings["plain"] = connection.settings_dict | {"USER": role}
    events, plain = box("events", "sent_at"), database("plain")
    message = refusal(lambda: delivered(events, plain))

    migrate(RunSQL(message.partition("\\n")[2]))
    assert [row.id for row in delivered(events, plain)] == [3_000_000_000]
    assert [each.key for each in events.failed(plain)] == [1]
    """
    ).ends()


def test_new_migrations_part_two_outboxes_that_spell_one_ledger(script):
    script(
        MIGRATE
        + """
    first, second = ("invoice", "reminder_sent_at"), ("invoice_reminder", "sent_at")
    ledger = lambda name, mark: CreateLedger(name, scheduled_at=None, delivered_at=mark)
    migrate(model(*first))
    migrate(ledger(*first))
    park(*first, 1)
    migrate(model(*second))

    migrate(ledger(*first), ledger(*second))
    assert len(ledgers()) == 3, ledgers()
    migrate(ledger(*first))  # as on a new database, where the older migration has made it
    for name, _ in (first, second):
        state.apps.get_model("lab", name).objects.create(id=2)
    assert [[row.id for row in delivered(box(*pair))] for pair in (first, second)] == [[2], [2]]
    assert [each.key for each in box(*first).failed(database())] == [1]
    assert len(ledgers()) == 2, ledgers()
    """
    ).ends()
