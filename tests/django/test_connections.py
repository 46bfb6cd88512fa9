"""Django's connections stay usable in a worker, and stay as Django made them."""

import pytest

from tests.django.conftest import django_database


@pytest.mark.usefixtures("script")
def test_importing_and_using_looper_changes_nothing_in_django(spawn):
    spawn("""
        import inspect, start
        from django.db import connection, connections, transaction
        from django.db.backends.signals import connection_created
        from lab.models import Note, Owner

        def state():
            Owner.objects.count()
            wrapper = connections["default"]
            methods = {name for name, _ in inspect.getmembers(type(wrapper), inspect.isfunction)}
            patches = [name for name in vars(wrapper) if name in methods or "looper" in name]
            receivers = len(connection_created.receivers)
            return patches, receivers, connection.execute_wrappers[:], str(connection.settings_dict)

        before, seen = state(), []
        from looper import Worker, next_for_delivery, offload, task
        from looper.django import database, outbox
        assert state() == before, state()

        Note.objects.bulk_create([Note(), Note()])
        with next_for_delivery(database(), outbox(Note), limit=1)[0]:
            seen.append(state())
        Worker(database(), outbox(Note), deliver=lambda note: seen.append(state())).drain()

        @task
        def nothing(): ...

        with transaction.atomic():
            offload(database(), nothing)
        assert [*seen, state()] == [before] * 3, seen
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


@pytest.mark.only("postgresql")
def test_an_async_task_among_plain_ones_gets_a_new_connection_too(script):
    script("""
        from asgiref.sync import sync_to_async

        @task
        def plain(): ...

        @task(max_attempts=1)
        async def query(sql):
            await sync_to_async(lambda: connection.cursor().execute(sql))()

        for sql in ["SELECT pg_terminate_backend(pg_backend_pid())", "SELECT 1"]:
            offload(database(), query, args=[sql])
        counts = TaskWorker(lambda: database()).drain()
        assert (counts.parked, counts.delivered) == (1, 1), counts
    """).ends()
