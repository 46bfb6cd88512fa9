"""UUID keys and JSON, beside peers with the same payload: python -m tests.benchmarks.payloads"""

import json

from sqlalchemy import JSON, Column, MetaData, Table, Uuid
from sqlalchemy.dialects.postgresql import JSONB

from looper import Outbox
from tests.benchmarks import peers
from tests.benchmarks.drain import peer, worker
from tests.benchmarks.harness import isolated, main, rest, series
from tests.internals import target_of
from tests.support import Time

ROWS = 100_000
SMALL = {"a": "x" * 90}
EVENT = {  # 1 kB
    "type": "order.paid",
    "customer": {"id": 48213, "email": "customer@example.com", "name": "A Customer"},
    "total": 148.5,
    "items": [
        {"sku": f"SKU-{n:06}", "title": f"Item number {n} in the order", "count": n, "price": 9.9}
        for n in range(6)
    ],
    "note": "x" * 350,
}


def create(db, payload, *, ordered=False, shuffled=False, kind=JSON):
    """`ordered` keys begin with their time. `shuffled` rows fall due in no order."""
    Table(
        "mailings",
        MetaData(),
        Column("id", Uuid, primary_key=True),
        Column("body", kind),
        Column("scheduled_at", Time),
        Column("delivered_at", Time),
    ).create(db.engine)
    numbers, at = series(db, ROWS, f"(n % 1000 * 7919 + n) * 97 % {ROWS}" if shuffled else "n")
    start, noise = db.pick(
        postgresql=("lpad(to_hex(n), 12, '0')", "md5(CAST(n AS text))"),
        sqlite=("printf('%012x', n)", "lower(hex(randomblob(16)))"),
    )
    key = f"{start} || substr({noise}, 13)" if ordered else noise
    values = db.pick(
        postgresql=f"CAST({key} AS uuid), CAST(:body AS {kind.__name__})", sqlite=f"{key}, :body"
    )
    outbox = Outbox("mailings", timezone="UTC")
    db.execute(
        f"INSERT INTO mailings (id, body, scheduled_at) SELECT {values}, {at} FROM {numbers}",
        {"body": json.dumps(payload)},
    )
    db.execute(target_of(outbox, db.engine).index_ddl())
    rest(db)
    return outbox


def looper(payload, **shape):
    def contender(db):
        rate = isolated(worker, db.url, ROWS, create(db, payload, **shape))
        assert not db.pending()
        return rate

    return contender


def graphile(payload):
    return {
        f"graphile-worker, local queue {size:,}": peer(
            peers.graphile, ROWS, size, 24, payload=payload
        )
        for size in (8000, 2000)
    }


GROUPS = {
    "1 kB postgresql": (
        "postgresql",
        graphile(EVENT)
        | {
            "Looper, time-ordered UUID keys": looper(EVENT, ordered=True),
            "Looper, the same in jsonb": looper(EVENT, ordered=True, kind=JSONB),
            "Looper, random UUID keys": looper(EVENT),
        },
    ),
    "100 bytes postgresql": (
        "postgresql",
        graphile(SMALL)
        | {
            "Looper, random UUID keys": looper(SMALL),
            "Looper, random UUID keys and times": looper(SMALL, shuffled=True),
        },
    ),
    "1 kB sqlite": (
        "sqlite",
        {"huey": peer(peers.huey, 10_000, EVENT), "Looper, random UUID keys": looper(EVENT)},
    ),
    "100 bytes sqlite": (
        "sqlite",
        {
            "huey": peer(peers.huey, 10_000, SMALL),
            "Looper, random UUID keys": looper(SMALL),
            "Looper, random UUID keys and times": looper(SMALL, shuffled=True),
        },
    ),
}

if __name__ == "__main__":
    main(GROUPS, "rows/s")
