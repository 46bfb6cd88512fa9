import shutil
import sys

import pytest
from sqlalchemy import make_url

from tests.support import ROOT

collect_ignore = ["project"]
if sys.platform == "win32":
    collect_ignore_glob = ["test_django*.py", "test_flask.py", "test_fastapi.py"]
else:
    collect_ignore_glob = ["test_windows.py"]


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
def copy(tmp_path):
    """Copy a folder of this repository into the test's directory."""
    litter = shutil.ignore_patterns("__pycache__", "*.db", "*.sqlite3", "*.log", "*.pid")
    # Not the default, copy2, which needs a call that Wine lacks.
    options = {"ignore": litter, "copy_function": shutil.copy, "dirs_exist_ok": True}
    return lambda folder: shutil.copytree(ROOT / folder, tmp_path, **options)


@pytest.fixture
def settings(tmp_path):
    """Add to the settings of the Django project in the test's directory."""

    def add(**values):
        with open(tmp_path / "settings.py", "a") as file:
            for name, value in values.items():
                print(f"{name} = {value!r}", file=file)

    return add
