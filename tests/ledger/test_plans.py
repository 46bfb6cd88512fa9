"""The database's work grows with the rows delivered, not with what lies around them.

Work is counted by the database, in rows read or instructions run, never timed.
"""

import pytest
from sqlalchemy import NullPool, create_engine, event

from looper import Clear, Delete, Flag, Outbox, Worker, next_for_delivery
from tests.benchmarks import shapes
from tests.benchmarks.harness import fill, rest
from tests.support import LEDGER, deliver_all, eventually

ROWS = 30_000


class Meter:
    def __init__(self, db):
        self.db, self.steps = db, 0
        self.engine = create_engine(db.url, poolclass=NullPool)
        if db.kind == "sqlite":
            event.listen(
                self.engine, "connect", lambda c, _: c.set_progress_handler(self.step, 3000)
            )

    def step(self):
        self.steps += 100  # reading a row takes about thirty instructions

    def reads(self):
        db = self.db
        if db.mysql:
            # Index entries that InnoDB itself rejects are counted apart from the reads.
            names = "variable_name LIKE 'Handler_read%' OR variable_name = 'Handler_icp_attempts'"
            return sum(int(n) for _, n in db.execute(f"SHOW GLOBAL STATUS WHERE {names}"))
        if db.kind == "sqlite":
            return self.steps
        # A backend reports its counts when it ends.
        db.engine.dispose()
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
        eventually(lambda: len(db.execute(others)) == 1)
        return db.column(
            "SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables) "
            "+ (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)"
        )[0]


@pytest.mark.parametrize("shape", ["no statistics", "statistics of an empty table", "equal times"])
def test_a_drain_reads_each_row_a_few_times(empty, shape):
    db = empty.create(indexed=shape != "equal times")
    meter = Meter(db)
    if shape == "equal times":
        db.execute("CREATE INDEX due ON mailings (scheduled_at)")
    else:
        # One worker throughout, so that it prepares its plans while there is nothing to see.
        Worker(meter.engine, "mailings", deliver=id).drain()
        if shape != "no statistics":
            rest(db)
    if shape == "equal times":
        fill(db, ROWS, equal=True)
        rest(db)
    before = meter.reads()
    seen = []
    with Worker(meter.engine, "mailings", deliver=seen.append, sleep=0.01).background() as worker:
        if shape != "equal times":
            eventually(lambda: worker._looper.last_poll)
            fill(db, ROWS)
        eventually(lambda: len(seen) == ROWS, 60)
    assert (meter.reads() - before) / ROWS < 25


def test_without_an_index_the_table_is_not_read_again_for_each_batch(empty):
    db = empty.create(indexed=False)
    fill(db, rows := 3 * ROWS)
    meter, seen = Meter(db), []
    before = meter.reads()
    Worker(meter.engine, "mailings", deliver=lambda row: seen.append(row.id)).drain()
    assert seen == sorted(seen) and len(seen) == rows
    assert (meter.reads() - before) / rows < 50


def test_a_claim_does_not_read_the_whole_ledger(db):
    fill(db, 10)
    meter = Meter(db)
    Worker(meter.engine, "mailings", deliver=id).drain()
    rest(db)
    fill(db, ROWS, year=2022)
    db.execute(
        f"INSERT INTO {LEDGER} (key_1, token, held_until, attempts, flagged, deaths, replaced, "
        "seen, digest) SELECT id, 1, 1e11, 1, 0, 0, 0, 0, '' FROM mailings "
        "WHERE scheduled_at > '2022-01-01 00:00:00.2'"
    )
    before = meter.reads()
    for _ in range(100):
        with next_for_delivery(meter.engine, "mailings")[0]:
            pass
    meter.engine.dispose()
    assert meter.reads() - before < 5 * ROWS  # a scan for each claim would be 100 times


