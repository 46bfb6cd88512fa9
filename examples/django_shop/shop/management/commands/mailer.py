from django.core.mail import send_mail
from shop.models import Mailing

from looper import Worker
from looper.django import DaemonCommand, database, outbox


class Command(DaemonCommand, Worker):
    help = "Send each mailing when it is due."
    db = database()
    table = outbox(Mailing)
    concurrency = 4

    def deliver(self, mailing):
        send_mail(mailing.subject, "", "shop@example.com", [mailing.recipient])
