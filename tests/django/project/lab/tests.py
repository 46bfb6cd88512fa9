"""Run by Django's own test runner."""

from datetime import timedelta

from django.test import TestCase, TransactionTestCase
from django.utils import timezone
from sqlalchemy import text

from lab.models import Note, Owner
from looper import Worker, current_claim, next_for_delivery
from looper.django import database, outbox
from looper.testing import drain


class Notes(Worker):
    db = database()
    table = outbox(Note)

    def deliver(self, note):
        if note.text == "bad":
            current_claim().session.execute(text("INSERT INTO lab_owner (name) VALUES ('undone')"))
            raise OSError("no")
        Owner.objects.create(name=note.text)


class Checks:
    def test_a_worker_sees_the_tests_rows_and_leaves_none_behind(self):
        self.assertFalse(Note.objects.exists() or Owner.objects.exists())
        note = Note.objects.create(text="one")
        self.assertEqual(drain(Notes()).delivered, 1)
        note.refresh_from_db()
        self.assertAlmostEqual(note.delivered_at, timezone.now(), delta=timedelta(seconds=30))
        self.assertEqual(Owner.objects.get().name, "one")

    test_it_again = test_a_worker_sees_the_tests_rows_and_leaves_none_behind

    def test_time_can_be_moved(self):
        tomorrow = timezone.now() + timedelta(days=1)
        Note.objects.create(scheduled_at=tomorrow)
        self.assertEqual(drain(Notes()).delivered, 0)
        self.assertEqual(drain(Notes(), now=tomorrow + timedelta(seconds=1)).delivered, 1)

    def test_a_failure_is_raised_recorded_and_rolled_back(self):
        note = Note.objects.create(text="bad")
        self.assertRaises(OSError, drain, Notes())
        self.assertEqual([f.key for f in Notes.table.failed(Notes.db)], [note.pk])
        self.assertFalse(Owner.objects.exists())


class InATransaction(Checks, TestCase):
    def test_the_helper_sees_them_too(self):
        note = Note.objects.create()
        [claim] = next_for_delivery(database(), outbox(Note))
        with claim as row:
            self.assertEqual(row, note)
        self.assertFalse(Note.objects.filter(delivered_at=None).exists())

    test_the_helper_again = test_the_helper_sees_them_too

    def test_threads_are_refused(self):
        self.assertRaisesMessage(ValueError, "looper.testing.drain", Notes().drain)


class InAnotherTransaction(InATransaction):
    pass


class Committed(Checks, TransactionTestCase):
    pass
