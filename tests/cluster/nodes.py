"""Database servers that each have a host of their own."""

import contextlib
import os
import shutil
import signal

import pymysql

from tests import servers
from tests.cluster.network import SUBNET
from tests.support import eventually

PROVIDER = "/usr/lib/galera/libgalera_smm.so"
SUSPECT_SECONDS = 2  # of silence, before a node is dropped. Galera's default is 5


class OnHost:
    """All of a kind use one port, so that an address alone says which is meant."""

    def __init__(self, host):
        self.host, self.address = host, host.address
        super().__init__()

    def make_home(self):
        super().make_home()
        self.port = self.usual_port

    def spawn(self, *command):
        with self.host.entered():
            return super().spawn(*command)

    def retire(self, folder):
        """Remove it, but keep its log."""
        shutil.copy(self.home / "log", folder / f"server-{self.address}")
        self.remove()


class GaleraNode(OnHost, servers.MariaDB):
    usual_port = 3306

    def __init__(self, host, peers):
        self.peers, self.founds = peers, host is peers[0]
        super().__init__(host)
        self.founds = False

    def initialise(self):
        if not os.path.exists(PROVIDER):
            raise servers.NotInstalled("galera-4 is not installed")
        if self.founds:
            super().initialise()
        else:  # it is sent a copy as it joins
            self.run("mkdir", "data")

    def command(self):
        provider_options = [
            "gcache.size=64M",
            "evs.keepalive_period=PT0.3S",
            f"evs.suspect_timeout=PT{SUSPECT_SECONDS}S",
            f"evs.inactive_timeout=PT{2 * SUSPECT_SECONDS}S",
            f"evs.install_timeout=PT{2 * SUSPECT_SECONDS}S",
        ]
        return [
            *super().command(),
            *("--skip-grant-tables", "--innodb-log-file-size=16M"),
            *("--binlog-format=ROW", "--innodb-autoinc-lock-mode=2"),
            *("--wsrep-on=ON", f"--wsrep-provider={PROVIDER}", "--wsrep-sst-method=rsync"),
            f"--wsrep-cluster-address=gcomm://{','.join(each.address for each in self.peers)}",
            f"--wsrep-node-address={self.address}",
            f"--wsrep-provider-options={';'.join(provider_options)}",
            *["--wsrep-new-cluster"] * self.founds,
        ]

    def start(self):
        super().start()
        eventually(self.is_synced, timeout=60)

    def crash(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def status(self, name):
        # Not through SQLAlchemy, whose ROLLBACK is refused by a node that has no majority.
        with pymysql.connect(host=self.address, user="root", ssl_disabled=True) as connection:
            (cursor := connection.cursor()).execute(f"SHOW GLOBAL STATUS LIKE 'wsrep_{name}'")
            return cursor.fetchone()[1]

    def is_synced(self):
        with contextlib.suppress(pymysql.Error):
            return self.status("local_state_comment") == "Synced" and self.status("ready") == "ON"
        return False


def start_galera(network, folder):
    hosts, nodes = [network.add_host() for _ in range(3)], []
    for host in hosts:
        nodes.append(GaleraNode(host, hosts))
        network.callback(nodes[-1].retire, folder)
    return nodes


class PostgreSQLNode(OnHost, servers.PostgreSQL):
    """With a `primary`, it is that one's streaming replica."""

    usual_port = 5432

    def __init__(self, host, primary=None):
        self.primary = primary
        super().__init__(host)

    def initialise(self):
        if self.primary:
            return self.copy_from(self.primary)
        super().initialise()
        with open(self.home / "data/pg_hba.conf", "a") as rules:
            rules.write(f"host all,replication postgres {SUBNET}.0/24 trust\n")

    def follow(self, primary):
        """Start again from nothing, as a replica."""
        shutil.rmtree(self.home / "data")
        self.copy_from(primary)
        self.start()
