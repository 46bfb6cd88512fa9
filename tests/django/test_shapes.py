"""Queue tables of other shapes, as models: priorities, statuses, deletion and older keys."""

import pytest


def test_order_by_takes_djangos_forms(script):
    script("""
        from django.db.models import F

        ann, bob = Owner.objects.create(), Owner.objects.create()
        for name, priority, owner in zip("abcd", [1, None, 2, 1], [bob, ann, bob, ann]):
            Job.objects.create(name=name, priority=priority, owner=owner)

        for order_by, names in [
            (None, "abcd"),
            ("-priority", "cadb"),
            ("priority desc, name desc", "cdab"),
            (F("priority"), "adcb"),
            (F("priority").desc(nulls_last=True), "cadb"),
            (["owner", F("priority").asc()], "dbac"),
            (("-owner_id", "-pk"), "cadb"),
        ]:
            Job.objects.update(ran_at=None)
            table = outbox(Job, scheduled_at="run_at", delivered_at="ran_at", order_by=order_by)
            assert "".join(job.name for job in delivered(table)) == names, order_by
    """).ends()


def test_statuses_are_choices_or_related_rows(script):
    script("""
        State = Job.State
        flag = Flag(
            "state", pending=[State.NEW, State.AGAIN], running=State.SENDING, done=State.SENT,
            failed=State.FAILED,
        )
        table = outbox(
            Job, scheduled_at="run_at", null_is_due=True, delivered=flag, delivered_at="ran_at"
        )
        Job.objects.create(name="new", run_at=None)
        Job.objects.create(name="again", state=State.AGAIN)
        Job.objects.create(name="another's", state=State.SENDING)
        Job.objects.create(name="bad")

        def deliver(job):
            job.state = State.SENDING
            job.save()
            if job.name == "bad":
                raise GiveUp("no")

        Worker(database(), table, deliver=deliver).drain()
        found = [(job.state, bool(job.ran_at)) for job in Job.objects.order_by("pk")]
        assert found == [(4, True), (4, True), (3, False), (5, False)], found

        ann, bob = Owner.objects.create(), Owner.objects.create()
        Job.objects.filter(name="bad").update(owner=ann)
        handed_on = outbox(Job, scheduled_at=None, delivered=Flag("owner", pending=ann, done=bob))
        assert [job.name for job in delivered(handed_on)] == ["bad"]
        assert bob.job_set.get().name == "bad"

        Note.objects.create(text="new")
        delivered(outbox(Note, delivered=Flag("text", pending="new", done="old")))
        assert Note.objects.get().text == "old"
    """).ends()


def test_rows_are_deleted_or_cleared_and_only_a_handlers_delete_sends_signals(script):
    script("""
        from django.db.models.signals import post_delete

        signalled = []
        post_delete.connect(lambda instance, **_: signalled.append(instance.name), Job, weak=False)
        Job.objects.bulk_create([Job(name="by looper"), Job(name="by django")])
        Job.objects.create(name="later", run_at=timezone.now() + HOUR)

        def deliver(job):
            if job.name == "by django":
                job.delete()

        table = outbox(Job, scheduled_at="run_at", delivered=Delete())
        assert Worker(database(), table, deliver=deliver).drain() == Counts(delivered=2)
        assert (Job.objects.get().name, signalled) == ("later", ["by django"])

        job = Job.objects.create(name="cleared")
        table = outbox(Job, scheduled_at="run_at", delivered=Clear(), delivered_at="ran_at")
        assert delivered(table) == [job]
        job.refresh_from_db()
        assert job.run_at is None and job.ran_at
    """).ends()


@pytest.mark.only("sqlite")
def test_delete_is_refused_where_django_would_do_more(script, settings):
    settings(INSTALLED_APPS=["lab", "django.contrib.contenttypes"])
    script("""
        from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation

        def model(name, base=models.Model, meta={}, **fields):
            fields |= {"__module__": "lab.models", "Meta": type("Meta", (), meta)}
            made = type(name, (base,), fields)
            if not made._meta.proxy:
                with connection.schema_editor() as editor:
                    editor.create_model(made)
            return made

        def deleting(model):
            return outbox(model, scheduled_at=None, delivered=Delete())

        def why_not(model):
            return refusal(lambda: delivered(deleting(model)))

        assert "its part in Owner" in why_not(Customer)
        assert "on_delete of lab.Parcel.owner" in why_not(Owner)
        assert "on_delete of lab.Parcel.owner" in why_not(model("Proxy", Owner, {"proxy": True}))

        Letter = model("Letter")
        declared_first, letter = deleting(Letter), Letter.objects.create()
        model("Copy", of=models.ForeignKey(Letter, models.SET_NULL, null=True, related_name="+"))
        assert "on_delete=DO_NOTHING" in refusal(lambda: delivered(declared_first))
        assert Letter.objects.get() == letter

        Label = model("Label")
        Post = model("Post", labels=models.ManyToManyField(Label))
        assert "Post_labels" in why_not(Post) and "Post_labels" in why_not(Label)
        assert "DO_NOTHING" not in why_not(Post)

        Tag = model(
            "Tag", content_type=models.ForeignKey("contenttypes.ContentType", models.CASCADE),
            object_id=models.IntegerField(), target=GenericForeignKey(),
        )
        assert "'tags' behind" in why_not(model("Tagged", tags=GenericRelation(Tag)))
        assert delivered(deleting(Tag)) == []

        Card = model("Card")
        Stamp = model("Stamp", card=models.ForeignKey(Card, models.DO_NOTHING))
        Stamp.objects.create(card=Card.objects.create())
        Worker(database(), deleting(Card), deliver=lambda c: c.stamp_set.all().delete()).drain()
        assert not Card.objects.exists()
    """).ends()


