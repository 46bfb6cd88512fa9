"""`atomic = True`, and the checks that come with the installed app."""

import pytest


def test_orm_writes_commit_with_the_mark_and_hooks_run_after(script):
    output = script("""
        notes, seen = [Note.objects.create() for _ in range(6)], []

        def after(pk):
            seen.append((pk, Note.objects.get(pk=pk).delivered_at is not None))
            if pk == 5:
                raise ValueError("in a hook")

        def deliver(note):
            Note.objects.count()
            Owner.objects.create(name=str(note.pk))
            note.text = "edited"
            note.save()
            transaction.on_commit(lambda: after(note.pk))
            if note.pk == 2:
                raise ValueError
            if note.pk == 3:
                raise Postpone(60)
            if note.pk == 4:  # an error that it catches has still broken the transaction
                try:
                    Owner.objects.create(pk=Owner.objects.get(name="4").pk)
                except Exception:
                    pass

        class Atomic(Worker):
            atomic = True

            def deliver(self, note):
                with transaction.atomic():
                    Owner.objects.count()
                deliver(note)

        worker = Atomic(database(), outbox(Note), concurrency=3)
        assert (counts := worker.drain()) == Counts(3, failed=2, postponed=1), counts
        assert sorted(Owner.objects.values_list("name", flat=True)) == ["1", "5", "6"]
        assert sorted(seen) == [(1, True), (5, True), (6, True)]
        assert [n.text == "edited" for n in notes if not n.refresh_from_db()] == [1, 0, 0, 0, 1, 1]
    """).ends()
    assert output.count("hook.failed") == 1 and "claim.lost" not in output


def test_writes_happen_once_however_often_the_process_is_killed(script):
    worker = """
        import os
        def deliver(note):
            Owner.objects.create(name=str(note.pk))
            if note.pk % 20 == 0 and not os.path.exists(f"died{note.pk}"):
                open(f"died{note.pk}", "w").close()
                os.kill(os.getpid(), 9)
        Worker(database(), outbox(Note), deliver=deliver, atomic=True, concurrency=4).drain()
    """
    script("Note.objects.bulk_create(Note() for _ in range(39))").ends()
    script(worker).ends(-9)
    script(worker).ends()
    script("assert sorted(int(o.name) for o in Owner.objects.all()) == [*range(1, 40)]").ends()


@pytest.mark.only("postgresql", "mariadb")
def test_a_lost_claim_or_connection_writes_nothing_and_costs_no_attempt(script):
    script("""
        def elsewhere(sql):
            with database().engine().begin() as other:
                other.exec_driver_sql(sql)

        def deliver(note):
            Owner.objects.create(name="written")
            if note.pk == 1:
                elsewhere("UPDATE looper_lab_note_delivered_at SET token = 1 WHERE key_1 = 1")
            elif note.pk == 2:
                own = connection.connection
                if connection.vendor == "mysql":
                    elsewhere(f"KILL {own.thread_id()}")
                else:
                    elsewhere(f"SELECT pg_terminate_backend({own.info.backend_pid})")
                time.sleep(0.1)
                Owner.objects.count()

        Note.objects.bulk_create(Note() for _ in range(3))
        counts = Worker(database(), outbox(Note), deliver=deliver, atomic=True).drain()
        assert counts == Counts(1, postponed=1) and Owner.objects.count() == 1, counts
    """).ends()


@pytest.mark.only("postgresql", "mariadb")
def test_the_commit_waits_for_a_row_that_is_locked_for_a_moment(script):
    script("""
        locked, runs = threading.Event(), []

        def edit():
            with transaction.atomic():
                Note.objects.update(text="edited")
                locked.set()
                time.sleep(0.5)
            connection.close()

        def deliver(note):
            runs.append(Owner.objects.create())
            threading.Thread(target=edit).start()
            locked.wait()

        Note.objects.create()
        assert Worker(database(), outbox(Note), deliver=deliver, atomic=True).drain() == Counts(1)
        assert len(runs) == Owner.objects.count() == 1
    """).ends()


def test_it_works_for_batches_and_tasks_and_inside_a_test_case(script):
    script("""
        import unittest
        from django.test import TestCase
        from looper.testing import drain

        @task(keep_result=True)
        def greet(name):
            Owner.objects.create(name=name)
            return 1 / len(name)

        def work(run):
            Note.objects.bulk_create(Note() for _ in range(3))
            count = lambda notes: Owner.objects.create(name=str(len(notes)))
            run(Worker(database(), outbox(Note), deliver_batch=count, batch_size=9, atomic=True))
            offload_many(database(), greet, [("",), ("ab",)])
            run(TaskWorker(database(), atomic=True))
            assert sorted(each.name for each in Owner.objects.all()) == ["3", "ab"]

        work(lambda worker: worker.drain())
        Owner.objects.all().delete()

        class Test(TestCase):
            def runTest(self):
                work(lambda worker: drain(worker, raise_errors=False))

        assert unittest.TextTestRunner().run(unittest.TestSuite([Test()])).wasSuccessful()
        assert not Owner.objects.exists()
    """).ends()


@pytest.mark.only("mariadb")
def test_what_could_not_be_atomic_is_refused_by_name(script, empty):
    script(f"""
        async def later(note): ...
        refused = lambda *given, **more: refusal(Worker(*given, atomic=True, **more).drain)
        assert "plain handler" in refused(database(), outbox(Note), deliver=later)
        assert "current_claim().session" in refused({empty.url!r}, "lab_note", deliver=id)
        connection.settings_dict["OPTIONS"]["isolation_level"] = "repeatable read"
        assert "READ COMMITTED" in refused(database(), outbox(Note), deliver=id)
    """).ends()


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("option", ["scheduled_at='schedulde_at'", "where=Q(schedulde_at=None)"])
def test_a_misspelt_field_fails_the_system_check(script, settings, tmp_path, option):
    settings(INSTALLED_APPS=["lab", "looper.django"])
    (commands := tmp_path / "lab/management/commands").mkdir(parents=True)
    (commands / "other.py").write_text("import something_that_is_not_installed")
    code = (
        "from django.db.models import Q\n"
        "from lab.models import Note\n"
        "from looper import Worker\n"
        "from looper.django import DaemonCommand, outbox\n"
        "class Command(DaemonCommand, Worker):\n"
        f"    table = outbox(Note, {option})\n"
    )
    check = "start.call_command('check')"
    (commands / "mailer.py").write_text(code.replace("schedulde", "scheduled"))
    (commands / "remote.py").write_text("import looper, only_on_the_workers_host")
    assert "looper.W001" in script(check).ends()
    (commands / "mailer.py").write_text(code + "\n")
    output = script(check).ends(1)
    assert "commands.mailer: (looper.E001)" in output and "schedulde_at" in output


def test_the_package_imports_before_the_settings_are_configured(spawn):
    spawn("import looper.django, looper.django.tasks; looper.django.database()").ends()
