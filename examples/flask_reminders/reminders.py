"""The worker. Run it with: looper run reminders:Reminders"""

import smtplib
from email.message import EmailMessage

import clinic
from flask import current_app, render_template

from looper import Worker

app = clinic.create_app()


class Reminders(Worker):
    db = clinic.db.session
    table = clinic.due_reminders
    context = app.app_context
    concurrency = 4

    def deliver(self, reminder):
        message = EmailMessage()
        message["From"] = "clinic@example.com"
        message["To"] = reminder.appointment.email
        message["Subject"] = "Your appointment"
        message.set_content(render_template("reminder.txt", appointment=reminder.appointment))
        with smtplib.SMTP(current_app.config["SMTP_SERVER"], timeout=30) as smtp:
            smtp.send_message(message)
