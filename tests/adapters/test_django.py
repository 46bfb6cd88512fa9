"""Django's models as rows. Each script runs in a process of its own, as Django is set up once."""

import sys
import textwrap

import pytest

from tests.adapters.conftest import django_database

PRELUDE = """
import start
import datetime, decimal, threading, time
from django.db import connection, connections, transaction
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone
from lab.models import *
from looper import *
from looper.django import *

def delivered(table, db=database()):
    rows = []
    Worker(db, table, deliver=rows.append).drain()
    return rows

def refusal(call):
    try:
        call()
    except ConfigError as error:
        return str(error)
    raise AssertionError("not refused")

HOUR = datetime.timedelta(hours=1)
"""


@pytest.fixture
def script(empty, copy, settings, spawn):
    copy("tests/adapters/project")
    settings(DATABASES={"default": django_database(empty)})
    return lambda code, **env: spawn(PRELUDE + textwrap.dedent(code), env=env)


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


@pytest.mark.only("postgresql", "mariadb")
@pytest.mark.parametrize("style", ["def", "async def"])
def test_a_connection_that_was_dropped_costs_no_attempt(script, settings, style):
    settings(DEBUG=True)
    script(f"""
        from asgiref.sync import sync_to_async
        from tests.support import eventually

        postgresql = connection.vendor == "postgresql"
        sessions, logged = [], []

        def use_the_orm(note):
            with connection.cursor() as cursor:
                cursor.execute(f"SELECT {{'pg_backend_pid' if postgresql else 'connection_id'}}()")
                logged.append(len(connection.queries))
                sessions.append((cursor.fetchone()[0], time.monotonic(), current_claim().attempt))

        deliver = use_the_orm if {style!r} == "def" else sync_to_async(use_the_orm)
        Note.objects.bulk_create(Note() for _ in range(20))
        with Worker(database(), outbox(Note), deliver=deliver, sleep=0.05).background():
            eventually(lambda: len(sessions) == 20)
            session, used_at, _ = sessions[-1]
            assert {{each[0] for each in sessions}} == {{session}}
            assert logged[1:] == [1] * 19, logged
            end = "SELECT pg_terminate_backend(%s)" if postgresql else "KILL %s"
            connection.cursor().execute(end, [session])
            eventually(lambda: time.monotonic() > used_at + 1)
            Note.objects.create()
            eventually(lambda: len(sessions) == 21)
        assert sessions[-1][0] != session and sessions[-1][2] == 1
    """).ends()


@pytest.mark.only("postgresql")
def test_a_connection_that_drops_in_use_fails_one_row_only(script):
    script("""
        Note.objects.bulk_create(Note(text=text) for text in ["a", "drop", "b"])
        for claim in next_for_delivery(database(), outbox(Note), limit=3):
            try:
                with claim as note:
                    if note.text == "drop":
                        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
                    Owner.objects.create(name=note.text)
            except Exception:
                continue
        assert sorted(Owner.objects.values_list("name", flat=True)) == ["a", "b"]
    """).ends()


@pytest.mark.only("postgresql")
def test_workers_leave_djangos_pool_alone_and_close_their_connections(script, settings, empty):
    pool = {"pool": {"min_size": 1, "max_size": 2, "timeout": 5}}
    settings(DATABASES={"default": django_database(empty) | {"OPTIONS": pool}})
    script("""
        import gc
        gc.disable()
        together, drivers = threading.Barrier(6, timeout=20), []

        def deliver(note):
            Owner.objects.create()
            drivers.append(connection.connection)
            together.wait()

        Note.objects.bulk_create(Note() for _ in range(6))
        counts = Worker(database(), outbox(Note), deliver=deliver, concurrency=6).drain()
        assert counts.delivered == 6
        assert all(driver.closed for driver in drivers)
    """).ends()


@pytest.mark.only("postgresql", "mariadb")
def test_a_worker_outlives_a_restart_of_the_server(script, empty):
    worker = script("""
        Note.objects.create()
        Worker(database(), outbox(Note), deliver=lambda n: print("got", n.text), sleep=0.05).run()
    """)
    worker.says("got hi")
    empty.server.crash()
    empty.server.start()
    empty.execute("INSERT INTO lab_note (text, scheduled_at) VALUES ('retfa', '2020-01-01')")
    worker.says("got after")
    worker.terminate()
    worker.ends()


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


def test_tasks_are_offloaded_only_on_commit(script, settings, tmp_path):
    settings(USE_TZ=False)  # which must not shift the times in Looper's own table
    (tmp_path / "lab/tasks.py").write_text(
        "from lab.models import Owner\n"
        "from looper import task\n"
        "@task\n"
        "def greet(name): Owner.objects.create(name=name)\n"
    )
    script("""
        from lab.tasks import greet

        ids = []
        for name in ("rolled back", "committed"):
            with transaction.atomic():
                transaction.on_commit(lambda: ids.append(offload(database(), greet, args=[name])))
                transaction.set_rollback(name == "rolled back")
        assert TaskWorker(database()).drain().delivered == 1
        assert Owner.objects.get().name == "committed"
        age = datetime.datetime.now(datetime.UTC) - task_status(database(), ids[0]).finished_at
        assert abs(age) < HOUR / 60, age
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
    assert "Ran 18 tests" in spawn(command).ends()


GREET = """
    @task
    def greet(name):
        Owner.objects.create(name=f"greeted {name}")
"""


def test_an_offload_inside_atomic_is_part_of_that_transaction(script):
    script(
        GREET
        + """
    for name in ("rolled back", "committed", "rolled back too"):
        with transaction.atomic():
            Owner.objects.create(name=name)
            first = offload(database(), greet, args=[name], key=name, delay=-1)
            assert offload(database(), greet, args=[name], key=name) == first
            transaction.set_rollback(name != "committed")
    connection.close()
    assert TaskWorker(database()).drain().delivered == 1
    assert {owner.name for owner in Owner.objects.all()} == {"committed", "greeted committed"}
    """
    ).ends()


def test_via_at_is_refused_since_no_url_leads_to_the_database(script):
    script(
        GREET
        + """
    assert "needs a database URL" in refusal(lambda: offload(database(), greet, args=[1], via="at"))
    """,
        PATH="",  # so that no job is queued if it is not
    ).ends()
