"""Throwaway database servers, started from the installed programs on free loopback ports.

To test another build, set LOOPER_TEST_POSTGRES, LOOPER_TEST_MARIADBD or LOOPER_TEST_MYSQLD to the
path of that program. The programs that come with it, such as `initdb` or `mariadb-install-db`, must
be in the same folder.
"""

import copy
import functools
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from tests.support import eventually


class NotInstalled(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def program(name, *folders):
    path = os.pathsep.join([*folders, os.environ["PATH"], "/usr/sbin", "/usr/libexec"])
    found = shutil.which(name, path=path)
    if not found:
        raise NotInstalled(f"{name} is not installed")
    return found


def chosen_build(variable, name):
    """The program `name` of the build that an environment variable points to, or None."""
    if server := os.environ.get(variable):
        return str(Path(server).absolute().with_name(name))
    return None


def memory_folder():
    """Each test creates and drops a database, which is much quicker where files are in memory."""
    folder = "/dev/shm"
    return folder if os.path.isdir(folder) and shutil.disk_usage(folder).free > 8e9 else None


@functools.cache
def admin_engine(url):
    return create_engine(url, isolation_level="AUTOCOMMIT", poolclass=NullPool)


class Server:
    """`durable` leaves fsync on. Without it, a commit still survives a kill of the server."""

    address = "127.0.0.1"

    def __init__(self, durable=False):
        self.durable = durable
        self.find_programs()
        # The servers refuse to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        self.make_home()
        self.initialise()
        self.start()

    def make_home(self):
        self.port = free_port()
        self.process = None
        self.home = Path(
            tempfile.mkdtemp(prefix="looper-", dir=None if self.durable else memory_folder())
        )
        if self.user:
            shutil.chown(self.home, self.user)

    def spawn(self, *command):
        with open(self.home / "log", "ab") as log:
            return subprocess.Popen(
                command, user=self.user, cwd=self.home, stdout=log, stderr=log, process_group=0
            )

    def run(self, *command):
        assert self.spawn(*command).wait() == 0, (self.home / "log").read_text()

    def admin(self, *statements):
        """Run statements outside any transaction. Returns the last one's rows, if it has any."""
        with admin_engine(self.url()).connect() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def start(self):
        self.process = self.spawn(*self.command())
        deadline = time.monotonic() + 90
        while True:
            try:
                self.admin("SELECT 1")
                return
            except DBAPIError:
                assert time.monotonic() < deadline, (self.home / "log").read_text()
                time.sleep(0.05)
                if self.process.poll() is not None:  # the last one's children were still leaving
                    self.process = self.spawn(*self.command())

    def crash(self):
        """End the server with no orderly shutdown, so that it has to recover."""
        self.process.send_signal(self.crash_signal)
        self.process.wait()

    def remove(self):
        self.crash()
        shutil.rmtree(self.home, ignore_errors=True)

    def new_database(self):
        name = f"t{uuid.uuid4().hex[:12]}"
        self.admin(self.create.format(name))
        return self.url(name)

    def drop_database(self, name):
        self.admin(f"DROP DATABASE {name}")


class PostgreSQL(Server):
    crash_signal = signal.SIGQUIT if os.name == "posix" else None
    create = "CREATE DATABASE {}"

    def find_programs(self):
        self.initdb, self.postgres = self.find("initdb"), self.find("postgres")

    def find(self, name):
        folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        return chosen_build("LOOPER_TEST_POSTGRES", name) or program(name, *folders)

    def initialise(self):
        self.run(self.initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N")
        rules = self.home / "data/pg_hba.conf"
        rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
        with open(self.home / "data/postgresql.conf", "a") as settings:
            settings.write("password_encryption = scram-sha-256\n")  # the default from 14 on

    def command(self):
        settings = [
            f"listen_addresses={self.address}",
            "unix_socket_directories=",
            "max_connections=300",
            # Not UTC, so that code which assumes it fails.
            "timezone=Asia/Kolkata",
            f"fsync={'on' if self.durable else 'off'}",
        ]
        return [self.postgres, "-D", "data", "-p", str(self.port), *(f"-c{s}" for s in settings)]

    def url(self, database="postgres"):
        return f"postgresql+psycopg://postgres@{self.address}:{self.port}/{database}"

    def drop_database(self, name):
        # WITH (FORCE) would do this, but PostgreSQL 12 lacks it.
        self.admin(
            f"ALTER DATABASE {name} ALLOW_CONNECTIONS false",
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'",
            f"DROP DATABASE {name}",
        )

    def start_replica(self):
        """Start a streaming replica, which has every commit that a client is told of."""
        replica = copy.copy(self)
        replica.make_home()
        replica.copy_from(self)
        replica.start()
        self.wait_for_replica_at_commits()
        return replica

    def copy_from(self, primary):
        source = [f"--host={primary.address}", f"--port={primary.port}", "--username=postgres"]
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self.run(self.find("pg_basebackup"), "--pgdata=data", *source, *options)

    def wait_for_replica_at_commits(self):
        self.admin("ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()")
        state = "SELECT sync_state FROM pg_stat_replication WHERE application_name = 'walreceiver'"
        eventually(lambda: self.admin(state) == [("sync",)])
        # This commit waits for the replica, and so for all those that came before it.
        self.admin("COMMENT ON DATABASE postgres IS 'replicated'")

    def give_way_to(self, replica):
        """Crash for good. This object then stands for the replica, which is yet to be promoted."""
        self.remove()
        self.home, self.port, self.process = replica.home, replica.port, replica.process

    def promote(self):
        assert self.admin("SELECT pg_promote()") == [(True,)]


class MariaDB(Server):
    crash_signal = signal.SIGKILL if os.name == "posix" else None
    create = "CREATE DATABASE {} CHARACTER SET utf8mb4"
    # Drivers use TLS wherever it is offered, and then a relay can't read what they send.
    without_tls = "--skip-ssl"

    def find_programs(self):
        self.install, self.daemon = self.find("mariadb-install-db"), self.find("mariadbd")

    def find(self, name):
        return chosen_build("LOOPER_TEST_MARIADBD", name) or program(name)

    def initialise(self):
        options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
        # A server that starts deletes the temporary tables in this folder, whoever made them.
        options.append(f"--tmpdir={self.home}")
        self.run(self.install, "--no-defaults", f"--datadir={self.home}/data", *options)

    def command(self):
        return [
            *(self.daemon, "--no-defaults", f"--datadir={self.home}/data", f"--port={self.port}"),
            *(f"--bind-address={self.address}", f"--socket={self.home}/socket"),
            *("--skip-name-resolve", f"--tmpdir={self.home}", self.without_tls),
            *("--max-connections=300", "--default-time-zone=+05:30"),
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
        ]

    def url(self, database="mysql"):
        return f"mysql+pymysql://root@{self.address}:{self.port}/{database}"


class MySQL(MariaDB):
    without_tls = "--tls-version="

    def find_programs(self):
        # Never from PATH, where `mysqld` is usually MariaDB.
        self.daemon = os.environ.get("LOOPER_TEST_MYSQLD")
        if not self.daemon:
            raise NotInstalled("LOOPER_TEST_MYSQLD is not set (.ci/get-mysql fetches a MySQL)")
        self.daemon = os.path.abspath(self.daemon)

    def initialise(self):
        folders = [f"--datadir={self.home}/data", f"--tmpdir={self.home}"]
        self.run(self.daemon, "--no-defaults", "--initialize-insecure", *folders, *self.options())
        (self.home / "init.sql").write_text(
            "CREATE USER IF NOT EXISTS root@'127.0.0.1';\n"
            "GRANT ALL ON *.* TO root@'127.0.0.1' WITH GRANT OPTION;\n"
        )

    def options(self):
        # The default for secure-file-priv is a folder that only an installed MySQL has.
        options = ["--skip-log-bin", "--secure-file-priv=NULL"]
        if not self.durable:
            # Each CREATE and DROP would else wait for the disk several times.
            options += ["--innodb-flush-method=nosync", "--innodb-doublewrite=off"]
        return options

    def command(self):
        extra = ["--mysqlx=off", f"--init-file={self.home}/init.sql"]
        return super().command() + self.options() + extra


KINDS = {"postgresql": PostgreSQL, "mariadb": MariaDB, "mysql": MySQL}


def chosen_databases():
    """Those in LOOPER_TEST_DATABASES, such as "sqlite,mysql". By default all, if MySQL is there."""
    known = ["sqlite", *KINDS]
    if not (names := os.environ.get("LOOPER_TEST_DATABASES")):
        return [kind for kind in known if kind != "mysql" or os.environ.get("LOOPER_TEST_MYSQLD")]
    chosen = names.split(",")
    if not set(chosen) <= set(known):
        raise ValueError(f"LOOPER_TEST_DATABASES is {names!r}; choose among {','.join(known)}")
    return chosen
