"""Imported first by each test's script: sets Django up, and creates the tables."""

import os
import sys

import django
from django.conf import settings
from django.core.management import call_command

if os.environ.get("DRIVER") == "psycopg2":
    sys.modules["psycopg"] = None
elif os.environ.get("DRIVER") == "pymysql":
    import pymysql

    pymysql.install_as_MySQLdb()

os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
django.setup()
for alias in settings.DATABASES:
    call_command("migrate", run_syncdb=True, database=alias, verbosity=0)
