"""Each recipe on the table page delivers a table of its shape."""

import re

import pytest

import looper
from tests.examples.test_docs import blocks
from tests.internals import target_of
from tests.table.support import FUTURE, LATER, PAST, create, send_all, update

# A table's columns, its rows, and the keys that are then sent.
TABLES = {
    "reminders": (
        "{id}, channel VARCHAR(9), send_at {time}, sent_at {time}",
        f"(1, 'sms', '{PAST}', NULL), (2, 'mail', '{PAST}', NULL), (3, 'sms', '{PAST}', '{LATER}')",
        [1],
    ),
    "messages": ("{id}, sent SMALLINT", "(1, 0), (2, 1), (3, NULL)", [1, 3]),
    "jobs": (
        "{id}, payload TEXT, attempts SMALLINT, available_at INT, created_at INT",
        "(1, 'a', 0, 1600000009, 1), (2, 'b', 0, 1600000000, 1), (3, 'c', 0, 2100000000, 1)",
        [2, 1],
    ),
    "revisions": ("{id}, go_live_at {time}", f"(1, NULL), (2, '{PAST}'), (3, '{FUTURE}')", [2]),
    "emails": (
        "{id}, status VARCHAR(9), priority INT, send_at {time}, sent_at {time}",
        f"(1, 'queued', 1, NULL, NULL), (2, 'requeued', 2, '{PAST}', NULL), "
        f"(3, 'queued', 9, '{FUTURE}', NULL), (4, 'sending', 9, NULL, NULL), "
        "(5, 'failed', 9, NULL, NULL), (6, 'queued', 2, NULL, NULL)",
        [6, 2, 1],
    ),
    "events": ("{id}, position BIGINT", "(1, 30), (2, 10), (3, 20)", [2, 3, 1]),
    "products": ("{id}, revision INT, indexed SMALLINT", "(1, 1, 0), (2, 1, 1)", [1, 1]),
    "subscriptions": ("{id}, renew_at {time}, delivered_at {time}", f"(1, '{PAST}', NULL)", [1, 1]),
    "legacy": (
        "message_no VARCHAR(9) UNIQUE, scheduled_at VARCHAR(26), delivered_at VARCHAR(26)",
        f"('a', '{LATER}', NULL), ('b', '{PAST}', NULL), ('c', '{FUTURE}', NULL)",
        ["b", "a"],
    ),
    "codes": (
        "{id}, scheduled_at {time}, expires_at {time}, delivered_at {time}",
        f"(1, '{PAST}', '{LATER}', NULL), (2, '{PAST}', '{FUTURE}', NULL), "
        f"(3, '{PAST}', NULL, NULL)",
        [2, 3],
    ),
}
IN_FLIGHT = {"products": {"revision": 2}, "subscriptions": {"renew_at": LATER}}


def recipes():
    found = {}

    def outbox(table, **options):
        found[table] = looper.Outbox(table, timezone="UTC", **options)  # the servers are not at UTC

    code = re.sub(r"(?m)^(from looper import .*), Outbox$", r"\1", blocks("docs/your-table.md")[0])
    exec(code, {"Outbox": outbox})
    assert found.keys() == TABLES.keys()
    return found


@pytest.mark.parametrize("name", TABLES)
def test_a_recipe(empty, name, logs):
    (columns, rows, sent), outbox = TABLES[name], recipes()[name]
    if empty.kind == "sqlite":
        columns = columns.replace("indexed", '"indexed"')
    create(empty, name, columns)
    empty.execute(f"INSERT INTO {name} VALUES {rows}".replace(":", "\\:"))
    empty.execute(target_of(outbox, empty.engine).index_ddl())

    def deliver(row):
        if name in IN_FLIGHT:
            update(empty, name, row.id, **IN_FLIGHT[name])

    assert send_all(empty.engine, outbox, deliver) == sent
    assert (send_all(empty.engine, outbox), logs("table.unindexed")) == ([], [])
