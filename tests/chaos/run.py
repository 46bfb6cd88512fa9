"""Deliver rows while things break: python -m tests.chaos.run [DATABASE...]"""

import argparse
import contextlib
import itertools
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from looper import Outbox
from tests.benchmarks.harness import databases
from tests.chaos.check import Fault, check
from tests.relay import Relay
from tests.support import ROOT, mailings, utc

STYLES = ["threads", "threads", "async", "helper"]
BODIES = {"plain": 930, "effect": 50, "flaky": 19, "poison": 1}


class Seat:
    """A place where a worker runs, and is started again whenever it ends."""

    def __init__(self, chaos, style):
        self.chaos, self.style = chaos, style
        self.relay = Relay(chaos.db.url) if chaos.db.server else None
        self.busy = threading.Lock()  # with a fault
        self.start()
        self.thread = threading.Thread(target=self.supervise)
        self.thread.start()

    def start(self):
        chaos = self.chaos
        self.number = next(chaos.numbers)
        url = self.relay.url if self.relay else chaos.db.url
        args = [
            url,
            self.style,
            chaos.folder / f"record-{self.number}",
            chaos.lease,
            chaos.sabotage,
        ]
        with open(chaos.folder / f"log-{self.number}", "wb") as log:
            command = [sys.executable, "-m", "tests.chaos.subject", *map(str, args)]
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    def supervise(self):
        while True:
            kind = "crash" if self.process.wait() == -signal.SIGKILL else "exit"
            self.chaos.faults.append(Fault(kind, self.number, time.time(), time.time()))
            if self.chaos.over:
                return
            self.start()

    def close(self):
        while self.thread.is_alive():
            self.process.kill()
            self.thread.join(0.1)
        if self.relay:
            self.relay.close()


