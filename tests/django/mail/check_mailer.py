"""The documented worker for django-mailer, on that package's own tables."""

from datetime import timedelta

import mailer
from django.core.mail import send_mail
from django.core.management import call_command
from django.utils import timezone
from mailer.models import RESULT_FAILURE, RESULT_SUCCESS, Message, MessageLog
from post import DOWN, mails, send_with_two_processes, subjects
from shop.management.commands.django_mailer_worker import Command

from looper import Counts
from looper.testing import drain

HOUR = timedelta(hours=1)
Command.table.max_attempts = 2  # so that parking a mail is quick


def queue(subject, **options):
    mailer.send_mail(subject, "", "shop@example.com", ["ann@example.com"], **options)
    return Message.objects.order_by("pk").last()


def move(message, by):
    Message.objects.filter(pk=message.pk).update(when_added=timezone.now() + by)


def left():
    return [message.subject for message in Message.objects.order_by("pk")]


def results():
    return [entry.result for entry in MessageLog.objects.order_by("pk")]


def check_due_mail_goes_once_in_order_of_priority():
    for priority in ("low", "medium", "high"):
        queue(priority, priority=priority)
    move(queue("old", priority="medium"), -6 * 24 * HOUR)
    move(queue("later", priority="high"), HOUR)
    move(queue("expired", priority="high"), -8 * 24 * HOUR)

    assert Command().drain() == Counts(delivered=4)
    assert (subjects(), left()) == (["high", "old", "medium", "low"], ["later", "expired"])
    assert results() == [RESULT_SUCCESS] * 4
    assert Command().drain() == Counts()

    drain(Command(), now=timezone.now() + 2 * HOUR)
    assert (subjects(), left()) == (["later"], ["expired"])


def check_djangos_own_send_mail():
    send_mail("Bill", "Please pay", "shop@example.com", ["bob@example.com"])
    assert mails() == []
    Command().drain()
    assert mails() == [("Bill", "bob@example.com", "Please pay")]


def check_a_failure_is_kept_and_tried_again():
    queue("flaky")
    DOWN.touch()
    assert Command().drain() == Counts(failed=1)
    DOWN.unlink()
    assert (Message.objects.deferred().count(), results()) == (1, [RESULT_FAILURE])
    drain(Command(), now=timezone.now() + HOUR)
    assert (subjects(), left()) == (["flaky"], [])


def check_retry_deferred_and_loopers_retry_send_a_parked_mail():
    for again in (
        lambda message: call_command("retry_deferred"),
        lambda message: Command.table.retry(Command.db, message.pk),
    ):
        message = queue("failed")
        DOWN.touch()
        for day in range(Command.table.max_attempts):
            drain(Command(), now=timezone.now() + 24 * HOUR * day, raise_errors=False)
        DOWN.unlink()
        assert Command.table.status(Command.db).parked == 1
        assert (Command().drain(), left()) == (Counts(), ["failed"])
        again(message)
        assert Command().drain() == Counts(delivered=1)
        assert (subjects(), left()) == (["failed"], [])


def check_a_message_that_is_deleted_in_flight_sends_no_other():
    gone = queue("gone")
    move(queue("later"), HOUR)
    Message.objects.filter(pk=gone.pk).delete()
    Command().deliver(gone)
    assert (subjects(), left()) == ([], ["later"])


def check_an_unreadable_message_is_parked_and_kept():
    Message.objects.create(message_data="")
    assert (Command().drain(), Message.objects.count()) == (Counts(parked=1), 1)


def check_two_processes_send_each_mail_once():
    send_with_two_processes("django_mailer_worker", queue, lambda: not Message.objects.exists())


def tidy():
    Message.objects.all().delete()
    MessageLog.objects.all().delete()
