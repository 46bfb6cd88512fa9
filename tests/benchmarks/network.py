"""With the database some milliseconds away: python -m tests.benchmarks.network [GROUP...]

Every contender goes through the same relay. Delays are each way.
"""

from looper import next_for_delivery
from tests.benchmarks import peers
from tests.benchmarks.drain import slow_worker, worker
from tests.benchmarks.harness import fill, isolated, main, rest
from tests.relay import Relay
from tests.servers import chosen_databases
from tests.support import Database, deliver_all

ROWS = 600_000
SLOTS, SECONDS = 50, 0.01


def looper(delay, rows=ROWS):
    def contender(db):
        fill(db.create(), rows)
        rest(db)
        with Relay(db.url, delay) as relay:
            rate = isolated(worker, relay.url, rows)
        assert not db.pending()
        return rate

    return contender


def graphile(delay, queue):
    def contender(db):
        with Relay(db.url, delay) as relay:
            return peers.graphile(relay.url, ROWS, queue, 24)

    return contender


def slots(delay, rows=20_000):
    def contender(db):
        fill(db.create(), rows)
        rest(db)
        with Relay(db.url, delay) as relay:
            calls, began, ended = isolated(slow_worker, relay.url, SECONDS, SLOTS)
        assert calls == rows and not db.pending()
        return rows / (ended - began)

    return contender


def round_trips(delay, rows=100):
    """For each row of `with claim` at limit 20, all told, once the table has been opened."""

    def contender(db):
        db.create()
        with Relay(db.url, delay) as relay:
            far = Database(db.kind, relay.url)
            assert not next_for_delivery(far.engine, "mailings")
            fill(db, rows)
            before = relay.round_trips
            assert len(deliver_all(far, "mailings", limit=20)) == rows
            far.engine.dispose()
            return (relay.round_trips - before) / rows

    return contender


GROUPS = {}
for ms, queues in ((1, (8000,)), (20, (6000, 10_000))):
    GROUPS[f"drain at {ms} ms"] = (
        "postgresql",
        {f"graphile-worker, local queue {size:,}": graphile(ms / 1000, size) for size in queues}
        | {"Looper": looper(ms / 1000)},
    )
GROUPS["drain mariadb"] = (
    "mariadb",
    {f"Looper at {ms} ms": looper(ms / 1000, 100_000) for ms in (1, 20)},
)
for kind in ("postgresql", "mariadb"):
    GROUPS[f"10 ms handlers on 50 slots, {kind}"] = (
        kind,
        {"ideal": lambda db: SLOTS / SECONDS} | {f"at {ms} ms": slots(ms / 1000) for ms in (5, 20)},
    )
for kind in sorted(set(chosen_databases()) - {"sqlite"}):
    GROUPS[f"round trips a row, {kind}"] = (
        kind,
        {f"at {ms} ms": round_trips(ms / 1000) for ms in (1, 5, 20)},
    )

if __name__ == "__main__":
    main(GROUPS, "rows/s, or round trips")
