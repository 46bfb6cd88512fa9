from django.db.models import Q
from django.db.models.functions import Now
from post_office.connections import connections
from post_office.models import STATUS, Email

from looper import Flag, Worker
from looper.django import DaemonCommand, database, outbox


class Command(DaemonCommand, Worker):
    help = "Send django-post_office's queue."
    db = database()
    table = outbox(
        Email,
        scheduled_at="scheduled_time",
        null_is_due=True,
        order_by="-priority",
        where=Q(expires_at=None) | Q(expires_at__gt=Now()),
        delivered=Flag(
            "status",
            pending=[STATUS.queued, STATUS.requeued],
            done=STATUS.sent,
            failed=STATUS.failed,
        ),
        delivered_at="last_updated",
    )

    def deliver(self, email):
        try:
            email.dispatch(commit=False)  # with commit=True, it swallows the error
        finally:
            connections.close()  # or a broken SMTP connection would be used again