class Chaos:
    def __init__(self, db, folder, *, lease=3, seed=1, sabotage="none"):
        self.db, self.folder, self.lease, self.sabotage = db, folder, lease, sabotage
        self.chance = random.Random(seed)
        self.numbers = itertools.count()
        self.bodies, self.edits, self.faults = {}, {}, []
        self.inflicted = Counter()
        self.over = False
        self.restarting = threading.Lock()

    def run(self, rows, faults, *, kinds=None, slow=0.002, patience=120):
        """Returns the broken promises, and the count of repeated runs by reason."""
        if kinds is None:
            kinds = ["kill", "term", "freeze", "lock", "edit"]
            kinds += ["restart", "drop", "silence", "long silence"] if self.db.server else []
        seats = [Seat(self, style) for style in STYLES]
        try:
            with ThreadPoolExecutor(16) as pool:
                pending = []
                time.sleep(1)
                for n, kind in zip(range(faults), self.shuffled(kinds), strict=False):
                    self.feed(rows // faults, slow, fatal=n % 40 == 1 and self.sabotage == "none")
                    time.sleep(self.chance.uniform(0, 0.1))
                    # At least one seat is left in peace, so that the work goes on.
                    while len(free := [seat for seat in seats if not seat.busy.locked()]) < 2:
                        time.sleep(0.05)
                    (seat := self.chance.choice(free)).busy.acquire()
                    pending.append(pool.submit(self.inflict, kind, seat))
                    time.sleep(self.chance.uniform(0.2, 0.6))
                for each in pending:
                    each.result()
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline and not self.finished():
                time.sleep(0.2)
        finally:
            self.over = True
            for seat in seats:
                seat.close()
        return check(self.db, self.folder, self.bodies, self.edits, self.faults)

    def shuffled(self, kinds):
        while True:
            yield from self.chance.sample(kinds, len(kinds))

    def finished(self):
        status = Outbox("mailings").status(self.db.engine)
        return not (status.due or status.scheduled or status.running or status.retrying)

    def write(self, statement, params=None):
        with self.restarting:
            self.db.execute(statement, params)

    def feed(self, count, slow, fatal):
        rows = []
        for body in self.chance.choices(list(BODIES), list(BODIES.values()), k=count):
            seconds = 0
            if self.chance.random() < slow:
                body, seconds = "effect", self.chance.uniform(0, 1.5 * self.lease)
            rows.append({"body": body, "recipient": str(seconds), "scheduled_at": utc()})
        if fatal:
            rows[count // 2] |= {"body": "fatal", "recipient": "0"}
        for row in rows:
            row["id"] = len(self.bodies) + 1
            self.bodies[row["id"]] = row["body"]
        self.write(mailings.insert(), rows)

    def inflict(self, kind, seat):
        try:
            getattr(self, kind.replace(" ", "_"))(seat)
            self.inflicted[kind] += 1
        finally:
            seat.busy.release()

    @contextlib.contextmanager
    def fault(self, kind, seat=None):
        first = seat and seat.number
        self.faults.append(fault := Fault(kind, first, time.time()))
        yield
        fault.end = time.time()
        if seat and seat.number != first:  # its successor came up behind the same relay
            self.faults.append(Fault(kind, seat.number, fault.start, fault.end))

    def kill(self, seat):
        with self.fault("kill", seat):
            seat.process.kill()

    def term(self, seat):
        seat.process.terminate()

    def freeze(self, seat):
        process = seat.process
        # Caught inside a transaction, it holds locks that others' marks have to wait for.
        with self.fault("freeze", seat), self.fault("lock"):
            process.send_signal(signal.SIGSTOP)
            time.sleep(self.lease * 1.3)
            process.send_signal(signal.SIGCONT)

    def restart(self, seat):
        with self.restarting, self.fault("restart"):
            self.db.server.crash()
            time.sleep(self.chance.choice([0, 0, self.lease * 1.2]))
            self.db.server.start()

    def drop(self, seat):
        with self.fault("drop", seat):
            seat.relay.drop()

    def silence(self, seat, kind="silence", seconds=0.1):
        with self.fault(kind, seat), self.fault("lock"):
            seat.relay.silence()
            time.sleep(seconds)
            seat.relay.restore()
            # The silenced connections linger, until TCP gives up on them.
            time.sleep(self.lease)
            seat.relay.drop()

    def long_silence(self, seat):
        self.silence(seat, "long silence", self.lease * 1.3)

    def recent(self, count):
        """Keys that are likely to be in flight."""
        with self.restarting:
            pending = self.db.pending()
        return self.chance.sample(pending, min(count, len(pending)))

    def lock(self, seat):
        keys = sorted(self.recent(10))
        with self.fault("lock"), contextlib.suppress(DBAPIError), self.db.engine.begin() as app:
            for key in keys:
                app.execute(text(f"UPDATE mailings SET body = body WHERE id = {key}"))
            time.sleep(self.chance.choice([0.3, self.lease * 1.2]))

    def edit(self, seat):
        for key in self.recent(10):
            edit = self.chance.choice(["delete", "cancel", "mark", "now", "postpone"])
            if self.edits.setdefault(key, edit) is not edit:
                continue
            change = {
                "cancel": {"scheduled_at": None},
                "mark": {"delivered_at": utc()},
                "now": {"scheduled_at": utc()},
                "postpone": {"scheduled_at": utc(2)},
            }.get(edit)
            statement = mailings.update().values(change) if change else mailings.delete()
            self.write(statement.where(mailings.c.id == key))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("databases", nargs="*", default=["sqlite", "postgresql", "mariadb"])
    parser.add_argument("--rows", type=int, default=110_000)
    parser.add_argument("--faults", type=int, default=220)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    failed = False
    with databases() as new:
        for kind in args.databases:
            folder = Path(tempfile.mkdtemp(prefix=f"chaos-{kind}-"))
            with new(kind) as db:
                chaos = Chaos(db.create(), folder, seed=args.seed)
                broken, repeats = chaos.run(args.rows, args.faults)
            print(f"{kind}: {len(chaos.bodies):,} rows, {dict(chaos.inflicted)}; logs in {folder}")
            for reason, count in repeats.most_common():
                print(f"  {count:6} repeated: {reason}")
            print(f"  {len(broken):6} broken promises", *broken[:20], sep="\n    ", flush=True)
            (folder / "faults").write_text("\n".join(map(str, chaos.faults)))
            failed |= bool(broken)
    sys.exit(failed)


if __name__ == "__main__":
    main()
