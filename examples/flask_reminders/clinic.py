"""Book appointments, and remind each patient a day ahead."""

from datetime import UTC, datetime, timedelta

from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import ForeignKey, Index, String
from sqlalchemy.orm import Mapped, mapped_column, relationship

from looper import Outbox

db = SQLAlchemy()


class Appointment(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(254))
    starts_at: Mapped[datetime]
    reminders: Mapped[list["Reminder"]] = relationship(
        back_populates="appointment", cascade="all, delete-orphan"
    )


class Reminder(db.Model):
    __table_args__ = (
        Index("reminder_due", "sent_at", "send_at", "id"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    appointment_id: Mapped[int] = mapped_column(ForeignKey("appointment.id"))
    appointment: Mapped[Appointment] = relationship(back_populates="reminders")
    send_at: Mapped[datetime]
    sent_at: Mapped[datetime | None]


due_reminders = Outbox(Reminder, scheduled_at="send_at", delivered_at="sent_at", timezone="UTC")
due_reminders.ledger(db.metadata)  # so that Alembic creates the ledger, and never drops it


def create_app():
    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI="sqlite:///clinic.db", SMTP_SERVER="localhost:25")
    app.config.from_prefixed_env()
    db.init_app(app)

    @app.post("/appointments")
    def book():
        starts_at = datetime.fromisoformat(request.json["starts_at"])
        starts_at = starts_at.astimezone(UTC).replace(tzinfo=None)
        appointment = Appointment(email=request.json["email"], starts_at=starts_at)
        appointment.reminders.append(Reminder(send_at=starts_at - timedelta(days=1)))
        db.session.add(appointment)
        db.session.commit()
        return {"id": appointment.id}, 201

    @app.delete("/appointments/<int:key>")
    def cancel(key):
        db.session.delete(db.get_or_404(Appointment, key))
        db.session.commit()
        return "", 204

    return app
