"""A mail backend that keeps what it sends in a file, and what the checks of both packages share."""

import os
import smtplib
import subprocess
import sys
import time
from pathlib import Path

from django.core.mail.backends.base import BaseEmailBackend

SENT, DOWN, SENDERS, LOG = map(Path, ["sent.txt", "down", "senders", "workers.log"])


class Backend(BaseEmailBackend):
    """It fails while the file `down` exists. Like SMTP, a connection that has broken stays so."""

    broken = False

    def send_messages(self, messages):
        self.broken |= DOWN.exists()
        if self.broken:
            raise smtplib.SMTPServerDisconnected("the server is down")
        for message in messages:
            with SENT.open("a") as file:
                file.write(f"{message.subject}\t{message.to[0]}\t{message.body}\n")
        if SENDERS.exists():
            (SENDERS / str(os.getpid())).touch()
            time.sleep(0.005)
        return len(messages)


def mails():
    """The subject, recipient and body of each mail that was sent since the last call."""
    lines = SENT.read_text().splitlines() if SENT.exists() else []
    SENT.unlink(missing_ok=True)
    return [tuple(line.split("\t")) for line in lines]


def subjects():
    return [subject for subject, _, _ in mails()]


def send_with_two_processes(command, queue, is_empty):
    """Queue mail until both have sent some. Each mail must go once, at its first attempt."""
    from tests.support import eventually

    SENDERS.mkdir()
    with LOG.open("a") as log:
        program = [sys.executable, "manage.py", command]
        workers = [subprocess.Popen(program, stderr=log) for _ in range(2)]
    queued = []

    def both_have_sent():
        if is_empty():
            for _ in range(20):
                queued.append(f"mail {len(queued)}")
                queue(queued[-1])
        return len(list(SENDERS.iterdir())) == 2

    try:
        eventually(both_have_sent, 40)
        eventually(is_empty, 40)
    finally:
        for worker in workers:
            worker.terminate()
        statuses = [worker.wait(30) for worker in workers]
        print(LOG.read_text())
    assert statuses == [0, 0] and "Traceback" not in LOG.read_text()
    assert sorted(subjects()) == sorted(queued)