@pytest.mark.only("mariadb")
def test_a_claim_begins_at_the_cursor_though_most_of_the_table_lies_beyond_it(db):
    fill(db, ROWS, year=2019)  # pending, and never taken
    fill(db, 3 * ROWS)
    rest(db)
    meter, seen = Meter(db), []
    outbox = Outbox("mailings", where="scheduled_at + INTERVAL 0 DAY >= '2020-01-01'")
    before = meter.reads()
    Worker(meter.engine, outbox, deliver=seen.append).drain()
    assert len(seen) == 3 * ROWS and (meter.reads() - before) / len(seen) < 25


@pytest.mark.only("mariadb")
def test_a_flag_that_is_0_or_null_is_not_sorted_for_each_batch(empty):
    db = empty.create(indexed=False)
    db.execute("ALTER TABLE mailings ADD sent BOOLEAN, ADD INDEX (sent, scheduled_at, id)")
    fill(db, rows := 2 * ROWS)
    db.execute("UPDATE mailings SET sent = 0 WHERE id % 3 = 0")
    rest(db)
    meter, seen = Meter(db), []
    before = meter.reads()
    outbox = Outbox("mailings", delivered=Flag("sent"))
    Worker(meter.engine, outbox, deliver=lambda row: seen.append(row.id)).drain()
    assert seen == list(range(1, rows + 1))
    assert (meter.reads() - before) / rows < 25


@pytest.mark.only("mariadb")
def test_indexes_may_be_ignored_or_dropped_under_a_claimer(db):
    hidden = db.pick(mariadb="IGNORED", mysql="INVISIBLE")
    db.execute(f"CREATE INDEX `odd: name` ON mailings (scheduled_at) {hidden}")
    db.add(2)
    with next_for_delivery(db.engine, "mailings")[0]:
        db.execute("DROP INDEX due ON mailings")
    assert deliver_all(db, "mailings") == [2]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"priority": ("INT", "nullif(id % 3, 0)")}, {"order_by": "priority desc"}),
        ({"seq": ("INT", "id")}, {"order_by": "seq desc"}),
        ({"a": ("INT", "id % 2"), "b": ("INT", "id")}, {"order_by": "a desc, b"}),
        ({"scheduled_at": shapes.MARK}, {"null_is_due": True}),
        ({"status": ("VARCHAR(9)", "'queued'")}, {"delivered": shapes.STATUS, "order_by": "id"}),
        ({}, {"delivered": Delete()}),
        ({}, {"delivered": Clear()}),
    ],
    ids=["levels", "sequence", "two ranks", "no times", "statuses", "delete", "clear"],
)
def test_a_claim_of_any_shape_does_not_read_the_backlog(empty, columns, options):
    outbox = Outbox("mailings", timezone="UTC", **options)
    shapes.build(empty, ROWS, outbox, **columns)
    assert reads_for_claims(empty, outbox) < 0.1 * ROWS


def test_high_rows_that_are_not_yet_due_are_not_read(empty):
    outbox = Outbox("mailings", timezone="UTC", order_by="priority desc")
    shapes.build(empty, ROWS + 50, outbox, **shapes.high_rows_not_due(ROWS))
    assert reads_for_claims(empty, outbox) < 0.1 * ROWS
    meter = Meter(empty)
    before = meter.reads()
    with Worker(meter.engine, outbox, deliver=id, sleep=0.01).background() as worker:
        for _ in range(10):
            last = worker._looper.last_poll
            eventually(lambda last=last: worker._looper.last_poll != last)
    meter.engine.dispose()
    assert meter.reads() - before < 3 * ROWS  # SQLite has to look once at how times are spelt


def reads_for_claims(db, outbox, count=50):
    """What one claim reads, on average. Any scan of the table would be many times the limit."""
    meter = Meter(db)
    before = meter.reads()
    for _ in range(count):
        with next_for_delivery(meter.engine, outbox)[0]:
            pass
    meter.engine.dispose()
    return (meter.reads() - before) / count
