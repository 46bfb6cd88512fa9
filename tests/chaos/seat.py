"""A place where a worker runs, and is started again whenever it ends."""

import json
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime

from tests.chaos.check import Fault
from tests.relay import Relay
from tests.support import ROOT


def supervisors_events(log):
    lines = log.read_text(errors="replace").splitlines()
    return [json.loads(each) for each in lines if '"event": "process.' in each and each[0] == "{"]


class Seat:
    """With a `delay` of None, the worker connects with no relay."""

    def __init__(self, chaos, style, url, delay):
        self.chaos, self.style = chaos, style
        self.relay = Relay(url, delay) if chaos.db.server and delay is not None else None
        self.url = self.relay.url if self.relay else url
        self.busy = threading.Lock()  # with a fault, or with long rows
        self.start()
        self.thread = threading.Thread(target=self.supervise)
        self.thread.start()

    def start(self):
        chaos = self.chaos
        self.number = next(chaos.numbers)
        self.log = chaos.folder / f"log-{self.number}"
        record = chaos.folder / f"record-{self.number}"
        args = [self.url, chaos.shape_name, self.style, record, chaos.provider_flag]
        args += [chaos.lease, chaos.sabotage]
        with open(self.log, "wb") as log:
            command = [sys.executable, "-m", "tests.chaos.subject", *map(str, args)]
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    def has_started(self):
        return b"loop.started" in self.log.read_bytes()

    def supervise(self):
        while True:
            kind = "crash" if self.process.wait() == -signal.SIGKILL else "exit"
            self.chaos.faults.append(Fault(kind, self.number, time.time(), time.time()))
            self.chaos.faults += self.deaths_of_children()
            if self.chaos.over:
                return
            self.start()

    def deaths_of_children(self):
        for event in supervisors_events(self.log):
            if event["event"] in ("process.killed", "process.died"):
                # It is logged a moment later, and a crash only once the siblings have been told.
                at = datetime.fromisoformat(event["timestamp"]).timestamp()
                lag = 0.3 if event["event"] == "process.died" else 0
                death = Fault("crash", self.number, at - lag, at, pid=event["pid"])
                if (frozen := self.chaos.folder / f"frozen-{death.pid}").exists():
                    death.frozen_at = frozen.stat().st_mtime
                yield death

    def close(self):
        while self.thread.is_alive():
            self.process.kill()
            self.thread.join(0.1)
        if self.relay:
            self.relay.close()
