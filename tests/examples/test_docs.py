"""The README's command, the code in the docs and the scaffold run as a user would run them."""

import ast
import fnmatch
import re
import shlex
import sys
import tomllib

import pytest
from sqlalchemy.orm import DeclarativeBase

from tests.examples.support import never_reuses_keys
from tests.support import LEDGER, ROOT, Database, eventually, mailings


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
def test_the_readmes_first_command(spawn, zone):
    command = blocks("README.md", "sh")[0].splitlines()[0]
    # The steps before the last install Looper, which the interpreter of these tests has already.
    *install, run = command.split(" && ")
    assert install == ["python3 -m venv .venv", ".venv/bin/pip install -q ."]
    python, *arguments = shlex.split(run)
    assert python == ".venv/bin/python"

    output = spawn([sys.executable, *arguments], cwd=ROOT, env={"TZ": zone}).ends()
    sent = re.findall(r"sent to (\w+)@example.com on attempt (\d)", output)
    assert sorted(sent) == [("flaky", "2"), ("last", "1"), ("now", "1"), ("soon", "1")]
    assert "due=0, scheduled=0, running=0, retrying=0" in output and "[warning]" not in output


def test_the_quickstart_and_the_readmes_code(spawn, tmp_path):
    set_up, worker, job, loop = blocks("docs/quickstart.md")
    db = Database("sqlite", f"sqlite:///{tmp_path / 'app.db'}")
    for code in (worker, job, *blocks("README.md")):
        spawn(set_up).ends()
        assert db.pending()
        run_until_delivered(db, spawn(code))
    assert never_reuses_keys(tmp_path / "app.db", "mailings")
    process = spawn(loop)
    process.says("checking")
    process.terminate()
    process.ends()
    db.engine.dispose()


def run_until_delivered(db, process):
    eventually(lambda: not db.pending() or process.poll() is not None)
    process.terminate()
    process.wait(20)  # or it could deliver the next program's row
    assert "Traceback" not in process.output and not db.pending()


def test_the_scaffold_delivers_its_row(spawn, tmp_path):
    spawn([sys.executable, "-m", "looper", "new", "sender"]).ends()
    output = spawn([sys.executable, "-m", "looper", "drain", "sender:Sender"]).ends()
    assert "delivering 1: Hello" in output
    assert never_reuses_keys(tmp_path / "sender.db", "messages")


def test_the_testing_page(spawn, tmp_path):
    (tmp_path / "test_page.py").write_text("\n".join(blocks("docs/testing.md")))
    assert "2 passed" in spawn([sys.executable, "-m", "pytest", "test_page.py"]).ends()


@pytest.mark.only("sqlite")
def test_the_flow_page(db):
    names = {}
    for code in blocks("docs/flow.md"):
        exec(code, names)
    db.add(recipient="nobody")
    db.add(2)
    names["Mailer"](db.engine).drain()
    assert db.delivered() == [2, 3]


def test_the_outboxes_on_the_table_page():
    class Base(DeclarativeBase):
        pass

    class Mailing(Base):
        __table__ = mailings.to_metadata(Base.metadata)

    names = {"Mailing": Mailing, "Base": Base}
    for code in blocks("docs/your-table.md"):
        exec(code, names)
    assert LEDGER in Base.metadata.tables


@pytest.mark.only("sqlite")
def test_the_async_and_tracing_pages(db, spawn):
    (code,) = blocks("docs/async.md")
    db.add(25)
    run = "async def main(): await send_some(); await sign_up('a'); await engine.dispose()"
    spawn(f"import asyncio\n{code}\n{run}\nasyncio.run(main())\nMailer().drain()").ends()
    assert db.effects() == [21, 22, 23, 24, 25] and db.column("SELECT id FROM looper_tasks") == [1]

    (code,) = blocks("docs/tracing.md")
    db.execute("ALTER TABLE mailings ADD COLUMN traceparent TEXT")
    db.add()
    spawn(f"{code}\nassert worker.drain().delivered == 1").ends()


@pytest.mark.only("sqlite")
def test_the_page_in_a_flask_site(db, spawn):
    (code,) = blocks("docs/operating.md")
    check = """
site.secret_key, client = "for the test", site.test_client()
assert client.get("/looper/mailings/").status_code == 403
with client.session_transaction() as session:
    session["role"] = "staff"
assert "Backlog" in client.get("/looper/mailings/").text
"""
    spawn(code + check).ends()


def logged_events():
    """The names that are passed to `log.info` and above. A computed part is given as `*`."""
    for file in (ROOT / "looper").rglob("*.py"):
        for call in filter(is_a_log_call, ast.walk(ast.parse(file.read_text()))):
            name = re.sub(r"\{.*?\}", "*", ast.unparse(call.args[0]))
            events = re.findall(r"'([a-z]+\.[a-z_*]+)'", name)
            assert events, f"{file}:{call.lineno} logs an event that can't be looked up"
            yield from events


def is_a_log_call(node):
    function = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return re.match(r"log\.(info|warning|error)\b", function)


def test_every_log_event_is_documented():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/logging.md").read_text(), re.M)
    documented = re.findall(r"`(.*?)`", " ".join(rows))
    logged = set(logged_events())
    assert {event for event in logged if not fnmatch.filter(documented, event)} == set()
    assert [e for e in documented if not any(fnmatch.fnmatch(e, each) for each in logged)] == []


def test_the_docs_have_this_version_and_its_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    headings = re.findall(r"^## (.*)", (ROOT / "docs/changelog.md").read_text(), re.M)
    assert next(each for each in headings if each != "Unreleased") == project["version"]
    extras = project["optional-dependencies"].keys() - {"test", "dev"}
    quickstart = (ROOT / "docs/quickstart.md").read_text()
    assert [extra for extra in extras if f"| `{extra}` |" not in quickstart] == []


def test_the_index_links_to_every_page():
    index = (ROOT / "docs/index.md").read_text()
    pages = [page.name for page in (ROOT / "docs").glob("*.md") if page.name != "index.md"]
    assert [page for page in pages if f"]({page})" not in index] == []
