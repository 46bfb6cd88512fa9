"""Three workers have a Galera node each. The fourth's connections go to all of them in turn."""

import contextlib
import math
import re
import time

from sqlalchemy.exc import DBAPIError

from tests.chaos.check import Fault
from tests.cluster.chaos import ClusterChaos
from tests.cluster.network import partition
from tests.cluster.nodes import SUSPECT_SECONDS, start_galera
from tests.support import Database, eventually

_CAUGHT_UP = "?init_command=SET wsrep_sync_wait=15"


class Galera(ClusterChaos):
    plan = (*ClusterChaos.plan, "isolate node", "split", "kill node")

    def __init__(self, network, folder, **options):
        self.nodes = start_galera(network, folder)
        name = self.nodes[0].new_database().rpartition("/")[2]
        self.dbs = [Database("mariadb", node.url(name) + _CAUGHT_UP, node) for node in self.nodes]
        super().__init__(network, self.dbs, folder, **options)

    def route(self, without=None):
        """As proxies do, once their checks have found which nodes work."""
        self.writable = [db for db in self.dbs if db.server is not without]
        working = [db.server.host for db in self.writable]
        for host, node in zip(self.hosts, self.nodes, strict=False):
            host.route(working[:1] if node is without else [node.host])
        self.hosts[-1].route(working)

    def wait_until_whole(self):
        def is_whole(node):
            return node.is_synced() and node.status("cluster_size") == "3"

        eventually(lambda: all(map(is_whole, self.nodes)), timeout=60)

    def kill_node(self, _seat):
        node = self.chance.choice(self.nodes)
        with self.fault("restart"):
            node.crash()
            time.sleep(1)
            self.route(without=node)
            since = time.time()
            time.sleep(2 * SUSPECT_SECONDS + 1)
            self.expect_work(since, self.seats, "with a node down")
            node.start()
            self.wait_until_whole()
            self.route()
            self.send_home(node)

    def send_home(self, node):
        """End its worker's connections to the others, which it would else keep."""
        address = self.hosts[self.nodes.index(node)].address
        query = f"SELECT id FROM information_schema.processlist WHERE host LIKE '{address}:%%'"
        for other in self.nodes:
            for (number,) in other.admin(query):
                with contextlib.suppress(DBAPIError):  # it has ended by itself
                    other.admin(f"KILL {number}")

    def isolate_node(self, _seat):
        """Its own worker stays with it. The fourth has to give up its connections there."""
        n = self.chance.randrange(3)
        node, seat = self.nodes[n], self.seats[n]
        rest = [each.host for each in self.nodes if each is not node]
        with self.fault("restart"), self.fault("long silence", seat):
            with partition([node.host], rest):
                time.sleep(1)
                self.route(without=node)
                self.hosts[n].route([node.host])
                since = time.time()
                time.sleep(self.lease * 1.2)
                self.expect_work(since, self.seats, "on the side of the majority")
                self.expect_no_work(since, [seat], "on a node that was cut off")
            self.wait_until_whole()
            self.route()

    def split(self, _seat):
        """No node has a majority. Everyone shares this outage, so it is no cause for a repeat."""
        with self.fault("restart"):
            with partition(*([node.host] for node in self.nodes)):
                since = time.time() + 1
                time.sleep(self.lease * 1.2)
                self.expect_no_work(since, self.seats, "with no majority")
            self.wait_until_whole()

    def judge(self):
        for log in self.folder.glob("log-*"):
            process = int(log.name.removeprefix("log-"))
            for key in re.findall(r"row\.interrupted.*1213.*key=(\d+)", log.read_text()):
                self.faults.append(Fault("conflict", process, 0, math.inf, key=int(key)))
        copies = [db.execute("SELECT * FROM mailings ORDER BY id") for db in self.dbs]
        if any(copy != copies[0] for copy in copies):
            self.complaints.append("the nodes' tables differ")
        return super().judge()

    def figures(self):
        def of_each(*names):
            return [sum(int(node.status(name)) for name in names) for node in self.nodes]

        return super().figures() | {
            "commits on each node, since its start": of_each("local_commits"),
            "conflicts lost on each": of_each("local_cert_failures", "local_bf_aborts"),
        }
