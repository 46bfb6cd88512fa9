"""How fast other kinds of table drain: python -m tests.benchmarks.tables [GROUP...]"""

import random
import uuid
from datetime import timedelta

from sqlalchemy import JSON, Boolean, Column, Integer, MetaData, Table, Text, Uuid

from looper import Flag, Outbox
from tests.benchmarks.drain import worker
from tests.benchmarks.harness import isolated, main, rest
from tests.internals import target_of
from tests.support import Time, utc

ROWS = 100_000


def contender(*, keys=(Integer,), body="x" * 100, shuffled=False, flag=False):
    def run(db):
        mark = Column("sent", Boolean) if flag else Column("delivered_at", Time)
        table = Table(
            "mailings",
            MetaData(),
            *(
                Column(f"id{n}", kind, primary_key=True, autoincrement=False)
                for n, kind in enumerate(keys)
            ),
            Column("body", Text if isinstance(body, str) else JSON),
            Column("scheduled_at", Time),
            mark,
        )
        table.create(db.engine)
        chance, start = random.Random(1), utc(-2 * ROWS)
        rows = [
            {
                "body": body,
                "scheduled_at": start
                + timedelta(seconds=chance.randrange(ROWS) if shuffled else n),
                **{
                    key.name: uuid.UUID(int=chance.getrandbits(128), version=4)
                    if kind is Uuid
                    else n
                    for key, kind in zip(table.primary_key, keys, strict=True)
                },
            }
            for n in range(ROWS)
        ]
        db.execute(table.insert(), rows)
        outbox = Outbox("mailings", timezone="UTC", delivered=Flag("sent") if flag else None)
        db.execute(target_of(outbox, db.engine).index_ddl())
        rest(db)
        rate = isolated(worker, db.url, ROWS, outbox)
        assert not db.execute(table.select().where(mark.is_(None)))
        return rate

    return run


TABLES = {
    "plain": contender(),
    "a flag that may be NULL": contender(flag=True),
    "a key of two columns": contender(keys=(Integer, Integer)),
    "rows of 3 kB": contender(body="x" * 3000),
    "random UUIDs and times, JSON": contender(keys=(Uuid,), body={"a": "x" * 90}, shuffled=True),
}

if __name__ == "__main__":
    main({kind: (kind, TABLES) for kind in ("postgresql", "sqlite", "mariadb")}, "rows/s")
