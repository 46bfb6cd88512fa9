"""A worker on a Django model beside django-tasks-db, draining rows on one PostgreSQL.

    python -m tests.benchmarks.django_models

It needs Django 6 and django-tasks-db. Handlers do nothing, and start-up is left out.
"""

import functools
import multiprocessing

import django
from django.conf import settings
from django.core.management import call_command
from sqlalchemy import make_url

from tests.benchmarks import harness
from tests.benchmarks.peers import Handler

BACKEND = "looper.django.tasks.Backend"


def nothing(body):
    pass


def set_up(url, backend="django_tasks_db.DatabaseBackend"):
    url = make_url(url)
    database = {"NAME": url.database, "HOST": url.host, "PORT": url.port, "USER": url.username}
    # django-tasks-db at its best: no new connection for each task, and no log line.
    database |= {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None}
    settings.configure(
        DATABASES={"default": database},
        INSTALLED_APPS=["django_tasks_db"],
        TASKS={"default": {"BACKEND": backend}},
        LOGGING_CONFIG=None,
    )
    django.setup()
    from django.tasks import task

    from tests.benchmarks import django_models  # by the name that its worker will import

    django_models.nothing = task(django_models.nothing)
    return django_models.nothing


def looper_worker(db, rows, atomic=False):
    db.create()
    for column in ("scheduled_at", "delivered_at"):
        db.execute(f"ALTER TABLE mailings ALTER {column} TYPE timestamptz")
    harness.fill(db, rows)
    harness.rest(db)
    rate = harness.isolated(_drain_model, db.url, rows, atomic)
    assert not db.pending()
    return rate


def _drain_model(url, rows, atomic):
    set_up(url)
    from django.db import models

    from looper import Worker
    from looper.django import database, outbox

    class Mailing(models.Model):
        id = models.AutoField(primary_key=True)
        recipient = models.TextField(null=True)
        body = models.TextField()
        scheduled_at = models.DateTimeField()
        delivered_at = models.DateTimeField(null=True)

        class Meta:
            app_label, db_table = "benchmark", "mailings"

    handler = Handler()
    Worker(database(), outbox(Mailing), deliver=handler, atomic=atomic).drain()
    return handler.rate(rows)


def looper_tasks(db, rows):
    harness.isolated(_enqueue, db.url, rows, BACKEND)
    harness.rest(db)
    return harness.isolated(_drain_backend, db.url, rows)


def _drain_backend(url, rows):
    set_up(url, BACKEND)
    from django.tasks.signals import task_started

    from looper.django.tasks import Worker

    handler = Handler()
    task_started.connect(lambda **given: handler(given), weak=False)
    assert Worker().drain().delivered == rows
    return handler.rate(rows)


def tasks_db(db, rows, processes):
    harness.isolated(_enqueue, db.url, rows)
    harness.rest(db)
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(processes)
    workers = [context.Process(target=_drain_tasks, args=(db.url, ready)) for _ in range(processes)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    [(done, span)] = db.execute(
        "SELECT count(*), max(finished_at) - min(started_at) "
        "FROM django_tasks_database_dbtaskresult WHERE status = 'SUCCESSFUL'"
    )
    assert done == rows, f"{done} of {rows} tasks ran"
    return rows / span.total_seconds()


def _enqueue(url, rows, *backend):
    task = set_up(url, *backend)
    from django.db import transaction

    call_command("migrate", verbosity=0)
    with transaction.atomic():
        for _ in range(rows):
            task.enqueue(harness.BODY)


def _drain_tasks(url, ready):
    set_up(url)
    ready.wait()
    call_command("db_worker", "--batch", "--no-startup-delay", "--no-reload", verbosity=0)


if __name__ == "__main__":
    contenders = {
        "django-tasks-db, 1 process": functools.partial(tasks_db, rows=1000, processes=1),
        "django-tasks-db, 2 processes": functools.partial(tasks_db, rows=1000, processes=2),
        "django-tasks-db, 4 processes": functools.partial(tasks_db, rows=1000, processes=4),
        "Looper's backend, 1 process": functools.partial(looper_tasks, rows=3000),
        "Looper, atomic, 1 process": functools.partial(looper_worker, rows=2000, atomic=True),
        "Looper, 1 process": functools.partial(looper_worker, rows=100_000),
    }
    harness.main({"Django on PostgreSQL": ("postgresql", contenders)}, "rows/s")
