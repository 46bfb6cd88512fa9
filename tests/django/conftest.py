"""Each script runs in a process of its own, as Django is set up once."""

import sys
import textwrap

import django
import pytest
from sqlalchemy import make_url

# `.ci/run` has a second environment, with Django 6.
collect_ignore = ["mail", "project", *(["test_backend.py"] if django.VERSION < (6,) else [])]
collect_ignore_glob = ["test_*.py"] if sys.platform == "win32" else []

PRELUDE = """
import start
import datetime, decimal, threading, time
from django.db import connection, connections, transaction
from django.db.models import Exists, OuterRef, Q
from django.db.models.functions import Now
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


def django_database(database):
    """A test database, as an entry of DATABASES."""
    url = make_url(database.url)
    backend = {"sqlite": "sqlite3"}.get(url.get_backend_name(), url.get_backend_name())
    entry = {"ENGINE": f"django.db.backends.{backend}", "NAME": url.database, "OPTIONS": {}}
    if database.mysql:
        pytest.importorskip("MySQLdb", reason="Django needs mysqlclient for MySQL")
    if database.server:
        entry |= {"HOST": url.host, "PORT": url.port, "USER": url.username}
    return entry


@pytest.fixture
def settings(tmp_path):
    """Add to the settings of the Django project in the test's directory."""

    def add(**values):
        with open(tmp_path / "settings.py", "a") as file:
            for name, value in values.items():
                print(f"{name} = {value!r}", file=file)

    return add


@pytest.fixture
def script(empty, copy, settings, spawn):
    copy("tests/django/project")
    settings(DATABASES={"default": django_database(empty)})
    return lambda code, **env: spawn(PRELUDE + textwrap.dedent(code), env=env)
