"""The documented worker for django-post_office, on that package's own tables."""

from datetime import timedelta

from django.core.mail import send_mail
from django.utils import timezone
from post import DOWN, mails, send_with_two_processes, subjects
from post_office import mail
from post_office.admin import requeue
from post_office.models import STATUS, Email, EmailTemplate
from shop.management.commands.post_office_worker import Command

from looper import Counts, Worker
from looper.testing import drain

HOUR = timedelta(hours=1)
Command.table.max_attempts = 2  # so that parking a mail is quick


def queue(subject, **options):
    return mail.send("ann@example.com", "shop@example.com", subject=subject, **options)


def status_of(email):
    return Email.objects.get(pk=email.pk).status


def park(email):
    DOWN.touch()
    for day in range(Command.table.max_attempts):
        assert status_of(email) == STATUS.queued
        drain(Command(), now=timezone.now() + 24 * HOUR * day, raise_errors=False)
    DOWN.unlink()
    assert status_of(email) == STATUS.failed
    assert Command().drain() == Counts()


def check_due_mail_goes_once_in_order_of_priority():
    now = timezone.now()
    queue("low", priority="low")
    queue("medium", priority="medium", scheduled_time=now - HOUR, expires_at=now + HOUR)
    queue("high", priority="high")
    later = queue("later", priority="high", scheduled_time=now + HOUR)
    expired = queue("expired", priority="high", expires_at=now - HOUR / 60)
    queue("at once", priority="now")
    assert subjects() == ["at once"]

    began = timezone.now()
    assert Command().drain() == Counts(delivered=3)
    assert subjects() == ["high", "medium", "low"]
    assert set(Email.objects.exclude(status=STATUS.sent)) == {later, expired}
    assert began < Email.objects.get(subject="low").last_updated < began + HOUR / 60
    assert Command().drain() == Counts()

    drain(Command(), now=now + 2 * HOUR)
    assert (subjects(), status_of(expired)) == (["later"], STATUS.queued)


def check_templates_and_djangos_own_send_mail():
    template = EmailTemplate.objects.create(name="hi", subject="Hi", content="Dear {{ name }}")
    queue("", template=template, context={"name": "Ann"}, render_on_delivery=True)
    send_mail("Bill", "Please pay", "shop@example.com", ["bob@example.com"])
    assert mails() == []
    Command().drain()
    assert sorted(mails()) == [
        ("Bill", "bob@example.com", "Please pay"),
        ("Hi", "ann@example.com", "Dear Ann"),
    ]


def check_a_failure_is_tried_again_on_a_new_connection():
    email = queue("flaky")
    DOWN.touch()
    assert drain(Command(), raise_errors=False) == Counts(failed=1)
    DOWN.unlink()
    assert status_of(email) == STATUS.queued
    assert "the server is down" in Command.table.failed(Command.db)[0].error
    drain(Command(), now=timezone.now() + HOUR)
    assert (subjects(), status_of(email)) == (["flaky"], STATUS.sent)


def check_the_admins_requeue_and_loopers_retry_send_a_failed_mail():
    for again in (
        lambda email: requeue(None, None, Email.objects.filter(pk=email.pk)),
        lambda email: Command.table.retry(Command.db, email.pk),
    ):
        park(email := queue("failed"))
        again(email)
        assert Command().drain() == Counts(delivered=1)
        assert (subjects(), status_of(email)) == (["failed"], STATUS.sent)


def check_a_mail_that_the_package_requeued_is_sent():
    email = queue("requeued")
    DOWN.touch()
    mail.send_queued()
    DOWN.unlink()
    assert (status_of(email), Command().drain()) == (STATUS.requeued, Counts())
    drain(Command(), now=timezone.now() + HOUR)
    assert (subjects(), status_of(email)) == (["requeued"], STATUS.sent)


def check_a_plain_dispatch_logs_and_parks_at_the_first_failure():
    def send():
        Worker(Command.db, Command.table, deliver=lambda email: email.dispatch()).drain()

    email = queue("plain")
    DOWN.touch()
    send()
    DOWN.unlink()
    assert status_of(email) == STATUS.failed
    assert [failure.parked for failure in Command.table.failed(Command.db)] == [True]
    assert Command.table.retry(Command.db, all=True) == 1
    send()
    assert (subjects(), status_of(email)) == (["plain"], STATUS.sent)
    assert [log.status for log in email.logs.order_by("pk")] == [STATUS.failed, STATUS.sent]


def check_two_processes_send_each_mail_once():
    unsent = Email.objects.exclude(status=STATUS.sent)
    send_with_two_processes("post_office_worker", queue, lambda: not unsent.exists())


def tidy():
    Email.objects.all().delete()
