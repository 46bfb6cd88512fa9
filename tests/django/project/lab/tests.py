"""Run by Django's own test runner."""

from datetime import timedelta

from django.test import TestCase, TransactionTestCase
from django.utils import timezone
from sqlalchemy import text

from lab.models import Job, Note, Owner
from looper import Clear, Delete, Flag, Worker, current_claim, next_for_delivery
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

    def test_rows_are_deleted_in_order_and_a_failed_one_stays(self):
        for name, priority in [("low", 1), ("bad", 2), ("high", 3)]:
            Job.objects.create(name=name, priority=priority, run_at=None)
        names = run_jobs(delivered=Delete(), null_is_due=True, order_by="-priority")
        self.assertEqual(names, ["high", "bad", "low"])
        self.assertEqual(Job.objects.get().name, "bad")

    def test_a_time_is_cleared(self):
        Job.objects.bulk_create([Job(name="good"), Job(name="bad"), Job(name="no", run_at=None)])
        self.assertEqual(run_jobs(delivered=Clear()), ["good", "bad"])
        self.assertEqual(Job.objects.exclude(run_at=None).get().name, "bad")

    def test_a_parked_row_is_marked_failed_and_can_be_put_back(self):
        states = Job.State
        flag = Flag("state", pending=states.NEW, done=states.SENT, failed=states.FAILED)
        Job.objects.create(name="bad")
        run_jobs(delivered=flag, max_attempts=1)
        self.assertEqual(Job.objects.get().state, states.FAILED)
        Job.objects.update(name="good", state=states.NEW)
        self.assertEqual(run_jobs(delivered=flag), ["good"])
        self.assertEqual(Job.objects.get().state, states.SENT)


def run_jobs(**options):
    names = []

    def deliver(job):
        names.append(job.name)
        if job.name == "bad":
            raise OSError("no")

    table = outbox(Job, scheduled_at="run_at", **options)
    drain(Worker(database(), table, deliver=deliver), raise_errors=False)
    return names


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
