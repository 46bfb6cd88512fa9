from django.core import mail
from django.test import TestCase

from looper.testing import drain
from shop.management.commands.mailer import Command as Mailer
from shop.management.commands.tasks import Command as Tasks
from shop.models import Mailing
from shop.tasks import sign_up


class MailerTest(TestCase):
    def test_a_due_mailing_is_sent(self):
        Mailing.objects.create(recipient="ann@example.com", subject="Welcome")
        self.assertEqual(drain(Mailer()).delivered, 1)
        self.assertEqual(mail.outbox[0].to, ["ann@example.com"])

    def test_signing_up_offloads_a_welcome(self):
        sign_up("bob@example.com")
        self.assertEqual(drain(Tasks()).delivered, 1)
        self.assertEqual(mail.outbox[0].subject, "Welcome")
