"""The examples, and the code in the docs, run as a user would run them."""

import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from aiosmtpd.controller import Controller
from sqlalchemy.orm import DeclarativeBase

from looper import Outbox
from tests.servers import free_port
from tests.support import LEDGER, ROOT, Database, eventually, mailings


def example(name):
    return [sys.executable, ROOT / "examples" / name]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_mailer(spawn):
    output = spawn(example("mailer.py")).ends()
    sent = re.findall(r"sent to (\w+)@example.com on attempt (\d)", output)
    assert sorted(sent) == [("flaky", "2"), ("last", "1"), ("now", "1"), ("soon", "1")]
    assert "due=0, scheduled=0, running=0, retrying=0" in output and "[warning]" not in output


def test_inbox_stops_itself_on_a_fatal_error(spawn, tmp_path):
    (folder := tmp_path / "inbox").mkdir()
    (folder / "a.txt").write_text("one two three")
    process = spawn(example("inbox.py"), folder)
    process.says("a.txt: 3 words")
    eventually((folder / "a.done").exists)
    folder.rename(tmp_path / "gone")
    assert "giving up" in process.ends(1)


def test_a_worker_under_nohup_survives_the_hang_up_and_stops_on_kill(db, tmp_path):
    terminal, its_end = pty.openpty()  # nohup writes nohup.out only from a terminal
    process = subprocess.Popen(
        ["nohup", *example("nohup_worker.py")],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "DATABASE_URL": db.url},
        stdin=its_end,
        stdout=its_end,
        stderr=its_end,
    )
    log = tmp_path / "nohup.out"
    try:
        eventually(lambda: log.exists() and "loop.started" in log.read_text())
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        db.add()
        eventually(lambda: "delivering mailing 1" in log.read_text())
        assert "loop.stopping" not in log.read_text()
        process.terminate()
        assert process.wait(20) == 0
    finally:
        os.close(its_end)
        process.kill()
    assert db.delivered() == [1] and "loop.stopped" in log.read_text()


def test_cron_job(db, spawn):
    db.add(recipient="nobody")
    db.add(25)
    spawn(example("cron_job.py"), env={"DATABASE_URL": db.url}).ends()
    assert (db.pending(), Outbox("mailings").status(db.engine).retrying) == ([1], 1)


def test_smtp_mailer(db, spawn):
    received = []

    class Server:
        async def handle_RCPT(self, server, session, envelope, address, options):
            envelope.rcpt_tos.append(address)
            return {"gone": "550 no such user", "full": "452 mailbox full"}.get(
                address[:4], "250 OK"
            )

        async def handle_DATA(self, server, session, envelope):
            received.append((envelope.rcpt_tos, envelope.content.splitlines()[-1]))
            return "250 OK"

    for name in ("good", "gone", "full"):
        db.add(recipient=f"{name}@example.com", body="See you at ten")
    smtp = Controller(Server(), hostname="127.0.0.1", port=free_port())
    smtp.start()
    try:
        env = {"DATABASE_URL": db.url, "SMTP_HOST": "127.0.0.1", "SMTP_PORT": str(smtp.port)}
        process = spawn(example("smtp_mailer.py"), env=env)
        process.says("row.parked")
        process.says("row.failed")
        process.terminate()
        assert "gone@example.com" not in process.ends()
    finally:
        smtp.stop()
    assert (received, db.delivered()) == ([(["good@example.com"], b"See you at ten")], [1])


@pytest.mark.only("mariadb")
def test_sms_flags(empty, spawn):
    source = (ROOT / "examples/sms_flags.py").read_text()
    empty.execute(re.search(r"CREATE TABLE.*?\);", source, re.S)[0])
    empty.execute("INSERT INTO messages (phone, body) VALUES " + ", ".join(["('555', 'hi')"] * 40))
    process = spawn(
        example("sms_flags.py"), env={"DATABASE_URL": empty.url.replace("+pymysql", "")}
    )
    eventually(lambda: empty.column("SELECT sum(sent) FROM messages") == [40])
    process.terminate()
    sent = re.findall(r"sent (\d+) on (\S+)", process.ends())
    assert len(sent) == 40 and len({thread for _, thread in sent}) == 20
    assert "[warning]" not in process.output


def run_until_delivered(db, spawn, code):
    process = spawn(code)
    eventually(lambda: not db.pending() or process.poll())
    process.terminate()
    assert "Traceback" not in process.output and not db.pending()


@pytest.mark.only("sqlite")
def test_the_readmes_code(db, spawn):
    for code in blocks("README.md"):
        db.add()
        run_until_delivered(db, spawn, code)


def test_the_quickstart(spawn, tmp_path):
    set_up, worker, job, loop = blocks("docs/quickstart.md")
    db = Database("sqlite", f"sqlite:///{tmp_path / 'app.db'}")
    for code in (worker, job):
        spawn(set_up).ends()
        assert db.pending()
        run_until_delivered(db, spawn, code)
    process = spawn(loop)
    process.says("checking")
    process.terminate()
    process.ends()
    db.engine.dispose()


def test_the_testing_page(spawn, tmp_path):
    (tmp_path / "test_page.py").write_text("\n".join(blocks("docs/testing.md")))
    assert "2 passed" in spawn([sys.executable, "-m", "pytest", "test_page.py"]).ends()


def test_the_outboxes_on_the_table_page():
    class Base(DeclarativeBase):
        pass

    class Mailing(Base):
        __table__ = mailings.to_metadata(Base.metadata)

    names = {"Mailing": Mailing, "Base": Base}
    for code in blocks("docs/your-table.md"):
        exec(code, names)
    assert LEDGER in Base.metadata.tables
