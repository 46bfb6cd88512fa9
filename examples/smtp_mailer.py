"""Send real mail from a `mailings` table with `recipient` and `body` columns.

DATABASE_URL=sqlite:///app.db SMTP_HOST=localhost SMTP_PORT=25 python examples/smtp_mailer.py
"""

import os
import smtplib
from email.message import EmailMessage

from looper import GiveUp, Outbox, Worker


class Mailer(Worker):
    db = os.environ["DATABASE_URL"]
    table = Outbox("mailings", timezone="UTC")  # the zone in which your application stores times
    concurrency = 5

    def deliver(self, mailing):
        message = EmailMessage()
        message["From"] = "app@example.com"
        message["To"] = mailing.recipient
        message["Subject"] = "Your reminder"
        # The same for every attempt, so that a mail client can drop a repeat after a crash.
        message["Message-ID"] = f"<mailing-{mailing.id}@example.com>"
        message.set_content(mailing.body)
        host, port = os.environ["SMTP_HOST"], int(os.environ.get("SMTP_PORT", 25))
        try:
            with smtplib.SMTP(host, port, timeout=30) as smtp:
                smtp.send_message(message)
        except smtplib.SMTPRecipientsRefused as refusal:
            code = max(code for code, _ in refusal.recipients.values())
            # From None, to keep the address out of the log.
            if code >= 500:
                raise GiveUp(f"the server refused the address for good ({code})") from None
            raise smtplib.SMTPException(f"the server said to try later ({code})") from None


if __name__ == "__main__":
    Mailer().run()
