"""PostgreSQL with a streaming replica, which takes the primary's place."""

import contextlib
import time

from tests.chaos.check import Fault
from tests.cluster.chaos import ClusterChaos
from tests.cluster.network import partition
from tests.cluster.nodes import PostgreSQLNode
from tests.support import Database, eventually

LAG_SECONDS = 2
_IN_FLIGHT_SECONDS = 0.2


class Synchronous(ClusterChaos):
    """A commit waits for the replica."""

    plan = (*ClusterChaos.plan, "stray", "kill primary", "isolate primary")

    def __init__(self, network, folder, **options):
        self.primary = PostgreSQLNode(network.add_host())
        network.callback(self.primary.retire, folder)
        url = self.primary.new_database()
        self.replica = PostgreSQLNode(network.add_host(), self.primary)
        network.callback(self.replica.retire, folder)
        self.nodes = [self.primary, self.replica]
        self.pair_up()
        super().__init__(network, [Database("postgresql", url, self.primary)], folder, **options)

    def pair_up(self):
        self.primary.wait_for_replica_at_commits()

    def route(self, node=None, seats=None):
        for host in map(self.host_of, seats) if seats else self.hosts:
            host.route([(node or self.primary).host])

    def stray(self, seat):
        """One worker's connections lead to the replica, for a third of the lease."""
        with self.fault("drop", seat):
            self.route(self.replica, [seat])
            self.primary.admin(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                f"WHERE client_addr = '{self.host_of(seat).address}'"
            )
            since = time.time() + 1
            time.sleep(self.lease / 3)
            self.expect_no_work(since, [seat], "on the replica")
            self.route()

    def kill_primary(self, _seat):
        """The workers reach the replica over a lease before it is promoted."""
        with self.lag() as ends, self.fault("promotion"), self.restarting:
            self.primary.crash()
            ends()
            self.route(self.replica)
            time.sleep(self.lease * 1.2)
            self.promote()
            self.route()
        self.rebuild_replica()

    def isolate_primary(self, seat):
        """It lives on after the promotion, and one worker stays with it."""
        old, others = self.primary, [each for each in self.seats if each is not seat]
        far_side = [self.replica.host, *map(self.host_of, others)]
        with self.lag() as ends, self.fault("promotion"), contextlib.ExitStack() as cut:
            with self.restarting:
                cut.enter_context(self.fault("long silence", seat))
                cut.enter_context(partition([old.host], far_side))
                ends()
                since = time.time()
                self.promote()
                self.route(seats=others)
            time.sleep(self.lease * 1.5)
            self.expect_work(since + 1, others, "on the new primary")
            old.crash()
            self.judge_old_primary(since, seat)
            self.route()
        self.rebuild_replica()

    def lag(self):
        """Gives a function, to be called once the primary has had its last word."""
        return contextlib.nullcontext(lambda: None)

    def judge_old_primary(self, since, seat):
        # Until their lease runs out, the rows that it holds are its own to start.
        self.expect_no_work(since + self.lease * 0.75, [seat], "on the old primary")

    def promote(self):
        self.replica.promote()
        self.primary, self.replica = self.replica, self.primary
        # It may have been copied with this setting, and has no replica to wait for as yet.
        reset = "ALTER SYSTEM RESET synchronous_standby_names"
        self.primary.admin(reset, "SELECT pg_reload_conf()")
        self.db = Database("postgresql", self.primary.url(self.db.name), self.primary)
        self.writable = [self.db]

    def rebuild_replica(self):
        self.replica.follow(self.primary)
        self.pair_up()


class Asynchronous(Synchronous):
    """The replica is behind when it is promoted. The record is judged without that, and with it."""

    def __init__(self, network, folder, **options):
        super().__init__(network, folder, **options)
        self.excuses, self.confirmed_at = [], {}

    def pair_up(self):
        eventually(lambda: self.primary.admin("SELECT 1 FROM pg_stat_replication"))

    def write(self, statement, params=None):
        rows = super().write(statement, params)
        self.confirmed_at |= {row["id"]: time.time() for row in params or ()}
        return rows

    @contextlib.contextmanager
    def lag(self):
        fault = Fault("unreplicated", None, time.time() - _IN_FLIGHT_SECONDS)
        self.excuses.append(fault)
        with partition([self.primary.host], [self.replica.host]):
            time.sleep(LAG_SECONDS)
            yield lambda: setattr(fault, "end", time.time() + _IN_FLIGHT_SECONDS)

    def judge_old_primary(self, since, seat):
        self.excuses.append(Fault("old primary", seat.number, since, time.time()))
        self.found["calls on the old primary, after the promotion"] = self.starts(since, [seat])

    def judge(self):
        strictly, _ = super().judge()
        for words in ("is lost", "no cause", "running at once", "went past"):
            self.found[f"with no allowance for that, '{words}'"] = sum(
                words in each for each in strictly
            )
        lags = [fault for fault in self.excuses if fault.kind == "unreplicated"]
        missing = self.bodies.keys() - self.db.column("SELECT id FROM mailings")
        unreplicated = [
            key
            for key in missing
            if any(lag.start <= self.confirmed_at[key] <= lag.end for lag in lags)
        ]
        self.edits |= dict.fromkeys(unreplicated, "delete")
        self.found["rows whose insert had not reached the replica"] = len(unreplicated)
        self.faults += self.excuses
        return super().judge()
