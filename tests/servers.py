"""Throwaway database servers, started from the installed programs on free loopback ports."""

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


class Server:
    """`durable` leaves fsync on. Without it, a commit still survives a kill of the server."""

    def __init__(self, durable=False):
        self.durable = durable
        self.port = free_port()
        self.process = None
        self.find_programs()
        self.home = Path(tempfile.mkdtemp(prefix="looper-"))
        # The servers refuse to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.home, self.user)
        self.initialise()
        self.start()

    def spawn(self, *command):
        with open(self.home / "log", "ab") as log:
            return subprocess.Popen(
                command, user=self.user, cwd=self.home, stdout=log, stderr=log, process_group=0
            )

    def run(self, *command):
        assert self.spawn(*command).wait() == 0, (self.home / "log").read_text()

    def admin(self, *statements):
        engine = create_engine(self.url(), isolation_level="AUTOCOMMIT", poolclass=NullPool)
        with engine.connect() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    def start(self):
        self.process = self.spawn(*self.command())
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.admin("SELECT 1")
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


class PostgreSQL(Server):
    crash_signal = signal.SIGQUIT if os.name == "posix" else None
    create = "CREATE DATABASE {}"
    drop = "DROP DATABASE {} WITH (FORCE)"

    def find_programs(self):
        folders = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        self.initdb, self.postgres = program("initdb", *folders), program("postgres", *folders)

    def initialise(self):
        self.run(self.initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "-N")
        rules = self.home / "data/pg_hba.conf"
        rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())

    def command(self):
        settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            "max_connections=300",
            # Not UTC, so that code which assumes it fails.
            "timezone=Asia/Kolkata",
            f"fsync={'on' if self.durable else 'off'}",
        ]
        return [self.postgres, "-D", "data", "-p", str(self.port), *(f"-c{s}" for s in settings)]

    def url(self, database="postgres"):
        return f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/{database}"


class MariaDB(Server):
    crash_signal = signal.SIGKILL if os.name == "posix" else None
    create = "CREATE DATABASE {} CHARACTER SET utf8mb4"
    drop = "DROP DATABASE {}"

    def find_programs(self):
        self.install, self.daemon = program("mariadb-install-db"), program("mariadbd")

    def initialise(self):
        options = ["--auth-root-authentication-method=normal", "--skip-test-db"]
        # A server that starts deletes the temporary tables in this folder, whoever made them.
        options.append(f"--tmpdir={self.home}")
        self.run(self.install, "--no-defaults", f"--datadir={self.home}/data", *options)

    def command(self):
        return [
            *(self.daemon, "--no-defaults", f"--datadir={self.home}/data", f"--port={self.port}"),
            *("--bind-address=127.0.0.1", f"--socket={self.home}/socket", "--skip-name-resolve"),
            f"--tmpdir={self.home}",
            *("--max-connections=300", "--default-time-zone=+05:30"),
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
        ]

    def url(self, database="mysql"):
        return f"mysql+pymysql://root@127.0.0.1:{self.port}/{database}"


class MySQL(MariaDB):
    """Runs only on request: set LOOPER_TEST_MYSQLD to the path of MySQL 8's mysqld."""

    def find_programs(self):
        self.daemon = os.environ["LOOPER_TEST_MYSQLD"]

    def initialise(self):
        self.run(
            self.daemon, "--no-defaults", "--initialize-insecure", f"--datadir={self.home}/data"
        )
        (self.home / "init.sql").write_text(
            "CREATE USER IF NOT EXISTS root@'127.0.0.1';\n"
            "GRANT ALL ON *.* TO root@'127.0.0.1' WITH GRANT OPTION;\n"
        )

    def command(self):
        extra = ["--mysqlx=off", "--skip-log-bin", f"--init-file={self.home}/init.sql"]
        return super().command() + extra


KINDS = {"postgresql": PostgreSQL, "mariadb": MariaDB}
if "LOOPER_TEST_MYSQLD" in os.environ:
    KINDS["mysql"] = MySQL
