"""Conditions, keys and values that are out of the ordinary."""

import json

import pytest
from sqlalchemy import Column, ForeignKey, Integer, String, select
from sqlalchemy.orm import DeclarativeBase, Session

from looper import GiveUp, Outbox
from tests.support import Time, effects, mailings, utc
from tests.table.support import PAST, create, insert, marked, raising, send_all, with_setting


@pytest.mark.parametrize("recursive", [False, True], ids=["plain", "recursive"])
def test_where_may_use_a_cte(db, recursive):
    db.add(4)
    db.execute(effects.insert().values(mailing_id=3))
    chosen = select(effects.c.mailing_id).cte("chosen", recursive=recursive)
    if recursive:
        chosen = chosen.union_all(select(chosen.c.mailing_id + 1).where(chosen.c.mailing_id < 4))
    expected = [3, 4] if recursive else [3]
    outbox = Outbox(mailings, where=mailings.c.id.in_(select(chosen.c.mailing_id)))
    assert outbox.status(db.engine).due == len(expected)
    assert send_all(db.engine, outbox) == expected == db.delivered()


def test_where_may_name_a_column_of_a_joined_subclass(empty):
    class Base(DeclarativeBase):
        pass

    class Message(Base):
        __tablename__ = "messages"
        id = Column(Integer, primary_key=True)
        channel = Column(String(10))
        scheduled_at = Column(Time, default=utc(-60))
        delivered_at = Column(Time)
        __mapper_args__ = {"polymorphic_on": channel, "polymorphic_identity": "plain"}  # noqa: RUF012

    class Sms(Message):
        __tablename__ = "sms"
        id = Column(ForeignKey("messages.id"), primary_key=True)
        country = Column(String(2))
        __mapper_args__ = {"polymorphic_identity": "sms"}  # noqa: RUF012

    Base.metadata.create_all(empty.engine)
    with Session(empty.engine) as session, session.begin():
        session.add_all([Message(id=1), Sms(id=2, country="de"), Sms(id=3, country="fr")])
    outbox = Outbox(Sms, where=Sms.country == "fr", timezone="UTC")
    assert send_all(empty.engine, outbox) == [3] == marked(empty, "messages")


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("base", ["char(26)", "varchar(26)", "code"])
def test_a_key_may_be_a_domain_over_text(empty, base):
    empty.execute("CREATE DOMAIN code AS char(26)")
    empty.execute(f"CREATE DOMAIN ulid AS {base}")
    create(
        empty, "events", "id ulid PRIMARY KEY, scheduled_at timestamptz, delivered_at timestamptz"
    )
    keys = [f"01ARZ3NDEKTSV4RRFFQ69G5FA{letter}" for letter in "VWX"]
    for key in keys:
        insert(empty, "events", id=key, scheduled_at=PAST)
    assert send_all(empty.engine, "events") == keys == marked(empty, "events")


@pytest.mark.only("mariadb")
def test_a_timestamp_in_the_key_is_not_rewritten_in_the_ledger(empty):
    create(
        empty,
        "readings",
        "id INT, taken TIMESTAMP NOT NULL DEFAULT '2001-01-01', scheduled_at {time}, "
        "delivered_at {time}, PRIMARY KEY (id, taken)",
    )
    insert(empty, "readings", id=1, taken="2020-01-02 03:04:05", scheduled_at=PAST)
    # With this, a bare TIMESTAMP column gets ON UPDATE CURRENT_TIMESTAMP.
    url = with_setting(empty.url, "explicit_defaults_for_timestamp=0")
    outbox = Outbox("readings", timezone="UTC")
    (key,) = send_all(url, outbox, raising(GiveUp, "no"))
    assert send_all(url, outbox) == []
    assert [failure.key for failure in outbox.failed(url)] == [key]
    assert outbox.retry(url, key) == 1
    assert (send_all(url, outbox), marked(empty, "readings")) == ([key], [1])


def test_a_large_json_value_in_a_table_with_no_index_is_delivered(empty):
    create(empty, "events", "{id}, payload JSON, scheduled_at {time}, delivered_at {time}")
    for size in (10, 1_000_000, 10):
        insert(empty, "events", payload=json.dumps({"text": "x" * size}), scheduled_at=PAST)
    sizes = []

    def measure(row):
        # MariaDB's JSON is text.
        payload = json.loads(row.payload) if isinstance(row.payload, str) else row.payload
        sizes.append(len(payload["text"]))

    outbox = Outbox("events", timezone="UTC")
    send_all(empty.engine, outbox, measure)
    assert (sizes, marked(empty, "events")) == ([10, 1_000_000, 10], [1, 2, 3])


@pytest.mark.only("mariadb")
@pytest.mark.parametrize(("stored", "sent"), [("latin1", "utf8mb4"), ("utf8mb4", "latin1")])
def test_a_composite_key_may_hold_text_in_another_character_set(empty, stored, sent):
    empty.execute(
        f"CREATE TABLE jobs (tenant VARCHAR(9) CHARSET {stored}, id INT, delivered_at DATETIME, "
        "PRIMARY KEY (tenant, id))"
    )
    empty.execute("INSERT INTO jobs (tenant, id) VALUES ('é', 1), ('é', 2), ('ö', 1), ('ö', 2)")
    outbox = Outbox("jobs", scheduled_at=None, where="NOT (tenant = 'ö' AND id = 2)")
    sent = send_all(f"{empty.url}?charset={sent}", outbox, concurrency=4)
    assert sorted(sent) == [("é", 1), ("é", 2), ("ö", 1)]
    assert empty.execute("SELECT tenant, id FROM jobs WHERE delivered_at IS NULL") == [("ö", 2)]