def test_an_unmanaged_table_needs_only_a_unique_index(script):
    script("""
        from django.apps import apps
        from django.db.migrations import Migration
        from django.db.migrations.state import ProjectState

        def migrate():
            migration = Migration("0002", "lab")
            migration.operations = [CreateLedger("Legacy", scheduled_at=None, delivered=Delete())]
            with connection.schema_editor() as editor:
                migration.apply(ProjectState.from_apps(apps), editor)
            return "looper_legacy_delete" in connection.introspection.table_names()

        assert not migrate()
        sql = connection.cursor().execute
        sql("CREATE TABLE legacy (no INT, body VARCHAR(20))")
        table = outbox(Legacy, scheduled_at=None, delivered=Delete(), key="number")
        assert "no primary key" in refusal(lambda: delivered(table))
        sql("CREATE UNIQUE INDEX legacy_no ON legacy (no)")
        assert migrate()
        Legacy.objects.bulk_create([Legacy(7, "b"), Legacy(3, "a")])
        assert [(row.pk, row.body) for row in delivered(table)] == [(3, "a"), (7, "b")]
        assert not Legacy.objects.exists()

        class Pair(models.Model):
            pk = models.CompositePrimaryKey("a", "b")
            a, b = models.IntegerField(), models.IntegerField()

            class Meta:
                app_label, db_table, managed = "lab", "pairs", False

        sql("CREATE TABLE pairs (a INT NOT NULL, b INT NOT NULL, UNIQUE (b, a))")
        table = outbox(Pair, scheduled_at=None, delivered=Delete())
        assert "CompositePrimaryKey('b', 'a')" in refusal(lambda: delivered(table))
    """).ends()


def test_a_migration_makes_the_ledger_that_the_worker_uses_and_can_be_squashed(script):
    script("""
        from django.apps import apps
        from django.db.migrations import Migration
        from django.db.migrations.state import ProjectState
        from django.db.migrations.writer import MigrationWriter

        def ledgers():
            return {name for name in connection.introspection.table_names() if "looper_" in name}

        marks = [Delete(), Clear(), Flag("state", pending=[Job.State.NEW, 2], done=4, failed=5)]
        written = Migration("0001", "another_app")
        written.operations = [
            *(CreateLedger("lab.Job", scheduled_at="run_at", delivered=mark) for mark in marks),
            CreateLedger("lab.Owner", scheduled_at=None, delivered=Delete()),
        ]
        names = {}
        exec(MigrationWriter(written).as_string(), names)
        migration = names["Migration"]("0001", "another_app")
        assert [operation.delivered for operation in migration.operations[:3]] == marks
        with connection.schema_editor() as editor:
            migration.apply(ProjectState.from_apps(apps), editor)
        made = ledgers()
        for mark in marks:
            Job.objects.create()
            assert delivered(outbox(Job, scheduled_at="run_at", delivered=mark))
        assert len(made) == 4 and ledgers() == made, made
    """).ends()


@pytest.mark.only("sqlite")
def test_options_that_cannot_work_are_refused(script):
    script("""
        from django.db.models import F
        from django.db.models.functions import Lower

        def why_not(**options):
            options = {"scheduled_at": "run_at", "delivered": Delete()} | options
            return refusal(lambda: delivered(outbox(Job, **options)))

        for order_by in ("Rank", "owner__name", "?"):
            assert "give order_by one of: id, name" in why_not(order_by=order_by)
        for order_by in (Lower("name"), Lower("name").desc(), F("priority") + 1):
            assert "GeneratedField" in why_not(order_by=order_by)
        assert "NULL last" in why_not(order_by=F("priority").asc(nulls_first=True))
        Owner._meta.ordering = ["name"]
        assert "write 'owner_id'" in why_not(order_by="owner")
        assert "primary_key=True" in why_not(key="name")
        assert "can't hold 'new'" in why_not(delivered=Flag("state", pending="new", done="sent"))
        assert "holds text" in why_not(delivered=Flag("name"))
        assert "delivered takes" in why_not(delivered=Delete)
    """).ends()
