"""Two more shapes of table for the state machine, beside those of the chaos run."""

from sqlalchemy import Column, Integer

from looper import Clear, Outbox
from tests.chaos.shapes import Plain, mailings_with
from tests.support import Time


class Clearing(Plain):
    table, ledger = mailings_with(), "looper_mailings_scheduled_at"

    def outbox(self, **options):
        return Outbox("mailings", delivered=Clear(), **options)

    def create(self, db):
        self.table.create(db.engine)
        db.execute("CREATE INDEX due ON mailings (scheduled_at, id)")

    def mark(self, number):
        return self.update(number, scheduled_at=None)

    def delivered(self, db, numbers, edits):
        return set(db.column("SELECT id FROM mailings WHERE scheduled_at IS NULL"))


class Ordered(Plain):
    """Rows have two levels of priority, and are due if they have no time."""

    table = mailings_with(Column("delivered_at", Time), Column("priority", Integer))

    def outbox(self, **options):
        return Outbox("mailings", order_by="priority desc", null_is_due=True, **options)

    def create(self, db):
        self.table.create(db.engine)
        order = "priority DESC, scheduled_at, id"
        index = f"(delivered_at, {order})" if db.mysql else f"({order}) WHERE delivered_at IS NULL"
        db.execute(f"CREATE INDEX due ON mailings {index}")

    def new_row(self, number):
        return {"id": number, "priority": number % 2}
