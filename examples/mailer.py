"""Looper in one run: make a table, schedule some mail, and watch it go out.

python examples/mailer.py
"""

import tempfile
from datetime import UTC, datetime, timedelta

from sqlalchemy import Index, create_engine, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from looper import Backoff, Outbox, Worker, current_claim


class Base(DeclarativeBase):
    pass


class Mailing(Base):
    __tablename__ = "mailings"
    __table_args__ = (
        Index("due", "scheduled_at", "id", sqlite_where=text("delivered_at IS NULL")),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    recipient: Mapped[str]
    scheduled_at: Mapped[datetime]
    delivered_at: Mapped[datetime | None]


SCHEDULE = {
    "now@example.com": 0,
    "flaky@example.com": 0,
    "soon@example.com": 2,
    "last@example.com": 3,
}


class Mailer(Worker):
    table = Outbox(Mailing, timezone="UTC", backoff=Backoff(first=1))
    sent = 0

    def deliver(self, mailing):
        attempt = current_claim().attempt
        if mailing.recipient.startswith("flaky") and attempt == 1:
            raise ConnectionError("the mail server hung up (on purpose, to show a retry)")
        print(f"sent to {mailing.recipient} on attempt {attempt}", flush=True)
        self.sent += 1
        if self.sent == len(SCHEDULE):
            self.stop()  # a real worker runs until it gets a signal


with tempfile.TemporaryDirectory() as folder:
    engine = create_engine(f"sqlite:///{folder}/mail.db")
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        for recipient, seconds in SCHEDULE.items():
            due = datetime.now(UTC) + timedelta(seconds=seconds)
            session.add(Mailing(recipient=recipient, scheduled_at=due))

    Mailer(engine).run()
    print(Mailer.table.status(engine))
    engine.dispose()
