"""Mistakes fail at the start, with the remedy."""

import enum
import sys

import pytest
from sqlalchemy import Column, Enum, Integer, MetaData, Table, make_url
from sqlalchemy.orm import Session

from looper import Backoff, ConfigError, Flag, Outbox, Postpone, Worker, next_for_delivery
from tests.support import Mailing, effects, mailings


def refused(db, table, words, **options):
    with pytest.raises(ConfigError, match=words) as raised:
        Worker(db, table, deliver=id, **options).run()
    return str(raised.value)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("mailing", "no table 'mailing'.*effects, mailings"),
        ("nowhere.mailings", "nowhere"),
        (Outbox("mailings", scheduled_at="send_at"), "no column 'send_at'.*scheduled_at=.*body"),
        (Outbox("mailings", delivered_at="sent_at"), "no column 'sent_at'.*delivered_at="),
        (Outbox("mailings", delivered_at="id"), "NOT NULL"),
        (Outbox("mailings", delivered=Flag("body")), "holds text"),
        (Outbox("mailings", where="chanel = 'sms'"), "chanel"),
        (Outbox("mailings", where="body ="), "(?i)syntax"),
        (Outbox(mailings, where=effects.c.mailing_id == 1), "subquery"),
    ],
    ids=str,
)
def test_a_wrong_table_or_column(db, table, words):
    refused(db.engine, table, words)
    with pytest.raises(ConfigError, match=words):
        next_for_delivery(db.engine, table)


def test_no_primary_key(db):
    db.execute("CREATE TABLE loose (id INT, scheduled_at DATE, delivered_at DATE)")
    refused(db.url, "loose", "no primary key")


def test_a_model_with_a_column_that_the_table_lacks(db):
    table = mailings.to_metadata(MetaData())
    table.append_column(Column("not_migrated", Integer))
    refused(db.url, table, "not_migrated")


def test_a_database_that_does_not_exist(db, tmp_path):
    refused(make_url(db.url).set(database=db.name + "x"), "mailings", "check the")
    assert not (tmp_path / "app.dbx").exists()


@pytest.mark.only("postgresql", "mariadb")
def test_a_wrong_password_is_named_and_not_shown(db):
    url = make_url(db.url).set(username="guarded", password="hunter2")
    assert "hunter2" not in refused(url, "mailings", "(?i)password|denied")


@pytest.mark.only("postgresql", "mariadb")
def test_a_server_that_is_too_old(db):
    db.engine.dialect.server_version_info = (5, 7, 1)
    refused(db.engine, "mailings", "5.7.1 is too old; Looper needs")


@pytest.mark.only("mariadb")
def test_a_table_without_transactions(db):
    db.execute("ALTER TABLE mailings ENGINE=MyISAM")
    refused(db.url, "mailings", "MyISAM.*ENGINE=InnoDB")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("app.db hunter2", "not a database URL"),
        ("postgresql://me:hunter2", "not a database URL"),
        ("postgresql://me:x@hunter2@127.0.0.1/app", "%40"),
        ("oracle://me:hunter2@127.0.0.1/app", "not 'oracle'"),
        ("postgresql+pg8000://me:hunter2@127.0.0.1/app", r"postgresql\+psycopg://"),
        ("sqlite://", "looper.testing"),
        (42, "db must be"),
        (Session(), "no engine"),
    ],
)
def test_a_bad_url(url, words):
    assert "hunter2" not in refused(url, "mailings", words)


def test_a_missing_driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    refused("mysql://me@127.0.0.1:1/app", "mailings", "pip install 'pymysql\\[rsa]'")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Worker("x", "t", concurrency=0), "concurrency must be at least 1"),
        (lambda: Worker("x", "t", concurrency=2.5), "whole number"),
        (lambda: Worker("x", "t", concurrency=10**6), "at most 10000"),
        (lambda: Worker("x", "t", sleep=0), "sleep"),
        (lambda: Worker("x", "t", rate=-1), "rate"),
        (lambda: Worker("x", "t", timeout="1m"), "timeout"),
        (lambda: Worker("x", "t").run(), "no handler"),
        (lambda: Worker("x", "t", deliver=lambda: None).run(), "one argument"),
        (lambda: Worker("x", "t", deliver=lambda row: (yield)), "yield"),
        (lambda: Worker("x", deliver=id).run(), "no table"),
        (lambda: Worker(table="t", deliver=id).run(), "no db"),
        (lambda: type("W", (Worker,), {"lease": 5})("x", "t", deliver=id).run(), "lease=..."),
        (
            lambda: type("W", (Worker,), {"where": "x"})("x", Outbox("t"), deliver=id).run(),
            "where=",
        ),
        (lambda: Outbox(Mailing()), "not Mailing"),
        (lambda: Outbox(Table), "not Table"),
        (lambda: Outbox("t", lease=0), "lease"),
        (lambda: Outbox("t", max_attempts=0), "max_attempts"),
        (lambda: Outbox("t", timezone="Berlin"), "Europe/Berlin"),
        (lambda: Outbox("t", delivered="sent"), "Flag"),
        (lambda: Outbox("t", where=False), "where must be"),
        (lambda: Flag("status", pending="a", done="a"), "another for done"),
        (lambda: Backoff(jitter=2), "jitter"),
        (lambda: Postpone("soon"), "seconds"),
        (lambda: next_for_delivery("x", "t", limit=0), "limit"),
        (lambda: next_for_delivery("x", "t", limit=10**6), "at most 10000"),
    ],
)
def test_a_nonsense_option(mistake, words):
    with pytest.raises(ConfigError, match=words):
        mistake()


def test_a_flag_passed_as_a_time_or_a_value_that_an_enum_lacks(empty):
    state = Column("state", Enum(enum.Enum("State", {"NEW": "new", "DONE": "done"})))
    sent = Column("sent", Integer, server_default="0")
    table = Table("t", MetaData(), Column("id", Integer, primary_key=True), state, sent)
    table.create(empty.engine)
    empty.execute(table.insert().values(id=1, sent=1))
    refused(empty.engine, Outbox("t", scheduled_at=None, delivered_at="sent"), "Flag")
    flag = Flag("state", pending="new", done="done")
    refused(empty.engine, Outbox(table, scheduled_at=None, delivered=flag), "NEW, DONE")


@pytest.mark.only("mariadb")
def test_a_key_of_a_type_that_cannot_be_used(empty):
    empty.execute("CREATE TABLE t (id BIT(8) PRIMARY KEY, scheduled_at DATE, delivered_at DATE)")
    refused(empty.engine, "t", "the key 'id'")
