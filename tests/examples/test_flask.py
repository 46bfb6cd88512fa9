"""The Flask example, from its migration to the reminder in a mailbox."""

import sys
from email import message_from_bytes

import pytest
from aiosmtpd.controller import Controller

from tests.examples.support import never_reuses_keys
from tests.servers import free_port
from tests.support import eventually

BOOK = """
    from datetime import UTC, datetime, timedelta
    from clinic import create_app

    client = create_app().test_client()

    def book(name, hours):
        starts_at = (datetime.now(UTC) + timedelta(hours=hours)).isoformat()
        body = {"email": f"{name}@example.com", "starts_at": starts_at}
        return client.post("/appointments", json=body).json["id"]

    assert client.delete(f"/appointments/{book('cancelled', 1)}").status_code == 204
    book("later", 25)
    book("soon", 23)
"""


@pytest.fixture
def mailbox():
    class Mailbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(message_from_bytes(envelope.content))
            return "250 OK"

    box = Mailbox()
    box.port = free_port()
    server = Controller(box, hostname="127.0.0.1", port=box.port, ready_timeout=30)
    server.start()
    yield box
    server.stop()


def test_a_due_reminder_is_mailed_and_alembic_owns_the_ledger(empty, copy, spawn, mailbox):
    copy("examples/flask_reminders")
    env = {
        "FLASK_SQLALCHEMY_DATABASE_URI": str(empty.url),
        "FLASK_SMTP_SERVER": f"127.0.0.1:{mailbox.port}",
    }
    spawn([sys.executable, "-m", "alembic", "upgrade", "head"], env=env).ends()
    assert empty.column("SELECT count(*) FROM looper_reminder_sent_at") == [0]
    spawn(BOOK, env=env).ends()

    worker = spawn([sys.executable, "-m", "looper", "run", "reminders:Reminders"], env=env)
    eventually(lambda: empty.column("SELECT id FROM reminder WHERE sent_at IS NOT NULL"), 60)
    worker.terminate()
    worker.ends()
    assert [message["To"] for message in mailbox] == ["soon@example.com"]
    assert mailbox[0].get_payload().startswith("We expect you on ")
    assert empty.kind != "sqlite" or never_reuses_keys(empty.name, "reminder")
    assert "No new upgrade" in spawn([sys.executable, "-m", "alembic", "check"], env=env).ends()
