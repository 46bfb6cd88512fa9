"""A table of events in groups, and a record of what ran when."""

import bisect
import threading
import time
from collections import Counter

from looper import Outbox, next_for_delivery
from tests.internals import target_of
from tests.table.support import PAST, create

LEDGER = "looper_events_delivered_at"


def outbox(**options):
    return Outbox("events", timezone="UTC", **options)


def make(db, columns="tenant INT", *, indexed=True, **options):
    """Create `events`, with the indexes that are advised. Returns its outbox."""
    create(
        db, "events", f"id INT PRIMARY KEY, {columns}, scheduled_at {{time}}, delivered_at {{time}}"
    )
    box = outbox(**options)
    if indexed:
        for statement in target_of(box, db.engine).index_ddl().split(";"):
            db.execute(statement)
    return box


def add(db, tenants, at=PAST, table="events", **values):
    """Insert a row for each of `tenants`. Their keys go on from the highest."""
    first = db.column(f"SELECT coalesce(max(id), 0) + 1 FROM {table}")[0]
    rows = [
        {"id": key, "tenant": tenant, "scheduled_at": at} | values
        for key, tenant in enumerate(tenants, first)
    ]
    names = ", ".join(rows[0])
    db.execute(f"INSERT INTO {table} ({names}) VALUES (:{names.replace(' ', ' :')})", rows)


def take(db, box, limit=100):
    """The claims, as a plain list."""
    return next_for_delivery(db.engine, box, limit=limit)[:]


def keys(claims):
    return sorted(claim.key for claim in claims)


def deliver(*claims):
    for claim in claims:
        with claim:
            pass


def end_waits(db):
    db.execute(f"UPDATE {LEDGER} SET held_until = held_until - 1e6 WHERE held_until < 1e11")


def most_in_a_second(times):
    times = sorted(times)
    return max(bisect.bisect_left(times, at + 1) - n for n, at in enumerate(times))


class Record:
    """A handler that notes the order of the rows, and how many ran at once."""

    def __init__(self, seconds=0):
        self.rows, self.times, self.most = [], [], Counter()
        self._running, self._lock, self._seconds = Counter(), threading.Lock(), seconds

    def __call__(self, row):
        with self._lock:
            self.rows.append(row)
            self.times.append(time.monotonic())
            self._running.update([row.tenant, "all"])
            self.most |= self._running
        time.sleep(self._seconds)
        with self._lock:
            self._running.subtract([row.tenant, "all"])

    def ids(self, tenant):
        return [row.id for row in self.rows if row.tenant == tenant]
