"""The kinds of table that a run can use, and how to read what became of their rows.

The record knows a row by its *number*, which no other row of the run ever has.
"""

from types import MappingProxyType

from sqlalchemy import Column, Integer, MetaData, String, Table, Text, select

from looper import Delete, Flag, Limit, Outbox
from tests.support import LEDGER, Time, UtcNow, effects, mailings, utc


def mailings_with(*columns):
    return Table(
        "mailings",
        MetaData(),
        Column("id", Integer, primary_key=True),
        Column("recipient", Text),
        Column("body", Text),
        Column("scheduled_at", Time, server_default=UtcNow()),
        *columns,
    )


class Plain:
    """A time marks the row."""

    table, ledger = mailings, LEDGER
    mark_event = "UPDATE OF delivered_at"  # as a trigger names it
    writes_running = False
    flow = MappingProxyType({})  # options for groups and limits

    def __init__(self, kind):
        self.number = self.table.c.id

    def outbox(self, **options):
        return Outbox("mailings", **options)

    def create(self, db):
        db.create()

    def new_row(self, number):
        return {self.number.name: number}

    def update(self, number, **values):
        return self.table.update().where(self.number == number).values(values)

    def delete(self, number):
        return self.table.delete().where(self.number == number)

    def mark(self, number):
        """The application's own way to say that a row is done."""
        return self.update(number, delivered_at=utc())

    def pending(self, db):
        return db.pending()

    def delivered(self, db, numbers, edits):
        return set(db.delivered())

    def parked(self, db):
        """The error of each parked row."""
        numbers = dict(db.execute(select(self.table.c.id, self.number.label("number"))))
        return {numbers[f.key]: f.error for f in self.outbox().failed(db.engine) if f.parked}

    def contradictions(self, db):
        """Where the table disagrees with itself, or with the ledger."""
        return []


class Deleting(Plain):
    """The row is deleted. SQLite is left to choose the keys, so that it uses them again."""

    table = mailings_with(Column("message_id", Integer))
    ledger = "looper_mailings_delete"
    mark_event = "DELETE"

    def __init__(self, kind):
        self.number = self.table.c.message_id if kind == "sqlite" else self.table.c.id

    def outbox(self, **options):
        return Outbox("mailings", delivered=Delete(), **options)

    def create(self, db):
        self.table.create(db.engine)
        effects.create(db.engine)
        db.execute("CREATE INDEX due ON mailings (scheduled_at, id)")
        db.execute("CREATE INDEX message ON mailings (message_id)")

    def mark(self, number):
        return self.delete(number)

    def pending(self, db):
        return db.column(select(self.number).order_by(self.number))

    def delivered(self, db, numbers, edits):
        """Every row that is gone, unless the application took it."""
        return {n for n in set(numbers) - set(self.pending(db)) if edits.get(n) != "delete"}


class Statuses(Plain):
    """A status marks the row, with a time beside it. Rows have five levels of priority."""

    table = mailings_with(
        Column("delivered_at", Time), Column("status", String(9)), Column("priority", Integer)
    )
    ledger = "looper_mailings_status"
    writes_running = True
    waiting = ("queued", "requeued")

    def outbox(self, **options):
        flag = Flag("status", pending=self.waiting, running="sending", done="sent", failed="failed")
        return Outbox(
            "mailings",
            delivered=flag,
            delivered_at="delivered_at",
            order_by="priority desc",
            **options,
        )

    def create(self, db):
        self.table.create(db.engine)
        effects.create(db.engine)
        order = "priority DESC, scheduled_at, id"
        partial = f"({order}) WHERE status = 'queued' OR status = 'requeued'"
        db.execute(f"CREATE INDEX due ON mailings {f'(status, {order})' if db.mysql else partial}")

    def new_row(self, number):
        return {"id": number, "status": self.waiting[number % 2], "priority": number % 5}

    def mark(self, number):
        return self.update(number, status="sent", delivered_at=utc())

    def running(self, number):
        """Only a row that waits, or a stale holder would overwrite its successor's mark."""
        return self.update(number, status="sending").where(self.table.c.status.in_(self.waiting))

    def pending(self, db):
        return db.column("SELECT id FROM mailings WHERE status <> 'sent' ORDER BY id")

    def delivered(self, db, numbers, edits):
        return set(db.column("SELECT id FROM mailings WHERE status = 'sent'"))

    def contradictions(self, db):
        # `failed()` lists any row at `failed`. Only those that Looper parked have spent attempts.
        parked = {f.key for f in self.outbox().failed(db.engine) if f.parked and f.attempts}
        found = []
        for key, status, time in db.execute("SELECT id, status, delivered_at FROM mailings"):
            if (status == "sent") != (time is not None):
                found.append(f"row {key} is {status}, but its time of delivery is {time}")
            if (status == "failed") != (key in parked):
                found.append(f"row {key} is {status}, but {'' if key in parked else 'not '}parked")
        return found


class Tenants(Plain):
    """Rows are in groups, of which one is large and one is NULL."""

    table = mailings_with(Column("delivered_at", Time), Column("tenant", Integer))

    def outbox(self, **options):
        return Outbox("mailings", group_by="tenant", **self.flow, **options)

    def create(self, db):
        self.table.create(db.engine)
        effects.create(db.engine)
        for name, order in {
            "due": "scheduled_at, id",
            "of_tenant": "tenant, scheduled_at, id",
        }.items():
            terms = (
                f"(delivered_at, {order})" if db.mysql else f"({order}) WHERE delivered_at IS NULL"
            )
            db.execute(f"CREATE INDEX {name} ON mailings {terms}")

    def tenant(self, number):
        return 100 if number % 7 == 0 else number % 30 or None

    def new_row(self, number):
        return {"id": number, "tenant": self.tenant(number)}


class InOrder(Tenants):
    flow = MappingProxyType({"in_order": True, "limit": Limit(running=20)})


class Limited(Tenants):
    flow = MappingProxyType({"limit": Limit(running=12, rate=500), "group_limit": Limit(running=2)})


SHAPES = {
    "plain": Plain,
    "delete": Deleting,
    "status": Statuses,
    "in-order": InOrder,
    "limited": Limited,
}
