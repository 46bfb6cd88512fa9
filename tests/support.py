"""What the tests share: a database with a table in it, and waiting on a condition."""

import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import (
    Column,
    DateTime,
    Integer,
    Table,
    Text,
    create_engine,
    make_url,
    select,
    text,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, deferred
from sqlalchemy.sql.expression import FunctionElement

ROOT = Path(__file__).parent.parent
Time = DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")
LEDGER = "looper_mailings_delivered_at"


class UtcNow(FunctionElement):
    """A default that shows a column's zone, as the test servers are not at UTC."""

    inherit_cache = True


@compiles(UtcNow)
def _utc_now(_element, compiler, **_):
    on_servers = {"postgresql": "timezone('utc', now())", "mysql": "(utc_timestamp(6))"}
    return on_servers.get(compiler.dialect.name, "CURRENT_TIMESTAMP")


class Base(DeclarativeBase):
    pass


mailings = Table(
    "mailings",
    Base.metadata,
    Column("id", Integer, primary_key=True),
    Column("recipient", Text),
    Column("body", Text),
    Column("scheduled_at", Time, server_default=UtcNow()),
    Column("delivered_at", Time),
)
effects = Table("effects", Base.metadata, Column("mailing_id", Integer))


class Mailing(Base):
    __table__ = mailings


class Lazy(DeclarativeBase):
    pass


class LazyMailing(Lazy):
    __table__ = mailings.to_metadata(Lazy.metadata)
    body = deferred(__table__.c.body)


def utc(seconds=0):
    """A naive UTC time, this many seconds from now."""
    return datetime.now(UTC).replace(tzinfo=None) + timedelta(seconds=seconds)


def eventually(condition, timeout=20):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return value


class Database:
    def __init__(self, kind, url, server=None):
        self.kind, self.url, self.server = kind, url, server
        self.name = make_url(url).database
        options = {"connect_args": {"timeout": 30}} if kind == "sqlite" else {}
        self.engine = create_engine(url, pool_pre_ping=True, **options)
        self.mysql = kind in ("mariadb", "mysql")

    def execute(self, statement, params=None):
        with self.engine.begin() as connection:
            statement = text(statement) if isinstance(statement, str) else statement
            result = connection.execute(statement, params)
            return result.all() if result.returns_rows else None

    def column(self, statement):
        return [row[0] for row in self.execute(statement)]

    def pick(self, **choices):
        """The value for this database. MySQL takes MariaDB's."""
        return choices.get(self.kind, choices.get("mariadb") if self.mysql else None)

    def create(self, indexed=True):
        """Make `mailings` and `effects`."""
        Base.metadata.create_all(self.engine)
        if indexed and self.mysql:
            self.execute("CREATE INDEX due ON mailings (delivered_at, scheduled_at, id)")
        elif indexed:
            self.execute(
                "CREATE INDEX due ON mailings (scheduled_at, id) WHERE delivered_at IS NULL"
            )
        return self

    def add(self, count=1, at=None, **values):
        """Insert mailings that are due, unless `at` says otherwise."""
        row = {"scheduled_at": at or utc(-60), "recipient": "a@example.com", "body": "hi"} | values
        self.execute(mailings.insert(), [row] * count)

    def edit(self, key, **values):
        self.execute(mailings.update().where(mailings.c.id == key).values(**values))

    def delivered(self):
        return self.column("SELECT id FROM mailings WHERE delivered_at IS NOT NULL ORDER BY id")

    def pending(self):
        return self.column("SELECT id FROM mailings WHERE delivered_at IS NULL ORDER BY id")

    def effects(self):
        return sorted(self.column(select(effects)))

    def entries(self):
        return self.execute(f"SELECT * FROM {LEDGER} ORDER BY key_1")

    def expire(self):
        """Make every lease and every wait run out, short of parking."""
        self.execute(f"UPDATE {LEDGER} SET held_until = held_until - 1e6 WHERE held_until < 1e11")


def keys(claims):
    return [claim.key for claim in claims]


def deliver_all(db, table, limit=100):
    """Deliver with the helper until nothing is due. Returns the keys, in order."""
    from looper import next_for_delivery

    done = []
    while claims := next_for_delivery(db.engine, table, limit=limit):
        for claim in claims:
            with claim:
                done.append(claim.key)
    return done
