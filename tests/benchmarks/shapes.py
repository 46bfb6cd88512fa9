"""How fast each shape of queue table drains: python -m tests.benchmarks.shapes [GROUP...]"""

import statistics
import time

from sqlalchemy import create_engine, text

from looper import Clear, Delete, Flag, Outbox, Worker
from tests.benchmarks.drain import worker
from tests.benchmarks.harness import fill, isolated, main, rest
from tests.internals import note_polls, target_of
from tests.support import eventually

ROWS, MILLION = 100_000, 1_000_000
TIME = ("{time}", "scheduled_at")
MARK = ("{time}", "NULL")
FUTURE = "CASE WHEN id <= {} THEN {{future}} ELSE scheduled_at END"
STATUS = Flag(
    "status", pending=["queued", "requeued"], running="sending", done="sent", failed="failed"
)


def build(db, rows, outbox, key="PRIMARY KEY", **columns):
    """Make `mailings`, with the index that is advised. A column is a type, and SQL to fill it."""
    fill(db.create(indexed=False), rows)
    db.execute("ALTER TABLE mailings RENAME TO source")
    words = {
        "time": db.pick(sqlite="DATETIME", postgresql="timestamp", mariadb="DATETIME(6)"),
        "future": db.pick(postgresql="timestamp '2037-01-01'") or "'2037-01-01 00:00:00.000000'",
        "mixed": db.pick(
            sqlite="(2020 + id % 5) || substr(scheduled_at, 5)",
            postgresql="scheduled_at + id % 5 * interval '1 year'",
            mariadb="scheduled_at + INTERVAL id % 5 YEAR",
        ),
        "null": db.pick(postgresql="CAST(NULL AS timestamp)") or "NULL",
        "text": db.pick(
            sqlite="scheduled_at",
            postgresql="to_char(scheduled_at, 'YYYY-MM-DD HH24\\:MI\\:SS.US')",
            mariadb="CAST(scheduled_at AS CHAR)",
        ),
    }
    columns = {"scheduled_at": TIME, "delivered_at": MARK} | columns
    kinds = ", ".join(f"{name} {kind}" for name, (kind, _) in columns.items())
    values = ", ".join("{null}" if each == MARK else each[1] for each in columns.values())
    db.execute(f"CREATE TABLE mailings (id INTEGER {key}, body TEXT, {kinds})".format(**words))
    db.execute(f"INSERT INTO mailings SELECT id, body, {values} FROM source".format(**words))
    db.execute("DROP TABLE source")
    for statement in target_of(outbox, db.engine).index_ddl().split(";"):
        db.execute(statement)
    rest(db)


def drain(columns=None, *, ahead=0, **options):
    def contender(db):
        outbox = Outbox("mailings", timezone="UTC", **options)
        key = "NOT NULL UNIQUE" if outbox.key else "PRIMARY KEY"
        build(db, ROWS + ahead, outbox, key, **(columns or {}))
        rate = isolated(worker, db.url, ROWS, outbox)
        status = outbox.status(db.engine)
        assert (status.due, status.running, status.scheduled) == (0, 0, ahead)
        return rate

    return contender


def high_rows_not_due(rows):
    priority = ("INT NOT NULL", f"CASE WHEN id <= {rows} THEN 9 ELSE 1 END")
    return {"priority": priority, "scheduled_at": ("{time}", FUTURE.format(rows))}


def ms_from_next_poll(engine, insert, key, started, polls):
    """Insert a row, and wait for the handler to note it in `started`."""
    with engine.begin() as connection:
        connection.execute(insert, {"id": key})
    inserted = time.monotonic()
    start = eventually(lambda: started.get(key))
    return 1000 * (start - min((at for at in polls if inserted < at < start), default=inserted))


def overtake(url, outbox, seconds):
    """Insert high rows under a running worker. Returns each one's ms from the next poll."""
    started, delays, engine, polls = {}, [], create_engine(url), note_polls()

    def deliver(row):
        if row.priority > 1:
            started[row.id] = time.monotonic()
        elif seconds:
            time.sleep(seconds)

    insert = text("INSERT INTO mailings VALUES (:id, '', '2021-01-01 00:00:00.000000', NULL, 5)")
    with Worker(url, outbox, deliver=deliver).background():
        time.sleep(1)
        for key in range(3 * MILLION, 3 * MILLION + 25):
            delays.append(ms_from_next_poll(engine, insert, key, started, polls))
            time.sleep(0.037)
    return delays


def latency(seconds=0, not_due=0):
    def contender(db):
        outbox = Outbox("mailings", timezone="UTC", order_by="priority desc")
        build(db, MILLION + not_due, outbox, **high_rows_not_due(not_due))
        delays = isolated(overtake, db.url, outbox, seconds)
        assert outbox.status(db.engine).due  # the backlog lasted
        print(f"  slowest: {max(delays):.0f} ms")
        return statistics.median(delays)

    return contender


SHAPES = {
    "plain": drain(),
    "Delete()": drain(delivered=Delete()),
    "Clear()": drain(delivered=Clear()),
    "a status of five values, and a time": drain(
        {"status": ("VARCHAR(9)", "CASE WHEN id % 9 = 0 THEN 'requeued' ELSE 'queued' END")},
        delivered=STATUS,
        delivered_at="delivered_at",
    ),
    "null_is_due, half with no time": drain(
        {"scheduled_at": ("{time}", "CASE WHEN id % 2 = 0 THEN scheduled_at END")}, null_is_due=True
    ),
    "five priorities": drain({"priority": ("INT", "id % 5")}, order_by="priority desc"),
    # Each batch of that touches five times as many pages, as it does here with no order_by.
    "plain, due in the same order": drain({"scheduled_at": ("{time}", "{mixed}")}),
    "a sequence": drain({"seq": ("INT", "id")}, order_by="seq"),
    "a million high rows not yet due": drain(
        high_rows_not_due(MILLION), ahead=MILLION, order_by="priority desc"
    ),
    "version": drain({"revision": ("INT", "1")}, version="revision"),
    "a unique key": drain(key="id"),
    "times in text": drain(
        {"scheduled_at": ("VARCHAR(32)", "{text}"), "delivered_at": ("VARCHAR(32)", "NULL")}
    ),
}
OVERTAKING = {
    "at full speed": latency(),
    "with 10 ms handlers": latency(0.01),
    "at full speed, a million higher not yet due": latency(not_due=MILLION),
}
KINDS = ("postgresql", "sqlite", "mariadb")

if __name__ == "__main__":
    groups = {f"drain {kind}": (kind, SHAPES) for kind in KINDS}
    groups |= {f"overtaking {kind}": (kind, OVERTAKING) for kind in KINDS}
    main(groups, "rows/s; for overtaking, ms")
