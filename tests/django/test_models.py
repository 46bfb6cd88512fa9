"""Django's models as rows."""

import sys

import pytest

from tests.django.conftest import django_database

EVERY_TYPE = """
    def parcel(label, at):
        return Parcel.objects.create(
            owner=Owner.objects.create(name=label), label=label, data={"a": [1, "é"]}, price="1.50",
            fragile=True, takes=HOUR, day="2020-02-29", hour="09:30", address="::1", send_at=at,
        )

    due, later = parcel("due", timezone.now() - HOUR / 60), parcel("later", timezone.now() + HOUR)
    also = parcel("also", timezone.now() - HOUR / 120)
    stored = {p.pk: repr(vars(p) | {"_state": None}) for p in Parcel.objects.all()}
    seen = []

    def deliver(row):
        assert type(row) is Parcel and not row._state.adding and current_claim().key == row.pk
        assert repr(vars(row) | {"_state": None}) == stored[row.pk], (vars(row), stored)
        seen.append(row.owner.name)

    table = outbox(Parcel, scheduled_at="send_at", delivered_at="sent_at")
    Worker(database(), table, deliver=deliver).drain()
    assert seen == ["due", "also"], seen
    due.refresh_from_db()
    assert abs(due.sent_at - timezone.now()) < HOUR / 60, due.sent_at
    assert Parcel.objects.get(sent_at=None) == later
    assert Parcel.objects.filter(sent_at=due.sent_at, pk=due.pk).exists()

    Parcel.objects.update(sent_at=None)
    claims = next_for_delivery(database(), table, limit=5)
    with claims[0] as row:
        deliver(row)
    claims[1].fail("no")
    assert [failure.key for failure in table.failed(database(), also.pk)] == [also.pk]
    assert table.retry(database(), str(also.pk)) == 1
"""


@pytest.mark.parametrize("zones", ["USE_TZ", "naive", "database zone"])
def test_rows_are_the_instances_that_django_would_load(script, settings, empty, zones):
    if zones == "naive":
        settings(USE_TZ=False)
    elif zones == "database zone":
        settings(DATABASES={"default": django_database(empty) | {"TIME_ZONE": "Asia/Tokyo"}})
    script(EVERY_TYPE).ends()


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.parametrize("aware", [True, False])
def test_the_other_drivers_work_too(script, settings, empty, aware):
    settings(USE_TZ=aware)
    script(EVERY_TYPE, DRIVER=empty.pick(postgresql="psycopg2", mariadb="pymysql")).ends()


def test_flags_conditions_inheritance_and_composite_keys(script):
    script("""
        odd = "100% o'k :x \\\\"
        ann, bob = Customer.objects.create(name=odd), Customer.objects.create(name="bob")
        flag = Flag("state", pending=Customer.State.NEW, done=Customer.State.GREETED)
        rows = delivered(outbox(Customer, scheduled_at=None, delivered=flag))
        assert [row.name for row in rows] == [odd, "bob"] and not rows[0].get_deferred_fields()
        assert Customer.objects.filter(state="g").count() == 2

        for owner, code in [(ann, "a"), (ann, "b%"), (bob, "a"), (bob, "c")]:
            Line.objects.create(owner=owner, code=code)

        def lines(where):
            table = outbox(Line, scheduled_at=None, delivered=Flag("sent"), where=where)
            return [row.pk for row in delivered(table)]

        assert lines(Q(code__in=[])) == []
        assert lines(Q(code__endswith="%")) == [(ann.pk, "b%")]
        assert lines(Q(Exists(Owner.objects.filter(pk=OuterRef("owner"), name=odd)))) == [
            (ann.pk, "a")
        ]
        assert lines("code = 'c'") == [(bob.pk, "c")]
        assert lines(Q()) == [(bob.pk, "a")]
        assert "Exists()" in refusal(lambda: lines(Q(owner__name="bob")))

        Note.objects.bulk_create([Note(text="a"), Note(text="nosiop"), Note(text="c")])
        recent = outbox(Note, where=Q(scheduled_at__gt=timezone.now() - HOUR))
        assert [note.text for note in delivered(recent)] == ["a", "c"]
        assert "can't be decoded" in recent.failed(database())[0].error
    """).ends()


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("aware", [True, False])
def test_a_present_time_that_would_stay_frozen_is_refused(script, settings, aware):
    settings(USE_TZ=aware)
    script("""
        from django.db.models import Subquery, Value

        now = timezone.now()
        inner = Note.objects.filter(scheduled_at__gt=now)
        for where in [
            Q(scheduled_at__gt=now),
            Q(text="a") | ~Q(scheduled_at__range=(now - HOUR, now)),
            Q(scheduled_at__gt=Value(now) - HOUR),
            Q(Exists(inner)),
            Q(pk__in=inner),
            Q(pk=Subquery(inner.values("pk")[:1])),
            Q(scheduled_at__date=datetime.date.today()),
        ]:
            assert "Now()" in refusal(lambda: outbox(Note, where=where)), where
        outbox(Note, where=Q(scheduled_at__gt=now.replace(year=2020)))
        outbox(Note, where=Q(scheduled_at__date=str(datetime.date.today())))
    """).ends()


