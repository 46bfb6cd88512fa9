"""Deliver rows while things break: python -m tests.chaos.run [DATABASE...]"""

import argparse
import contextlib
import itertools
import math
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from tests import servers
from tests.benchmarks.harness import databases
from tests.chaos import database
from tests.chaos.check import Fault, check
from tests.chaos.flow import check_flow
from tests.chaos.seat import Seat, supervisors_events
from tests.chaos.shapes import SHAPES
from tests.support import Database, eventually, utc

# Each worker's style, and its distance from a server in seconds each way.
SEATS = [("threads", 0.005), ("threads", 0.02), ("async", 0.01), ("helper", 0.005)]
WIDE_SEAT = ("wide", 0.02)  # has the slots for long rows
BODIES = {"plain": 910, "effect": 50, "scrub": 20, "flaky": 19, "poison": 1}
PROVIDER_ERROR = "ConnectionError: the provider is down"

# These last for the whole run, while faults come and go.
CONDITIONS = ["delay", "own writes", "long rows"]
FAULTS = ["kill", "term", "freeze", "lock", "edit", "provider outage", "slow trigger"]
SERVER_FAULTS = ["restart", "drop", "silence", "long silence", "read-only"]
POSTGRESQL_FAULTS = ["promotion"]
# With any of these, one more seat has a supervisor and two children.
FAMILY_FAULTS = ["hang", "hog", "leak", "segfault"]


def faults_for(kind):
    on_servers = SERVER_FAULTS if kind != "sqlite" else []
    return FAULTS + on_servers + (POSTGRESQL_FAULTS if kind == "postgresql" else [])


