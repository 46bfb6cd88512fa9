"""The one-file examples run as a user would run them."""

import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from aiosmtpd.controller import Controller

from looper import Outbox
from tests.servers import free_port
from tests.support import ROOT, eventually


def example(name):
    return [sys.executable, ROOT / "examples" / name]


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
