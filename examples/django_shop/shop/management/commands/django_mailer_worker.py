from datetime import timedelta

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now
from mailer.engine import send_all
from mailer.models import Message

from looper import Delete, GiveUp, Worker
from looper.django import DaemonCommand, database, outbox


class Command(DaemonCommand, Worker):
    help = "Send django-mailer's queue."
    db = database()
    table = outbox(
        Message,
        scheduled_at="when_added",
        order_by="priority",
        where=Q(when_added__gt=Now() - timedelta(days=7)),
        delivered=Delete(),
        version="retry_count",
    )

    def deliver(self, message):
        if message.email is None:  # send_all would discard it
            raise GiveUp("the message can't be unpickled")
        this = Message.objects.filter(pk=message.pk)
        with transaction.atomic():
            # send_all skips a row that another has locked, and given no rows it sends them all.
            if locked := this.select_for_update():
                send_all(locked)
        if this.exists():  # send_all swallows the error
            raise RuntimeError("not sent; see django-mailer's message log")