class Chaos:
    """One run, on an empty database.

    `kinds` are the conditions and faults to use: by default, all that `db` allows.
    """

    def __init__(self, db, folder, *, shape="plain", kinds=None, lease=3, seed=1, sabotage="none"):
        self.db, self.folder, self.lease, self.sabotage = db, folder, lease, sabotage
        self.kinds = CONDITIONS + faults_for(db.kind) if kinds is None else kinds
        self.shape_name, self.shape = shape, SHAPES[shape](db.kind)
        if self.shape.flow:  # long rows would take up the limit for as long as they last
            self.kinds = [kind for kind in self.kinds if kind != "long rows"]
        self.provider_flag = folder / "provider-down"
        self.chance = random.Random(seed)
        self.numbers, self.keys = itertools.count(), itertools.count(1)
        self.bodies, self.edits, self.faults, self.seats = {}, {}, [], []
        self.inflicted = Counter()
        self.most_tokens = 0
        self.over = False
        self.fed = threading.Event()
        self.restarting = threading.Lock()
        self.switching_provider, self.switching_trigger = threading.Lock(), threading.Lock()

    def run(self, rows, faults, *, slow=0.002, stretch=20, patience=120):
        """Returns the broken promises, and the count of repeated runs by reason.

        `slow` is the share of rows that take about a lease. Long rows pile up for `stretch` seconds
        at a time. After the last fault, it waits until no row has been delivered for `patience`
        seconds, or none is left.
        """
        self.shape.create(self.db)
        try:
            self.take_seats()
            self.warm_up()
            with ThreadPoolExecutor(16) as pool:
                long_rows = pool.submit(self.feed_long_rows, stretch)
                try:
                    pending = self.feed_and_inflict(pool, rows, faults, slow)
                finally:
                    self.fed.set()
                for each in [long_rows, *pending]:
                    each.result()
            self.wait_for_the_rest(patience)
        finally:
            self.over = True
            for seat in self.seats:
                seat.close()
            (self.folder / "faults").write_text("\n".join(map(str, self.faults)))
        broken, repeats = self.judge()
        (self.folder / "broken").write_text("\n".join(broken))
        return broken, repeats

    def judge(self):
        broken, repeats = check(
            self.db, self.shape, self.folder, self.bodies, self.edits, self.faults
        )
        if self.shape.flow:
            broken += check_flow(self.shape, self.folder, self.edits, self.faults)
        return broken, repeats

    def delivered(self):
        return self.shape.delivered(self.db, self.bodies, self.edits)

    def family_events(self):
        """What supervisors did about their children, and how often."""
        events = [e for log in self.folder.glob("log-*") for e in supervisors_events(log)]
        return Counter(f"{e['event']}: {e['cause']}" for e in events if "cause" in e)

    def take_seats(self):
        url = self.db.url
        if "slow trigger" in self.kinds:
            database.create_slow_trigger(self.db, self.shape.mark_event)
            url = database.with_statement_timeout(self.db, self.lease / 3)
        family = [("family", 0.005)] if set(FAMILY_FAULTS) & set(self.kinds) else []
        for style, delay in SEATS + family + [WIDE_SEAT] * ("long rows" in self.kinds):
            self.seats.append(Seat(self, style, url, delay if "delay" in self.kinds else 0))

    def warm_up(self):
        """Else the first faults would find no worker at work, and a short run would show little."""
        eventually(lambda: all(seat.has_started() for seat in self.seats), timeout=60)
        self.insert([("plain", 0)])
        eventually(self.delivered, timeout=60)

    def feed_and_inflict(self, pool, rows, faults, slow):
        pending = []
        kinds = self.shuffled([kind for kind in self.kinds if kind not in CONDITIONS])
        for n in range(faults):
            self.feed(rows // faults, slow, fatal=n % 40 == 1 and "kill" in self.kinds)
            time.sleep(self.chance.uniform(0, 0.1))
            if kind := next(kinds, None):
                pending.append(pool.submit(self.inflict, kind, self.victim()))
            time.sleep(self.chance.uniform(0.2, 0.6))
        return pending

    def shuffled(self, kinds):
        while kinds:
            yield from self.chance.sample(kinds, len(kinds))

    def victim(self):
        """Reserve a seat for a fault. At least one is left in peace, so that the work goes on."""
        while True:
            free = [seat for seat in self.seats if not seat.busy.locked()]
            if len(free) > 1 and (seat := self.chance.choice(free)).busy.acquire(blocking=False):
                return seat
            time.sleep(0.05)

    def wait_for_the_rest(self, patience):
        outbox, fewest = self.shape.outbox(), math.inf
        while True:
            status = outbox.status(self.db.engine)
            # As an operator would, retry the rows whose last attempt met an outage, or hung.
            failures = outbox.failed(self.db.engine)
            passing = (PROVIDER_ERROR, "its process was killed")
            victims = [f.key for f in failures if f.parked and any(p in f.error for p in passing)]
            if self.shape.flow.get("in_order"):
                victims = self.free_groups([f.key for f in failures if f.parked])
            if victims:
                outbox.retry(self.db.engine, *victims)
            elif not (status.due or status.scheduled or status.running or status.retrying):
                return
            if (left := len(self.shape.pending(self.db))) < fewest:
                fewest, deadline = left, time.monotonic() + patience
            if time.monotonic() > deadline:
                return
            time.sleep(0.2)

    def free_groups(self, parked):
        """Cancel the rows that can never succeed. Returns the others, to be retried."""
        hopeless = [key for key in parked if self.bodies[key] in ("poison", "fatal")]
        for key in hopeless:
            self.edits[key] = "cancel"
            self.write(self.shape.update(key, scheduled_at=None))
        return [key for key in parked if key not in hopeless]

    def write(self, statement, params=None):
        with self.restarting:
            return self.db.execute(statement, params)

    def feed(self, count, slow, fatal):
        rows = []
        for body in self.chance.choices(list(BODIES), list(BODIES.values()), k=count):
            if self.chance.random() < slow:
                rows.append(("effect", self.chance.uniform(0, 1.5 * self.lease)))
            elif body == "scrub" and "own writes" not in self.kinds:
                rows.append(("plain", 0))
            else:
                rows.append((body, 0))
        if fatal:
            rows[count // 2] = ("fatal", 0)
        self.insert(rows)

    def feed_long_rows(self, stretch):
        """They come one at a time, so that the wide worker gets each under a token of its own."""
        while "long rows" in self.kinds and not self.fed.is_set():
            # A fault of its own would end the worker, or excuse it, before it held many.
            with self.seats[-1].busy:
                end = time.time() + stretch
                while time.time() < end and not self.fed.is_set():
                    self.insert([("long", end + self.lease)])
                    time.sleep(0.02)
                [(tokens,)] = self.write(f"SELECT count(DISTINCT token) FROM {self.shape.ledger}")
                self.most_tokens = max(self.most_tokens, tokens)
            self.fed.wait(self.lease)

    def insert(self, rows):
        """Each is a body, which tells the handler what to do, and the seconds that it takes.

        A long row has instead the time at which it ends.
        """
        values = []
        for body, seconds in rows:
            self.bodies[key := next(self.keys)] = body
            content = {"body": body, "recipient": str(seconds), "scheduled_at": utc()}
            values.append(self.shape.new_row(key) | content)
        self.write(self.shape.table.insert(), values)

    def inflict(self, kind, seat):
        try:
            if kind in FAMILY_FAULTS:
                (self.folder / kind).touch()  # for the next row that a child starts
            else:
                getattr(self, kind.replace(" ", "_").replace("-", "_"))(seat)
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

    def read_only(self, seat):
        with self.restarting, self.fault("read-only"), database.read_only(self.db):
            for each in self.seats:
                each.relay.drop()
            time.sleep(self.chance.choice([1, self.lease * 1.2]))

    def promotion(self, seat):
        """The primary dies. The workers reach its replica, at first while that is in recovery."""
        with self.restarting:
            server = self.db.server
            replica = server.start_replica()
            with self.fault("promotion"):
                server.give_way_to(replica)
                for each in self.seats:
                    each.relay.target_port = server.port
                time.sleep(self.chance.choice([1, self.lease * 1.2]))
                server.promote()
            self.db.engine.dispose()
            self.db = Database(self.db.kind, server.url(self.db.name), server)

    def provider_outage(self, seat):
        with self.switching_provider, self.fault("provider outage"):
            self.provider_flag.touch()
            time.sleep(self.chance.choice([0.5, self.lease]))
            self.provider_flag.unlink()

    def slow_trigger(self, seat):
        marks = database.slow_marks(self.db, self.write)
        with self.switching_trigger, self.fault("slow trigger"), marks:
            time.sleep(self.lease * 1.5)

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
            pending = self.shape.pending(self.db)
        return self.chance.sample(pending, min(count, len(pending)))

    def lock(self, seat):
        keys = sorted(self.recent(10))
        with self.fault("lock"), contextlib.suppress(DBAPIError), self.db.engine.begin() as app:
            for key in keys:
                app.execute(self.shape.update(key, body=self.shape.table.c.body))
            time.sleep(self.chance.choice([0.3, self.lease * 1.2]))

    def edit(self, seat):
        for key in self.recent(10):
            edits = ["delete", "cancel", "mark", "now", "postpone"]
            edit = self.chance.choice(edits + ["move", "late"] * bool(self.shape.flow))
            if edit in ("now", "late") and self.bodies[key] == "scrub":
                continue  # with a new time and new content, it would rightly count as a new row
            if self.edits.setdefault(key, edit) is not edit:
                continue
            statements = {
                "delete": self.shape.delete(key),
                "cancel": self.shape.update(key, scheduled_at=None),
                "mark": self.shape.mark(key),
                "now": self.shape.update(key, scheduled_at=utc()),
                "postpone": self.shape.update(key, scheduled_at=utc(2)),
            }
            if edit == "move":
                statements[edit] = self.shape.update(key, tenant=self.shape.tenant(key + 1))
            # To its group, it is as a row that has committed late.
            statements["late"] = self.shape.update(key, scheduled_at=utc(-3600))
            self.write(statements[edit])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("databases", nargs="*", default=servers.chosen_databases())
    parser.add_argument("--shape", choices=SHAPES, default="plain")
    parser.add_argument("--rows", type=int, default=110_000)
    parser.add_argument("--faults", type=int, default=220)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lease", type=float, default=3)
    parser.add_argument("--patience", type=float, default=120, help="seconds with no progress")
    everything = CONDITIONS + faults_for("postgresql") + FAMILY_FAULTS
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--without", nargs="+", choices=everything, default=[])
    args = parser.parse_args()
    chosen = set(args.only) - set(args.without)
    failed = False
    with databases() as new:
        for kind in args.databases:
            folder = Path(tempfile.mkdtemp(prefix=f"chaos-{kind}-"))
            kinds = [k for k in CONDITIONS + faults_for(kind) + FAMILY_FAULTS if k in chosen]
            with new(kind) as db:
                chaos = Chaos(
                    db, folder, shape=args.shape, kinds=kinds, lease=args.lease, seed=args.seed
                )
                broken, repeats = chaos.run(args.rows, args.faults, patience=args.patience)
            print(f"{kind}: {len(chaos.bodies):,} rows, {dict(chaos.inflicted)}; logs in {folder}")
            print(f"  {chaos.most_tokens:6} tokens held at once, with long rows")
            for what, count in chaos.family_events().most_common():
                print(f"  {count:6} in the family: {what}")
            for reason, count in repeats.most_common():
                print(f"  {count:6} repeated: {reason}")
            print(f"  {len(broken):6} broken promises", *broken[:20], sep="\n    ", flush=True)
            failed |= bool(broken)
    sys.exit(failed)


if __name__ == "__main__":
    main()