@pytest.mark.parametrize("aware", [True, False])
def test_now_moves_on_and_is_in_the_zone_of_the_stored_times(script, settings, aware):
    # The zone of the test servers, which have no time zone tables.
    settings(USE_TZ=aware, TIME_ZONE="Asia/Kolkata")
    script("""
        from tests.support import eventually

        table = outbox(Note, scheduled_at=None, where=Q(scheduled_at__lt=Now()))
        Note.objects.create(text="past", scheduled_at=timezone.now() - HOUR)
        Note.objects.create(text="future", scheduled_at=timezone.now() + HOUR)
        texts = []
        deliver = lambda note: texts.append(note.text)
        with Worker(database(), table, deliver=deliver, sleep=0.05).background():
            eventually(lambda: texts)
            Note.objects.create(text="present")
            eventually(lambda: "present" in texts)
        assert texts == ["past", "present"], texts
    """).ends()


@pytest.mark.only("mariadb")
def test_now_is_refused_where_the_server_cannot_give_it_in_djangos_zone(script, settings):
    settings(USE_TZ=False)
    script("""
        table = outbox(Note, where=Q(scheduled_at__lt=Now()))
        assert "time zone tables" in refusal(lambda: delivered(table))
    """).ends()


@pytest.mark.only("sqlite")
def test_the_columns_that_a_save_rewrites_are_known(script):
    script("""
        class Stamped(models.Model):
            created_at = models.DateTimeField(auto_now_add=True)
            changed = models.DateTimeField(auto_now=True, db_column="ChangedAt")
            day = models.DateField(auto_now=True)
            delivered_at = models.DateTimeField(null=True)

            class Meta:
                app_label = "lab"

        assert outbox(Stamped, scheduled_at=None).rewritten_columns() == {"ChangedAt", "day"}
        assert outbox(Note).rewritten_columns() == frozenset()
    """).ends()


def test_aliases_and_routers_choose_the_database(script, settings, empty, tmp_path):
    default = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "default.db")}
    tokyo = default | {"NAME": str(tmp_path / "tokyo.db"), "TIME_ZONE": "Asia/Tokyo"}
    settings(DATABASES={"default": default, "other": django_database(empty), "tokyo": tokyo})
    script("""
        from django.db import router

        def homes(table, db=database()):
            for alias in connections:
                Note.objects.using(alias).all().delete()
                Note.objects.using(alias).create(text=alias)
            return [(row.text, row._state.db) for row in delivered(table, db)]

        assert homes(outbox(Note)) == [("default", "default")]
        assert homes(outbox(Note), database("other")) == [("other", "other")]
        assert homes(outbox(Note, using="tokyo")) == [("tokyo", "tokyo")]
        assert "using='tokyo'" in refusal(lambda: homes(outbox(Note), database("tokyo")))

        class Router:
            def db_for_write(self, model, **hints):
                return "other"

        router.routers.append(Router())
        assert homes(outbox(Note)) == [("other", "other")]
    """).ends()


@pytest.mark.only("sqlite")
def test_mistakes_are_named(script):
    script("""
        assert "use one of: default" in refusal(lambda: delivered(outbox(Note), database("x")))
        assert "takes an alias" in refusal(lambda: database(Note))
        assert "send_at, sent_at" in refusal(lambda: outbox(Parcel))
        assert "not a QuerySet" in refusal(lambda: outbox(Note.objects.all()))
        assert "Q or SQL" in refusal(lambda: outbox(Note, where={"text": "a"}))
        assert "looper.django.outbox(Note)" in refusal(lambda: delivered(Note))
        url = f"sqlite:///{connection.settings_dict['NAME']}"
        assert "looper.django.database()" in refusal(lambda: delivered(outbox(Note), url))
    """).ends()


def test_the_orm_is_not_in_the_claims_transaction(script):
    script("""
        from sqlalchemy import text

        def deliver(note):
            Owner.objects.create(name="orm")
            current_claim().session.execute(text("INSERT INTO lab_owner (name) VALUES ('claim')"))
            assert note.text == "good"

        Note.objects.bulk_create([Note(text="good"), Note(text="bad")])
        delivered = Worker(database(), outbox(Note), deliver=deliver).drain().delivered
        names = sorted(Owner.objects.values_list("name", flat=True))
        assert (delivered, names) == (1, ["claim", "orm", "orm"]), names
    """).ends()


def test_a_migration_creates_and_drops_the_ledger(script):
    script("""
        from django.core.management import call_command
        from django.db.migrations import Migration
        from django.db.migrations.state import ProjectState
        from django.apps import apps

        migration = Migration("0002", "lab")
        fields = {"scheduled_at": "send_at", "delivered_at": "sent_at"}
        migration.operations = [CreateLedger("Parcel", **fields)]
        for step, exists in [(migration.apply, True), (migration.unapply, False)]:
            with connection.schema_editor() as editor:
                step(ProjectState.from_apps(apps), editor)
            assert ("looper_Parcels_SentAt" in connection.introspection.table_names()) == exists
    """).ends()


def test_workers_run_under_djangos_test_runner(script, spawn):
    command = [sys.executable, "-m", "django", "test", "--settings=settings", "--noinput"]
    assert "Ran 27 tests" in spawn(command).ends()
