import asyncio
import compileall
import contextlib
import gc
import logging
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests import servers
from tests.support import ROOT, Database, eventually

ALL_DATABASES = ["sqlite", *servers.KINDS]
OTHER_DATABASES = set(ALL_DATABASES) - set(servers.chosen_databases())


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, each of the tests' processes would compile it again.
        compileall.compile_dir(ROOT / "looper", quiet=1)
    # PyMySQL reads every trusted certificate for each connection, and no test uses TLS.
    if one := next(Path("/etc/ssl/certs").glob("*.pem"), None):
        os.environ["SSL_CERT_FILE"] = str(one)
    config.addinivalue_line("markers", "only(*kinds): run on these; mariadb includes mysql")
    config.addinivalue_line("markers", "alone: needs an idle machine, so runs only with -m alone")


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("only")
        wanted = marker.args if marker else ALL_DATABASES
        kinds = [k for k in ALL_DATABASES if k in wanted or (k == "mysql" and "mariadb" in wanted)]
        metafunc.parametrize("kind", kinds)


def pytest_collection_modifyitems(config, items):
    """Deselect the tests of other databases, since a skip would be a failure in CI."""
    kept, left_out = [], []
    for item in items:
        if "kind" in item.fixturenames:
            wanted = item.callspec.params["kind"] not in OTHER_DATABASES
        else:
            wanted = not os.environ.get("LOOPER_TEST_DATABASES")
        if item.get_closest_marker("alone") and config.option.markexpr != "alone":
            wanted = False
        (kept if wanted else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all the tests and their modules


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def server_for():
    started = {}

    def get(kind):
        if kind not in started:
            try:
                started[kind] = servers.KINDS[kind]()
            except servers.NotInstalled as error:
                pytest.skip(f"{error}, so {kind} is not tested")
        return started[kind]

    yield get
    for server in started.values():
        server.remove()


@pytest.fixture
def empty(kind, server_for, tmp_path):
    """A new database with no tables. A test that uses it runs on each kind."""
    from tests.internals import let_all_lapse

    if kind == "sqlite":
        database = Database(kind, f"sqlite:///{tmp_path / 'app.db'}")
        database.execute("PRAGMA user_version = 1")
    else:
        server = server_for(kind)
        database = Database(kind, server.new_database(), server)
    yield database
    gc.collect(0)
    # Claims that the test left behind would go on renewing against a dropped database.
    let_all_lapse()
    database.engine.dispose()
    if database.server:
        database.server.drop_database(database.name)


@pytest.fixture
def db(empty):
    """A new database with the `mailings` and `effects` tables."""
    return empty.create()


@pytest.fixture(params=["threads", "async"])
def handler(request):
    """Wraps a function as the kind of handler under test."""

    def as_async(function):
        async def deliver(row):
            await asyncio.sleep(0)
            return function(row)

        return deliver

    return as_async if request.param == "async" else lambda function: function


class Process(subprocess.Popen):
    """A child whose output goes to a file, where a test can read it at any time."""

    def __init__(self, command, log, **options):
        self.log = log
        with open(log, "wb") as output:
            super().__init__(command, stdout=output, stderr=subprocess.STDOUT, **options)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def says(self, words, timeout=30):
        try:
            eventually(lambda: words in self.output, timeout)
        except AssertionError:
            pytest.fail(f"never said {words!r}:\n{self.output}")

    def ends(self, status=0, timeout=60):
        assert self.wait(timeout) == status, self.output
        return self.output


@pytest.fixture
def spawn(tmp_path):
    """Start a command, or a Python script given as text, in `tmp_path`. Ends it afterwards."""
    children = []

    def start(program, *args, env=None, **options):
        number = len(children)
        if isinstance(program, str):
            script = tmp_path / f"script{number}.py"
            script.write_text(textwrap.dedent(program))
            program = [sys.executable, script]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
        environment |= {"LOOPER_STATE_DIR": str(tmp_path / "state")} | (env or {})
        options = {"cwd": tmp_path, "stdin": subprocess.DEVNULL, "env": environment} | options
        command = [*map(str, program), *map(str, args)]
        children.append(Process(command, tmp_path / f"output{number}.txt", **options))
        return children[-1]

    yield start
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        child.wait()


@pytest.fixture
def copy(tmp_path):
    """Copy a folder of this repository into the test's directory."""
    litter = shutil.ignore_patterns("__pycache__", "*.db", "*.sqlite3", "*.log", "*.pid")
    # Not the default, copy2, which needs a call that Wine lacks.
    options = {"ignore": litter, "copy_function": shutil.copy, "dirs_exist_ok": True}
    return lambda folder: shutil.copytree(ROOT / folder, tmp_path, **options)


@pytest.fixture
def logs(caplog):
    """A function that returns the log lines of one event."""
    caplog.set_level("INFO", "looper")
    with_traceback = logging.Formatter().format
    return lambda event="": [m for m in map(with_traceback, caplog.records) if m.startswith(event)]
