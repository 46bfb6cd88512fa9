"""JSON is parsed as each row starts, and a handler gets what SQLAlchemy would have given it."""

import contextvars
import functools
import json
import time
from decimal import Decimal

import pytest
from sqlalchemy import JSON, Column, Integer, MetaData, Table, TypeDecorator, insert, select
from sqlalchemy.dialects.postgresql import JSONB

from looper import Outbox, Worker, next_for_delivery
from looper.delivery.holder import Holder
from looper.delivery.leases import FRESH_SECONDS
from tests.internals import ledger_of
from tests.support import Time, utc
from tests.table.support import engine_for

VALUES = [{"é": ["☃", 1.5, 10**15, None]}, "text", "", 7, 0, False, [], JSON.NULL]


@pytest.fixture
def events(empty):
    table = Table(
        "events",
        MetaData(),
        Column("id", Integer, primary_key=True),
        Column("body", JSON),
        Column(
            "extra", JSON(none_as_null=True).with_variant(JSONB(none_as_null=True), "postgresql")
        ),
        Column("scheduled_at", Time),
        Column("delivered_at", Time),
    )
    table.create(empty.engine)
    rows = [{"body": value, "extra": None, "scheduled_at": utc(-5)} for value in VALUES]
    rows[0]["extra"] = VALUES[0]
    empty.execute(insert(table), rows)
    return table


@pytest.mark.parametrize("parse", [None, functools.partial(json.loads, parse_float=Decimal)])
@pytest.mark.parametrize("waits", [False, True])
def test_a_row_is_as_sqlalchemy_gives_it(empty, events, parse, waits):
    with engine_for(empty.url, **({"json_deserializer": parse} if parse else {})) as engine:
        with engine.connect() as connection:
            expected = connection.execute(select(events).order_by(events.c.id)).all()
        claims, rows = next_for_delivery(engine, Outbox(events, timezone="UTC"), limit=20), []
        time.sleep(FRESH_SECONDS * waits)
        for claim in claims:
            with claim as row:
                rows.append(row)
    assert repr(rows) == repr(expected) and ("Decimal" in repr(rows)) == bool(parse)


@pytest.mark.only("postgresql")
def test_json_that_was_stored_with_spaces_around_it_is_parsed(empty, events):
    empty.execute("UPDATE events SET body = CAST(:body AS json)", {"body": "\r\n\t [1, 2]\n "})
    with next_for_delivery(empty.engine, Outbox(events, timezone="UTC"), limit=1)[0] as row:
        assert row.body == [1, 2]


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_jsonb_row_has_the_same_digest_and_values_whatever_its_names(empty, driver):
    empty.execute(
        'CREATE TABLE scanned (wanted jsonb, "column_0" int PRIMARY KEY, "a.b ""c\\:d" jsonb, '
        "looper_at text, created_at date, scheduled_at timestamptz, delivered_at timestamptz)"
    )
    empty.execute("INSERT INTO scanned VALUES ('[1,2]', 1, NULL, 'x', now(), now(), NULL)")
    with engine_for(empty.url.replace("psycopg", driver)) as engine:
        (claim,) = next_for_delivery(engine, "scanned")
        with claim as row:
            ledger = ledger_of(claim)
            entry = ledger.run(lambda tx: ledger.entries(tx, [1]))[1]
    assert row[:4] == ([1, 2], 1, None, "x") and entry.digest == entry.digest_now


def test_a_value_that_cannot_be_parsed_fails_its_row_alone_and_is_not_quoted(empty, events):
    def parse(text):
        if "text" in str(text):
            raise ValueError(f"secret {text}")
        return json.loads(text)

    outbox, sent = Outbox(events, timezone="UTC"), []
    with engine_for(empty.url, json_deserializer=parse) as engine:
        Worker(engine, outbox, deliver=lambda row: sent.append(row.id)).drain()
    (failure,) = outbox.failed(empty.engine)
    assert (sent, failure.key) == ([1, *range(3, len(VALUES) + 1)], 2)
    assert "column 'body'" in failure.error and "secret text" not in failure.error


@pytest.mark.parametrize("waits", [False, True])
def test_a_parser_sees_the_workers_context_variables(empty, events, waits, monkeypatch):
    def hold_and_wait(holder, batch, hold=Holder.hold):
        lease = hold(holder, batch)
        time.sleep(2 * FRESH_SECONDS * waits * len(batch.keys))
        return lease

    monkeypatch.setattr(Holder, "hold", hold_and_wait)
    tenant, sent = contextvars.ContextVar("tenant", default=None), []
    tenant.set("acme")
    with engine_for(empty.url, json_deserializer=lambda _: tenant.get()) as engine:
        outbox = Outbox(events, timezone="UTC", where="id = 1")
        Worker(engine, outbox, deliver=lambda row: sent.append(row.body)).drain()
    assert sent == ["acme"]


@pytest.mark.only("postgresql")
def test_a_custom_type_that_is_a_variant_is_given_parsed_values(empty, events):
    class Wrapped(TypeDecorator):
        impl, cache_ok = JSON, True

        def process_result_value(self, value, dialect):
            return [value]

    body = Column("body", JSON().with_variant(Wrapped(), "postgresql"))
    table = Table("events", MetaData(), body, autoload_with=empty.engine)
    with next_for_delivery(empty.engine, Outbox(table, timezone="UTC"))[0] as row:
        assert row.body == [VALUES[0]]
